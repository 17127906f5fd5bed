"""Thousands of small models under a memory limit, loaded on demand by traffic that follows Zipf."""

import argparse
import asyncio
import contextlib
import gc
import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import uvloop

import harness
import workloads

WIDTH = 320  # Its square in float32 is 400 KiB.
HOT_COUNT = 10
ROUNDS = 10
INPUT = np.random.default_rng(1).integers(-4, 5, (1, WIDTH)).astype(np.float32)
BODY = json.dumps({"instances": INPUT.astype(int).tolist()}, separators=(",", ":")).encode()


class Answer(NamedTuple):
    model: int
    latency_s: float  # From when it was due.
    body: bytes


def write_models(folder: Path, count: int) -> None:
    """The same graph, each with a weight of its own."""
    content = workloads.write_square(folder / ".first.onnx", WIDTH).read_bytes()
    middle = len(content) // 2
    at = content.index(b"\x01wJ") + 6 + middle // 4 * 4  # Past the name, and the data's header.
    for number in range(count):
        (path := path_of(folder, number)).parent.mkdir(parents=True)
        path.write_bytes(content[:at] + np.float32(number).tobytes() + content[at + 4 :])


def path_of(folder: Path, number: int) -> Path:
    return folder / f"m{number}/1/model.onnx"


def zipf(count: int, exponent: float) -> Iterator[int]:
    random, weights = np.random.default_rng(0), np.arange(1, count + 1) ** -exponent
    while True:
        yield from random.choice(count, 10_000, p=weights / weights.sum()).tolist()


async def send(url: str, models: Iterator[int], rate: float, seconds: float) -> list[Answer]:
    """Poisson arrivals, which wait for no answer. None may fail."""
    answers, idle, now, address = [], [], time.perf_counter, httpx.URL(url)

    async def call(model: int, due: float) -> None:
        connection = (
            idle.pop() if idle else await asyncio.open_connection(address.host, address.port)
        )
        reader, writer = connection
        head = f"POST /v1/models/m{model}:predict HTTP/1.1\r\nhost: {address.host}\r\n"
        writer.write(f"{head}content-length: {len(BODY)}\r\n\r\n".encode() + BODY)
        reply = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(reply.split(b"content-length: ")[1].split(b"\r")[0]))
        answers.append(Answer(model, now() - due, body if len(answers) % 16 == 0 else b""))
        assert reply.startswith(b"HTTP/1.1 200"), body
        idle.append(connection)

    random, due = np.random.default_rng(), now()
    end = due + seconds
    async with asyncio.TaskGroup() as tasks:
        while (due := due + random.exponential(1 / rate)) < end:
            # It spins through the last of each wait, or late timers would count as latency.
            while (early_s := due - now()) > 0:
                await asyncio.sleep(max(0, early_s - 0.002))
            tasks.create_task(call(next(models), due))
    for _, writer in idle:
        writer.close()
    return answers


def check(folder: Path, answers: Sequence[Answer]) -> None:
    for model, _, body in [each for each in answers if each.body][-64:]:
        session = workloads.one_thread_session(path_of(folder, model))
        (expected,) = session.run(None, {"x": INPUT})
        np.testing.assert_allclose(json.loads(body)["predictions"], expected, 1e-5, 1e-3)


def figures(http: httpx.Client) -> dict[str, float]:
    lines = http.get("/metrics").text.splitlines()
    pairs = (line.rsplit(" ", 1) for line in lines if 'model="' not in line and line[0] != "#")
    return {name.removeprefix("onnxserve_"): float(value) for name, value in pairs}


def idle_share(server: harness.Running, seconds: float) -> float:
    before_s = server.cpu_s()
    time.sleep(seconds)
    return (server.cpu_s() - before_s) / seconds


def percentile_ms(answers: Sequence[Answer], share: float) -> float:
    return float(np.percentile([each.latency_s for each in answers], share)) * 1e3


def measure(folder: Path, arguments: argparse.Namespace) -> None:
    count, rate, seconds = arguments.models, arguments.rate, arguments.seconds
    flags = ("--load=on-demand", f"--max-model-memory={arguments.memory}", "--log-level=warning")
    cores = harness.CORES if arguments.all_cores else [harness.SERVER_CORE]
    with (
        harness.onnxserve(folder, *flags, cores=cores) as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
    ):
        assert len(http.get("/v1/models").json()["models"]) == count
        line_count = len(http.get("/metrics").text.splitlines())
        print(
            f"{count} models: ready in {server.ready_s:.2f} s, in {server.resident_mb():.0f} MB "
            f"and {server.thread_count()} threads, with {line_count} lines in /metrics"
        )
        while idle_share(server, 0.5) > 0.2:  # It reads the models' files in the background.
            pass
        # From the rarest on, so that the limit has been reached before anything is compared.
        unused = iter(range(count - 1, HOT_COUNT, -1))
        while not figures(http)["model_evictions_total"]:
            for model in itertools.islice(unused, 250):
                http.post(f"/v1/models/m{model}:predict", content=BODY).raise_for_status()
        for model in range(min(count, 500), -1, -1):
            http.post(f"/v1/models/m{model}:predict", content=BODY).raise_for_status()

        gc.disable()  # Its pauses would count as the server's.
        # A shared machine's speed swings, so the two kinds of traffic take turns.
        mixed, hot = zipf(count, arguments.exponent), zipf(HOT_COUNT, arguments.exponent)
        alone, beside, cold, memory_mb, before = [], [], [], [], figures(http)
        is_new = dict.fromkeys(range(501, next(unused)), True)
        for _ in range(ROUNDS):
            alone += uvloop.run(send(server.url, hot, rate, seconds / ROUNDS / 3))
            answers = uvloop.run(send(server.url, mixed, rate, seconds / ROUNDS))
            beside += [each for each in answers if each.model < HOT_COUNT]
            cold += [each for each in answers if is_new.pop(each.model, False)]
            memory_mb.append(server.resident_mb())
            check(folder, answers)
            gc.collect()
        after = figures(http)
        loaded = after['models{state="loaded"}']
        waits = after["load_wait_seconds_count"] - before["load_wait_seconds_count"]
        print(
            f"{rate:g} requests a second for {seconds:g} s, of which {waits / seconds:.0f} a "
            f"second waited for a load; {loaded:.0f} models are loaded"
        )
        print(
            f"a model's first call: {percentile_ms(cold, 50):.0f} ms at the median, and "
            f"{percentile_ms(cold, 99):.0f} ms at p99, of {len(cold)}"
        )
        for share in (50, 90, 99):
            quiet_ms, busy_ms = percentile_ms(alone, share), percentile_ms(beside, share)
            print(
                f"p{share} of the {HOT_COUNT} hottest: {quiet_ms:.2f} ms alone, and {busy_ms:.2f} "
                f"ms while others load, which is {busy_ms / quiet_ms:.1f} times"
            )
        levels = ", ".join(f"{each:.0f}" for each in memory_mb)
        print(f"MB after each tenth: {levels}; {server.thread_count()} threads")
        time.sleep(3)
        print(
            f"idle, with polling: {100 * idle_share(server, min(seconds / 2, 20)):.1f} % of a core",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of Zipf traffic")
    parser.add_argument("--models", type=int, default=5000, help="more than fit into --memory")
    parser.add_argument("--memory", default="500MB", help="for --max-model-memory")
    parser.add_argument("--rate", type=float, default=200, help="requests a second")
    parser.add_argument("--exponent", type=float, default=1.1, help="of Zipf's law")
    parser.add_argument("--all-cores", action="store_true", help="let the server use every core")
    arguments = parser.parse_args()
    harness.require_machine()
    folder = workloads.FOLDER / f"tenants-{arguments.models}"
    if not folder.exists():
        workloads.FOLDER.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=workloads.FOLDER))
        with contextlib.ExitStack() as unless_whole:
            unless_whole.callback(shutil.rmtree, scratch, ignore_errors=True)
            write_models(scratch, arguments.models)
            scratch.rename(folder)
        time.sleep(2)  # Files as new as these would all be listed twice.
    measure(folder, arguments)


if __name__ == "__main__":
    main()
