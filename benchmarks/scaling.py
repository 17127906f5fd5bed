"""What a very large tensor costs, what a second worker adds, and what metrics take."""

import functools
import tempfile
import threading
import time
from pathlib import Path
from urllib.request import urlopen

import httpx

import calls
import harness
import load
import workloads
import works
from harness import spread

ROUNDS = 9


def large_tensors(folder: Path) -> None:
    model = workloads.write_image_model(folder / "image.onnx")
    session = workloads.one_thread_session(model)
    for title, make_call, flags in (
        ("binary REST", calls.v2_binary, ()),
        ("TensorProto over REST", calls.tensorproto_binary, ()),
        ("gRPC, grpcio", calls.v2_grpc, ()),
        ("gRPC, h2corn", calls.v2_grpc, ("--grpc-engine=h2corn",)),
    ):
        with harness.onnxserve(model, *flags) as server:
            idle_mb, sent = server.resident_mb(), []
            for inputs in map(workloads.image_inputs, (10, 100)):
                sent.append(make_call("image", inputs))
                sent[-1].check(server, session.run(None, inputs)[0])
            ratios = []
            for _ in range(ROUNDS):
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


def second_worker(folder: Path) -> None:
    """On a machine with two cores, the load has to share the second."""
    tiny = workloads.write_tiny(folder / "tiny.onnx")
    sentences = [calls.v2_binary("model", inputs) for inputs in works.SENTENCES]
    tiny_call = calls.v2_json("tiny", workloads.tiny_inputs())
    for title, model, measure in (
        ("tiny", tiny, functools.partial(load.h2load, call=tiny_call, seconds=0.5)),
        (
            "MiniLM",
            workloads.minilm_path(),
            functools.partial(load.varied, calls=sentences, seconds=1),
        ),
    ):
        with (
            harness.onnxserve(model) as one_core,
            harness.onnxserve(model, cores=harness.CORES[:2]) as one_worker,
            harness.onnxserve(model, "--workers=2", cores=harness.CORES[:2]) as two_workers,
        ):
            servers = (one_core, one_worker, two_workers)
            rounds = [[measure(each, callers=32).rate for each in servers] for _ in range(ROUNDS)]
        one, two = (spread([each[at] / each[0] for each in rounds], 2) for at in (1, 2))
        print(f"{title}, two cores against one: one worker {one}, two workers {two}", flush=True)


def metrics(folder: Path) -> None:
    """Against a server that records nothing. The other is also scraped in each round."""
    tiny = workloads.write_tiny(folder / "tiny.onnx")
    call = calls.v2_json("tiny", workloads.tiny_inputs())
    without = harness.control("no_metrics")
    with harness.onnxserve(tiny) as usual, harness.onnxserve(tiny, env=without) as bare:
        ratios = []
        for _ in range(5 * ROUNDS):
            threading.Timer(0.3, lambda: urlopen(f"{usual.url}/metrics").close()).start()
            rates = [load.h2load(each, call, 32, 0.3).rate for each in (usual, bare)]
            ratios.append(rates[0] / rates[1])
        counted = ['outcome="success"' in httpx.get(f"{s.url}/metrics").text for s in (usual, bare)]
    assert counted == [True, False]
    print(f"tiny, with metrics against without: {spread(ratios, 2)}")


if __name__ == "__main__":
    harness.require_machine()
    with tempfile.TemporaryDirectory() as scratch:
        large_tensors(Path(scratch))
        second_worker(Path(scratch))
        metrics(Path(scratch))
