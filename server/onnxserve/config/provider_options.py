"""Spells an execution provider's options as its own parser wants them, for they differ."""

from collections.abc import Mapping
from typing import Any

from onnxserve.config.checks import SWITCH_WORDS

SWITCH_VALUES = SWITCH_WORDS | {"1": True, "0": False}
# These take only True and False. So does each of TensorRT's whose name ends in `_enable`.
_SWITCHES = {
    "tensorrt": {
        "trt_detailed_build_log",
        "trt_dump_ep_context_model",
        "trt_dump_subgraphs",
        "trt_engine_hw_compatible",
        "trt_force_sequential_engine_build",
        "trt_force_timing_cache",
        "trt_int8_use_native_calibration_table",
        "trt_layer_norm_fp32_fallback",
    },
    "openvino": {
        "disable_dynamic_shapes",
        "enable_causallm",
        "enable_opencl_throttling",
        "enable_qdq_optimizer",
    },
}
# CUDA takes only the names. Triton's configs give their positions.
_CUDA_CHOICES = {
    "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
    "arena_extend_strategy": ("kNextPowerOfTwo", "kSameAsRequested"),
}


def spelt_for(provider: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """`provider` is a short name. What is not understood is left for the provider to refuse."""
    return {key: _spelt(provider, key, value) for key, value in options.items()}


def _spelt(provider: str, key: str, value: Any) -> Any:
    word = str(value).lower()
    if key in _SWITCHES.get(provider, ()) or (provider == "tensorrt" and key.endswith("_enable")):
        return str(SWITCH_VALUES[word]) if word in SWITCH_VALUES else value
    if provider != "cuda":
        return value
    for position, name in enumerate(_CUDA_CHOICES.get(key, ())):
        if word in (str(position), name.lower()):
            return name
    return SWITCH_WORDS.get(word, value)
