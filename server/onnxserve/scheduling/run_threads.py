"""The threads that all models' runs share."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from onnxserve.control import run_board
from onnxserve.control.run_board import MEMBER, NO_LONE_MEMBER, SERIAL, THREAD
from onnxserve.scheduling.job import Job

Result = TypeVar("Result")


class RunThreads:
    """Threads start only when needed, and each pool bounds its own, so no model has to wait."""

    def __init__(self, board: memoryview) -> None:
        self._board = board
        self._slots = itertools.count(step=run_board.SLOT_CELLS)
        self._own = threading.local()
        self._executor = ThreadPoolExecutor(run_board.MAX_RUN_THREADS - 1, "run", self._take_slot)
        self._take_slot()  # For the event loop.

    def start(self, serial: int, work: Callable[[], None]) -> None:
        """While `work` runs, the board shows the build with this serial."""
        self._executor.submit(self.run_here, serial, work)

    def close(self) -> None:
        """Blocks until the runs that are under way have ended."""
        self._executor.shutdown()

    def run_here(self, serial: int, work: Callable[..., Result], *arguments: object) -> Result:
        cell = self._own.slot + SERIAL
        self._board[cell] = serial
        try:
            return work(*arguments)
        finally:
            self._board[cell] = 0

    def note_members(self, jobs: Sequence[Job]) -> None:
        """Before a run in a model process, where members are the workers' numbers."""
        members = jobs[0].members if len(jobs) == 1 else ()
        lone = members[0] if len(members) == 1 else None
        self._board[self._own.slot + MEMBER] = lone or NO_LONE_MEMBER

    def _take_slot(self) -> None:
        self._own.slot = next(self._slots)
        self._board[self._own.slot + THREAD] = threading.get_ident()
