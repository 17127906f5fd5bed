"""What a traffic split and a shadow cost a model's callers, against the model without a release."""

import shutil
import tempfile
from pathlib import Path

import calls
import harness
import load
import workloads
import works
from harness import spread

# Each has its model, dialect, callers and seconds.
_CASES = {
    "tiny": ("tiny", calls.v2_json, 32, 0.5),
    "tiny-alone": ("tiny", calls.v2_json, 1, 0.5),
    "resnet": ("resnet", calls.v2_binary, 8, 1),
}
_RELEASES = {"split": "traffic: {1: 90, 2: 10}", "shadow": "shadow: 2"}


def cost(name: str, kind: str, rounds: int, seconds: float | None) -> None:
    model, make_call, callers, usual_s = _CASES[name]
    sent, (plain,) = works.prepared(model, make_call), harness.sources(workloads.models(model))
    with tempfile.TemporaryDirectory() as repository:
        folder = Path(repository, model)
        for version in ("1", "2"):
            (folder / version).mkdir(parents=True)
            shutil.copy(workloads.model(model), folder / version / "model.onnx")
        (folder / "release.yaml").write_text(_RELEASES[kind])
        with harness.onnxserve(folder) as released, harness.onnxserve(plain) as usual:
            pairs = [
                [
                    load.closed_loop(it, sent, callers, seconds or usual_s)
                    for it in (released, usual)
                ]
                for _ in range(rounds + 1)
            ][1:]  # The first warms up.
    ratio = spread([own.rate / other.rate for own, other in pairs], 2)
    added_us = spread([(own.p50_ms - other.p50_ms) * 1e3 for own, other in pairs])
    print(f"{name}: a {kind} leaves {ratio} of the rate, and adds {added_us} µs to p50", flush=True)


if __name__ == "__main__":
    arguments = harness.parser(__doc__, [*_CASES], rounds=7, seconds=None).parse_args()
    harness.require_machine()
    for case in arguments.only:
        for each in _RELEASES:
            cost(case, each, arguments.rounds, arguments.seconds)
