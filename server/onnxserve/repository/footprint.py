"""Tells that a model's listing still holds, at a fiftieth of the cost of listing it again."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from onnxserve.config.task_files import ARCHITECTURE_FILE, SENTENCE_FILES
from onnxserve.core.names import parse_version
from onnxserve.repository import layout
from onnxserve.repository.layout import Origin, Place
from onnxserve.repository.listing import Listing
from onnxserve.repository.model_files import ModelFiles, file_system_of

# On some file systems, a second change within so long gets the same time as the first.
_COARSEST_TIME_NS = 2 * 10**9
# A model's folder may also hold a data set.
_MAX_ENTRIES = 256
_FOLDER_DEPTH = 2
_SETTINGS_ENDINGS = (*layout.YAML_SUFFIXES, ARCHITECTURE_FILE)
# What may change beside a lone model file while the names in its folder stay the same.
_BESIDE_A_FILE = {
    ARCHITECTURE_FILE,
    *(name.partition("/")[0] for name in SENTENCE_FILES if "/" in name),
}
# Mounts of buckets and of shares, where a folder's time may stay when a file comes into it.
_TIMELESS_FILE_SYSTEMS = ("fuse", "cifs", "smb", "9p")


class Footprint(NamedTuple):
    """The files and folders that a listing follows from. A folder stands for the names in it."""

    paths: tuple[str, ...]
    digest: int

    def is_current(self) -> bool:
        return hash(tuple(map(mark_of, self.paths))) == self.digest


def footprint_of(
    place: Place, listing: Listing | None, more: Iterable[Path], listed_at_ns: int
) -> Footprint | None:
    """None where times prove nothing, as when something changed shortly before the listing."""
    if listing and listing.has_code():  # Every folder in it counts, however deep.
        return None
    versions = listing.versions.values() if listing else ()
    files = [*more, *(path for each in versions for path in each.paths())]
    if not place.is_folder and any(
        it.files.task_files or it.files.may_take_pictures for it in versions
    ):
        folders = layout.folders_around(place.path)
        files += [folder / name for folder in folders for name in _BESIDE_A_FILE]
    if not place.is_folder and place.origin is not Origin.REPOSITORY:
        files += layout.folders_around(place.path)
    top = str(place.path)
    inner = _inside(top, _FOLDER_DEPTH) if place.is_folder else ()
    paths = tuple({top, *inner, *map(str, files)})
    marks = tuple(map(mark_of, paths))
    if any(is_recent(mark, listed_at_ns) or is_timeless(mark) for mark in marks):
        return None
    if not all(_is_as_listed(each.files) for each in versions):
        return None
    return Footprint(paths, hash(marks))


def mark_of(path: str) -> tuple[int, ...]:
    try:
        found = os.stat(path)  # noqa: PTH116
    except OSError as error:
        return 0, error.errno or 0
    return found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino, found.st_dev


def is_recent(mark: tuple[int, ...], now_ns: int) -> bool:
    return mark[0] > now_ns - _COARSEST_TIME_NS


def is_timeless(mark: tuple[int, ...]) -> bool:
    """Whether it is from a file system whose folders' times cannot be trusted."""
    return len(mark) > 2 and _is_timeless(mark[-1])


@functools.lru_cache(maxsize=256)
def _is_timeless(device: int) -> bool:
    with contextlib.suppress(OSError):
        return file_system_of(device).startswith(_TIMELESS_FILE_SYSTEMS)
    return False


def _is_as_listed(files: ModelFiles) -> bool:
    """Not if it could not be read, or a link above it has since been turned to older files."""
    mark, stamp = mark_of(str(files.path)), files.stamp
    return len(mark) == 2 or (mark[0], mark[3]) == (stamp.changed_ns, stamp.inode)


def _inside(folder: str, depth: int) -> Iterator[str]:
    """Folders, links, and the files whose content may count although no listing names them."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for count, entry in enumerate(entries):
            is_too_many = count >= _MAX_ENTRIES
            if is_too_many and depth < _FOLDER_DEPTH:
                return
            if entry.name.startswith(".") or (is_too_many and not _is_of_layout(entry.name)):
                continue
            is_folder = layout.is_folder(entry)
            if is_folder or entry.is_symlink() or entry.name.endswith(_SETTINGS_ENDINGS):
                yield entry.path
            if is_folder and depth > 1:
                yield from _inside(entry.path, depth - 1)


def _is_of_layout(name: str) -> bool:
    return bool(parse_version(name)) or name.startswith(("onnx", "release.", *_BESIDE_A_FILE))
