"""Today's exports of MiniLM against onnxruntime called directly, and the analysis of BERT-base.

`make test-zoo` exports the models.
"""

import sys
import time
from pathlib import Path

import calls
import harness
import load
import workloads
import works
from harness import spread
from onnxserve.analysis.batchability import read_layout
from onnxserve.analysis.signature import read_signature
from onnxserve.config.model_config import BatchingConfig
from onnxserve.schemas.model_file import read_outline

# The first is the yardstick: what the others should reach.
SERVED = ["minilm-older", "minilm", "minilm-fused", "minilm-older-fused"]
_CALLERS = 32
_WARM_UP_S = 0.5


def direct_rate(session, requests, seconds: float) -> float:
    count, began = 0, time.monotonic()
    with harness.on_server_core():
        while time.monotonic() < began + seconds:
            for inputs in requests:
                session.run(None, inputs)
            count += len(requests)
    return count / (time.monotonic() - began)


def compare(path: Path, rounds: int, seconds: float) -> None:
    session = workloads.one_thread_session(path)
    requests = [inputs for inputs, _ in works.examples("minilm")]
    sent = [
        calls.v2_binary("minilm", each, "request").expecting(workloads.answers(session, each))
        for each in requests
    ]
    with harness.onnxserve(f"minilm={path}") as server:
        load.closed_loop(server, sent, _CALLERS, _WARM_UP_S)
        pairs = [
            (
                load.closed_loop(server, sent, _CALLERS, seconds).rate,
                direct_rate(session, requests, seconds),
            )
            for _ in range(rounds)
        ]
    served, direct = (spread(each) for each in zip(*pairs, strict=True))
    ratio = spread([ours / theirs for ours, theirs in pairs], 2)
    print(f"{path.stem}: served {served}, direct {direct} a second; ratio {ratio}", flush=True)


def analysis(path: Path, rounds: int) -> None:
    outline, analysis_s, added_s = read_outline(path), [], []
    signature = read_signature(outline, {each.name: ("", ()) for each in outline.graph.output})
    for _ in range(rounds):
        began = time.monotonic()
        layout = read_layout(outline, signature, BatchingConfig())
        analysis_s.append(time.monotonic() - began)
        assert layout.padding and not layout.padding.obstacle, "it stopped short of the end"
        ready_s = []
        for mode in ("auto", "off"):
            with harness.onnxserve(f"bert={path}", f"--batching={mode}") as server:
                ready_s.append(server.ready_s)
        added_s.append(ready_s[0] - ready_s[1])
    print(f"{path.stem}: the analysis takes {spread(analysis_s, 2)} s;", end=" ")
    print(f"with the probes, deciding adds {spread(added_s, 2)} s to loading")


if __name__ == "__main__":
    parser = harness.parser(__doc__, [*SERVED, "bert-base"], rounds=5, seconds=1)
    parser.add_argument("--zoo", type=Path, default=workloads.FOLDER.parent / "zoo" / "models")
    arguments = parser.parse_args()
    harness.require_machine()
    for name in arguments.only:
        if not (path := arguments.zoo.resolve() / f"{name}.onnx").exists():
            sys.exit(f"{path} is missing; `make test-zoo` exports it")
        if name in SERVED:
            compare(path, arguments.rounds, arguments.seconds)
        else:
            analysis(path, arguments.rounds)
