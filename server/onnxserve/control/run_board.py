"""Shared memory on which a worker's threads note what they run, to be read after a crash."""

import mmap
import os

from onnxserve.control.scratch import memory_file

MAX_RUN_THREADS = 4096
_SLOT_BYTES = 8


def new_board_fd() -> int:
    with memory_file() as file:
        file.truncate(MAX_RUN_THREADS * _SLOT_BYTES)
        return os.dup(file.fileno())


def map_board(fd: int) -> memoryview:
    """One slot for each run thread: the serial of the build that it runs, or 0."""
    return memoryview(mmap.mmap(fd, 0)).cast("q")
