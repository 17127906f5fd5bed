"""onnxserve beside its peers, each on one core, in turns. Prints Markdown tables."""

import argparse
import asyncio
import contextlib
import functools
import itertools
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

import calls
import harness
import load
import peers
import workloads
import works
from harness import Running, spread
from load import Round
from works import Work

Measure = Callable[[], Round]
Results = dict[str, list[Round]]  # By entrant.

P99_BOUND_S = 0.1
_POISSON_SECONDS = 4
_POISSON_STEPS = 6
_MERGING_PEERS = (works.TRITON, works.MLSERVER)


def ours(*flags: str, **options) -> Callable[[peers.Models, Path], peers.Started]:
    def start(models: peers.Models, _: Path) -> peers.Started:
        return harness.onnxserve(*(f"{n}={p}" for n, p in models.items()), *flags, **options)

    return start


STARTERS = {
    works.OURS: ours(),
    works.H2CORN: ours("--grpc-engine=h2corn"),
    works.NO_SHORTCUT: ours(env=harness.control("no_shortcut")),
    works.TRITON: peers.pip_triton,
    works.MLSERVER: peers.mlserver,
    works.FASTAPI: peers.fastapi_route,
    works.EMPTY_GRPCIO: peers.empty_grpcio,
}


@contextlib.contextmanager
def started(name: str, models: peers.Models):
    with tempfile.TemporaryDirectory() as scratch, STARTERS[name](models, Path(scratch)) as server:
        yield server


def write_models(folder: Path) -> dict[str, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    return {
        "tiny": workloads.write_tiny(folder / "tiny.onnx"),
        "image": workloads.write_image_model(folder / "image.onnx"),
        "resnet": workloads.write_resnet18(folder / "resnet.onnx"),
        "embedder": workloads.write_embedder(folder / "embedder"),
        "minilm": Path(shutil.copyfile(workloads.minilm_path(), folder / "minilm.onnx")),
    }


def directly(session, work: Work) -> Round:
    """One request after another, with no server."""
    latencies_s, began, began_cpu_s = [], time.monotonic(), time.process_time()
    with harness.on_server_core():
        for inputs in itertools.cycle(work.requests):
            if (before := time.monotonic()) > began + work.seconds and inputs is work.requests[0]:
                break
            session.run(None, inputs)
            latencies_s.append(time.monotonic() - before)
    span_s = time.monotonic() - began
    return Round.of(latencies_s, span_s, (time.process_time() - began_cpu_s) / span_s)


def checked_measure(server: Running, work: Work, sent: list[calls.Call], expected: list) -> Measure:
    """Checks every answer first, and one after each round: a server may change its ways."""
    checks = [
        functools.partial(each.check, server, own)
        for each, own in zip(sent, expected, strict=False)
    ]
    for check in checks:
        check()

    def measure() -> Round:
        if len(sent) > 1:
            result = load.varied(server, sent, work.callers, work.seconds)
        else:
            result = load.h2load(server, sent[0], work.callers, work.seconds)
        for check in checks[:1]:
            check()
        return result

    return measure


def run_work(work: Work, path: Path, outside: Mapping[str, Running], rounds: int) -> Results:
    session = workloads.one_thread_session(path)
    expected = [
        workloads.embedding(session, each) if isinstance(each, str) else session.run(None, each)[0]
        for each in work.requests
    ]
    measures: dict[str, Measure] = {}

    def measure_of(name: str, server: Running, make_call: works.MakeCall, model: str) -> Measure:
        sent = [make_call(model, inputs) for inputs in work.requests]
        return checked_measure(server, work, sent, [] if name == works.EMPTY_GRPCIO else expected)

    with contextlib.ExitStack() as running:
        for name in [*work.entrants, *(outside if works.TRITON in work.entrants else ())]:
            if name == works.DIRECT:
                measures[name] = functools.partial(directly, session, work)
                continue
            names = [work.model, *[work.model + peers.UNMERGED] * (name in _MERGING_PEERS)]
            models = dict.fromkeys(names, path)
            server = outside.get(name) or running.enter_context(started(name, models))
            if work.make_call is calls.v2_grpc and not server.grpc_address:
                continue
            settings = [measure_of(name, server, work.make_call, model) for model in models]
            # This also warms each one up.
            trials = [[each().rate for each in settings] for _ in range(3)]
            measures[name] = settings[int(np.median(trials, axis=0).argmax())]
            for dialect, make_call in work.dialects.items() if name == works.OURS else ():
                measures[dialect] = measure_of(name, server, make_call, work.model)
        results: Results = {name: [] for name in measures}
        for _ in range(rounds):
            for name, measure in measures.items():
                results[name].append(measure())
    return results


def highest_rate(server: Running, model: str) -> float:
    """Of Poisson arrivals of sentences that keeps p99 within the bound, by bisection."""
    sent = [calls.v2_binary(model, inputs) for inputs in works.SENTENCES]

    async def is_within_bound(rate: float) -> bool:
        pool, choices = load.HttpPool(server), random.Random(0)

        async def outcome() -> str:
            reply = await pool.send(choices.choice(sent))
            return reply if isinstance(reply, str) else "good"

        latencies_s = await load.poisson(outcome, rate, _POISSON_SECONDS)
        pool.close()
        return (
            list(latencies_s) == ["good"] and np.percentile(latencies_s["good"], 99) <= P99_BOUND_S
        )

    low, high = 0.0, 1.2 * load.varied(server, sent, 32, 2).rate
    for _ in range(_POISSON_STEPS):
        middle = (low + high) / 2
        low, high = (middle, high) if asyncio.run(is_within_bound(middle)) else (low, middle)
    return low


def report_poisson(path: Path, outside: Mapping[str, Running]) -> None:
    print(f"\n| MiniLM | Highest Poisson rate with p99 within {P99_BOUND_S * 1000:.0f} ms |")
    print("|---|---|")
    with contextlib.ExitStack() as running:
        names = (works.OURS, works.TRITON, works.FASTAPI)
        servers = {name: running.enter_context(started(name, {"minilm": path})) for name in names}
        servers |= outside
        # Triton merges only sentences of one length, which costs it nothing.
        rounds = [[highest_rate(each, "minilm") for each in servers.values()] for _ in range(3)]
        for name, rates in zip(servers, zip(*rounds, strict=True), strict=True):
            print(f"| {name} | {spread(rates)} |", flush=True)


def report_start_up(path: Path) -> None:
    print("\n| Serving tiny | Seconds to ready | MB after load |\n|---|---|---|")
    for name in (works.OURS, works.TRITON, works.MLSERVER, works.FASTAPI):
        ready_s, memory_mb = [], []
        for _ in range(3):
            with started(name, {"tiny": path}) as server:
                load.h2load(server, calls.v2_json("tiny", workloads.tiny_inputs()), 32, 0.5)
                ready_s.append(server.ready_s)
                memory_mb.append(server.proportional_mb())
        print(f"| {name} | {spread(ready_s, 1)} | {spread(memory_mb)} |", flush=True)


def report_rates(work: Work, results: Results) -> None:
    for index, (name, rounds) in enumerate(results.items()):
        cpu_us, p50_ms, p99_ms = np.median(rounds, axis=0)[1:]
        rates = spread([each.rate for each in rounds])
        cpu = f"{cpu_us:,.0f}" if cpu_us else "unknown"
        cells = ("" if index else work.title, name, rates, cpu, f"{p50_ms:.2f}", f"{p99_ms:.2f}")
        print(f"| {' | '.join(cells)} |", flush=True)


def report_targets(measured: Mapping[str, Results]) -> None:
    print("\n| Work | Ratio of | Target | Measured | Met |\n|---|---|---|---|---|")
    for key, results in measured.items():
        for own, target, other in works.WORKS[key].targets:
            ratios = [a.rate / b.rate for a, b in zip(results[own], results[other], strict=True)]
            verdict = "yes" if statistics.median(ratios) >= target else "**no**"
            title = works.WORKS[key].title
            print(f"| {title} | {own} to {other} | {target} | {spread(ratios, 2)} | {verdict} |")


def outside_server(text: str) -> tuple[str, Running]:
    name, _, addresses = text.partition("=")
    url, _, grpc_address = addresses.partition(",")
    if not url.startswith("http://"):
        raise argparse.ArgumentTypeError("expected NAME=http://HOST:PORT[,GRPC_HOST:PORT]")
    return name, Running(url.rstrip("/"), grpc_address)


def main() -> None:
    extras = ["poisson", "start-up"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*works.WORKS, *extras], help="run only these")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--peer",
        type=outside_server,
        action="append",
        default=[],
        metavar="NAME=URL[,GRPC_ADDRESS]",
        help="also time a running Open Inference server that serves the models of --models",
    )
    parser.add_argument(
        "--models", type=Path, default=Path("build/bench"), help="where they are written"
    )
    parser.add_argument("--chart", type=Path, default=Path("build/benchmarks.svg"))
    arguments = parser.parse_args()
    harness.require_machine()
    chosen, outside = arguments.only or [*works.WORKS, *extras], dict(arguments.peer)
    models = write_models(arguments.models.resolve())

    print("| Work | Server | Requests a second | CPU, µs each | p50, ms | p99, ms |")
    print("|---|---|---|---|---|---|")
    measured = {}
    for key, work in works.WORKS.items():
        if key in chosen:
            measured[key] = run_work(work, models[work.model], outside, arguments.rounds)
            report_rates(work, measured[key])
    report_targets(measured)
    if "poisson" in chosen:
        report_poisson(models["minilm"], outside)
    if "start-up" in chosen:
        report_start_up(models["tiny"])
    if measured:
        import chart  # It takes seconds, and has no part in measuring.

        chart.draw(
            {works.WORKS[key].title: each for key, each in measured.items()}, arguments.chart
        )


if __name__ == "__main__":
    main()
