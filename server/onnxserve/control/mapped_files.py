"""Keeps a file's content within reach after it is deleted, at the cost of no memory and no fd."""

import ctypes
import io
import mmap
import os
import weakref
from pathlib import Path
from typing import Any, BinaryIO

# Python's own `mmap` keeps a descriptor open for each file, and a server may have thousands.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


def map_file(path: Path) -> memoryview:
    """Raises OSError. Only for a file that nothing writes to. It is unmapped with its last view."""
    with path.open("rb") as file:
        if not (size_bytes := os.fstat(file.fileno()).st_size):
            return memoryview(b"")
        address = _libc.mmap(None, size_bytes, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    content = (ctypes.c_char * size_bytes).from_address(address)
    weakref.finalize(content, _libc.munmap, address, size_bytes).atexit = False
    return memoryview(content).cast("B").toreadonly()


def open_view(view: memoryview) -> BinaryIO:
    """Unlike BytesIO, it copies only what is read."""
    return io.BufferedReader(_ViewReader(view))


class _ViewReader(io.RawIOBase):
    def __init__(self, view: memoryview) -> None:
        self._view, self._position = view, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._view))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        piece = self._view[self._position : self._position + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
