"""Which GPUs a config means. Run as a program, it prints how many there are."""

import ctypes
import dataclasses
from collections.abc import Callable

from onnxserve.config.model_config import GPU_PROVIDERS, ModelConfig, Provider

# While one run computes, the other copies, and requests gather into a batch for the next.
_RUNS_PER_SESSION = 2


def gpus_of(config: ModelConfig, count_gpus: Callable[[], int]) -> list[int]:
    """Unless the config picks some, all of them, as far as there are sessions to go round."""
    if not config.is_on_gpu:
        return []
    providers = [each for each in config.session.execution_providers if each.name in GPU_PROVIDERS]
    picked = [each.options["device_id"] for each in providers if "device_id" in each.options]
    if picked:  # The provider refuses what is no number.
        return [int(picked[0]) if picked[0].isdecimal() else 0]
    # With none, the first is tried, so that the load says what is missing.
    return list(config.pool.device_ids or range(max(count_gpus(), 1)))[: config.pool.sessions]


def on_one_gpu(config: ModelConfig, gpus: list[int], gpu: int) -> ModelConfig:
    """That GPU's share of the config's sessions and runs, as a config that names it."""
    pool = config.pool

    def share(total: int) -> int:
        return max(len(range(gpus.index(gpu), total, len(gpus))), 1)

    sessions = share(pool.sessions or 1)
    concurrency = pool.runs_on_gpu(gpu) or _RUNS_PER_SESSION * sessions
    providers = tuple(
        Provider(each.name, {"device_id": str(gpu), **each.options})
        if each.name in GPU_PROVIDERS
        else each
        for each in config.session.execution_providers
    )
    return dataclasses.replace(
        config,
        session=dataclasses.replace(config.session, execution_providers=providers),
        pool=dataclasses.replace(
            pool,
            sessions=sessions,
            concurrency=share(pool.concurrency) if pool.concurrency else concurrency,
        ),
    )


def by_gpu(config: ModelConfig, count_gpus: Callable[[], int]) -> dict[int, ModelConfig]:
    """For one process that runs it on all its GPUs. A config of `on_one_gpu` stays as it is."""
    gpus = gpus_of(config, count_gpus)
    return {gpu: on_one_gpu(config, gpus, gpu) for gpu in gpus}


def ask_driver_for_count() -> int:
    """As the driver sees them, so CUDA_VISIBLE_DEVICES counts."""
    count = ctypes.c_int(0)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


if __name__ == "__main__":
    print(ask_driver_for_count())
