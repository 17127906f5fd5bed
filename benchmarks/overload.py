"""MiniLM at twice its capacity, with open-loop arrivals and a deadline on each request."""

import asyncio
import collections
import random
import time

import grpc
import numpy as np

import harness
import workloads
from harness import spread
from onnxserve.schemas.generated import open_inference_pb2 as pb

ROUNDS = 7
SECONDS = 5
DEADLINE_S = 0.25


async def closed_loop(call: grpc.aio.UnaryUnaryMultiCallable, request: bytes) -> float:
    """The peak: 32 callers who wait for their answers, with no deadline."""
    started = time.monotonic()

    async def caller() -> int:
        answered = 0
        while time.monotonic() < started + SECONDS:
            await call(request)
            answered += 1
        return answered

    total = sum(await asyncio.gather(*(caller() for _ in range(32))))
    return total / (time.monotonic() - started)


async def open_loop(
    call: grpc.aio.UnaryUnaryMultiCallable, request: bytes, expected: np.ndarray, rate: float
) -> tuple[float, collections.Counter[str]]:
    """Right answers a second that came in time, and the count of each outcome."""
    outcomes: collections.Counter[str] = collections.Counter()

    async def one_request() -> None:
        try:
            reply = await call(request, timeout=DEADLINE_S)
            raw = pb.ModelInferResponse.FromString(reply).raw_output_contents[0]
            is_right = np.allclose(np.frombuffer(raw, np.float32), expected, atol=1e-4)
            outcomes["in time" if is_right else "wrong"] += 1
        except grpc.aio.AioRpcError as error:
            outcomes[error.code().name] += 1

    arrivals, started, due_s = random.Random(0), time.monotonic(), 0.0
    async with asyncio.TaskGroup() as tasks:
        while (due_s := due_s + arrivals.expovariate(rate)) < SECONDS:
            await asyncio.sleep(started + due_s - time.monotonic())
            tasks.create_task(one_request())
    return outcomes["in time"] / (time.monotonic() - started), outcomes


async def main() -> None:
    model, inputs, port = workloads.minilm_path(), workloads.minilm_inputs(), harness.free_port()
    expected = workloads.one_thread_session(model).run(None, inputs)[0].ravel()
    request = pb.ModelInferRequest(
        inputs=[
            {"name": name, "datatype": "INT64", "shape": ids.shape} for name, ids in inputs.items()
        ],
        raw_input_contents=[ids.tobytes() for ids in inputs.values()],
    ).SerializeToString()
    ratios, resident_mb = [], []
    with harness.onnxserve(model, f"--grpc-port={port}") as server:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
            for _ in range(ROUNDS):
                peak = await closed_loop(call, request)
                at_peak_mb = server.resident_mb()
                in_time, outcomes = await open_loop(call, request, expected, 2 * peak)
                ratios.append(in_time / peak)
                resident_mb.append((round(at_peak_mb), round(server.resident_mb())))
                print(
                    f"peak {peak:.0f}/s; at twice that, {in_time:.0f}/s in time: {dict(outcomes)}"
                )
    print(f"ratio: {spread(ratios, 2)}; MB at peak and after overload: {resident_mb}")


if __name__ == "__main__":
    harness.require_machine()
    asyncio.run(main())
