"""The input: a file or a pipe, compressed or not, which can be read as often as is needed."""

import contextlib
import errno
import gzip
import hashlib
import io
import json
import os
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO, cast

from onnxserve.core.errors import CommandFailed, quoted

STANDARD_INPUT = Path("-")

_GZIP, _ZIP = b"\x1f\x8b", b"PK\x03\x04"
_OTHER_SUFFIXES = {".ndjson": ".jsonl", ".pq": ".parquet"}
_SHOWN_BYTES = 20


def format_of(path: Path) -> str:
    """Its suffix, in the usual spelling."""
    return _OTHER_SUFFIXES.get(path.suffix.lower(), path.suffix.lower())


class Source:
    """One pass at a time: all share the position of one open file."""

    def __init__(self, path: Path, file: IO[bytes], input_format: str | None) -> None:
        self.name = "standard input" if path == STANDARD_INPUT else str(path)
        self._file, self._state = file, _state_of(file)
        self._is_compressed = os.pread(file.fileno(), len(_GZIP), 0) == _GZIP
        with self.binary() as content:
            self._start = content.read(4)
        named = format_of(path.with_suffix("") if path.suffix.lower() == ".gz" else path)
        self.format = f".{input_format}" if input_format else named or self._format_by_start()

    def _format_by_start(self) -> str:
        if self._start == b"PAR1":
            return ".parquet"
        return ".jsonl" if self._start.lstrip(b"\xef\xbb\xbf")[:1] in (b"{", b"[") else ".csv"

    @contextlib.contextmanager
    def binary(self) -> Iterator[BinaryIO]:
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        with open(self._file.fileno(), "rb", closefd=False) as file:
            try:
                yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if self._is_compressed else file
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise CommandFailed(f"{self.name} is damaged or cut off: {error}") from None

    @contextlib.contextmanager
    def text(self, encoding: str | None) -> Iterator[IO[str]]:
        """Line ends stay as they are. A byte order mark wins over `encoding`."""
        if self._start == _ZIP:
            raise CommandFailed(f"{self.name} is a workbook; save it as CSV")
        marked = json.detect_encoding(self._start)
        encoding = encoding if encoding and marked == "utf-8" else marked
        try:
            with self.binary() as file, io.TextIOWrapper(file, encoding, newline="") as text:
                yield text
        except UnicodeError as error:
            raise CommandFailed(
                f"{self.name} is not valid {encoding}{_place_of(error)}; name its encoding, as "
                "with `--encoding cp1252` for Excel in Western Europe and the Americas"
            ) from None

    @contextlib.contextmanager
    def uncompressed(self) -> Iterator[IO[bytes]]:
        """As a real file, for a reader that jumps about in it."""
        if not self._is_compressed:
            yield self._file
            return
        with self.binary() as content, _copy_of(content) as copy:
            yield copy

    def digest(self) -> str:
        self._file.seek(0)
        return hashlib.file_digest(cast(io.BufferedReader, self._file), "sha256").hexdigest()

    def check_unchanged(self) -> None:
        if _state_of(self._file) != self._state:
            raise CommandFailed(f"{self.name} changed while it was read; run this again")


@contextlib.contextmanager
def open_source(path: Path, input_format: str | None = None) -> Iterator[Source]:
    with contextlib.ExitStack() as stack:
        is_named = path != STANDARD_INPUT
        file: IO[bytes] = stack.enter_context(path.open("rb", 0)) if is_named else sys.stdin.buffer
        if file.isatty():
            raise CommandFailed("the input is a terminal; name a file, or pipe a table in")
        if not is_named or not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file = stack.enter_context(_copy_of(file))
        yield Source(path, file, input_format)


@contextlib.contextmanager
def _copy_of(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """It has no name, so it goes with the process however that ends."""
    with tempfile.TemporaryFile(buffering=0) as copy:
        try:
            with open(copy.fileno(), "wb", closefd=False) as buffered:
                shutil.copyfileobj(stream, buffered)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                error.filename = f"the input's copy in {tempfile.gettempdir()} (TMPDIR)"
            raise
        yield copy


def _state_of(file: IO[bytes]) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _place_of(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return ""
    around = error.object[max(error.start - _SHOWN_BYTES, 0) : error.end + _SHOWN_BYTES]
    return f" near {quoted(around.decode(errors='replace'))}"
