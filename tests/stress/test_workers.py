"""Several workers, and what happens when one crashes, sticks or runs away."""

import signal

import numpy as np
import pytest
from onnx import numpy_helper

from onnxserve.supervisor.resources import cpu_budget
from support import zoo
from support.clients import CLIENTS
from support.folders import QUICK_POLL, index, put_model, reason, write
from support.metrics import metric
from support.reference import assert_same, run_directly
from support.refusals import Refused, refused
from support.server import is_gone, wait_until
from support.traffic import Traffic, fill_of

pytestmark = pytest.mark.slow

DIVIDE = zoo.from_text("g (int32[1] a, int32[1] b) => (int32[1] y) { y = Div(a, b) }")
FATAL = {"a": np.int32([-(2**31)]), "b": np.int32([-1])}
# A healthy worker must beat it, also on a machine that stands still for two seconds.
STUCK_TIMEOUT = "--stuck-timeout=3"


def test_workers_share_the_cpu_budget_and_their_statistics_add_up(start_server, tmp_path):
    server = start_server(zoo.save(zoo.matmul(512), tmp_path / "m.onnx"), "--workers=auto")
    assert len(server.workers()) == cpu_budget()
    assert server.http.get("/v1/models/m/metadata").json()["session"]["intra_op_num_threads"] == 1
    body = {"instances": [[0] * 512]}
    served = 0
    for worker in server.workers():
        with server.only_running(worker):
            assert set(server.on_fresh_connections("/score", json=body)) == {200}
        served += 16
    (found,) = server.http.get("/v2/models/stats").json()["model_stats"]
    assert found["inference_count"] == served
    server.replace_worker()
    labels = {"model": "m", "version": "1", "dialect": "plain_json", "outcome": "success"}
    assert metric(server.http, "onnxserve_requests_total", **labels) == served


def test_workers_map_one_prepacked_copy_of_the_weights(start_server, tmp_path):
    model, inputs = zoo.matmul(1024), {"x": np.ones((2, 1024), np.float32)}
    server = start_server(zoo.save(model, tmp_path / "m.onnx"), "--workers=2")
    assert server.http.get("/v1/models/m/metadata").json()["session"]["prepacked"]
    (weights,) = server.cache.glob("*/.prepacked-*/weights.bin")
    assert all(str(weights) in [m.path for m in each.memory_maps()] for each in server.workers())
    assert_same(CLIENTS["v2-grpc-raw"](server).infer("m", inputs), run_directly(model, inputs))


@pytest.mark.grpc
def test_sigkill_under_load_costs_only_that_workers_calls(start_server, tmp_path):
    server = start_server(put_model(tmp_path / "m.onnx", 1), "--workers=2")
    with Traffic(server) as traffic:
        traffic.wait_for(1)
        server.replace_worker()
        traffic.wait_for(1)
    assert set(traffic.answers) == {1}
    # Each of the three callers had one call in flight, and may have had one more dead connection.
    assert len(traffic.failures) <= 6
    assert not any(isinstance(each, Refused) and each.status != 503 for each in traffic.failures)


@pytest.mark.grpc
def test_a_request_that_crashes_the_runtime(start_server, tmp_path):
    models = [zoo.save(DIVIDE, tmp_path / "divide.onnx"), zoo.write(tmp_path, "loop")]
    server = start_server(*models, put_model(tmp_path / "m.onnx", 1))
    with server.calling("loop", zoo.ENDLESS) as bystander:
        with refused(503):
            CLIENTS["v2-grpc-raw"](server).infer("divide", FATAL)
        assert bystander.exception(timeout=60)
    # The connection waits for the new worker, which has its models before it answers.
    assert fill_of(server) == 1
    server.wait_for_log("(SIGFPE); models running: 'divide', 'loop'")
    labels = {"cause": "SIGFPE", "model": "divide"}
    assert metric(server.http, "onnxserve_interrupted_models_total", **labels) == 1
    assert metric(server.http, "onnxserve_worker_restarts_total", cause="SIGFPE") == 1


@pytest.mark.parametrize("stage", ["loading it", "its warm-up"])
def test_a_model_that_crashes_while_loading_is_marked_failed(start_server, tmp_path, stage):
    def add_fatal_model(name):
        model = (
            zoo.from_text("g () => (int32[1] y) { y = Div(a, b) }")
            if stage == "loading it"
            else DIVIDE
        )
        if model is DIVIDE:
            write(tmp_path / f"{name}.yaml", f"samples: [{{a: [{-(2**31)}], b: [-1]}}]")
        else:  # Constant folding does the division.
            model.graph.initializer.extend(numpy_helper.from_array(FATAL[n], n) for n in "ab")
        zoo.save(model, tmp_path / f"{name}.onnx")

    put_model(tmp_path / "m.onnx", 1)
    add_fatal_model("at_start")
    server = start_server(tmp_path, QUICK_POLL)
    assert index(server)["at_start", 1] == ("UNAVAILABLE", f"{stage} ended the worker (SIGFPE)")
    add_fatal_model("later")
    server.wait_for_log("cannot load model 'later'")
    assert "SIGFPE" in reason(server, "later")
    assert fill_of(server) == 1


def test_a_signal_from_outside_is_not_laid_at_a_loading_models_door(start_server, tmp_path):
    write(tmp_path / "loop.yaml", f"samples: [{{steps: [{2**62}]}}]")
    server = start_server("--demo", tmp_path, QUICK_POLL)
    zoo.write(tmp_path, "loop")
    wait_until(lambda: index(server).get(("loop", 1), [""])[0] == "LOADING")
    server.wait_until_busy()
    server.workers()[0].send_signal(signal.SIGQUIT)
    server.wait_for_log("SIGQUIT")
    assert server.on_fresh_connections("/v2/models/loop/ready")[0] == 503


def test_a_worker_whose_loop_stands_still_is_replaced(start_server, tmp_path):
    server = start_server(put_model(tmp_path / "m.onnx", 1), STUCK_TIMEOUT)
    server.workers()[0].send_signal(signal.SIGSTOP)
    assert fill_of(server) == 1
    server.wait_for_log("stuck event loop")


def test_a_run_that_cannot_be_stopped_gets_its_worker_replaced(start_server, tmp_path):
    write(tmp_path / "pool.yaml", "warmup: false")
    models = [zoo.save(zoo.UNSTOPPABLE, tmp_path / "pool.onnx"), put_model(tmp_path / "m.onnx", 1)]
    server = start_server(*models, "--request-timeout=3", STUCK_TIMEOUT)
    (worker,) = server.workers()
    with Traffic(server) as traffic:
        with refused(504):
            CLIENTS["v2-grpc-raw"](server).infer("pool", {"shape": np.array([1, 1, 1500, 1500])})
        wait_until(lambda: not worker.is_running())
        traffic.wait_for(1)
    assert (traffic.failures_apart_from_closing(), set(traffic.answers)) == ([], {1})
    server.wait_for_log("a run of model 'pool' cannot be stopped")


def test_a_worker_whose_memory_runs_away_is_replaced(start_server, tmp_path):
    server = start_server(
        zoo.save(zoo.REPEAT, tmp_path / "repeat.onnx"), "--max-worker-memory=400MB"
    )
    with refused(503):
        # The cap on runs does not see the characters of strings.
        inputs = {"x": np.array(["x" * 10**6], object), "n": np.array([1000])}
        CLIENTS["v2-grpc-raw"](server).infer("repeat", inputs)
    assert server.http.post("/score", json={"inputs": {"x": ["a"], "n": [2]}}).json() == {
        "outputs": ["a", "a"]
    }
    server.wait_for_log("(memory limit); models running: 'repeat'")


def test_killing_the_supervisor_leaves_no_orphan(start_server):
    server = start_server("--demo", "--workers=2")
    workers = server.workers()
    workers[0].send_signal(signal.SIGSTOP)
    server.process.kill()
    wait_until(lambda: all(map(is_gone, workers)))
