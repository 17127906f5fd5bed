"""Load generators. Each counts only good replies."""

import asyncio
import collections
import random
import re
import struct
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from calls import Call
from harness import Running

_WARM_UP_S = 0.2
# With more streams on one connection, a large message waits for the others' share of its window.
_MAX_GRPC_CONNECTIONS = 8


class Round(NamedTuple):
    rate: float  # Good replies a second.
    cpu_us: float  # Of all the server's processes, for each reply.
    p50_ms: float
    p99_ms: float

    @classmethod
    def of(cls, latencies_s: Sequence[float], span_s: float, busy_share: float) -> "Round":
        rate = len(latencies_s) / span_s
        p50_ms, p99_ms = np.percentile(latencies_s, [50, 99]) * 1e3
        return cls(rate, busy_share / rate * 1e6, float(p50_ms), float(p99_ms))


def h2load(server: Running, call: Call, callers: int, seconds: float) -> Round:
    """Callers who each send `call` again as soon as it is answered."""
    if call.is_grpc:
        connections = min(callers, _MAX_GRPC_CONNECTIONS)
        options = [f"--clients={connections}", f"--max-concurrent-streams={callers // connections}"]
        warm_up_s = 0.0  # Its bytes would count below, and so hide failed calls.
        headers = {"content-type": "application/grpc", "te": "trailers"}
        body, url = (
            struct.pack(">BI", 0, len(call.body)) + call.body,
            f"http://{server.grpc_address}",
        )
    else:
        options, headers = ["--h1", f"--clients={callers}"], call.headers
        body, url, warm_up_s = call.body, server.url, _WARM_UP_S
    with tempfile.TemporaryDirectory() as scratch:
        body_path, log_path = Path(scratch, "body"), Path(scratch, "log")
        body_path.write_bytes(body)
        command = [
            *("h2load", *options, f"--data={body_path}", f"--log-file={log_path}"),
            *(f"--duration={seconds * 1000:.0f}ms", f"--warm-up-time={warm_up_s * 1000:.0f}ms"),
            *(f"--header={name}: {value}" for name, value in headers.items()),
            url + call.path,
        ]
        started, cpu_before_s = time.monotonic(), server.cpu_s()
        report = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=seconds + 120
        ).stdout
        busy_share = (server.cpu_s() - cpu_before_s) / (time.monotonic() - started)
        logged = [line.split() for line in log_path.read_text().splitlines()]
    # Requests that the generator left behind must not slow whatever is timed next.
    reply = call.send(server)
    good_s = [int(duration_us) / 1e6 for _, status, duration_us in logged if status == "200"]
    # A failed gRPC call has the status 200 too, but no message.
    replies_by_size = int(re.search(r"\((\d+)\) data", report)[1]) / (len(reply) + 5)
    refused = sum(map(int, re.search(r"(\d+) 3xx, (\d+) 4xx, (\d+) 5xx", report).groups()))
    if refused or not good_s or (call.is_grpc and replies_by_size < len(good_s) - callers):
        raise RuntimeError(f"the server refused requests:\n{report}")
    return Round.of(good_s, seconds, busy_share)


class HttpPool:
    """For slow models with varied requests, where h2load's one body will not do."""

    def __init__(self, server: Running) -> None:
        self._address = urlsplit(server.url)
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def send(self, call: Call) -> bytes | str:
        """The reply, or the status of a refusal."""
        host, port = self._address.hostname, self._address.port
        reader, writer = (
            self._idle.pop() if self._idle else await asyncio.open_connection(host, port)
        )
        headers = {"host": host, "content-length": len(call.body), **call.headers}
        lines = [f"POST {call.path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "\r\n"]
        writer.write("\r\n".join(lines).encode() + call.body)
        head = await reader.readuntil(b"\r\n\r\n")
        reply = await reader.readexactly(int(re.search(rb"(?i)\ncontent-length: (\d+)", head)[1]))
        self._idle.append((reader, writer))
        status = head.split(maxsplit=2)[1].decode()
        return reply if status == "200" else status

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()


def varied(server: Running, calls: Sequence[Call], callers: int, seconds: float) -> Round:
    """Callers who each draw their next request from `calls`."""
    pool, latencies_s = HttpPool(server), []

    async def caller(choices: random.Random) -> None:
        while (sent_at := time.monotonic()) < started + seconds:
            reply = await pool.send(choices.choice(calls))
            assert isinstance(reply, bytes), f"the server refused a request: {reply}"
            latencies_s.append(time.monotonic() - sent_at)

    async def run() -> None:
        await asyncio.gather(*(caller(random.Random(seed)) for seed in range(callers)))
        pool.close()

    started, cpu_before_s = time.monotonic(), server.cpu_s()
    asyncio.run(run())
    span_s = time.monotonic() - started
    return Round.of(latencies_s, span_s, (server.cpu_s() - cpu_before_s) / span_s)


async def poisson(
    send: Callable[[], Awaitable[str]], rate: float, seconds: float
) -> dict[str, list[float]]:
    """Arrivals that wait for no answer. Gives latencies, from when each was due, by outcome."""
    latencies_s = collections.defaultdict(list)

    async def one_request(due_at: float) -> None:
        latencies_s[await send()].append(time.monotonic() - due_at)

    arrivals, started, due_s = random.Random(0), time.monotonic(), 0.0
    async with asyncio.TaskGroup() as tasks:
        while (due_s := due_s + arrivals.expovariate(rate)) < seconds:
            await asyncio.sleep(started + due_s - time.monotonic())
            tasks.create_task(one_request(started + due_s))
    return dict(latencies_s)
