"""The rate that `onnxserve bench` finds against h2load's, and the time that a default run takes.

Both call the same server with the same body. h2load's rate is the highest that any number of
connections reaches with a p99 within the bound. Its callers wait for their replies, and so never
arrive in bursts: where the bound is only a few runs long, they can keep a server busier than
Poisson arrivals can. The looser bound shows how much of a difference comes from that.
They also slow down with the machine, so h2load gives a mean, where bench gives a rate that held
through the slow spells.

Two controls tell those causes from a fault of bench. The model `steady` sleeps, so its capacity
does not follow the machine's speed. And bench's generator is run as h2load runs, in turns with it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import harness
import workloads
from harness import spread
from onnxserve.cli.sizing.generator import Address, Generator
from onnxserve.cli.sizing.requests import Request

_BOUNDS_S = (0.05, 0.5)
_CONNECTIONS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1000)  # Up to as many as bench opens.
_TOLERANCE, _TIME_LIMIT_S = 0.15, 120
_BENCH = (sys.executable, "-m", "onnxserve", "bench", "--json")
_WAITING_CALLERS, _TURNS = 32, 9
_SLEEPER = """
import time

def predict(inputs, models):
    time.sleep(0.004)
    return {"y": inputs["x"]}
"""


class Case(NamedTuple):
    source: Path
    route: str
    body: dict


def _rows(inputs: workloads.Inputs) -> dict:
    return {"inputs": {name: values.tolist() for name, values in inputs.items()}}


def case(name: str, folder: Path) -> Case:
    route = f"/v1/models/{name}:predict"
    if name == "tiny":
        path = workloads.write_tiny(folder / "tiny.onnx")
        return Case(path, route, _rows(workloads.tiny_inputs()))
    if name == "pipeline":
        path = workloads.write_pipeline(folder / "pipeline.onnx")
        return Case(path, route, _rows(workloads.table_inputs(1)))
    if name == "steady":
        (path := folder / name).mkdir()
        (path / "model.py").write_text(_SLEEPER)
        signature = {"inputs": {"x": "float32[batch]"}, "outputs": {"y": "float32[batch]"}}
        (path / "config.yaml").write_text(json.dumps(signature))
        return Case(path, route, {"instances": [1]})
    return Case(workloads.minilm_path(), route, _rows(workloads.minilm_inputs()))


def h2load(url: str, body: Path, connections: int, seconds: float) -> tuple[float, float]:
    """The rate and the p99 in seconds. As in bench, a reply that is no 200 counts as late."""
    log = body.with_name("h2load.log")
    log.unlink(missing_ok=True)
    flags = ["--h1", f"--clients={connections}", f"--duration={round(seconds * 1000)}ms"]
    flags += ["--warm-up-time=500ms", f"--data={body}", f"--log-file={log}"]
    command = ["h2load", *flags, "--header=content-type: application/json", url]
    subprocess.run(command, check=True, capture_output=True, timeout=seconds + 60)
    _, statuses, latencies_us = np.loadtxt(log, ndmin=2).T
    is_good = statuses == 200
    p99_us = np.percentile(np.where(is_good, latencies_us, np.inf), 99, method="higher")
    return int(is_good.sum()) / seconds, float(p99_us) / 1e6


def confirmed_rate(url: str, body: Path, sweep: list, bound_s: float, seconds: float) -> float:
    """The best of many short runs is also the luckiest, so it is run again, as bench's is."""
    for _, p99_s, connections in sorted(sweep, reverse=True):
        if p99_s <= bound_s and (again := h2load(url, body, connections, seconds))[1] <= bound_s:
            return again[0]
    return np.nan


def bench(*arguments: object, **options) -> dict:
    ended = subprocess.run([*_BENCH, *map(str, arguments)], capture_output=True, **options)
    if not ended.stdout:
        sys.exit(ended.stderr.decode())
    return json.loads(ended.stdout)


def compare_generators(name: str, own: Case, body: Path) -> None:
    requests, ratios = [Request(own.route, body.read_bytes(), name)], []
    with (
        harness.onnxserve(f"{name}={own.source}", "--allow-python") as server,
        Generator(Address(server.url), requests, False, _WAITING_CALLERS, lambda: None) as ours,
    ):
        for _ in range(_TURNS):
            theirs, _ = h2load(server.url + own.route, body, _WAITING_CALLERS, 1)
            found = ours.back_to_back(_WAITING_CALLERS, 1, time.perf_counter() + 30)
            ratios.append(found.rate / theirs)
    print(f"{name}, {_WAITING_CALLERS} callers who wait: ratio {spread(ratios, 2)}", flush=True)


def compare(name: str, own: Case, body: Path, rounds: int, seconds: float) -> None:
    ours, theirs = ({bound_s: [] for bound_s in _BOUNDS_S} for _ in range(2))
    limited = set()
    with harness.onnxserve(f"{name}={own.source}", "--allow-python") as server:
        for _ in range(rounds):
            url = server.url + own.route
            sweep = [(*h2load(url, body, each, seconds), each) for each in _CONNECTIONS]
            for bound_s in _BOUNDS_S:
                theirs[bound_s].append(confirmed_rate(url, body, sweep, bound_s, 3 * seconds))
                found = bench(server.url, name, f"--p99={bound_s}s", f"--requests={body}")
                ours[bound_s].append(found["rate"] or np.nan)
                limited |= {bound_s} if found["is_generator_the_limit"] else set()
    for bound_s in _BOUNDS_S:
        ratios = np.divide(ours[bound_s], theirs[bound_s])
        verdict = "within" if abs(np.median(ratios) - 1) <= _TOLERANCE else "NOT within"
        print(
            f"{name}, p99 {bound_s * 1000:g} ms: bench {spread(ours[bound_s])}, "
            f"h2load {spread(theirs[bound_s])} a second; ratio {spread(list(ratios), 2)}, "
            f"{verdict} {_TOLERANCE:.0%}{'; its generator was the limit' * (bound_s in limited)}",
            flush=True,
        )


def time_default_run(name: str, own: Case) -> None:
    began = time.monotonic()
    found = bench(
        own.source, "--allow-python", preexec_fn=lambda: os.sched_setaffinity(0, harness.CORES)
    )
    took_s = time.monotonic() - began
    print(
        f"{name}, default flags: {took_s:.0f} s, {'' if took_s <= _TIME_LIMIT_S else 'NOT '}within "
        f"{_TIME_LIMIT_S}; {found['rate'] or 0:,.0f} a second {found['settings']}, "
        f"of {len(found['tried'])} settings",
        flush=True,
    )


if __name__ == "__main__":
    parser = harness.parser(__doc__, ["tiny", "pipeline", "minilm", "steady"], rounds=3, seconds=2)
    arguments = parser.parse_args()
    if not shutil.which("h2load"):
        sys.exit("h2load is missing; Debian has it in nghttp2-client")
    harness.require_machine()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            own, body = case(name, Path(folder)), Path(folder, "body.json")
            body.write_text(json.dumps(own.body, separators=(",", ":")))
            compare_generators(name, own, body)
            compare(name, own, body, arguments.rounds, arguments.seconds)
            time_default_run(name, own)
