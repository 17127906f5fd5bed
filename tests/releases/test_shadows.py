"""A shadow gets the requests too, is compared, and cannot be noticed by callers."""

import os

import numpy as np
import pytest

from support import v2, zoo
from support.clients import CLIENTS
from support.colour_models import MEANS
from support.folders import put_model, write
from support.metrics import metric
from support.pictures import encoded, noise, send_tensor
from support.pipelines import in_one_stream, post, put_chain, put_config, scaling
from support.releases import add_model, answering, compared, load, put_release, status_of
from support.server import run_cli, wait_until
from support.stubs import InferenceStub
from support.text_models import put_text_model
from support.traffic import WIDTH, fill_of, flawless_traffic

pytestmark = pytest.mark.slow

COUNTER = zoo.from_text(
    "g (float[n, 1] x, float[n, 1] s) => (float[n, 1] y, float[n, 1] t) "
    "{ t = Add(x, s)\n y = Identity(t) }"
)
CODE = "def predict(inputs, models):\n    return {'y': inputs['x'] * %d}\n"


def test_it_is_compared_in_every_dialect_and_then_promoted(releasing, repository):
    add_model(releasing, repository / "shaded", (1, 3), "shadow: 3")

    def send():
        assert {fill_of(releasing, "shaded", client) for client in CLIENTS} == {1}

    found = compared(releasing, "shaded", send, count=2 * len(CLIENTS))
    assert (found["same"], found["errors"]) == (0, {})
    assert (found["mean_difference"], found["largest_difference"]) == (2, 2)
    assert found["differing_outputs"] == {"y": found["different"]}
    own = {"model": "shaded", "version": "3"}
    assert metric(releasing.http, "onnxserve_shadow_requests_total", outcome="different", **own)
    assert metric(releasing.http, "onnxserve_shadow_difference_bucket", le="1", **own) == 0
    assert metric(releasing.http, "onnxserve_shadow_run_duration_seconds_sum", side="shadow", **own)
    assert metric(releasing.http, "onnxserve_requests_total", **own) is None
    assert any(each.nice() > os.nice(0) for each in releasing.model_processes())
    with flawless_traffic(releasing, 1, 3, model="shaded") as traffic:
        assert put_release(releasing, "shaded", traffic={"3": 100}).status_code == 200
        traffic.wait_for(3)
    assert releasing.http.get("/v1/models/shaded/metadata").json()["placement"]["kind"] == "worker"


def test_its_errors_crashes_and_stalls_reach_no_caller(releasing, repository):
    add_model(releasing, repository / "odd", (1,), "traffic: {1: 100}")
    zoo.save(zoo.matmul(3, 1), repository / "odd/2/model.onnx")
    others = releasing.model_processes()
    assert put_release(releasing, "odd", traffic={"1": 100}, shadow=2).status_code == 200
    assert compared(releasing, "odd", lambda: answering(releasing, "odd"))["errors"].keys() == {
        "invalid"
    }

    put_model(repository / "odd/3/model.onnx", 1)
    others = releasing.model_processes()
    assert put_release(releasing, "odd", traffic={"1": 100}, shadow=3).status_code == 200
    found = compared(releasing, "odd", lambda: answering(releasing, "odd"))
    assert (found["different"], found["largest_difference"]) == (0, 0)
    (process,) = set(releasing.model_processes()) - set(others)
    process.suspend()
    try:
        request = v2.grpc_request("odd", {"x": np.ones((1, WIDTH), np.float32)})
        calls = [InferenceStub(releasing.channel).ModelInfer.future(request) for _ in range(400)]
        assert {call.result().model_version for call in calls} == {"1"}
        assert status_of(releasing, "odd")["shadow"][0]["dropped"] >= 400 - 256
    finally:
        process.kill()
    assert answering(releasing, "odd") == 1
    assert releasing.http.get("/v1/models/odd/metadata").json()["placement"]["kind"] == "worker"
    put_release(releasing, "odd", traffic={"1": 100})


def test_a_tasks_replies_are_compared(releasing, repository):
    for version in (1, 2):
        folder = put_text_model(repository / f".texts/{version}")
        (folder / "onnx/model.onnx").rename(folder / "model.onnx")
    write(repository / ".texts/release.yaml", "shadow: 2")
    write(repository / ".texts/2/config.yaml", "placement: worker\ntext: {pooling: max}")
    (repository / ".texts").rename(repository / "texts")
    assert load(releasing, "texts").status_code == 200
    body = {"model": "texts", "input": ["a b c", "d"], "encoding_format": "base64"}
    found = compared(releasing, "texts", lambda: releasing.http.post("/v1/embeddings", json=body))
    assert (found["same"], found["errors"]) == (0, {})
    assert found["largest_difference"] > 0


def test_a_large_request_is_compared(releasing, repository):
    for version in (1, 2):
        put_model(repository / f".large/{version}/model.onnx", version)
    write(repository / ".large/config.yaml", "placement: worker")
    write(repository / ".large/release.yaml", "shadow: 2")
    (repository / ".large").rename(repository / "large")
    assert load(releasing, "large").status_code == 200
    client, inputs = CLIENTS["v2-rest-json"](releasing), {"x": np.ones((1000, WIDTH), np.float32)}
    found = compared(releasing, "large", lambda: client.infer("large", inputs), count=1)
    assert (found["errors"], found["largest_difference"]) == ({}, WIDTH)
    shown = run_cli("release", releasing.url, "large").stdout
    assert "shadow 2 against version 1" in shown and "100.0%, in y" in shown


def test_python_code_is_a_shadow_only_when_asked(releasing, repository):
    config = "inputs: {x: 'float32[n]'}\noutputs: {y: 'float32[n]'}\n"
    for version in (1, 2):
        write(repository / f".code/{version}/model.py", CODE % version)
    write(repository / ".code/config.yaml", config)
    write(repository / ".code/release.yaml", "traffic: {1: 100}")
    write(repository / ".code/2/config.yaml", "allow_shadow: true")
    (repository / ".code").rename(repository / "code")
    assert load(releasing, "code").status_code == 200
    assert "`allow_shadow: true`" in put_release(releasing, "code", shadow=1).text
    assert put_release(releasing, "code", shadow=2).status_code == 200

    def send():
        reply = releasing.http.post("/v1/models/code:predict", json={"instances": [5]})
        assert reply.json() == {"predictions": [5]}

    assert compared(releasing, "code", send)["largest_difference"] == 5


def test_sequences_stay_on_their_version_and_a_shadow_has_its_own(releasing, repository):
    for version in (1, 2):
        zoo.save(COUNTER, repository / f".sums/{version}/model.onnx")
    write(repository / ".sums/config.yaml", "state: {s: t}\nallow_shadow: true")
    write(repository / ".sums/release.yaml", "shadow: 2\nversion_labels: {stable: 1}")
    (repository / ".sums").rename(repository / "sums")
    assert load(releasing, "sums").status_code == 200

    def step(sequence, number, model="sums"):
        headers = {"x-sequence-id": sequence, "x-sequence-start": str(number == 1)}
        reply = releasing.http.post(
            f"/v1/models/{model}:predict", json={"instances": [[1]]}, headers=headers
        )
        assert reply.json() == {"predictions": [[number]]}
        return reply.headers["x-model-version"]

    found = compared(releasing, "sums", lambda: [step("a", n) for n in (1, 2, 3)], count=6)
    assert (found["different"], found["errors"]) == (0, {})
    assert step("b", 1, "sums/labels/stable") == "1"
    moved = put_release(releasing, "sums", traffic={"1": 50, "2": 50}, version_labels={"stable": 2})
    assert moved.status_code == 200
    assert {step("a", 4), step("b", 2, "sums/labels/stable")} == {"1"}
    versions = [{step(f"c{each}", n) for n in (1, 2, 3)} for each in range(24)]
    assert set(map(frozenset, versions)) == {frozenset("1"), frozenset("2")}
    wait_until(lambda: not status_of(releasing, "sums")["shadow"])


def test_an_ensemble_is_a_shadow_and_then_shares_the_traffic(releasing, repository):
    write(repository / "twice/model.onnx", scaling(2))
    assert load(releasing, "twice").status_code == 200
    put_chain(repository / ".piped/1", "twice")
    put_chain(repository / ".piped/2", "twice", "twice", allow_shadow=True)
    write(repository / ".piped/release.yaml", "shadow: 2")
    (repository / ".piped").rename(repository / "piped")
    assert load(releasing, "piped").status_code == 200

    def send():
        assert in_one_stream(releasing, "piped", [1, 2, 3]) == [2, 4, 6]

    found = compared(releasing, "piped", send, count=9)
    assert (found["same"], found["errors"], found["largest_difference"]) == (0, {}, 6)
    assert put_release(releasing, "piped", traffic={"1": 50, "2": 50}).status_code == 200
    replies = [post(releasing, "piped", [[1, 0, 0]]) for _ in range(40)]
    answers = {(each.headers["x-model-version"], each.json()["outputs"][0][0]) for each in replies}
    assert answers == {("1", 2), ("2", 4)}
    assert set(in_one_stream(releasing, "piped", [1] * 40)) == {2, 4}


@pytest.mark.parametrize(("route", "side"), [("task", 16), ("task", 400), ("tensor", 400)])
def test_pictures_are_compared(releasing, repository, route, side):
    name = f"{route}-{side}"
    for version in (1, 2):
        zoo.save(MEANS, repository / f".{name}/{version}/model.onnx")
    config = {"task": "image-classification", "labels": ["r", "g", "b"], "placement": "worker"}
    put_config(repository / f".{name}", **config, image={"scale": 0.004})
    put_config(repository / f".{name}/2", image={"scale": 0.4})
    write(repository / f".{name}/release.yaml", "shadow: 2")
    (repository / f".{name}").rename(repository / name)
    assert load(releasing, name).status_code == 200
    picture = encoded(noise(side, side))

    def send():
        if route == "tensor":
            assert send_tensor(releasing, "v2-grpc-raw", name, [picture]).max() < 1
        else:
            headers = {"content-type": "image/png"}
            reply = releasing.http.post(f"/models/{name}", content=picture, headers=headers)
            assert (reply.status_code, reply.headers["x-model-version"]) == (200, "1")

    found = compared(releasing, name, send, count=2)
    assert (found["same"], found["errors"]) == (0, {})
    assert found["largest_difference"] > 0


def test_an_ensemble_as_shadow_keeps_out_of_its_members_backlog(releasing, repository):
    write(repository / "loop.yaml", "placement: worker\npool: {concurrency: 1}")
    zoo.write(repository, "loop")
    quick = "g (int64[1] steps) => (float[1] total) { total = Cast<to = 1>(steps) }"
    zoo.save(zoo.from_text(quick), repository / ".queued/1/model.onnx")
    put_config(
        repository / ".queued/2",
        inputs={"steps": "int64[1]"},
        outputs={"total": "float32[1]"},
        ensemble=[{"model": "loop", "inputs": {"steps": "steps"}, "outputs": {"total": "total"}}],
        allow_shadow=True,
    )
    write(repository / ".queued/release.yaml", "shadow: 2")
    (repository / ".queued").rename(repository / "queued")
    assert [load(releasing, each).status_code for each in ("loop", "queued")] == [200, 200]
    infer = InferenceStub(releasing.channel).ModelInfer
    request = v2.grpc_request("queued", {"steps": np.array([3])})

    def depth():
        return metric(releasing.http, "onnxserve_queue_depth", model="loop")

    def has_dropped():
        assert all(call.result() for call in [infer.future(request) for _ in range(64)])
        return any(each["dropped"] for each in status_of(releasing, "queued")["shadow"])

    with releasing.calling("loop", zoo.ENDLESS):
        waiting = infer.future(v2.grpc_request("loop", {"steps": np.array([1])}))
        wait_until(lambda: depth() == 1)
        wait_until(has_dropped)
        assert depth() == 1
    assert waiting.result().model_name == "loop"
    assert compared(releasing, "queued", lambda: None)["different"] == 0
