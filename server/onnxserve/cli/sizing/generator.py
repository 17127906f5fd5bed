"""The load generator: ready-made bytes on HTTP/1.1 connections, for some microseconds a request."""

import asyncio
import bisect
import contextlib
import gc
import math
import ssl
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter as now
from typing import Any, NamedTuple, Self

import httptools
import httpx
import numpy as np
import uvloop

from onnxserve.cli.remote import Refused, without_credentials
from onnxserve.cli.sizing.measurement import Measurement, falls_behind, percentile
from onnxserve.cli.sizing.requests import MADE_UP, Request
from onnxserve.core.errors import CommandFailed
from onnxserve.core.sequences import ID_HEADER, ONE_STEP_HEADERS

# The loop's timers count whole milliseconds, which would be most of a small model's latency.
# So the end of each wait is slept in short naps, between which replies are read.
_TIMER_MARGIN_S = 0.002
_NAP_S = 0.0001
_TICK_S = 0.25
_CONNECTING_AT_ONCE = 32
_SPARE_CONNECTIONS = 16
# With this share of its requests late, a run cannot hold, and need not go on.
_HOPELESS_SHARE = 0.04
_MIN_DRAIN_S = 0.5
_OK, _DISCONNECTED = 200, 0
_FAULTS_OF_THE_REQUEST = (400, 401, 403, 404, 405, 409, 413, 415, 422)


class Address(NamedTuple):
    url: str
    api_key: str | None = None
    tls_ca: Path | None = None


class _Connection(asyncio.Protocol):
    """One request at a time."""

    __slots__ = ("generator", "index", "on_body", "parser", "pieces", "run", "transport", "write")

    def __init__(self, generator: "Generator") -> None:
        self.generator = generator
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.parser = httptools.HttpResponseParser(self)
        self.run: _Run | None = None  # While it waits for a reply.
        self.index = 0

    def connection_made(self, transport: Any) -> None:
        self.transport, self.write = transport, transport.write
        if self.generator.has_state:
            self.write = self._write_as_own_sequence(next(self.generator.sequence_ids))
        self.generator.connections.add(self)
        if (run := self.generator.run) and len(run.sent_at) < run.due_count:
            run.send(self)
        else:
            self.generator.idle.append(self)

    def _write_as_own_sequence(self, sequence_id: int) -> Callable[[bytes], None]:
        """Requests of one sequence would wait for each other."""
        header = b"\r\n%b: %d\r\n" % (ID_HEADER, sequence_id)
        return lambda message: self.transport.write(message.replace(b"\r\n", header, 1))

    def data_received(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.transport.abort()

    def on_message_complete(self) -> None:
        if (run := self.run) is None:
            return
        self.run = None
        if (status := self.parser.get_status_code()) == _OK:
            run.answered_at[self.index] = answered_at = now()
            run.unanswered -= 1
            if answered_at - run.due_at[self.index] > run.bound_s:
                run.late += 1
        else:
            run.fail(self.index, status, b"".join(self.pieces))
        self.pieces.clear()
        if not self.parser.should_keep_alive():
            self.transport.abort()
        elif len(run.sent_at) < run.due_count:
            run.send(self)
        else:
            self.generator.idle.append(self)

    def connection_lost(self, _: Exception | None) -> None:
        if self.run:
            self.run.fail(self.index, _DISCONNECTED, b"")
        self.generator.replace(self)


class _Run:
    """The requests of one measurement, by their index in its schedule."""

    def __init__(self, messages: Sequence[bytes], first: int, bound_s: float) -> None:
        self._messages, self._first, self.bound_s = messages, first, bound_s
        self.due_at: list[float] = []
        self.sent_at: list[float] = []
        self.answered_at: list[float] = []
        self.due_count: float = 0  # Those that are due and not sent wait for a connection.
        self.unanswered = self.late = 0
        self.refusal: tuple[int, Refused] | None = None  # With the message's index.

    def send(self, connection: _Connection) -> None:
        connection.run, connection.index = self, (index := len(self.sent_at))
        self.sent_at.append(now())
        self.answered_at.append(math.inf)
        self.unanswered += 1
        connection.write(self._messages[(self._first + index) % len(self._messages)])

    def fail(self, index: int, status: int, body: bytes) -> None:
        self.unanswered -= 1
        self.late += 1
        if status in _FAULTS_OF_THE_REQUEST and not self.refusal:
            self.refusal = (self._first + index) % len(self._messages), Refused(status, body)

    def is_over(self) -> bool:
        return bool(self.refusal) or (not self.unanswered and len(self.sent_at) >= self.due_count)


class Generator:
    """Its methods block, and give None if `ends_at` comes first.

    They raise CommandFailed for a request that the server would refuse at any rate.
    """

    def __init__(
        self,
        address: Address,
        requests: Sequence[Request],
        has_state: bool,
        max_connections: int,
        on_tick: Callable[[], None],
    ) -> None:
        self._requests, self.has_state = requests, has_state
        self.sequence_ids = iter(range(int(ONE_STEP_HEADERS[ID_HEADER.decode()]), 0, -1))
        self._sent_count = 0
        self._max_connections, self._on_tick = max_connections, on_tick
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._reconnections: set[asyncio.Task[None]] = set()
        self.run: _Run | None = None
        self.connections: set[_Connection] = set()
        self.idle: list[_Connection] = []
        self.aim_at(address)

    def aim_at(self, address: Address) -> None:
        self._disconnect()
        url = httpx.URL(address.url if "://" in address.url else f"http://{address.url}")
        is_secure = url.scheme == "https"
        self._url = without_credentials(address.url)
        self._place = url.host, url.port or (443 if is_secure else 80)
        self._tls = ssl.create_default_context(cafile=address.tls_ca) if is_secure else None
        headers = {"host": url.netloc.decode()}
        headers |= {"authorization": f"Bearer {address.api_key}"} if address.api_key else {}
        headers |= ONE_STEP_HEADERS if self.has_state else {}
        headers.pop(ID_HEADER.decode(), None)  # Each connection adds its own.
        prefix = url.raw_path.decode().partition("?")[0].rstrip("/")
        self._messages = [_message(each, prefix, headers) for each in self._requests]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.run = None
        self._disconnect()
        self._runner.close()

    def _disconnect(self) -> None:
        self.idle.clear()
        for connection in list(self.connections):
            connection.transport.abort()

    def back_to_back(self, callers: int, seconds: float, ends_at: float) -> Measurement | None:
        """Callers who each send again as soon as they are answered, and at least once."""
        callers = min(callers, self._max_connections)
        run = _Run(self._messages, self._sent_count, math.inf)
        run.due_at = run.sent_at

        async def call() -> None:
            for _ in range(callers):
                run.send(self.idle.pop())
            run.due_count = math.inf if seconds else 0
            await self._wait(run, min(now() + seconds, ends_at))
            run.due_count = 0
            await self._wait(run, ends_at)

        if not self._carry_out(run, call, callers, ends_at) or run.unanswered:
            return None
        answered_at = np.array(run.answered_at)
        latencies_s, good = answered_at - run.sent_at, answered_at[answered_at < math.inf]
        rate = len(good) / float(good.max() - run.sent_at[0]) if len(good) else 0.0
        p50_s, p99_s = percentile(latencies_s, 0.5), percentile(latencies_s, 0.99)
        return Measurement(rate, len(latencies_s), len(latencies_s) - len(good), p50_s, p99_s)

    def poisson(
        self, rate: float, count: int, bound_s: float, ends_at: float
    ) -> Measurement | None:
        """Arrivals that wait for no reply. Each one's latency counts from when it was due."""
        # Given their number, the arrivals of a Poisson process are uniform over its span. The seed
        # is the same for all settings, so that luck does not choose between them.
        offsets_s = np.sort(np.random.default_rng(count).uniform(0, count / rate, count))
        run = _Run(self._messages, self._sent_count, bound_s)
        delays_s: list[float] = []
        load = 0.0

        async def arrive() -> None:
            nonlocal load
            began_at = now() + _TIMER_MARGIN_S + count * 1e-7  # The list takes time to make.
            run.due_at = (offsets_s + began_at).tolist()
            cpu_before_s = time.thread_time()
            await self._follow(run, delays_s, ends_at)
            load = (time.thread_time() - cpu_before_s) / max(now() - began_at, _TICK_S)
            await self._wait(run, min(now() + max(2 * bound_s, _MIN_DRAIN_S), ends_at))

        # While the bound holds, no more than about `rate * bound_s` are under way.
        wanted = min(math.ceil(1.5 * rate * bound_s) + _SPARE_CONNECTIONS, count)
        if not self._carry_out(run, arrive, min(wanted, self._max_connections), ends_at):
            return None
        due = np.array(run.due_at[: int(run.due_count)])
        latencies_s = np.full(len(due), math.inf)
        latencies_s[: len(run.answered_at)] = run.answered_at - due[: len(run.answered_at)]
        if now() >= ends_at and not _is_hopeless(run, count):
            return None
        return Measurement(
            rate,
            len(due),
            int(np.isinf(latencies_s).sum()),
            percentile(latencies_s, 0.5),
            percentile(latencies_s, 0.99),
            falls_behind(due, latencies_s),
            load,
            percentile(np.array(delays_s), 0.99),
        )

    async def _follow(self, run: _Run, delays_s: list[float], ends_at: float) -> None:
        idle, due_at, sent_at, count = self.idle, run.due_at, run.sent_at, len(run.due_at)
        while (moment := now()) < ends_at and not run.refusal and not _is_hopeless(run, count):
            before = int(run.due_count)
            run.due_count = due_count = bisect.bisect(due_at, moment, before)
            while idle and len(sent_at) < due_count:
                run.send(idle.pop())
            delays_s += [sent_at[at] - due_at[at] for at in range(before, len(sent_at))]
            if due_count == count:
                return
            if (wait_s := due_at[due_count] - now()) > _TIMER_MARGIN_S:
                await asyncio.sleep(min(wait_s - _TIMER_MARGIN_S / 2, _TICK_S))
                continue
            if wait_s > 0:
                time.sleep(min(wait_s, _NAP_S) if run.unanswered else wait_s)
            await asyncio.sleep(0)

    async def _wait(self, run: _Run, until: float) -> None:
        while now() < until and not run.is_over():
            await asyncio.sleep(_TIMER_MARGIN_S)

    def _carry_out(
        self, run: _Run, send_all: Callable[[], Any], connections: int, ends_at: float
    ) -> bool:
        """Whether there was time to begin."""

        async def whole() -> bool:
            ticks = asyncio.create_task(self._tick())
            try:
                async with asyncio.timeout(ends_at - now()):
                    await self._open(connections)
                self.run = run
                gc.disable()  # A collection would count as latency.
                await send_all()
                return bool(run.sent_at)
            except TimeoutError:
                return False
            finally:
                gc.enable()
                ticks.cancel()
                self.run = None
                for connection in [each for each in self.connections if each.run]:
                    connection.run = None
                    connection.transport.abort()  # The server then drops its request.

        has_begun = self._runner.run(whole())
        self._sent_count += len(run.sent_at)
        if run.refusal:
            request, refusal = self._requests[run.refusal[0]], run.refusal[1]
            hint = "; give one that fits with --requests" if request.label == MADE_UP else ""
            raise CommandFailed(f"{request.label} was refused: {refusal.reason}{hint}")
        return has_begun

    async def _tick(self) -> None:
        while True:
            self._on_tick()
            await asyncio.sleep(_TICK_S)

    async def _open(self, count: int) -> None:
        await asyncio.sleep(_TIMER_MARGIN_S)  # Learns which have been closed since the last run.
        while (missing := min(count - len(self.idle), _CONNECTING_AT_ONCE)) > 0:
            attempts = [self._connect() for _ in range(missing)]
            for error in filter(None, await asyncio.gather(*attempts, return_exceptions=True)):
                reason = getattr(error, "strerror", None) or repr(error)
                raise CommandFailed(
                    f"cannot open connection {len(self.connections) + 1} to {self._url}: {reason}"
                )

    async def _connect(self) -> None:
        loop = asyncio.get_running_loop()
        await loop.create_connection(lambda: _Connection(self), *self._place, ssl=self._tls)

    def replace(self, lost: _Connection) -> None:
        async def reconnect() -> None:
            with contextlib.suppress(OSError):  # The requests that wait for it count as failed.
                await self._connect()

        self.connections.discard(lost)
        with contextlib.suppress(ValueError):
            self.idle.remove(lost)
        if self.run:
            self._reconnections.add(task := asyncio.create_task(reconnect()))
            task.add_done_callback(self._reconnections.discard)


def _is_hopeless(run: _Run, count: int) -> bool:
    return run.late > _HOPELESS_SHARE * count + 1


def _message(request: Request, prefix: str, own_headers: dict[str, str]) -> bytes:
    headers = {**request.headers, **own_headers, "content-length": len(request.body)}
    lines = [f"POST {prefix}{request.path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + request.body
