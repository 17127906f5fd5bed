"""What the TensorProto path costs, beside a plain FastAPI route and onnxruntime called directly."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import harness
import workloads
from harness import Call, requests_per_second, spread
from onnxserve.schemas.generated import prediction_service_pb2 as pb

ROUNDS = 5
SECONDS = 3
CALLERS = 32


def tiny(folder: Path) -> None:
    model, inputs = workloads.write_tiny(folder / "tiny.onnx"), workloads.tiny_inputs()
    (expected,) = workloads.one_thread_session(model).run(None, inputs)
    tensor = {"dims": [1, 16], "dataType": 1, "floatData": inputs["x"].ravel().tolist()}
    call = Call("/score", json.dumps({"inputs": {"x": tensor}}).encode())
    peer_script = Path(__file__).with_name("fastapi_peer.py")
    with (
        harness.onnxserve(model) as ours,
        harness.serving(sys.executable, peer_script, model) as peer,
    ):
        for server in (ours, peer):
            answer = json.loads(call.send(server))["outputs"]["y"]["floatData"]
            np.testing.assert_array_equal(np.float32([answer]), expected)
        rounds = [
            [requests_per_second(server, call, CALLERS, SECONDS) for server in (ours, peer)]
            for _ in range(ROUNDS)
        ]
    report("tiny, JSON", "a FastAPI route", rounds)


def minilm() -> None:
    model, inputs = workloads.minilm_path(), workloads.minilm_inputs()
    session = workloads.one_thread_session(model)
    tensors = {name: {"dims": ids.shape, "raw_data": ids.tobytes()} for name, ids in inputs.items()}
    body = pb.PredictRequest(inputs=tensors).SerializeToString()
    call = Call("/score", body, "application/x-protobuf")

    def direct_rate() -> float:
        os.sched_setaffinity(0, {harness.SERVER_CORE})
        runs, started = 0, time.monotonic()
        while (elapsed := time.monotonic() - started) < SECONDS:
            session.run(None, inputs)
            runs += 1
        os.sched_setaffinity(0, {harness.LOAD_CORE})
        return runs / elapsed

    with harness.onnxserve(model) as ours:
        (answer,) = pb.PredictResponse.FromString(call.send(ours)).outputs.values()
        assert answer.raw_data == session.run(None, inputs)[0].tobytes()
        rounds = [
            [requests_per_second(ours, call, CALLERS, SECONDS), direct_rate()]
            for _ in range(ROUNDS)
        ]
    report("MiniLM, 16 tokens, protobuf", "onnxruntime directly", rounds)


def start_up() -> None:
    ready_s, resident_mb, idle_percent = [], [], []
    for _ in range(ROUNDS):
        with harness.onnxserve("--demo") as server:
            ready_s.append(server.ready_s)
            before_s = server.cpu_s()
            time.sleep(SECONDS)
            idle_percent.append(100 * (server.cpu_s() - before_s) / SECONDS)
            resident_mb.append(server.resident_mb())
    print(f"demo: ready in {spread(ready_s, 2)} s, holding {spread(resident_mb)} MB")
    print(f"  idle: {spread(idle_percent, 1)} % of a core")


def report(work: str, peer: str, rounds: list[list[float]]) -> None:
    ours, theirs = zip(*rounds, strict=True)
    print(f"{work}, {CALLERS} callers, requests a second")
    print(f"  onnxserve: {spread(ours)}\n  {peer}: {spread(theirs)}")
    print(f"  ratio: {spread([own / other for own, other in rounds], 2)}")


if __name__ == "__main__":
    harness.require_machine()
    with tempfile.TemporaryDirectory() as scratch:
        tiny(Path(scratch))
    minilm()
    start_up()
