"""Shared memory on which a process's threads note what they run, to be read after a crash."""

import itertools
import mmap
import os
from typing import NamedTuple

from onnxserve.control.scratch import memory_file

MAX_RUN_THREADS = 4096
# The cells of a thread's slot. The first slot is the event loop's.
THREAD, SERIAL, MEMBER = range(3)
SLOT_CELLS = 3
NO_LONE_MEMBER = -1
_CELL_BYTES = 8
_BOARD_BYTES = MAX_RUN_THREADS * SLOT_CELLS * _CELL_BYTES


class Running(NamedTuple):
    thread: int
    serial: int  # Of the build.
    member: int  # In a model process, the worker's number for the request, if it runs alone.


def new_board_fd() -> int:
    with memory_file() as file:
        file.truncate(_BOARD_BYTES)
        return os.dup(file.fileno())


def map_board(fd: int) -> memoryview:
    return memoryview(mmap.mmap(fd, 0)).cast("q")


def private_board() -> memoryview:
    """For a worker in the supervisor's own process."""
    return memoryview(bytearray(_BOARD_BYTES)).cast("q")


def runs_on(board: memoryview) -> list[Running]:
    starts = itertools.compress(itertools.count(step=SLOT_CELLS), board[SERIAL::SLOT_CELLS])
    return [Running(*board[start : start + SLOT_CELLS]) for start in starts]
