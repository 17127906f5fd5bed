"""A shadow runs in a process of its own, so that it can neither crash nor crowd the others."""

import contextlib
import os

import psutil

from onnxserve.control.messages import SHADOW, Placement

# About a tenth of a core that something else wants. With less, its heartbeats could be starved.
_NICENESS = 10


def as_shadow(own_process: Placement) -> Placement:
    return Placement(SHADOW, "it is a shadow, and gives way to the others", own_process.processes)


def lower_priority(pid: int) -> None:
    """On Linux each thread has a priority of its own, which new ones inherit."""
    with contextlib.suppress(OSError, psutil.Error):  # It has ended.
        niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS
        # Elsewhere a thread's id is no process id, and could be that of another process.
        threads = psutil.Process(pid).threads() if psutil.LINUX else []
        for thread in {pid, *(each.id for each in threads)}:
            with contextlib.suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, thread, niceness)
