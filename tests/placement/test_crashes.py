"""A model in a process of its own: what a crash costs, and who is blamed for it."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from support import stubs, v2, zoo
from support.clients import CLIENTS
from support.folders import ADMIN, QUICK_POLL, WITH_ADMIN, index, put_model, write
from support.metrics import metric
from support.refusals import Refused, checked, refused
from support.server import Server, is_gone, wait_until
from support.traffic import fill_of, flawless_traffic

pytestmark = pytest.mark.slow

# With 32 bits, the runtime divides longer vectors in a way that does not crash.
DIVIDE = zoo.from_text("g (int64[n] a, int64[n] b) => (int64[n] y) { y = Div(a, b) }")
FATAL = {"a": np.int64([-(2**63)]), "b": np.int64([-1])}

RESTARTS = "onnxserve_model_process_restarts_total"


def halves(number):
    return {"a": np.int64([2 * number]), "b": np.int64([2])}


def placement(server, model):
    return server.http.get(f"/v1/models/{model}/metadata").json().get("placement", {})


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    models = tmp_path_factory.mktemp("apart")
    put_model(models / "m.onnx", 1)
    with Server(models, QUICK_POLL, WITH_ADMIN, "--max-worker-memory=400MB") as server:
        server.models = models
        yield server
        assert "worker" not in server.errors()


@pytest.fixture
def apart(bare):
    """Adds a model in its own process, beside a healthy one whose worker must live on."""
    names, workers = [], bare.workers()

    def add(name, model, config=""):
        write(bare.models / f"{name}.yaml", f"placement: process\n{config}")
        zoo.save(model, bare.models / f"{name}.onnx")
        checked(bare.http.post(f"/v2/repository/models/{name}/load", headers=ADMIN))
        names.append(name)
        return bare

    yield add
    assert (fill_of(bare), bare.workers()) == (1, workers)
    for name in names:
        (bare.models / f"{name}.onnx").unlink()
    wait_until(lambda: not bare.model_processes())


def test_a_crash_fails_only_the_call_that_caused_it(apart):
    server = apart("divide", DIVIDE)
    for name in ("v2-grpc-raw", "plain-json"):
        client = CLIENTS[name](server)
        with flawless_traffic(server, 1), refused(500, "the model's process ended (SIGFPE)"):
            client.infer("divide", FATAL)
        assert server.http.get("/v2/models/divide/ready").is_success
        assert client.infer("divide", halves(3))["y"].tolist() == [3]
    assert metric(server.http, RESTARTS, cause="SIGFPE", model="divide") == 2
    labels = {"model": "divide", "version": "1", "placement": "process", "cause": "config"}
    assert metric(server.http, "onnxserve_model_placement", **labels) == 1
    assert placement(server, "divide") == {"kind": "process", "reason": "its config says so"}


def test_the_innocent_members_of_a_merged_run_get_their_answers(apart):
    config = "batching: {mode: on, max_rows: 9, max_delay_ms: 10000}\npool: {concurrency: 1}"
    server = apart("merged", DIVIDE, config)
    infer = stubs.InferenceStub(server.channel).ModelInfer
    requests = [FATAL if number == 4 else halves(number) for number in range(9)]
    calls = [infer.future(v2.grpc_request("merged", each), timeout=60) for each in requests]
    assert "process ended (SIGFPE)" in calls.pop(4).exception().details()
    answers = [np.frombuffer(call.result().raw_output_contents[0], np.int64) for call in calls]
    assert np.concatenate(answers).tolist() == [0, 1, 2, 3, 5, 6, 7, 8]
    # Once merged, and once alone.
    assert metric(server.http, RESTARTS, cause="SIGFPE", model="merged") == 2


def test_a_caller_who_keeps_crashing_it_does_not_starve_the_others(apart):
    slow_divide = zoo.from_text("""g (int64[1] steps, int64[1] b) => (int64[1] y) {
        go = Constant<value = bool {1}>()
        one = Constant<value = int64[1] {1}>()
        total = Loop<body = step (int64 i, bool c, int64[1] t) => (bool c2, int64[1] t2) {
            c2 = Identity(c)
            t2 = Add(t, one)
        }>(steps, go, steps)
        y = Div(total, b)
    }""")
    server = apart("besieged", slow_divide, "warmup: false\npool: {concurrency: 2}")
    (process,), infer = server.model_processes(), stubs.InferenceStub(server.channel).ModelInfer
    fatal = v2.grpc_request("besieged", {"steps": FATAL["a"], "b": FATAL["b"]})
    slow = v2.grpc_request("besieged", {"steps": np.int64([20_000]), "b": np.int64([2])})
    process.suspend()
    innocent, first = infer.future(slow), infer.future(fatal)
    infer(v2.grpc_request("m", {"x": np.ones((1, 64), np.float32)}))  # Those two came before it.
    process.resume()
    assert "(SIGFPE)" in first.exception().details()
    assert "(SIGFPE)" in infer.future(fatal).exception().details()
    assert innocent.done()
    assert np.frombuffer(innocent.result().raw_output_contents[0], np.int64).tolist() == [20_000]


def test_a_kill_fails_what_runs_and_not_what_waits(apart):
    server = apart("loop", zoo.MODELS["loop"], "pool: {concurrency: 1}")
    (process,), client = server.model_processes(), CLIENTS["v2-rest-json"](server)
    with ThreadPoolExecutor() as callers:
        idle_s = sum(process.cpu_times()[:2])
        running = callers.submit(client.infer, "loop", zoo.ENDLESS)
        wait_until(lambda: sum(process.cpu_times()[:2]) > idle_s + 0.2)
        waiting = callers.submit(client.infer, "loop", {"steps": np.array([7])})
        wait_until(lambda: metric(server.http, "onnxserve_queue_depth", model="loop") == 1)
        process.kill()
        with refused(500, "the model's process ended (SIGKILL)"):
            running.result()
        assert waiting.result()["total"].tolist() == [7]


def test_deadlines_and_cancellation_reach_the_run(apart):
    server = apart("endless", zoo.MODELS["loop"], "pool: {concurrency: 1}")
    (process,), infer = server.model_processes(), stubs.InferenceStub(server.channel).ModelInfer
    request, quick = v2.grpc_request("endless", zoo.ENDLESS), {"steps": np.array([7])}
    with refused(504):
        infer(request, timeout=0.3)
    idle_s = sum(process.cpu_times()[:2])
    call = infer.future(request)
    wait_until(lambda: sum(process.cpu_times()[:2]) > idle_s + 0.2)
    call.cancel()
    assert CLIENTS["plain-json"](server).infer("endless", quick)["total"].tolist() == [7]
    process.suspend()  # The worker keeps the deadline of a process that stands still.
    body = {"inputs": [{"name": "steps", "datatype": "INT64", "shape": [1], "data": [7]}]}
    reply = server.http.post(
        "/v2/models/endless/infer", json=body | {"parameters": {"timeout": 200_000}}
    )
    process.resume()
    assert reply.status_code == 504
    assert server.model_processes() == [process]


def test_memory_that_runs_away_ends_only_that_process(apart):
    client = CLIENTS["v2-grpc-raw"](apart("repeat", zoo.REPEAT))
    with refused(500, "the model's process ended (memory limit)"):
        client.infer("repeat", {"x": np.array(["x" * 10**6], object), "n": np.array([1000])})
    inputs = {"x": np.array(["a"], object), "n": np.array([2])}
    assert client.infer("repeat", inputs)["y"].tolist() == ["a", "a"]


def test_a_run_that_cannot_be_stopped_ends_only_that_process(start_server, tmp_path):
    write(tmp_path / "pool.yaml", "placement: process\nwarmup: false")
    zoo.save(zoo.UNSTOPPABLE, tmp_path / "pool.onnx")
    put_model(tmp_path / "m.onnx", 1)
    # Heartbeats, and the run's start, must beat these times though a process stands still for 2 s.
    server = start_server(tmp_path, "--stuck-timeout=3")
    (process,), workers = server.model_processes(), server.workers()
    client, small = CLIENTS["v2-grpc-raw"](server), {"shape": np.array([1, 1, 300, 300])}
    client.infer("pool", small)  # The connection and the link are there before the time runs.
    infer = stubs.InferenceStub(server.channel).ModelInfer
    with refused(504):
        infer(v2.grpc_request("pool", {"shape": np.array([1, 1, 1500, 1500])}), timeout=3)
    wait_until(lambda: is_gone(process))
    assert CLIENTS["v2-rest-json"](server).infer("pool", small)["y"].item() == pytest.approx(300)
    assert (fill_of(server), server.workers()) == (1, workers)
    assert "worker" not in server.errors()


def test_an_update_fails_no_call_and_leaves_no_process_behind(apart):
    server = apart("updated", zoo.matmul(64, 2))
    (old,) = server.model_processes()
    with flawless_traffic(server, 2, 3, model="updated") as traffic:
        put_model(server.models / "updated.onnx", 3)
        traffic.wait_for(3)
        wait_until(lambda: is_gone(old))


def test_large_tensors_cross_in_memory_that_is_counted_and_given_back(apart):
    server = apart("image", zoo.MODELS["image"])

    def shared_bytes():
        return metric(server.http, "onnxserve_shared_tensor_bytes")

    x = np.random.default_rng(0).random((1, 3, 1000, 1000), np.float32)

    def is_seen_in_use():
        assert np.array_equal(CLIENTS["v2-grpc-raw"](server).infer("image", {"x": x})["y"], -x)
        return shared_bytes() >= x.nbytes

    wait_until(is_seen_in_use)
    wait_until(lambda: shared_bytes() < 2**20, pause_s=0.1)
    (process,) = server.model_processes()
    assert not [each for each in process.memory_maps() if each.path.startswith("/dev/shm")]


def test_shared_memory_that_cannot_be_made_is_logged_and_tried_again(apart, bare):
    supervisor = psutil.Process(bare.process.pid)
    limits = supervisor.rlimit(psutil.RLIMIT_FSIZE)
    supervisor.rlimit(psutil.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        apart("unlinked", DIVIDE)
        line = "cannot share memory with model 'unlinked', so its requests wait: File too large"
        bare.wait_for_log(line)
    finally:
        supervisor.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert CLIENTS["plain-json"](bare).infer("unlinked", halves(3))["y"].tolist() == [3]
    assert bare.errors().count(line) == 1


@pytest.mark.grpc
def test_a_model_that_crashes_a_worker_moves_and_no_other_is_blamed(start_server, tmp_path):
    zoo.save(DIVIDE, tmp_path / "divide.onnx")
    zoo.write(tmp_path, "loop")
    put_model(tmp_path / "m.onnx", 1)
    server = start_server(tmp_path, QUICK_POLL)
    assert placement(server, "divide")["kind"] == "worker"
    client = CLIENTS["v2-grpc-raw"](server)
    with server.calling("loop", zoo.ENDLESS):
        write(tmp_path / "slow.yaml", "samples: [{steps: [1000000]}]")
        zoo.save(zoo.MODELS["loop"], tmp_path / "slow.onnx")
        wait_until(lambda: server.http.get("/v2/models/slow/ready").status_code != 404)
        with refused(503):
            client.infer("divide", FATAL)
    assert set(server.on_fresh_connections("/v2/models/m/ready")) == {200}
    body = {"inputs": {"a": [6], "b": [2]}}
    assert set(server.on_fresh_connections("/v1/models/divide:predict", json=body)) == {200}
    moved = {"kind": "process", "reason": "it has ended a process (SIGFPE)"}
    assert placement(server, "divide") == moved
    wait_until(lambda: placement(server, "slow"))
    assert [placement(server, name)["kind"] for name in ("loop", "slow")] == ["worker"] * 2

    def is_refused_by_its_process():
        try:
            client.infer("divide", FATAL)
        except Refused as refusal:  # The channel may still be reconnecting.
            return refusal.status == 500

    wait_until(is_refused_by_its_process)
    with flawless_traffic(server, 1):
        assert is_refused_by_its_process()


def test_an_update_that_was_loading_at_the_crash_moves_too(start_server, tmp_path):
    zoo.save(DIVIDE, tmp_path / "divide/1/model.onnx")
    server = start_server(tmp_path, QUICK_POLL, "--workers=2")
    held, crashing = server.workers()
    held.suspend()  # The update stays staged until this one has loaded it too.
    try:
        zoo.save(DIVIDE, tmp_path / "divide/2/model.onnx")
        wait_until(lambda: index(server).get(("divide", 2), [""])[0] == "LOADING")
        with refused(503):
            CLIENTS["v2-grpc-raw"](server).infer("divide", FATAL)
        wait_until(lambda: is_gone(crashing))
    finally:
        held.resume()
    server.wait_for_log("version 2 is ready")
    wait_until(lambda: placement(server, "divide/versions/2"))
    assert placement(server, "divide/versions/2")["kind"] == "process"


def test_workers_share_one_process_which_no_kill_orphans(start_server, tmp_path):
    put_model(tmp_path / "m.onnx", 1)
    write(tmp_path / "m.yaml", "placement: process")
    server = start_server(tmp_path, "--workers=2")
    (process,), body = server.model_processes(), {"instances": [[0] * 64]}
    server.replace_worker()
    for worker in server.workers():
        with server.only_running(worker):
            assert set(server.on_fresh_connections("/score", json=body)) == {200}
    (found,) = server.http.get("/v2/models/stats").json()["model_stats"]
    assert (found["inference_count"], found["execution_count"]) == (32, 32)
    process.send_signal(signal.SIGTERM)  # As systemd sends it to all.
    assert fill_of(server) == 1
    assert server.model_processes() == [process]
    everyone = [process, *server.workers()]
    process.suspend()
    server.process.kill()
    wait_until(lambda: all(map(is_gone, everyone)))
