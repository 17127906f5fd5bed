"""Notes on the run board how far a Python model has come with each worker's requests.

A worker's requests begin in the order of their numbers. So after a crash, the last one that began
tells it which may be sent again, and which have had their one run.
"""

import threading
from collections.abc import Container

from onnxserve.control import run_board
from onnxserve.control.link import MEMBER_NUMBER_BITS
from onnxserve.control.run_board import MEMBER, SERIAL, THREAD


class Marks:
    def __init__(self, board: memoryview) -> None:
        self._board = board
        self._slots: dict[int, int] = {}  # By the worker's process id.
        # The first is the event loop's.
        self._free_slots = list(range(0, len(board), run_board.SLOT_CELLS)[:0:-1])

    def note_start(self, serial: int, member: int) -> None:
        """For the code's thread."""
        board, worker = self._board, member >> MEMBER_NUMBER_BITS
        if (slot := self._slots.get(worker)) is None:
            slot = self._slots[worker] = self._free_slots.pop()
            board[slot + THREAD], board[slot + SERIAL] = threading.get_ident(), serial
        if member > board[slot + MEMBER]:
            board[slot + MEMBER] = member

    def keep_only(self, workers: Container[int]) -> None:
        for worker in [each for each in list(self._slots) if each not in workers]:
            slot = self._slots.pop(worker)
            self._board[slot + SERIAL] = self._board[slot + MEMBER] = 0
            self._free_slots.append(slot)
