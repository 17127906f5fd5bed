"""Decides where each build runs: in every worker, or in model processes."""

import itertools
import subprocess
import sys
from collections.abc import Callable, Collection
from functools import cache

from onnxserve.config.gpus import gpus_of
from onnxserve.config.model_config import ModelConfig
from onnxserve.config.pipelines import ENSEMBLE, PYTHON
from onnxserve.control.messages import Placement

# From this size, the process that a model needs costs less than each worker's part of a copy.
_LARGE_BYTES = 256 * 2**20
_GPU_COUNT_TIMEOUT_S = 60


@cache
def count_gpus() -> int:
    """Blocks. The driver is asked in another process, since it never lets go of its memory."""
    command = [sys.executable, "-P", "-m", "onnxserve.config.gpus"]
    try:
        return int(subprocess.check_output(command, timeout=_GPU_COUNT_TIMEOUT_S))
    except (subprocess.SubprocessError, OSError, ValueError):
        return 0


class Placer:
    """It remembers crashes by the model's name, for as long as the server runs."""

    def __init__(self, worker_count: int, count_gpus: Callable[[], int] = count_gpus) -> None:
        self.count_gpus = count_gpus
        self._worker_count = worker_count
        self._numbers = itertools.count(1)
        self._guilty: dict[str, str] = {}  # With what ended the process.
        self._suspicions: dict[frozenset[str], str] = {}  # One of each set did it.

    def place(self, name: str, config: ModelConfig, size_bytes: int) -> Placement:
        cause, reason = self._cause(name, config, size_bytes)
        if cause == "state":  # One process has all its sequences, and all its GPUs.
            return Placement(cause, reason, {f"model {next(self._numbers)} ": None})
        if config.kind == PYTHON:
            pool, number = config.pool, next(self._numbers)
            on_gpus = pool.runs_on_every_gpu + sum(pool.runs_by_gpu.values())
            count = pool.concurrency or on_gpus or pool.runs_on_cpu or 1
            return Placement(cause, reason, {f"model {number} #{at}": None for at in range(count)})
        if cause in ("default", ENSEMBLE) or config.placement == "worker":
            return Placement(cause, reason)
        own = "" if cause == "gpu" else f"model {next(self._numbers)} "
        gpus = gpus_of(config, self.count_gpus)
        return Placement(cause, reason, {f"{own}gpu {gpu}": gpu for gpu in gpus} or {own: None})

    def note_crash(self, suspects: Collection[str], ending: str, is_of_load: bool) -> None:
        """A load that crashes only fails, and what serves under its name stays where it is."""
        if len(suspects) > 1:
            self._suspicions[frozenset(suspects)] = ending
            return
        (name,) = suspects
        if not is_of_load:
            self._guilty.setdefault(name, ending)
        self._suspicions = {
            each: self._suspicions[each] for each in self._suspicions if name not in each
        }

    def _cause(self, name: str, config: ModelConfig, size_bytes: int) -> tuple[str, str]:
        if config.kind == PYTHON:
            return PYTHON, "Python code always runs apart from the workers"
        if config.kind == ENSEMBLE:
            return ENSEMBLE, "each step runs where its model does"
        if config.has_state:
            return "state", "its sequences are shared by all workers"
        if config.placement != "auto":
            return "config", "its config says so"
        if self._worker_count > 1 and size_bytes >= _LARGE_BYTES and not config.is_on_gpu:
            return "large", "its weights are large, and there are several workers"
        if name in self._guilty:
            return "crashed", f"it has ended a process ({self._guilty[name]})"
        for suspects, ending in self._suspicions.items():
            if name in suspects:
                return "suspected", f"it was running beside others when a process ended ({ending})"
        if config.is_on_gpu:
            return "gpu", "the models of one GPU share a process"
        return "default", "a CPU model runs quickest in the worker"
