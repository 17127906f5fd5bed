"""What a very large tensor costs, and what a second worker adds."""

import time

import calls
import harness
import load
import workloads
import works
from harness import spread


def large_tensors(rounds: int, _seconds: float) -> None:
    requests = [workloads.image_inputs(count=count) for count in (10, 100)]
    for title, make_call in (
        ("binary REST", calls.v2_binary),
        ("TensorProto over REST", calls.tensorproto_binary),
        ("gRPC", calls.v2_grpc),
    ):
        with works.started(works.OURS, workloads.models("image")) as server:
            idle_mb, sent = server.resident_mb(), works.prepared("image", make_call, requests)
            for call in sent:
                call.check(call.send(server))
            ratios = []
            for _ in range(rounds):
                small, large = (_seconds_per_byte(server, call) for call in sent)
                ratios.append(large / small)
            peak_mb, body_mb = server.peak_resident_mb(), len(sent[1].body) / 1e6
            print(
                f"{title}: time per byte at 60 MB is {spread(ratios, 2)} of that at 6 MB; "
                f"peak {peak_mb:.0f} MB, {(peak_mb - idle_mb) / body_mb:.1f} bodies over idle",
                flush=True,
            )


def _seconds_per_byte(server: harness.Running, call: calls.Call) -> float:
    with call.sender(server) as send:
        started = time.monotonic()
        send()
        return (time.monotonic() - started) / len(call.body)


def second_worker(rounds: int, seconds: float) -> None:
    """On a machine with two cores, the load has to share the second."""
    for model, make_call in (("tiny", calls.v2_json), ("minilm", calls.v2_binary)):
        (source,), sent = harness.sources(workloads.models(model)), works.prepared(model, make_call)
        with (
            harness.onnxserve(source) as one_core,
            harness.onnxserve(source, cores=harness.CORES[:2]) as one_worker,
            harness.onnxserve(source, "--workers=2", cores=harness.CORES[:2]) as two_workers,
        ):
            servers = (one_core, one_worker, two_workers)
            for server in servers:
                load.closed_loop(server, sent, 32, 0.2)
            rates = [
                [load.closed_loop(each, sent, 32, 2 * seconds).rate for each in servers]
                for _ in range(rounds)
            ]
            alone_ms = [
                [load.closed_loop(each, sent, 1, seconds).p50_ms for each in servers]
                for _ in range(rounds)
            ]
        one, two = (spread([each[at] / each[0] for each in rates], 2) for at in (1, 2))
        print(f"{model}, two cores against one: one worker {one}, two workers {two}")
        rate, latency = (spread([a / b for _, a, b in each], 2) for each in (rates, alone_ms))
        print(
            f"{model}, one worker against two: rate {rate}, one caller's p50 {latency}", flush=True
        )


CELLS = {"large": large_tensors, "workers": second_worker}

if __name__ == "__main__":
    arguments = harness.parser(__doc__, CELLS, rounds=5, seconds=0.4).parse_args()
    harness.require_machine()
    for name in arguments.only:
        CELLS[name](arguments.rounds, arguments.seconds)
