"""Execution providers: which devices a pool spreads over, and that none is silently missing."""

import contextlib
import ctypes
import functools
import io
from collections.abc import Sequence
from importlib import metadata

import onnxruntime

from onnxserve.config.model_config import GPU_PROVIDERS, PoolConfig, Provider
from onnxserve.core.errors import LoadFailed

CPU_PROVIDER = "CPUExecutionProvider"
_ON_CPU_INSTEAD = (
    "to use the CPU, give --execution-providers cpu, which wins over config.pbtxt, "
    "or set session.execution_providers in config.yaml"
)


def providers_per_session(
    providers: Sequence[Provider], pool: PoolConfig, gpu_count: int
) -> list[list[Provider]]:
    """One list for each session. Unless the config picks a device, sessions take turns on all."""
    on_gpu = [each for each in providers if each.name in GPU_PROVIDERS]
    if not on_gpu or any("device_id" in each.options for each in on_gpu):
        return [list(providers)] * (pool.sessions or 1)
    device_ids = pool.device_ids or range(max(gpu_count, 1))
    return [
        [
            Provider(
                each.name, {**each.options, "device_id": str(device_ids[index % len(device_ids)])}
            )
            if each in on_gpu
            else each
            for each in providers
        ]
        for index in range(pool.sessions or len(device_ids))
    ]


def count_gpus(providers: Sequence[Provider]) -> int:
    """As the driver sees them, so CUDA_VISIBLE_DEVICES counts. 0 if none is asked for."""
    if not any(each.name in GPU_PROVIDERS for each in providers):
        return 0
    count = ctypes.c_int(0)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def require_available(providers: Sequence[Provider]) -> None:
    available = onnxruntime.get_available_providers()
    for each in providers:
        if each.name not in available:
            raise LoadFailed(
                f"it asks for {each.name}, and this onnxruntime has only {', '.join(available)}"
                f"; {_ON_CPU_INSTEAD}"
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
