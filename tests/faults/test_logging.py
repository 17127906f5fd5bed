"""Whatever becomes of standard output and error, the server serves."""

import contextlib
import json
import os
import subprocess
import threading
from pathlib import Path

import httpx
import pytest

from onnxserve.telemetry.line_writer import LineWriter
from support.metrics import metric
from support.server import COMMAND, free_ports, wait_until

pytestmark = pytest.mark.slow

ROW = {"instances": [[1, 2, 3, 4]]}
DROPPED = "onnxserve_dropped_log_lines_total"


@contextlib.contextmanager
def serving(tmp_path, *flags, redirections="", **streams):
    """Gives the process and a client. It must end with status 0 on SIGTERM."""
    (port,) = free_ports(1)
    flags = ("--demo", f"--http-port={port}", "--grpc-port=0", f"--cache-dir={tmp_path}", *flags)
    command = ["sh", "-c", f'exec "$@" {redirections}', "sh", *COMMAND, "--access-log", *flags]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)

    def is_ready():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return client.get("/v2/health/ready").is_success

    with client, subprocess.Popen(command, **streams) as process:
        try:
            wait_until(is_ready, timeout_s=200, pause_s=0.1)
            yield client
            process.terminate()
            assert process.wait(timeout=30) == 0
        finally:
            process.kill()


def full_pipe():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n" * 4096)
    os.set_blocking(writing, True)
    return os.fdopen(reading, "rb"), os.fdopen(writing, "wb")


def test_a_pipe_that_nobody_reads_stops_nothing(tmp_path):
    # onnxruntime then writes by itself, from native code.
    (tmp_path / "loud.yaml").write_text("session: {log_severity_level: 0}")
    reading, writing = full_pipe()
    flags = (f"--config={tmp_path / 'loud.yaml'}", "--log-level=verbose")
    with reading, writing, serving(tmp_path, *flags, stdout=writing, stderr=writing) as client:
        assert all(client.post("/score", json=ROW).is_success for _ in range(300))
        assert client.get("/v2/health/live").is_success


@pytest.mark.parametrize("redirections", [">/dev/full 2>/dev/full", "<&- >&- 2>&-"])
def test_a_full_or_closed_stream_is_only_counted(tmp_path, redirections):
    with serving(tmp_path, redirections=redirections) as client:
        before = wait_until(lambda: metric(client, DROPPED))
        assert all(client.post("/score", json=ROW).is_success for _ in range(50))
        wait_until(lambda: metric(client, DROPPED) >= before + 50, pause_s=0.5)


@pytest.mark.parametrize("is_blocking", [True, False])
def test_each_line_arrives_whole_or_is_counted(is_blocking):
    reading, writing = full_pipe()
    os.set_blocking(writing.fileno(), is_blocking)
    losses, received = [], []
    writer = LineWriter(writing.fileno(), losses.append)
    writer.start()
    for number in range(1000):
        writer.write(json.dumps([number, "x" * 10_000]).encode() + b"\n")
    assert 500 < writer.dropped_lines < 600  # Some megabytes may wait.

    def read():
        received.extend(json.loads(line)[0] for line in reading if line.strip())

    reader = threading.Thread(target=read)
    with reading:
        with writing:
            reader.start()
            wait_until(lambda: len(received) + sum(losses) == 1000)
        reader.join()
    assert received == list(range(1000 - writer.dropped_lines))


def test_lines_for_a_reader_that_has_gone_are_counted():
    reading, writing = full_pipe()
    reading.close()
    with writing:
        writer = LineWriter(writing.fileno())
        writer.start()
        writer.write(b"one\ntwo\n")
        wait_until(lambda: writer.dropped_lines == 2)


def test_a_report_to_a_full_disk_ends_in_one_line(tmp_path):
    with Path("/dev/full").open("wb") as full:
        command = [*COMMAND, "check", "--demo", f"--cache-dir={tmp_path}"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stderr == "onnxserve: cannot write the output: No space left on device\n"
