"""`batching: auto` against `off`, and what the decision adds to loading."""

import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

import harness
import workloads
from harness import Call, requests_per_second, spread
from onnxserve.schemas.generated import prediction_service_pb2 as pb

ROUNDS = 5
SECONDS = 2


def raw_call(inputs: dict[str, np.ndarray]) -> Call:
    tensors = {
        name: {"dims": each.shape, "raw_data": each.tobytes()} for name, each in inputs.items()
    }
    return Call(
        "/score", pb.PredictRequest(inputs=tensors).SerializeToString(), "application/x-protobuf"
    )


def varied_requests_per_second(server: harness.Running, calls: Sequence[Call]) -> float:
    """32 callers who draw from `calls`. h2load sends one body only, and this model is slow."""

    async def caller(seed: int, until: float) -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.url).port)
        choices, answered = np.random.default_rng(seed), 0
        while time.monotonic() < until:
            call = calls[choices.integers(len(calls))]
            head = f"POST {call.path} HTTP/1.1\r\ncontent-type: {call.content_type}\r\n"
            writer.write(f"{head}content-length: {len(call.body)}\r\n\r\n".encode() + call.body)
            status, length, *_ = (await reader.readuntil(b"\r\n\r\n")).split(b"\r\n")
            assert status.endswith(b"200 OK"), status
            await reader.readexactly(int(length.removeprefix(b"content-length: ")))
            answered += 1
        writer.close()
        return answered

    async def run() -> float:
        started = time.monotonic()
        counts = await asyncio.gather(*(caller(seed, started + SECONDS + 1) for seed in range(32)))
        return sum(counts) / (time.monotonic() - started)

    return asyncio.run(run())


def compare(model: Path, measures: dict[str, Callable[[harness.Running], float]]) -> None:
    with harness.onnxserve(model) as auto, harness.onnxserve(model, "--batching=off") as off:
        for work, measure in measures.items():
            rounds = [(measure(auto), measure(off)) for _ in range(ROUNDS)]
            rates = [f"{statistics.median(each):,.0f}" for each in zip(*rounds, strict=True)]
            ratio = spread([merged / alone for merged, alone in rounds], 2)
            print(f"{work}: auto {rates[0]}, off {rates[1]} a second; ratio {ratio}", flush=True)


def with_callers(call: Call, callers: int) -> Callable[[harness.Running], float]:
    return lambda server: requests_per_second(server, call, callers, SECONDS)


def loading(model: Path) -> None:
    added_s = []
    for _ in range(3):
        with harness.onnxserve(model) as auto, harness.onnxserve(model, "--batching=off") as off:
            added_s.append(auto.ready_s - off.ready_s)
    print(f"deciding adds {spread(added_s, 2)} s to loading MiniLM")


def main(folder: Path) -> None:
    forest, row = workloads.write_forest(folder / "forest.onnx")
    call = Call("/score", json.dumps({"instances": [row]}).encode())
    compare(
        forest,
        {"forest, 32 callers": with_callers(call, 32), "forest, 1 caller": with_callers(call, 1)},
    )
    tiny = workloads.write_tiny(folder / "tiny.onnx")
    compare(tiny, {"tiny, 32 callers": with_callers(raw_call(workloads.tiny_inputs()), 32)})
    sentences = [raw_call(workloads.minilm_inputs(tokens)) for tokens in range(6, 25)]
    long_text = [raw_call(workloads.minilm_inputs(128))]
    compare(
        workloads.minilm_path(),
        {
            "MiniLM, 6 to 24 tokens": lambda server: varied_requests_per_second(server, sentences),
            "MiniLM, 128 tokens": lambda server: varied_requests_per_second(server, long_text),
        },
    )
    loading(workloads.minilm_path())


if __name__ == "__main__":
    harness.require_machine()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
