"""Execution providers: their defaults, and that none is silently missing."""

import contextlib
import functools
import io
from collections.abc import Sequence
from importlib import metadata

import onnxruntime

from onnxserve.config.model_config import GPU_PROVIDERS, Provider
from onnxserve.core.errors import LoadFailed

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
_GRAPH_SWITCHES = {
    CUDA_PROVIDER: "enable_cuda_graph",
    "TensorrtExecutionProvider": "trt_cuda_graph_enable",
}
_ON_CPU_INSTEAD = (
    "to use the CPU, give --execution-providers cpu, which wins over config.pbtxt, "
    "or set session.execution_providers in config.yaml"
)


def with_defaults(providers: Sequence[Provider]) -> list[Provider]:
    """A convolution chooses its kernel anew whenever its input's shape differs from the last
    run's, and the runtime's default way to choose is by far the slower.
    """
    defaults = {"cudnn_conv_algo_search": "HEURISTIC"}
    return [
        Provider(each.name, {**defaults, **each.options}) if each.name == CUDA_PROVIDER else each
        for each in providers
    ]


def require_available(providers: Sequence[Provider]) -> None:
    available = onnxruntime.get_available_providers()
    for each in providers:
        if each.name not in available:
            raise LoadFailed(
                f"it asks for {each.name}, and this onnxruntime has only {', '.join(available)}"
                f"; {_ON_CPU_INSTEAD}"
            )
        switch = _GRAPH_SWITCHES.get(each.name, "")
        if each.options.get(switch, "").lower() in ("1", "true"):
            raise LoadFailed(
                f"{switch} cannot be served: a CUDA graph replays the shapes and addresses of one "
                "run, so callers would get another request's answer"
            )
        if each.name in GPU_PROVIDERS:
            _load_nvidia_libraries()


@functools.cache
def _load_nvidia_libraries() -> None:
    """Those that pip has installed lie where the system's loader does not look."""
    with contextlib.redirect_stdout(io.StringIO()):  # A provider that does not start is reported.
        onnxruntime.preload_dlls()


def require_in_effect(providers: Sequence[Provider], in_effect: Sequence[str]) -> None:
    """The runtime falls back to the CPU, with only a warning, when a provider cannot start."""
    for each in providers:
        if each.name not in in_effect:
            raise LoadFailed(
                f"{each.name} did not start; check its driver and libraries, or run with "
                "--log-level verbose to see the runtime's reason; " + _ON_CPU_INSTEAD
            )


def installation_warning() -> str | None:
    """Says so if the CPU and GPU wheels, which unpack into one folder, are both installed."""
    try:
        metadata.version("onnxruntime")
        metadata.version("onnxruntime-gpu")
    except metadata.PackageNotFoundError:
        return None
    return (
        "both onnxruntime and onnxruntime-gpu are installed, and each overwrites the other's "
        "files; run `pip uninstall -y onnxruntime onnxruntime-gpu`, then install only one"
    )
