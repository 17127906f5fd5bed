"""How many cores, and how much memory, this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from onnxserve.config.settings import Settings
from onnxserve.control.messages import Resources

_RUN_MEMORY_SHARE = 0.5
_USABLE_MEMORY_SHARE = 0.9
_MODEL_MEMORY_SHARE = 0.4


def share_of(settings: Settings, cores: int, memory_bytes: int, count: int) -> Resources:
    """For each of so many processes."""
    own_bytes = settings.max_worker_memory_bytes or memory_bytes // count
    model_bytes = (settings.max_model_memory_bytes or 0) // count or int(
        min(own_bytes, memory_bytes // count) * _MODEL_MEMORY_SHARE
    )
    return Resources(
        max(1, cores // count),
        settings.max_worker_memory_bytes or usable_bytes(memory_bytes // count),
        settings.max_run_memory_bytes or int(memory_bytes // count * _RUN_MEMORY_SHARE),
        shares_weights=count > 1,
        model_memory_bytes=model_bytes if settings.is_on_demand else None,
    )


def usable_bytes(memory_bytes: int) -> int:
    return int(memory_bytes * _USABLE_MEMORY_SHARE)


def cpu_budget(root: Path = Path("/")) -> int:
    """The smaller of the affinity mask and the cgroup quota. Tests give another `root`."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # A fraction is dropped: one thread too many gets the whole process throttled.
    return max(1, math.floor(min([cores, *_quotas_in_cores(root)])))


def memory_budget_bytes(root: Path = Path("/")) -> int:
    """The smaller of the machine's memory and the cgroup's limit."""
    limits = (
        _read(folder / name).strip()
        for folder in _cgroup_folders("memory", root)
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine_bytes, *(int(limit) for limit in limits if limit.isdigit())])


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Where limits of one controller may be set: this process's cgroup and its ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        # Version 2 has one hierarchy, listed without controllers.
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            # In a container the path is often the host's, and only the mount itself exists.
            own = Path(path.lstrip("/"))
            yield from (mount / each for each in (own, *own.parents))


def _quotas_in_cores(root: Path) -> Iterator[float]:
    for folder in _cgroup_folders("cpu", root):
        words = _read(folder / "cpu.max").split() or [
            _read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        # No limit reads `max` in version 2 and -1 in version 1.
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
