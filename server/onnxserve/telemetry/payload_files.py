"""The payload log's folder: files of whole lines, rotated, and bounded in all. It blocks.

Every worker appends to the same file, and so does any other server that is given the folder. They
take turns by a lock, whose file names the one that is being written.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from onnxserve.core.errors import StartupFailed, is_disk_full

_LOCK_FILE = ".lock"
# The folder may hold other things, and only what has such a name is ever written or deleted.
_NAME = re.compile(r"payloads-\d{8}T\d{6}\.\d{6}Z\.jsonl")
_HOUR_FORMAT = "payloads-%Y%m%dT%H"
_NAME_FORMAT = f"{_HOUR_FORMAT}%M%S.%fZ.jsonl"
_MAX_FILE_BYTES = 64 * 2**20
# The oldest file goes whole, so this is also the share of the log that goes at once.
_LEAST_FILE_COUNT = 8
_BLOCK_BYTES = 4096
_READ_BYTES = 2**20
# Lines hold callers' data. A group may read them, as a program that ships them needs to.
_FOLDER_MODE, _FILE_MODE = 0o750, 0o640
_OPEN_FLAGS = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW


class PayloadFiles:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.file_bytes = min(max_bytes // _LEAST_FILE_COUNT, _MAX_FILE_BYTES)
        self._folder = folder
        self._max_bytes = max_bytes
        self._has_made_room = False

    def require_usable(self) -> None:
        """Raises StartupFailed. A disk that is full may have room later."""
        try:
            os.close(self._open_lock())
        except OSError as error:
            if not is_disk_full(error):
                cause = "it is not a folder" if self._folder.is_file() else error.strerror
                raise StartupFailed(
                    f"--payload-log cannot write to {self._folder}: {cause}"
                ) from None

    def append(self, lines: Sequence[bytes]) -> Iterator[int]:
        """Yields the number of lines that each write took. Raises OSError for the rest.

        No line may be longer than `file_bytes`.
        """
        with os.fdopen(self._open_lock(), "r+b", buffering=0) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            name, done = lock.read(_BLOCK_BYTES).decode("latin-1"), 0
            is_current = name.startswith(datetime.now(UTC).strftime(_HOUR_FORMAT))
            if not (is_current and _NAME.fullmatch(name) and (self._folder / name).exists()):
                name = self._begin_file(lock.fileno())
            elif not self._has_made_room:  # The server before may have had a higher bound.
                self._make_room(current=name)
            while True:
                done += (count := self._fill(self._folder / name, lines[done:]))
                yield count
                if done == len(lines):
                    return
                name = self._begin_file(lock.fileno())

    def _open_lock(self) -> int:
        """Each time, since the folder may have been emptied or deleted."""
        self._folder.mkdir(_FOLDER_MODE, parents=True, exist_ok=True)
        return os.open(self._folder / _LOCK_FILE, _OPEN_FLAGS, _FILE_MODE)

    def _make_room(self, current: str = "") -> None:
        """Deletes the oldest files until the current one, or a new one, fits when it is full."""
        sizes = {}
        for path in sorted(self._folder.iterdir()):
            if _NAME.fullmatch(path.name) and path.name != current:
                with contextlib.suppress(FileNotFoundError):  # It has just been shipped.
                    sizes[path] = max(path.lstat().st_size, _BLOCK_BYTES)
        excess_bytes = sum(sizes.values()) + self.file_bytes - self._max_bytes
        for path, size_bytes in sizes.items():
            if excess_bytes > 0:
                path.unlink(missing_ok=True)
                excess_bytes -= size_bytes
        self._has_made_room = True

    def _begin_file(self, lock_fd: int) -> str:
        """Gives its name."""
        self._make_room()
        last = os.pread(lock_fd, _BLOCK_BYTES, 0).decode("latin-1")
        if _NAME.fullmatch(last) and (self._folder / last).exists():
            self._fill(self._folder / last, ())
        name = datetime.now(UTC).strftime(_NAME_FORMAT)
        os.pwrite(lock_fd, name.encode(), 0)
        os.ftruncate(lock_fd, len(name))
        return name

    def _fill(self, path: Path, lines: Sequence[bytes]) -> int:
        """Adds as many of the lines as fit, or on an error none. No part of a line stays."""
        with os.fdopen(os.open(path, _OPEN_FLAGS, _FILE_MODE), "r+b", buffering=0) as file:
            size_bytes = end = _end_of_last_line(file.fileno())
            fitting = []
            for line in lines:
                if (end := end + len(line)) > self.file_bytes:
                    break
                fitting.append(line)
            try:
                text, written = memoryview(b"".join(fitting)), 0
                while written < len(text):
                    written += os.pwrite(file.fileno(), text[written:], size_bytes + written)
                size_bytes += written
            finally:
                if not size_bytes:
                    path.unlink(missing_ok=True)
                elif os.fstat(file.fileno()).st_size != size_bytes:
                    file.truncate(size_bytes)
        return len(fitting)


def _end_of_last_line(fd: int) -> int:
    """A worker that was killed may have left part of one after it."""
    end, step_bytes = os.fstat(fd).st_size, 1
    while end:
        start = max(end - step_bytes, 0)
        if (found := os.pread(fd, end - start, start).rfind(b"\n")) >= 0:
            return start + found + 1
        end, step_bytes = start, _READ_BYTES
    return 0
