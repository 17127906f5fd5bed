"""ResNet-50 and BERT-base on a GPU, beside onnxruntime called directly and Triton from pip."""

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import httpx
import numpy as np
import onnxruntime

import architectures
import calls
import harness
import load
import peers
from calls import Call, Inputs
from harness import Running, spread

CELLS = {
    "resnet50": ("resnet50", calls.v2_binary),
    "resnet50-grpc": ("resnet50", calls.v2_grpc),
    "bert": ("bert", calls.v2_binary),
}
_PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
_DISTINCT_REQUESTS = 8
# Of an output's largest value. TF32 rounds by the kernel, which depends on the batch's size.
_TOLERANCES = {"cuda": 1e-2, "cpu": 1e-4}
_HEADINGS = (
    "Work|Requests a second|Generator busy|Direct, rows a second|To direct (target 0.8)"
    "|To Triton (target 1.3)|One caller beyond direct, ms (target 1)"
)


@dataclasses.dataclass(frozen=True)
class RoundedCall(Call):
    tolerance: float = 0

    def check(self, reply: bytes) -> None:
        for answer, expected in zip(self.read(reply), self.expected, strict=True):
            limit = self.tolerance * np.abs(expected).max()
            np.testing.assert_allclose(np.ravel(answer), expected.ravel(), rtol=0, atol=limit)


def open_directly(path: Path, provider: str, threads: int) -> onnxruntime.InferenceSession:
    if provider == "cuda":
        onnxruntime.preload_dlls()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, [_PROVIDERS[provider]])
    if _PROVIDERS[provider] not in session.get_providers():
        raise SystemExit(
            f"{_PROVIDERS[provider]} did not start; without a GPU, give --provider cpu"
        )
    return session


def direct_run_s(
    session: onnxruntime.InferenceSession, requests: Sequence[Inputs], rows: int, seconds: float
) -> float:
    """The median, from the host's arrays to the host's arrays, of a batch that is ready made."""
    batch = {
        name: np.concatenate([requests[row % len(requests)][name] for row in range(rows)])
        for name in requests[0]
    }
    session.run(None, batch)  # The first run of a shape plans its kernels.
    times_s, ends_at = [], time.perf_counter() + seconds
    while (began := time.perf_counter()) < ends_at or not times_s:
        session.run(None, batch)
        times_s.append(time.perf_counter() - began)
    return statistics.median(times_s)


def start_ours(
    model: str, path: Path, scratch: Path, cores: Sequence[int], arguments: argparse.Namespace
) -> contextlib.AbstractContextManager[Running]:
    """On a GPU, with default settings. On the CPU, with those that a GPU has by default."""
    flags = [f"--execution-providers={arguments.provider}", *arguments.server_flags]
    if arguments.provider == "cpu":
        config = {
            "placement": "process",
            "session": {"io_binding": True},
            "pool": {"concurrency": 2},
            "batching": {"steps": batch_sizes(arguments.callers)},
        }
        (scratch / "config.yaml").write_text(json.dumps(config))
        flags.append(f"--config={scratch / 'config.yaml'}")
    return harness.onnxserve(f"{model}={path}", *flags, cores=cores)


def batch_sizes(callers: int) -> list[int]:
    return [2**power for power in range(callers.bit_length())]


def measure(cell: str, scratch: Path, arguments: argparse.Namespace) -> list[str]:
    (model, make_call), seconds, provider = CELLS[cell], arguments.seconds, arguments.provider
    cores = harness.CORES[:-1] or harness.CORES
    path, make_inputs = architectures.write(model, scratch / "model.onnx", arguments.small)
    requests = list(map(make_inputs, range(_DISTINCT_REQUESTS)))

    def on_servers_cores(work: Callable, *more: object):
        os.sched_setaffinity(0, cores)
        try:
            return work(*more)
        finally:
            os.sched_setaffinity(0, {harness.LOAD_CORE})

    session = on_servers_cores(open_directly, path, provider, len(cores))

    def direct_s(rows: int) -> float:
        return on_servers_cores(direct_run_s, session, requests, rows, seconds / 2)

    def calls_to(name: str) -> list[Call]:
        made = (make_call(name, each).expecting(session.run(None, each)) for each in requests)
        return [RoundedCall(**vars(each), tolerance=_TOLERANCES[provider]) for each in made]

    best_rows = max(batch_sizes(arguments.callers), key=lambda rows: rows / direct_s(rows))
    with contextlib.ExitStack() as running:
        ours = running.enter_context(start_ours(model, path, scratch, cores, arguments))
        described = httpx.get(f"{ours.url}/v1/models/{model}/metadata").json()
        if not (described["session"]["io_binding"] and described["session"].get("batch_steps")):
            raise SystemExit(f"{model} is not bound and rounded: {described['batching']}")
        entrants = [(ours, sent := calls_to(model))]
        if not arguments.without_triton:
            names = (model, model + peers.UNMERGED)
            started = peers.pip_triton(dict.fromkeys(names, path), scratch, provider, cores)
            triton = running.enter_context(started)
            entrants += [(triton, calls_to(name)) for name in names]
        rounds = []
        for _ in range(arguments.rounds + 1):  # The first warms them up.
            busy, *others = (
                load.closed_loop(*each, arguments.callers, seconds) for each in entrants
            )
            extra_ms = load.closed_loop(ours, sent, 1, seconds / 2).p50_ms - direct_s(1) * 1e3
            best_other = max((each.rate for each in others), default=np.nan)
            direct = best_rows / direct_s(best_rows)
            rounds.append((busy.rate, busy.generator_share, direct, best_other, extra_ms))
    rate, generator_share, direct, triton_rate, extra_ms = np.transpose(rounds[1:])
    return [
        cell + " (small)" * arguments.small,
        spread(rate),
        f"{np.median(generator_share):.0%}",
        f"{spread(direct)} in batches of {best_rows}",
        spread(rate / direct, 2),
        "not run" if arguments.without_triton else spread(rate / triton_rate, 2),
        spread(extra_ms, 2),
    ]


def main() -> None:
    parser = harness.parser(__doc__, CELLS, rounds=3, seconds=5)
    parser.add_argument("--provider", choices=_PROVIDERS, default="cuda")
    parser.add_argument("--callers", type=int, default=128, help="also the largest direct batch")
    parser.add_argument("--small", action="store_true", help="narrow models, to try the script")
    parser.add_argument("--without-triton", action="store_true")
    parser.add_argument("server_flags", nargs="*", help="for onnxserve, after --")
    arguments = parser.parse_args()
    # The server would spread over all of them, and the others use one.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if not arguments.small:
        harness.require_machine()

    print(f"On {_PROVIDERS[arguments.provider]}, with {arguments.callers} callers:\n")
    print(f"| {_HEADINGS.replace('|', ' | ')} |\n{'|---' * len(_HEADINGS.split('|'))}|")
    for cell in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"| {' | '.join(measure(cell, Path(scratch), arguments))} |", flush=True)


if __name__ == "__main__":
    main()
