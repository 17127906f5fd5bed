"""Which models the end of a process is laid to. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from onnxserve.control.run_board import Running

STUCK_LOOP, MEMORY_LIMIT, FAILED_LOAD = "stuck event loop", "memory limit", "failed load"
_NEVER_A_MODELS_DOING = ("SIGTERM", "SIGINT", "SIGQUIT", FAILED_LOAD)
# Mostly an operator's doing, but it is also how the kernel ends a process that is too large.
_MAYBE_FROM_OUTSIDE = "SIGKILL"


class Blame(NamedTuple):
    """One of the suspects did it, so a lone one is guilty. Builds go by their serials."""

    suspects: frozenset[int] = frozenset()
    doubted_load: int | None = None  # It may have been this load, or nothing that a model did.


def suspected_runs(
    runs: Sequence[Running], cause: str, crashed_thread: int | None, loop_thread: int
) -> Sequence[Running]:
    """The run of the thread that crashed or stood still; failing that, all of them."""
    thread = loop_thread if cause == STUCK_LOOP else crashed_thread
    return [run for run in runs if run.thread == thread] or runs


def blame(
    runs: Sequence[Running],
    loading: int | None,
    cause: str,
    crashed_thread: int | None,
    loop_thread: int,
) -> Blame:
    """`crashed_thread` is None for one of the runtime's own threads, and for a kill."""
    if cause in _NEVER_A_MODELS_DOING:
        return Blame()
    thread = loop_thread if cause == STUCK_LOOP else crashed_thread
    if guilty := [run.serial for run in runs if run.thread == thread]:
        return Blame(frozenset(guilty))
    if thread == loop_thread or cause == _MAYBE_FROM_OUTSIDE:
        return Blame(doubted_load=loading)
    # A thread that is known, and runs nothing, may be the one that loads.
    running = [run.serial for run in runs] if thread is None else []
    return Blame(frozenset(running if loading is None else [*running, loading]))
