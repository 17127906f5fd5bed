"""Tells that a model's listing still holds, at a fiftieth of the cost of listing it again."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from onnxserve.config.task_files import ARCHITECTURE_FILE
from onnxserve.repository import layout
from onnxserve.repository.layout import Origin, Place
from onnxserve.repository.listing import Listing

# On some file systems, a second change within so long gets the same time as the first.
_COARSEST_TIME_NS = 2 * 10**9
# A model's folder may also hold a data set.
_MAX_ENTRIES = 256
_FOLDER_DEPTH = 2
_SETTINGS_ENDINGS = (*layout.YAML_SUFFIXES, ARCHITECTURE_FILE)


class Footprint(NamedTuple):
    """The files and folders that a listing follows from. A folder stands for the names in it."""

    paths: tuple[str, ...]
    digest: int

    def is_current(self) -> bool:
        return hash(tuple(map(mark_of, self.paths))) == self.digest


def footprint_of(
    place: Place, listing: Listing | None, more: Iterable[Path], listed_at_ns: int
) -> Footprint | None:
    """None if anything changed so shortly before the listing that its time proves nothing."""
    files = [*more]
    if listing:
        files += [path for each in listing.versions.values() for path in each.paths()]
        files += [path.parent for path in files] if listing.has_code() else ()
    if not place.is_folder and place.origin is not Origin.REPOSITORY:
        files += layout.folders_around(place.path)
    top = str(place.path)
    inner = _inside(top, _FOLDER_DEPTH) if place.is_folder else ()
    paths = tuple({top, *inner, *map(str, files)})
    marks = tuple(map(mark_of, paths))
    if any(is_recent(mark, listed_at_ns) for mark in marks):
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


def _inside(folder: str, depth: int) -> Iterator[str]:
    """Folders, links, and the files whose content may count although no listing names them."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in itertools.islice(entries, _MAX_ENTRIES):
            if entry.name.startswith("."):
                continue
            is_folder = layout.is_folder(entry)
            if is_folder or entry.is_symlink() or entry.name.endswith(_SETTINGS_ENDINGS):
                yield entry.path
            if is_folder and depth > 1:
                yield from _inside(entry.path, depth - 1)
