"""Room for work in progress. A folder whose process has died is known by its free lock."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_PREFIX = ".onnxserve-tmp-"
# A folder is made a moment before it is locked.
_MIN_AGE_S = 1.0


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Removed afterwards, unless it was renamed."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with locked(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def memory_file() -> IO[bytes]:
    """A file without a name. On Linux it is on no disk, and so works when they are all full."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("onnxserve"), "w+b")
    return tempfile.TemporaryFile()


def remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), locked(folder, wait=False):
            if folder.stat().st_mtime < time.time() - _MIN_AGE_S:
                shutil.rmtree(folder)


@contextlib.contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises OSError if another process has the lock."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            if not wait:  # With `wait`, it is a file system that has no locks.
                raise
        yield
    finally:
        os.close(fd)
