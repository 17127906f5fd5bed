"""Unpacks an uploaded tar or zip file: plain files only, inside one folder, and within limits.

Nothing but names and content is taken from it. It blocks.
"""

import contextlib
import functools
import gzip
import io
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator
from pathlib import Path
from typing import IO, NamedTuple

from onnxserve.core.errors import InvalidInput, TooLarge, quoted

_GZIP_START = b"\x1f\x8b"
_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
# By their first bytes, so that a refusal can name them.
_OTHER_PACKINGS = {
    "xz": rb"\xfd7zXZ\0",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "7-Zip": rb"7z\xbc\xaf\x27\x1c",
    "RAR": rb"Rar!\x1a\x07",
}
_MAX_ENTRIES = 10_000
_MAX_DEPTH = 16
_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 1024
# The libraries hold all that describes the entries in memory, however much that is.
_MAX_TAR_HEADER_BYTES = 64 * 1024
_MAX_INDEX_BYTES = 32 * 2**20
_MAX_ZIP_INDEX_BYTES = 4 * 2**20
_MAX_PADDING_BYTES = 2**20
_MAX_OFFSET = 2**42
_COPY_BYTES = 2**20
_MACOS_FOLDER = "__MACOSX"
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error),
    *(EOFError, ValueError, IndexError, OverflowError, RecursionError, NotImplementedError),
)


class _Entry(NamedTuple):
    name: str
    kind: str  # `file`, `folder`, or what else it is, in words.
    size_bytes: int
    open: Callable[[], IO[bytes] | None]


_Entries = Generator[_Entry, None, None]


class _Metered(io.BufferedIOBase):
    """Gives a library no more bytes than it has been allowed."""

    def __init__(self, file: io.BufferedIOBase, allowed_bytes: float) -> None:
        self._file = file
        self.allowed_bytes = allowed_bytes
        self.last_read = b""

    def read(self, size: int | None = -1, /) -> bytes:
        wanted = float("inf") if size is None or size < 0 else size
        self.last_read = self._file.read(int(min(wanted, self.allowed_bytes + 1)))
        self.allowed_bytes -= len(self.last_read)
        if self.allowed_bytes < 0:
            raise TooLarge("the archive's description of its entries is too long")
        return self.last_read

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        # The file system would refuse it, and that would pass for a fault of the disk.
        if whence == io.SEEK_SET and not 0 <= offset < _MAX_OFFSET:
            raise ValueError("an offset is out of range")
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def seekable(self) -> bool:
        return True


def is_archive(path: Path) -> bool:
    """By its first bytes. A tar header has a checksum, so no model passes for one.

    Raises InvalidInput for a kind of archive that is not taken.
    """
    with path.open("rb") as file:
        head = file.read(tarfile.BLOCKSIZE)
    if head.startswith((_GZIP_START, *_ZIP_STARTS)) or _is_tar_header(head):
        return True
    for name, start in _OTHER_PACKINGS.items():
        if re.match(start, head):
            raise InvalidInput(
                f"the upload is packed with {name}; send a zip file, or a tar file that is plain "
                "or has gzip"
            )
    return False


def unpack(archive: Path, folder: Path, max_bytes: int) -> None:
    """Into an empty folder, less what a repository ignores. An OSError is the disk's fault."""
    total_bytes = 0
    folders: set[tuple[str, ...]] = set()
    try:
        with archive.open("rb") as file, contextlib.closing(_entries(file)) as entries:
            for count, entry in enumerate(entries):
                if count == _MAX_ENTRIES:
                    raise TooLarge(f"the archive has more than {_MAX_ENTRIES} entries")
                parts = _parts(entry)
                if (total_bytes := total_bytes + entry.size_bytes) > max_bytes:
                    raise TooLarge(
                        f"once unpacked, the archive is over the limit of {max_bytes} bytes "
                        "(--max-upload-bytes)"
                    )
                is_hidden = any(part.startswith(".") or part == _MACOS_FOLDER for part in parts)
                if entry.kind == "file" and not is_hidden:
                    # They need no entries of their own, and each takes a block of the disk.
                    folders.update(tuple(parts[:end]) for end in range(1, len(parts)))
                    if len(folders) > _MAX_ENTRIES:
                        raise TooLarge(f"the archive has more than {_MAX_ENTRIES} folders")
                    _write(entry, folder, parts)
    except _DAMAGE as error:
        raise InvalidInput(f"the archive is damaged or cut short: {quoted(str(error))}") from None


def _is_tar_header(head: bytes) -> bool:
    with contextlib.suppress(tarfile.HeaderError):
        return bool(tarfile.TarInfo.frombuf(head, "utf-8", "surrogateescape"))
    return False


def _entries(file: io.BufferedReader) -> _Entries:
    if file.peek().startswith(_ZIP_STARTS):
        return _zip_entries(file)
    if not file.peek().startswith(_GZIP_START):
        return _tar_entries(file)
    unzipped = gzip.GzipFile(fileobj=file)
    if not _is_tar_header(unzipped.read(tarfile.BLOCKSIZE)):
        raise InvalidInput(
            "the upload is gzip data, and holds no tar archive; send a model's file as it is"
        )
    unzipped.seek(0)
    return _tar_entries(unzipped)


def _tar_entries(file: io.BufferedIOBase) -> _Entries:
    metered, index_bytes = _Metered(file, _MAX_TAR_HEADER_BYTES), 0.0
    with tarfile.TarFile(fileobj=metered, encoding="utf-8") as tar:
        while (member := tar.next()) is not None:
            index_bytes += _MAX_TAR_HEADER_BYTES - metered.allowed_bytes
            if index_bytes > _MAX_INDEX_BYTES:
                raise TooLarge("the archive's description of its entries is too long")
            # The next header is looked for by this, and gzip would inflate its way there unmetered.
            stored_bytes = tar.offset - member.offset_data
            if member.size < 0 or not 0 <= stored_bytes <= member.size + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("an entry's size is wrong")
            kind = "a link" if member.issym() or member.islnk() else "a device or a pipe"
            kind = "file" if member.isreg() else "folder" if member.isdir() else kind
            metered.allowed_bytes = member.size
            yield _Entry(member.name, kind, member.size, functools.partial(tar.extractfile, member))
            metered.allowed_bytes = _MAX_TAR_HEADER_BYTES
    # tarfile takes a bad or missing header for the end. Reading on also checks gzip's checksum.
    end, rest = metered.last_read, file.read(_MAX_PADDING_BYTES + 1)
    if end != bytes(tarfile.BLOCKSIZE) or rest.strip(b"\0") or len(rest) > _MAX_PADDING_BYTES:
        raise tarfile.ReadError("it does not end as a tar file does")


def _zip_entries(file: io.BufferedIOBase) -> _Entries:
    metered = _Metered(file, _MAX_ZIP_INDEX_BYTES)
    with zipfile.ZipFile(metered) as archive:
        metered.allowed_bytes = 2**62
        for member in archive.infolist():
            name = member.orig_filename.replace("\\", "/")  # As older tools on Windows write it.
            if member.flag_bits & 1:
                raise InvalidInput(f"the archive's {quoted(name)} is encrypted")
            # The other methods cannot be inflated a bounded piece at a time.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InvalidInput(f"the archive's {quoted(name)} is not compressed with deflate")
            kind, mode = "folder" if name.endswith("/") else "file", member.external_attr >> 16
            # A file that came through a pipe is marked as one, and has its content all the same.
            if stat.S_IFMT(mode) not in (0, stat.S_IFREG, stat.S_IFDIR, stat.S_IFIFO):
                kind = "a link" if stat.S_ISLNK(mode) else "a device or a pipe"
            yield _Entry(name, kind, member.file_size, functools.partial(archive.open, member))


def _parts(entry: _Entry) -> list[str]:
    """Of its path. Raises InvalidInput for an entry that cannot be taken."""
    name, parts = entry.name, [part for part in entry.name.split("/") if part not in ("", ".")]
    if re.match("/|[A-Za-z]:", name) or ".." in parts:
        problem = "leads out of the version's folder"
    elif entry.kind not in ("file", "folder"):
        problem = f"is {entry.kind}, and only plain files are taken"
        problem += "; `tar -h --hard-dereference` packs what links lead to" * ("link" in entry.kind)
    elif not name.isprintable() or "\\" in name or (entry.kind == "file" and not parts):
        problem = "has no name, or one with a backslash, a control character or invalid UTF-8"
    elif (
        len(parts) > _MAX_DEPTH
        or len(name.encode()) > _MAX_PATH_BYTES
        or any(len(part.encode()) > _MAX_NAME_BYTES for part in parts)
    ):
        problem = "has a path that is too long or too deep"
    else:
        return parts
    raise InvalidInput(f"the archive's {quoted(name)} {problem}")


def _write(entry: _Entry, folder: Path, parts: list[str]) -> None:
    source, left_bytes = entry.open(), entry.size_bytes
    assert source is not None
    try:
        for part in parts[:-1]:  # Never the folder itself, which goes if its caller does.
            (folder := folder / part).mkdir(exist_ok=True)
        with source, (folder / parts[-1]).open("xb") as target:
            while piece := source.read(_COPY_BYTES):
                left_bytes -= target.write(piece)
    except FileExistsError:
        raise InvalidInput(f"the archive has two entries for {quoted(entry.name)}") from None
    if left_bytes:
        raise EOFError(f"{entry.name} is not as long as it is said to be")
