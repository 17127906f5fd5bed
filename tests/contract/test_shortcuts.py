"""Requests that repeat take a shortcut, which no caller can tell from the ordinary way."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import zoo
from support.clients import CLIENTS
from support.raw_http import RawConnection, head
from support.reference import assert_same, open_session, run_directly
from support.server import Server, wait_until

CORS = "--cors-origin=*"
MODEL = zoo.matmul(4)
ROW = "[1.5, 2, 3e-1, -4]"
ENVELOPES = {
    "v2": (
        "/v2/models/m/infer",
        '{"inputs":[{"name":"x","shape":[1,4],"datatype":"FP32","data":%s}]}',
    ),
    "tensorproto": ("/v1/models/m:predict", '{"inputs":{"x":{"dims":[1,4],"floatData":%s}}}'),
    "plain": ("/v1/models/m:predict", '{"instances":[%s]}'),
}


def shortcut_count(server):
    return server.errors().count("has a shortcut")


def teach(server, send):
    """Sends until a shortcut has answered, which shows as a success that spent no time queued."""

    def is_answered_without_queueing():
        before = successes_and_queue_ns(server)
        send()
        return (successes_and_queue_ns(server) - before).tolist() == [1, 0]

    wait_until(is_answered_without_queueing, timeout_s=15, pause_s=0)


def successes_and_queue_ns(server):
    reply = server.http.get("/v2/models/stats", headers={"authorization": "Bearer k"}).json()
    stages = [each["inference_stats"] for each in reply["model_stats"]]
    return np.sum([[each["success"]["count"], each["queue"]["ns"]] for each in stages], axis=0)


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    return zoo.save(MODEL, tmp_path_factory.mktemp("shortcuts") / "m.onnx")


@pytest.fixture(scope="module")
def learning(model_file):
    with Server(model_file, f"other={model_file}", "--demo", CORS, "--log-level=verbose") as server:
        yield server


@pytest.fixture(scope="module")
def ordinary(model_file):
    """An access log follows requests one by one, so none takes a shortcut."""
    with Server(model_file, "--demo", CORS, "--access-log") as server:
        yield server


@pytest.mark.parametrize(
    "name",
    [
        *("v2-rest-json", "v2-rest-binary", "v2-grpc-raw", "plain-json"),
        *("tensorproto-json-typed", "tensorproto-binary-raw", "tensorproto-grpc-raw"),
    ],
)
def test_each_caller_gets_its_own_answer_and_is_counted(learning, name):
    client, session = CLIENTS[name](learning), open_session(MODEL)
    rows = np.random.default_rng(0).standard_normal((200, 2, 4), np.float32)
    teach(learning, lambda: client.infer("other", {"x": rows[0]}))

    def count():
        (found,) = learning.http.get("/v2/models/other/stats").json()["model_stats"]
        return np.array([found["inference_stats"]["success"]["count"], found["inference_count"]])

    before = count()
    assert_same(client.infer("other", {"x": rows[1]}), run_directly(session, {"x": rows[1]}))
    with ThreadPoolExecutor(8) as callers:
        answers = list(callers.map(lambda x: client.infer("other", {"x": x})["y"], rows))
    expected = [run_directly(session, {"x": x})["y"] for x in rows]
    np.testing.assert_allclose(answers, expected, rtol=1e-4, atol=1e-5)
    assert (count() - before).tolist() == [201, 402]


@pytest.mark.parametrize("dialect", ENVELOPES)
def test_odd_numbers_get_what_the_ordinary_way_gives(learning, ordinary, dialect):
    path, envelope = ENVELOPES[dialect]
    headers = {"content-type": "application/json", "x-ms-client-request-id": "mine", "origin": "o"}
    teach(learning, lambda: learning.http.post(path, content=envelope % ROW, headers=headers))
    for numbers in (
        *("[-0, -0, -0, -0]", "[1, 2, 3]", "[1, 2, 3, 4, 5]", "[[1, 2], [3, 4]]", "[1, 2, 3, [4]]"),
        *(
            "[1, 2, 3, null]",
            '[1, 2, 3, "4"]',
            "[1, 2, 3, true]",
            "[1, 2, 3, NaN]",
            "[1, 2, 3, 04]",
        ),
        *("[1, 2, 3, 1e39]", "[1, 2, 3, 1e999]", f"[1, 2, 3, {10**30}]", "[7.038531e-26, 0, 0, 0]"),
        *("[3e38, 3e38, 3e38, 3e38]", "", "1", "[]", f"{ROW}, {ROW}", f"{ROW}], [{ROW}", ROW),
    ):
        actual, expected = (
            each.http.post(path, content=envelope % numbers, headers=headers)
            for each in (learning, ordinary)
        )
        assert (actual.status_code, actual.text) == (expected.status_code, expected.text), numbers
        assert set(actual.headers) == set(expected.headers)


def test_classifier_rows_that_are_written_together_reach_their_own_callers(learning, ordinary):
    bodies = [b'{"instances":[[5,3,%d,1],[6,%d,4,2]]}' % (n, n) for n in range(1, 10)]
    path = "/v1/models/iris:predict"
    teach(learning, lambda: learning.http.post(path, content=bodies[0]))
    (worker,) = learning.workers()
    with contextlib.ExitStack() as held:
        connections = [held.enter_context(RawConnection(learning)) for _ in bodies]
        worker.suspend()  # So that they arrive in one turn of its loop.
        for connection, body in zip(connections, bodies, strict=True):
            connection.send(head(path, f"Content-Length: {len(body)}") + body)
        worker.resume()
        answers = [json.loads(connection.reply()[2]) for connection in connections]
    for answer, body in zip(answers, bodies, strict=True):
        expected = ordinary.http.post(path, content=body).json()["predictions"]
        for row, own in zip(answer["predictions"], expected, strict=True):
            assert row["species"] == own["species"]
            assert row["probabilities"] == pytest.approx(own["probabilities"], abs=1e-5)


def test_a_body_that_comes_after_its_head_takes_the_shortcut_too(learning):
    path, body = "/v1/models/other/versions/1:predict", b'{"instances":[[1,2,3,4]]}'
    with RawConnection(learning) as connection:

        def send():
            connection.send(head(path, f"Content-Length: {len(body)}"))
            learning.http.get("/ping")  # By its reply, the server has read the head.
            connection.send(body)
            assert connection.reply()[0] == 200

        teach(learning, send)


def test_a_model_whose_cost_depends_on_values_stays_in_threads(start_server, tmp_path):
    server = start_server(zoo.write(tmp_path, "filled"), "--log-level=verbose")
    for _ in range(300):
        assert server.http.post("/score", json={"inputs": [1]}).is_success
    assert shortcut_count(server) == 0


def test_a_list_that_the_dialect_ignores_is_not_taken_for_the_input(learning):
    def send(ignored):
        body = {"note": ignored, "instances": [[1, 2, 3, 4]], "decoy": True}
        return learning.http.post("/v1/models/m/versions/1:predict", json=body).json()

    teach(learning, lambda: send([[1, 2, 3, 4]]))
    assert send([[9, 9, 9, 9]]) == send([[1, 2, 3, 4]])


def test_keys_limits_and_reloads_hold_on_a_shortcut(start_server, tmp_path):
    flags = ("--api-key=k", "--max-request-bytes=500", "--poll-interval=0.1", "--log-level=verbose")
    server = start_server(zoo.save(zoo.matmul(4, fill=1), tmp_path / "m.onnx"), *flags)

    def send(key="k", spaces=0):
        body = f'{{"instances":[{" " * spaces}[1, 0, 0, 0]]}}'
        headers = {"authorization": f"Bearer {key}"}
        return server.http.post("/v1/models/m:predict", content=body, headers=headers)

    teach(server, send)
    assert shortcut_count(server) > 0
    assert [send(key="wrong").status_code, send(spaces=500).status_code] == [401, 413]
    assert send().json()["predictions"][0][0] == 1
    zoo.save(zoo.matmul(4, fill=2), tmp_path / "m.onnx")
    wait_until(lambda: send().json()["predictions"][0][0] == 2)
    assert {send().json()["predictions"][0][0] for _ in range(20)} == {2}
