"""A request frees its bytes at once, however it ends.

The collector is prompted by the number of objects and not by their size, so a body that lay in a
cycle would stay for hundreds of requests, outside every limit.
"""

import json
import signal

import numpy as np
import psutil
import pytest

from support import v2, zoo
from support.clients import CLIENTS
from support.folders import ADMIN, NO_POLL, WITH_ADMIN, write
from support.pictures import COLOURS_CONFIG, encoded, noise, put_picture_model
from support.pipelines import put_code, put_config
from support.raw_grpc import INFER, STREAM, RawGrpc, framed
from support.raw_http import RawConnection, head
from support.refusals import Refused
from support.server import Server, wait_until
from support.stubs import InferenceStub

LARGE_BYTES = 60_000
# For a `sitecustomize`. At SIGUSR1, a process writes down what in its cycles holds large buffers.
REPORTS_GARBAGE = f"""
import gc, json, os, pathlib, signal

def held_bytes(holder):
    return sum(
        len(each) if isinstance(each, bytes | bytearray)
        else each.nbytes if type(each).__name__ in ("ndarray", "memoryview")
        else 0 if gc.is_tracked(each) else held_bytes(each)
        for each in gc.get_referents(holder)
    )

def report(*_):
    gc.collect()
    holders = [repr(type(each)) for each in gc.garbage if held_bytes(each) >= {LARGE_BYTES}]
    gc.garbage.clear()
    gc.set_debug(0)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    draft = pathlib.Path(__file__).with_name(f"{{os.getpid()}}.draft")
    draft.write_text(json.dumps(holders))
    draft.rename(draft.with_suffix(".json"))

signal.signal(signal.SIGUSR1, report)
"""
ENDLESS = """g (float[n] x, int64[1] steps) => (float[n] y) <bool go = {1}> {
    y = Loop<body = step (int64 i, bool c, float[n] t) => (bool c2, float[n] t2) {
        c2 = Identity(c)
        t2 = Neg(t)
    }>(steps, go, x)
}"""
RESHAPES = {"inputs": {"x": "float32[n]", "shape": "int64[k]"}, "outputs": {"y": "float32[n]"}}
CALLS_RESHAPE = {
    "calling": "def predict(inputs, models): return models['reshape'](inputs)",
    "awaiting": "async def predict(inputs, models): return await models['reshape'](inputs)",
    "grouping": """
        import asyncio
        async def predict(inputs, models):
            async with asyncio.TaskGroup() as group:
                group.create_task(models["reshape"](inputs))
        """,
    "triton": """
        import triton_python_backend_utils as pb
        class TritonPythonModel:
            def execute(self, requests):
                call = pb.InferenceRequest(model_name="reshape", inputs=requests[0].inputs())
                return [call.exec()]
        """,
}
# One is decoded on the event loop, and the other in a thread.
XS = [np.ones(LARGE_BYTES // 4, np.float32), np.ones(100_000, np.float32)]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    models, site = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("site")
    write(site / "sitecustomize.py", REPORTS_GARBAGE)
    zoo.write(models, "reshape")
    put_picture_model(models / "colours", config=COLOURS_CONFIG)
    for name, config in (("endless", ""), ("apart", "placement: process")):
        zoo.save(zoo.from_text(ENDLESS), models / f"{name}.onnx")
        write(models / f"{name}.yaml", config)
    for name, code in CALLS_RESHAPE.items():
        put_code(models / name, code, **RESHAPES)
    step = {"model": "reshape", "inputs": {"x": "x", "shape": "shape"}, "outputs": {"y": "y"}}
    put_config(models / "ensemble", **RESHAPES, ensemble=[step])
    flags = ("--workers=1", "--allow-python", WITH_ADMIN, NO_POLL)
    with Server(models, *flags, env={"PYTHONPATH": str(site)}) as server:
        server.site = site
        garbage_of(server)  # That of its start.
        yield server


def garbage_of(server):
    holders = []
    for process in psutil.Process(server.process.pid).children():
        process.send_signal(signal.SIGUSR1)
        wait_until((report := server.site / f"{process.pid}.json").exists)
        holders += json.loads(report.read_text())
        report.unlink()
    return holders


def assert_all_freed(server):
    wait_until(server.is_idle)
    assert garbage_of(server) == []


@pytest.mark.parametrize(
    "start",
    [
        head("/v2/models/reshape/infer", "content-length: 900000"),
        head(
            *("/v1/models/new/versions/1", "content-length: 900000"),
            f"authorization: {ADMIN['authorization']}",
            method="PUT",
        ),
    ],
    ids=["request", "upload"],
)
def test_a_body_that_is_cut_short(watched, start):
    with RawConnection(watched) as connection:
        connection.send(start + bytes(800_000))
    assert_all_freed(watched)


def test_a_caller_who_leaves_while_the_body_is_decoded(watched):
    body = json.dumps({"inputs": {"x": [0.5] * 2_000_000, "steps": [2**62]}}).encode()
    with RawConnection(watched) as connection:
        connection.send(head("/v1/models/endless:predict", f"content-length: {len(body)}") + body)
    assert_all_freed(watched)


@pytest.mark.parametrize(("end", "status"), [(None, 200), (-100, 400)])
def test_a_multipart_upload(watched, end, status):
    file = encoded(noise(300, 300))[:end]
    assert watched.http.post("/models/colours", files={"file": file}).status_code == status
    assert_all_freed(watched)


@pytest.mark.grpc
def test_a_message_that_is_cut_short(watched):
    with RawGrpc(watched) as connection:
        for path in (INFER, STREAM):
            connection.send(connection.begin(path), framed(bytes(900_000))[:-1], is_last=False)
        wait_until(lambda: connection.round_trip() or watched.is_idle())
    assert_all_freed(watched)


@pytest.mark.grpc
@pytest.mark.parametrize("model", ["absent", "reshape", "ensemble", *CALLS_RESHAPE])
def test_a_refusal(watched, model):
    for name in ("plain-json", "v2-rest-binary", "v2-grpc-raw", "v2-grpc-stream"):
        for x in XS:
            for inputs in ({"x": x}, {"x": x, "shape": np.array([7])}):
                with pytest.raises(Refused):
                    CLIENTS[name](watched).infer(model, inputs)
    assert_all_freed(watched)


@pytest.mark.grpc
@pytest.mark.parametrize("model", ["endless", "apart"])
def test_a_caller_who_leaves_during_the_run(watched, model):
    for x in XS:
        inputs = {"x": x} | zoo.ENDLESS
        with watched.calling(model, inputs):
            pass
        wait_until(watched.is_idle)
        requests = iter([v2.grpc_request(model, inputs)])
        stream = InferenceStub(watched.channel).ModelStreamInfer(requests)
        watched.wait_until_busy()
        stream.cancel()
        assert_all_freed(watched)
