"""`batching: auto` against `off`, and what the decision adds to loading."""

import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import calls
import harness
import load
import workloads
from harness import Running, spread

Measure = Callable[[Running], load.Round]


def compare(model: Path, rounds: int, measures: dict[str, Measure]) -> None:
    with harness.onnxserve(model) as auto, harness.onnxserve(model, "--batching=off") as off:
        for work, measure in measures.items():
            pairs = [(measure(auto).rate, measure(off).rate) for _ in range(rounds)]
            rates = [f"{statistics.median(each):,.0f}" for each in zip(*pairs, strict=True)]
            ratio = spread([merged / alone for merged, alone in pairs], 2)
            print(f"{work}: auto {rates[0]}, off {rates[1]} a second; ratio {ratio}", flush=True)


def same(call: calls.Call, callers: int) -> Measure:
    return functools.partial(load.h2load, call=call, callers=callers, seconds=0.3)


def sentences(*lengths: int) -> Measure:
    choices = [calls.v2_binary("model", workloads.minilm_inputs(each)) for each in lengths]
    return functools.partial(load.varied, calls=choices, callers=32, seconds=1)


def loading(model: Path) -> None:
    added_s = []
    for _ in range(3):
        with harness.onnxserve(model) as auto, harness.onnxserve(model, "--batching=off") as off:
            added_s.append(auto.ready_s - off.ready_s)
    print(f"deciding adds {spread(added_s, 2)} s to loading MiniLM")


def main(folder: Path) -> None:
    forest, row = workloads.write_forest(folder / "forest.onnx")
    plain = calls.plain_json("forest", {"X": row})
    compare(forest, 21, {"forest, 32 callers": same(plain, 32), "forest, 1 caller": same(plain, 1)})
    tiny = calls.v2_json("tiny", workloads.tiny_inputs())
    compare(workloads.write_tiny(folder / "tiny.onnx"), 21, {"tiny": same(tiny, 32)})
    image = calls.v2_binary("image", workloads.image_inputs())
    compare(workloads.write_image_model(folder / "image.onnx"), 21, {"image": same(image, 8)})
    compare(
        workloads.minilm_path(),
        9,
        {"MiniLM, 6 to 24 tokens": sentences(*range(6, 25)), "MiniLM, 128 tokens": sentences(128)},
    )
    loading(workloads.minilm_path())


if __name__ == "__main__":
    harness.require_machine()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
