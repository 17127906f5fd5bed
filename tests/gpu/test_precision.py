"""Coarse rounding passes the probe where a model computes coarsely. Mixed rows never do."""

import asyncio

import numpy as np
import pytest

from onnxserve.analysis.batch_layout import BatchLayout
from onnxserve.analysis.precision import rounding_of
from onnxserve.config.model_config import Provider, SessionConfig
from onnxserve.scheduling import probe
from onnxserve.scheduling.job import RunResult
from onnxserve.scheduling.merging import Merger
from support import zoo

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
RANDOM = np.random.default_rng(0)
LAYERS = RANDOM.standard_normal((12, 64, 64), np.float32) / 6
REQUESTS = [{"x": row} for row in RANDOM.standard_normal((8, 1, 64), np.float32)]


def difference(provider, inner_type=1, leak=0):
    """One row is multiplied in full floats, and several with the ten bits of TF32."""

    async def run(inputs):
        x = inputs["x"]
        kept = np.float32 if len(x) == 1 else np.float16
        for layer in LAYERS:
            x = np.tanh(np.float32(x.astype(kept)) @ np.float32(layer.astype(kept)))
        return RunResult({"y": x + leak * (x[::-1] - x), "label": x.argmax(axis=1)}, 0, 1)

    graph = (
        f"g (float[n] x) => (float[n] y) {{ h = Cast<to = {inner_type}>(x) y = Cast<to = 1>(h) }}"
    )
    rounding = rounding_of(zoo.from_text(graph), SessionConfig((provider,)))
    merger = Merger(BatchLayout({"x": ("width",)}, rounding=rounding))
    return asyncio.run(probe.compare(run, merger, REQUESTS))


@pytest.mark.parametrize(
    ("provider", "inner_type"),
    [(Provider(CUDA), 1), (Provider(TENSORRT), 1), (Provider(CPU), 10), (Provider(CPU), 16)],
)
def test_coarse_rounding_passes_and_mixed_rows_do_not(provider, inner_type):
    assert not difference(provider, inner_type)
    assert "'y' changes" in difference(provider, inner_type, leak=0.2)


@pytest.mark.parametrize("provider", [Provider(CPU), Provider(CUDA, {"use_tf32": "0"})])
def test_full_floats_are_held_to_the_narrow_tolerance(provider):
    assert "'y' changes" in difference(provider)
