"""MiniLM at twice its capacity, with open-loop arrivals and a deadline on each request."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import grpc
import numpy as np

import calls
import harness
import load
import workloads
from harness import spread

ROUNDS = 5
SECONDS = 4
DEADLINE_S = 0.25
INPUTS = workloads.minilm_inputs()

# Takes the deadline, if any. Gives bytes that end with the output, or the name of the refusal.
Sender = Callable[[float | None], Awaitable[bytes | str]]


def grpc_sender(channel: grpc.aio.Channel) -> Sender:
    call = calls.v2_grpc("model", INPUTS)
    method = channel.unary_unary(call.path)

    async def send(deadline_s: float | None) -> bytes | str:
        try:
            return await method(call.body, timeout=deadline_s)
        except grpc.aio.AioRpcError as error:
            return error.code().name

    return send


def rest_sender(pool: load.HttpPool) -> Sender:
    by_deadline = {each: calls.v2_binary("model", INPUTS, each or 0) for each in (None, DEADLINE_S)}
    return lambda deadline_s: pool.send(by_deadline[deadline_s])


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

    async def outcome() -> str:
        reply = await send(DEADLINE_S)
        if isinstance(reply, str):
            return reply
        answer = np.frombuffer(reply[-expected.nbytes :], np.float32)
        return "right" if np.allclose(answer, expected, atol=1e-4) else "wrong"

    started = time.monotonic()
    latencies_s = await load.poisson(outcome, rate, SECONDS)
    in_time = sum(each <= DEADLINE_S for each in latencies_s.get("right", ()))
    counts = {name: len(each) for name, each in latencies_s.items()}
    return in_time / (time.monotonic() - started), counts


async def main() -> None:
    model = workloads.minilm_path()
    expected = workloads.one_thread_session(model).run(None, INPUTS)[0].ravel()
    with harness.onnxserve(model) as server:
        async with grpc.aio.insecure_channel(server.grpc_address) as channel:
            pool = load.HttpPool(server)
            for transport, send in {
                "REST": rest_sender(pool),
                "gRPC": grpc_sender(channel),
            }.items():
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
            pool.close()


if __name__ == "__main__":
    harness.require_machine()
    asyncio.run(main())
