"""Models that load at their first request, under a limit that holds three of them."""

import concurrent.futures
import contextlib
import os
import shutil

import grpc
import numpy as np
import pytest

from support import sequences, stubs, v2, zoo
from support.clients import CLIENTS
from support.folders import ADMIN, QUICK_POLL, WITH_ADMIN, index, model_bytes, put_model, write
from support.metrics import metric
from support.pipelines import answer, in_one_stream, put_chain, put_code, scaling
from support.server import Server, wait_until
from support.traffic import WIDTH, fill_of

pytestmark = pytest.mark.slow

CALLER = """
async def predict(inputs, models):
    return await models["triple"](inputs)
"""
DIVIDE = "g (int32[1] a, int32[1] b) => (int32[1] y) { y = Div(a, b) }"
LONE_NAMES = ("asked", "shared", "large", "updated", "broken", "written", "managed", "thronged")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for number in range(1, 9):
        put_model(folder / f"m{number}/1/model.onnx", number)
    for name in LONE_NAMES:
        put_model(folder / f"{name}/1/model.onnx", 1)
    put_model(folder / "parts/1/model.onnx", 1, external=True)
    put_model(folder / "kept/model.onnx", 1)
    write(folder / "kept/config.yaml", "pinned: true")
    put_model(folder / "apart/model.onnx", 5)
    write(folder / "apart/config.yaml", "placement: process")
    for version in (1, 2):
        put_model(folder / f"released/{version}/model.onnx", version)
    write(folder / "released/release.yaml", "version_labels: {canary: 2}\ntraffic: {1: 100}")
    write(folder / "corrupt.onnx", "no model")
    write(folder / "double.onnx", scaling(2))
    write(folder / "triple.onnx", scaling(3))
    put_chain(folder / "chain", "double", "triple")
    put_chain(folder / "outer", "chain", "double")
    put_chain(folder / "unlinked", "double", "corrupt")
    put_code(folder / "caller", CALLER)
    sequences.put_total(folder / "total")
    zoo.save(zoo.from_text(DIVIDE), folder / "divide.onnx")
    zoo.write(folder, "loop")
    return folder


@pytest.fixture(scope="module")
def served(models):
    flags = ("--load=on-demand", "--max-model-memory=700KiB", "--allow-python")
    with Server(models, *flags, QUICK_POLL, WITH_ADMIN) as running:
        yield running
        assert "Traceback" not in running.errors()


def loaded(server):
    return {name for (name, _), found in index(server).items() if found == ("READY", "")}


def crowd_out(server):
    """Calls more models than fit."""
    for number in range(1, 7):
        assert fill_of(server, f"m{number}") == number


def evict(server, name):
    wait_until(lambda: crowd_out(server) or index(server)[name, 1][1] != "")


def test_every_model_is_listed_and_ready_before_any_is_loaded(served):
    assert loaded(served) == {"kept"}
    assert {"m1", "asked", "chain"} < set(served.http.get("/v1/models").json()["models"])
    assert served.http.get("/v1/models/asked").json()["ready"] is True
    assert served.http.get("/v2/models/asked/ready").status_code == 200
    assert served.http.get("/v2/models/asked/versions/2/ready").status_code == 404
    assert served.http.get("/v2/models/asked/stats").json()["model_stats"][0]["name"] == "asked"
    assert index(served)["asked", 1] == ("READY", "standby")
    assert '"asked"' not in served.http.get("/metrics").text
    assert not served.model_processes()
    assert served.http.get("/v2/models/asked").json()["inputs"][0]["shape"] == [-1, WIDTH]
    assert "asked" in loaded(served)


def test_a_file_that_is_no_model_fails_before_any_request(served):
    assert served.http.get("/v2/models/corrupt/ready").status_code == 404
    assert metric(served.http, "onnxserve_model_state", model="corrupt", state="failed") == 1
    status, message = answer(served, "corrupt")
    assert (status, "not an ONNX model" in message) == (404, True)
    served.wait_for_log("cannot load model 'corrupt'")
    assert served.errors().count("cannot load model 'corrupt'") == 1


@pytest.mark.parametrize("client", CLIENTS)
def test_each_dialect_waits_for_a_load(served, client):
    evict(served, "m8")
    assert fill_of(served, "m8", client) == 8


def test_callers_share_one_load(served):
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda _: fill_of(served, "shared"), range(8))) == {1}
    assert in_one_stream(served, "double", range(20)) == [2 * each for each in range(20)]


@pytest.mark.parametrize("client", ["v2-rest-binary", "v2-grpc-raw"])
def test_a_large_request_waits_too(served, client):
    evict(served, "large")
    x = np.ones((2000, WIDTH), np.float32)
    assert (CLIENTS[client](served).infer("large", {"x": x})["y"] == WIDTH).all()


def test_the_least_recently_used_goes_and_its_counts_come_back_with_it(served):
    def count():
        return metric(served.http, "onnxserve_requests_total", model="m2")

    crowd_out(served)
    for number in (1, 2, 3):
        fill_of(served, f"m{number}")
    before = count()
    for number in (1, 4):
        fill_of(served, f"m{number}")
    wait_until(lambda: loaded(served) == {"kept", "m1", "m3", "m4"})
    assert 'model="m2"' not in served.http.get("/metrics").text
    wait_until(lambda: metric(served.http, "onnxserve_model_memory_bytes") <= 700 * 1024)
    assert metric(served.http, "onnxserve_model_evictions_total") > 0
    fill_of(served, "m2")
    assert count() == before + 1


def test_batching_begins_once_a_model_is_busy(served):
    def is_merged():
        return served.http.get("/v1/models/double/metadata").json()["batching"]["safe"]

    evict(served, "double")
    assert not is_merged()
    assert in_one_stream(served, "double", range(100)) == [2 * each for each in range(100)]
    wait_until(is_merged)


def test_a_model_in_use_stays(served):
    with served.calling("loop", zoo.ENDLESS):
        crowd_out(served)
        assert "loop" in loaded(served)
    evict(served, "loop")


def test_a_pin_follows_the_config(served, models):
    write(models / "m7/config.yaml", "pinned: true")
    wait_until(lambda: "m7" in loaded(served))
    crowd_out(served)
    assert "m7" in loaded(served)
    (models / "m7/config.yaml").unlink()
    evict(served, "m7")


def test_a_new_version_counts_whether_or_not_the_model_is_loaded(served, models):
    assert fill_of(served, "updated") == 1
    put_model(models / "updated/2/model.onnx", 2)
    wait_until(lambda: fill_of(served, "updated") == 2)
    wait_until(lambda: crowd_out(served) or "updated" not in loaded(served))
    put_model(models / "updated/3/model.onnx", 3)
    assert fill_of(served, "updated") == 3
    shutil.rmtree(models / "updated")
    wait_until(lambda: "updated" not in served.http.get("/v1/models").json()["models"])


def test_a_failed_update_leaves_the_old_version_serving_through_an_eviction(served, models):
    assert fill_of(served, "broken") == 1
    evict(served, "broken")
    write(models / "broken/1/model.onnx", "no model")
    for _ in range(2):
        assert fill_of(served, "broken") == 1
        assert "an update failed" in index(served)["broken", 1][1]
        wait_until(lambda: crowd_out(served) or '"broken"' not in served.http.get("/metrics").text)


def test_callers_wait_for_a_writer_within_their_deadline(served, models):
    content = model_bytes(2)
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, WIDTH], "data": [0] * WIDTH}
    body = {"inputs": [tensor], "parameters": {"timeout": 100_000}}
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        with (models / "written/1/model.onnx").open("wb", 0) as file:
            file.write(content[:100])
            patient = threads.submit(fill_of, served, "written")
            reply = served.http.post("/v2/models/written/infer", json=body)
            assert (reply.status_code, "still loading" in reply.text) == (504, True)
            file.write(content[100:])
        assert patient.result() == 2


def test_only_so_many_callers_wait_for_one_model(served, models):
    request = v2.grpc_request("thronged", {"x": np.ones((1, WIDTH), np.float32)})
    with contextlib.ExitStack() as stack:
        channels = [
            stack.enter_context(
                grpc.insecure_channel(served.grpc_address, [("grpc.use_local_subchannel_pool", 1)])
            )
            for _ in range(13)
        ]
        with (models / "thronged/1/model.onnx").open("wb", 0) as file:
            calls = [
                stubs.InferenceStub(each).ModelInfer.future(request, timeout=60)
                for each in channels
                for _ in range(80)
            ]
            wait_until(lambda: sum(call.done() for call in calls) == len(calls) - 1024)
            refusals = {(call.code(), call.details()) for call in calls if call.done()}
            file.write(model_bytes(2))
        assert sum(call.code() == grpc.StatusCode.OK for call in calls) == 1024
    message = "too many requests wait for model 'thronged' to load"
    assert refusals == {(grpc.StatusCode.UNAVAILABLE, message)}


def test_a_model_without_room_gets_a_503_until_there_is_some(tmp_path, start_server):
    put_model(tmp_path / "kept/model.onnx", 1)
    pin = write(tmp_path / "kept/config.yaml", "pinned: true")
    put_model(tmp_path / "large/model.onnx", 2, external=True)
    write(tmp_path / "large/config.yaml", "placement: worker")
    os.truncate(tmp_path / "large/weights.bin", 100 * 2**20)  # It counts, and is never read.
    limits = ("--max-model-memory=1MiB", "--max-worker-memory=200MiB")
    server = start_server(tmp_path, "--load=on-demand", *limits, QUICK_POLL)

    def call():
        return server.http.post("/v1/models/large:predict", json={"instances": [[1] * WIDTH]})

    reply = call()
    assert (reply.status_code, "leave no room for it" in reply.text) == (503, True)
    assert fill_of(server, "kept") == 1
    pin.unlink()
    wait_until(lambda: call().is_success)
    assert fill_of(server, "large") == 2


def test_a_limit_that_no_worker_could_reach_is_warned_of(tmp_path, start_server):
    limits = ("--max-model-memory=2GiB", "--max-worker-memory=1GiB")
    server = start_server(tmp_path, "--load=on-demand", *limits)
    server.wait_for_log("--max-model-memory is more than the workers may hold")


def test_half_of_an_update_is_not_loaded(served, models, tmp_path):
    put_model(tmp_path / "model.onnx", 2, external=True)
    shutil.copy(tmp_path / "weights.bin", models / "parts/1")
    status, message = answer(served, "parts")
    assert (status, "waiting for 'model.onnx'" in message) == (404, True)
    shutil.copy(tmp_path / "model.onnx", models / "parts/1")
    wait_until(lambda: index(served)["parts", 1][0] == "READY")
    wait_until(lambda: served.http.get("/v2/models/parts/ready").is_success)  # In the worker too.
    assert fill_of(served, "parts") == 2


def test_an_ensemble_brings_its_members_and_goes_before_them(served):
    assert answer(served, "outer") == 12
    assert {"outer", "chain", "double", "triple"} <= loaded(served)
    wait_until(lambda: crowd_out(served) or not {"outer", "chain", "double"} & loaded(served))
    assert answer(served, "chain") == 6
    status, message = answer(served, "unlinked")
    assert (status, "'corrupt'" in message, "not an ONNX model" in message) == (404, True, True)


def test_python_code_waits_for_the_model_that_it_calls(served):
    evict(served, "triple")
    assert answer(served, "caller") == 3
    evict(served, "caller")
    wait_until(lambda: not served.model_processes())


def test_a_model_process_starts_and_ends_with_its_model(served):
    assert fill_of(served, "apart") == 5
    assert metric(served.http, "onnxserve_model_memory_bytes") > 10 * 2**20
    evict(served, "apart")
    wait_until(lambda: not served.model_processes())


def test_an_open_sequence_keeps_its_model(served):
    assert sequences.step(served, "total", {"x": [[2]]}, 1, start=True) == [[2]]
    crowd_out(served)
    assert "total" in loaded(served)
    assert sequences.step(served, "total", {"x": [[3]]}, 1, end=True) == [[5]]
    evict(served, "total")


def test_so_does_one_whose_process_is_too_slow_to_report_it(served):
    wait_until(lambda: not served.model_processes())
    assert sequences.step(served, "total", {"x": [[2]]}, 2, start=True) == [[2]]
    (process,) = served.model_processes()
    process.suspend()
    try:
        assert fill_of(served, "m1") == 1
        served.http.get("/metrics")  # It waits as long for the process as the eviction does.
        assert "total" in loaded(served)
    finally:
        process.resume()
    assert sequences.step(served, "total", {"x": [[3]]}, 2, end=True) == [[5]]
    evict(served, "total")


def test_a_release_holds_from_the_first_request(served):
    assert fill_of(served, "released") == 1
    evict(served, "released")
    reply = served.http.post(
        "/v1/models/released/labels/canary:predict", json={"instances": [[0] * WIDTH]}
    )
    assert reply.headers["x-model-version"] == "2"


def test_management_reaches_a_model_on_standby(served):
    def post(action):
        return served.http.post(f"/v2/repository/models/managed/{action}", headers=ADMIN)

    assert post("unload").is_success
    assert answer(served, "managed") == (404, "model 'managed' is not loaded")
    assert post("load").is_success
    assert "managed" in loaded(served)
    evict(served, "managed")
    for name in ("managed", "uploaded"):
        path = f"/v1/models/{name}/versions/2"
        assert (
            served.http.put(path, content=model_bytes(2), headers=ADMIN).json()["state"] == "READY"
        )
        assert fill_of(served, name) == 2


def test_a_crash_is_laid_to_its_model_and_outlasts_its_eviction(served):
    def divide(a, b):
        return served.http.post("/v1/models/divide:predict", json={"inputs": {"a": [a], "b": [b]}})

    with pytest.raises(Exception, match=r"disconnected|reset"):
        divide(-(2**31), -1)
    wait_until(lambda: served.http.get("/v2/health/ready").is_success)
    assert loaded(served) == {"kept"}
    assert divide(6, 3).json()["outputs"] == [2]
    assert metric(served.http, "onnxserve_model_placement", model="divide", cause="crashed") == 1
