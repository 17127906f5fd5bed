"""MiniLM at twice its capacity, with open-loop arrivals and a deadline on each request."""

import asyncio
import collections
import json
import random
import time
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

import grpc
import numpy as np

import harness
import workloads
from harness import spread
from onnxserve.schemas.generated import open_inference_pb2 as pb

ROUNDS = 5
SECONDS = 4
DEADLINE_S = 0.25
INPUTS = workloads.minilm_inputs()
TENSORS = [{"name": name, "datatype": "INT64", "shape": ids.shape} for name, ids in INPUTS.items()]
BLOBS = [ids.tobytes() for ids in INPUTS.values()]

# Takes the deadline, if any. Gives bytes that end with the output, or the name of the refusal.
Sender = Callable[[float | None], Awaitable[bytes | str]]


def grpc_sender(channel: grpc.aio.Channel) -> Sender:
    call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    request = pb.ModelInferRequest(inputs=TENSORS, raw_input_contents=BLOBS).SerializeToString()

    async def send(deadline_s: float | None) -> bytes | str:
        try:
            return await call(request, timeout=deadline_s)
        except grpc.aio.AioRpcError as error:
            return error.code().name

    return send


def rest_sender(port: int) -> Sender:
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
    sized = [
        t | {"parameters": {"binary_data_size": len(b)}}
        for t, b in zip(TENSORS, BLOBS, strict=True)
    ]

    async def send(deadline_s: float | None) -> bytes | str:
        parameters = {"binary_data_output": True, "timeout": round((deadline_s or 0) * 1e6)}
        text = json.dumps({"inputs": sized, "parameters": parameters}).encode()
        body = text + b"".join(BLOBS)
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        writer.write(
            b"POST /v2/models/model/infer HTTP/1.1\r\ninference-header-content-length: %d\r\n"
            b"content-length: %d\r\n\r\n%b" % (len(text), len(body), body)
        )
        status, length, *_ = (await reader.readuntil(b"\r\n\r\n")).split(b"\r\n")
        reply = await reader.readexactly(int(length.removeprefix(b"content-length: ")))
        idle.append((reader, writer))
        return reply if status.endswith(b"200 OK") else status.split()[1].decode()

    return send


async def closed_loop(send: Sender) -> float:
    """The peak: 32 callers who wait for their answers, with no deadline."""
    started = time.monotonic()

    async def caller() -> int:
        answered = 0
        while time.monotonic() < started + SECONDS:
            answered += isinstance(await send(None), bytes)
        return answered

    total = sum(await asyncio.gather(*(caller() for _ in range(32))))
    return total / (time.monotonic() - started)


async def open_loop(
    send: Sender, expected: np.ndarray, rate: float
) -> tuple[float, dict[str, int]]:
    """Right answers a second that came in time, and the count of each outcome."""
    outcomes: collections.Counter[str] = collections.Counter()

    async def one_request() -> None:
        sent_at = time.monotonic()
        reply = await send(DEADLINE_S)
        if isinstance(reply, str):
            outcomes[reply] += 1
        elif not np.allclose(
            np.frombuffer(reply[-expected.nbytes :], np.float32), expected, atol=1e-4
        ):
            outcomes["wrong"] += 1
        else:
            outcomes["in time" if time.monotonic() - sent_at <= DEADLINE_S else "late"] += 1

    arrivals, started, due_s = random.Random(0), time.monotonic(), 0.0
    async with asyncio.TaskGroup() as tasks:
        while (due_s := due_s + arrivals.expovariate(rate)) < SECONDS:
            await asyncio.sleep(started + due_s - time.monotonic())
            tasks.create_task(one_request())
    return outcomes["in time"] / (time.monotonic() - started), dict(outcomes)


async def main() -> None:
    model, port = workloads.minilm_path(), harness.free_port()
    expected = workloads.one_thread_session(model).run(None, INPUTS)[0].ravel()
    with harness.onnxserve(model, f"--grpc-port={port}") as server:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            senders = {"REST": rest_sender(urlsplit(server.url).port), "gRPC": grpc_sender(channel)}
            for transport, send in senders.items():
                ratios, resident_mb = [], []
                for _ in range(ROUNDS):
                    peak = await closed_loop(send)
                    in_time, outcomes = await open_loop(send, expected, 2 * peak)
                    ratios.append(in_time / peak)
                    resident_mb.append(server.resident_mb())
                    print(
                        f"  peak {peak:.0f}/s; at twice that, {in_time:.0f}/s in time: {outcomes}"
                    )
                print(f"{transport}: ratio {spread(ratios, 2)}; {spread(resident_mb)} MB")


if __name__ == "__main__":
    harness.require_machine()
    asyncio.run(main())
