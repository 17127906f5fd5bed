"""The threads that all models' runs share."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from onnxserve.core.run_board import MAX_RUN_THREADS


class RunThreads:
    """Threads start only when needed, and each pool bounds its own, so no model has to wait."""

    def __init__(self, board: memoryview) -> None:
        self._board = board
        self._slot_numbers = itertools.count()
        self._own = threading.local()
        self._executor = ThreadPoolExecutor(MAX_RUN_THREADS, "run", self._take_slot)

    def start(self, serial: int, work: Callable[[], None]) -> None:
        """While `work` runs, the board shows the build with this serial."""
        self._executor.submit(self._run, serial, work)

    def _take_slot(self) -> None:
        self._own.slot = next(self._slot_numbers)

    def _run(self, serial: int, work: Callable[[], None]) -> None:
        self._board[self._own.slot] = serial
        try:
            work()
        finally:
            self._board[self._own.slot] = 0
