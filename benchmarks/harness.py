"""Runs a server on one core and h2load on another, and counts only good replies."""

import contextlib
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import httpx
import psutil

_CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, LOAD_CORE = _CORES[0], _CORES[-1]
_START_LIMIT_S = 120


@dataclass(frozen=True)
class Running:
    url: str
    process: psutil.Process
    ready_s: float

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def resident_mb(self) -> float:
        """Summed over its processes, so pages that they share count twice."""
        return sum(each.memory_info().rss for each in self.processes()) / 1e6

    def private_mb(self) -> list[float]:
        """For each worker, the memory that is its alone."""
        return [each.memory_full_info().uss / 1e6 for each in self.process.children()]

    def thread_count(self) -> int:
        return sum(each.num_threads() for each in self.processes())

    def cpu_s(self) -> float:
        return sum(sum(each.cpu_times()[:2]) for each in self.processes())


@dataclass(frozen=True)
class Call:
    path: str
    body: bytes
    content_type: str = "application/json"

    def send(self, server: Running) -> bytes:
        headers = {"content-type": self.content_type}
        reply = httpx.post(server.url + self.path, content=self.body, headers=headers, timeout=60)
        return reply.raise_for_status().content


def require_machine() -> None:
    if SERVER_CORE == LOAD_CORE or not shutil.which("h2load"):
        sys.exit("the benchmarks need two cores and h2load (Debian: nghttp2-client)")
    os.sched_setaffinity(0, {LOAD_CORE})


def on_server_core(*command: object) -> list[str]:
    return ["taskset", "--cpu-list", str(SERVER_CORE), *map(str, command)]


@contextlib.contextmanager
def serving(*command: object, env: dict[str, str] | None = None) -> Iterator[Running]:
    """Starts a command that takes --http-port, and waits until it reports itself ready."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with httpx.Client(timeout=_START_LIMIT_S) as client, tempfile.TemporaryDirectory() as cache:
        started = time.monotonic()
        process = subprocess.Popen(
            on_server_core(*command, f"--http-port={port}"),
            stdout=subprocess.DEVNULL,
            env=os.environ
            | {"ORT_DISABLE_TELEMETRY": "1", "ONNXSERVE_CACHE_DIR": cache}
            | (env or {}),
        )
        try:
            while not _is_ready(client, url):
                if process.poll() is not None or time.monotonic() > started + _START_LIMIT_S:
                    raise RuntimeError(f"{command} did not become ready")
                time.sleep(0.01)
            yield Running(url, psutil.Process(process.pid), time.monotonic() - started)
        finally:
            process.terminate()
            process.wait()


def onnxserve(
    *arguments: object, env: dict[str, str] | None = None
) -> contextlib.AbstractContextManager[Running]:
    return serving(sys.executable, "-m", "onnxserve", "--grpc-port=0", *arguments, env=env)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def requests_per_second(server: Running, call: Call, callers: int, seconds: int) -> float:
    with tempfile.NamedTemporaryFile() as body:
        body.write(call.body)
        body.flush()
        report = subprocess.run(
            [
                *("h2load", "--h1", f"--clients={callers}", f"--duration={seconds}"),
                *("--warm-up-time=1", f"--data={body.name}"),
                *(f"--header=content-type: {call.content_type}", server.url + call.path),
            ],
            capture_output=True,
            text=True,
            check=True,
            timeout=seconds + 60,
        ).stdout
    good, *bad = map(int, re.search(r"(\d+) 2xx, (\d+) 3xx, (\d+) 4xx, (\d+) 5xx", report).groups())
    if any(bad) or not good:
        raise RuntimeError(f"the server refused requests:\n{report}")
    # Requests that the generator left behind must not slow whatever is timed next.
    call.send(server)
    return good / seconds


def spread(values: Sequence[float], digits: int = 0) -> str:
    """The median, with the lowest and the highest."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def _is_ready(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(f"{url}/v2/health/ready").is_success
    except httpx.TransportError:
        return False
