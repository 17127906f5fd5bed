"""What a model process costs, against the same model in the worker, and what a crash costs."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence

import httpx
import numpy as np

import calls
import harness
import load
import workloads
import works
from harness import Running, spread

# Each has its model, dialect, callers and seconds.
_COSTS = {
    "tiny": ("tiny", calls.v2_json, 32, 0.4),
    "tiny-alone": ("tiny", calls.v2_json, 1, 0.4),
    "minilm": ("minilm", calls.v2_binary, 32, 1),
    "resnet": ("resnet", calls.v2_binary, 8, 0.7),
}
_QUIET_BETWEEN_CRASHES_S = 10.5  # After less, restarts are delayed.


@contextlib.contextmanager
def both_placements(model: str) -> Iterator[Sequence[Running]]:
    (source,) = harness.sources(workloads.models(model))
    with (
        harness.onnxserve(source, "--placement=process") as apart,
        harness.onnxserve(source) as own,
    ):
        yield apart, own


def cost(name: str, rounds: int, seconds: float | None) -> None:
    model, make_call, callers, usual_s = _COSTS[name]
    sent = works.prepared(model, make_call)
    with both_placements(model) as servers:
        for server in servers:
            load.closed_loop(server, sent, callers, 0.2)
        pairs = [
            [load.closed_loop(each, sent, callers, seconds or usual_s) for each in servers]
            for _ in range(rounds)
        ]
    ratio = spread([apart.rate / own.rate for apart, own in pairs], 2)
    added_us = spread([(apart.p50_ms - own.p50_ms) * 1e3 for apart, own in pairs])
    own_us = statistics.median(own.p50_ms for _, own in pairs) * 1e3
    latency = f"; p50 {added_us} µs over {own_us:.0f}" if callers == 1 else ""
    print(f"{name}: a process gives {ratio} of the worker's rate{latency}", flush=True)


def memory(_rounds: int) -> None:
    """Four workers and default flags, against four with a model that weighs nothing."""
    held_mb = {}
    for model, inputs in (("tiny", workloads.tiny_inputs()), ("heavy", workloads.heavy_inputs())):
        (source,), (call,) = (
            harness.sources(workloads.models(model)),
            works.prepared(model, calls.v2_binary, [inputs]),
        )
        with harness.onnxserve(source, "--workers=4", cores=harness.CORES) as server:
            load.closed_loop(server, [call], 16, 1)
            held_mb[model] = server.proportional_mb()
    size_mb, added_mb = workloads.model("heavy").stat().st_size / 1e6, np.ptp([*held_mb.values()])
    print(
        f"memory: a model of {size_mb:.0f} MB adds {added_mb:.0f}: {added_mb / size_mb:.2f} times"
    )


def crashes(rounds: int) -> None:
    fatal = {"inputs": {"a": [-(2**63)], "b": [-1]}}
    sources = harness.sources(workloads.models("divide", "tiny"))
    with (
        harness.onnxserve(*sources, cores=harness.CORES) as server,
        httpx.Client(timeout=60) as client,
    ):
        url, outages_s = f"{server.url}/v1/models/divide:predict", []
        with contextlib.suppress(httpx.TransportError):
            client.post(url, json=fatal)  # It ends the worker, and moves.
        for _ in range(rounds):
            client.post(url, json={"inputs": {"a": [6], "b": [2]}}).raise_for_status()
            time.sleep(_QUIET_BETWEEN_CRASHES_S if outages_s else 0)
            began = time.monotonic()
            if (status := client.post(url, json=fatal).status_code) != 500:
                raise RuntimeError(f"the fatal request got {status}")
            client.post(url, json={"inputs": {"a": [6], "b": [2]}}).raise_for_status()
            outages_s.append(time.monotonic() - began)
        print(f"crashes: from the fatal request to the next answer {spread(outages_s, 2)} s")
        began, began_cpu_s, count = time.monotonic(), _all_cpu_s(server), 0
        while time.monotonic() < began + 30:
            count += client.post(url, json=fatal).status_code == 500
        share = (_all_cpu_s(server) - began_cpu_s) / (span_s := time.monotonic() - began)
        print(f"crashes: {count} in {span_s:.0f} s of fatal requests take {share:.0%} of a core")


def _all_cpu_s(server: Running) -> float:
    """With that of the processes that have ended."""
    return sum(sum(each.cpu_times()[:4]) for each in server.processes())


_OTHERS = {"memory": memory, "crashes": crashes}

if __name__ == "__main__":
    arguments = harness.parser(__doc__, [*_COSTS, *_OTHERS], rounds=7, seconds=None).parse_args()
    harness.require_machine()
    for name in arguments.only:
        if name in _COSTS:
            cost(name, arguments.rounds, arguments.seconds)
        else:
            _OTHERS[name](min(arguments.rounds, 3))
