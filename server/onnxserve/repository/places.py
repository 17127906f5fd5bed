"""Follows which places a repository has, without looking into them. Blocks."""

import errno
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from onnxserve.config import task_files
from onnxserve.repository import layout
from onnxserve.repository.footprint import is_recent, is_timeless, mark_of
from onnxserve.repository.layout import Place

# By their stems, the files of a repository that hold for every lone model file in it.
_SHARED_STEMS = {
    name.partition("/")[0].partition(".")[0]
    for name in (layout.MODEL_FILE, *task_files.TEXT_FILES, *task_files.IMAGE_FILES)
} | {layout.CONFIG_STEM}
# A large folder whose time stays the same is still read every so many looks.
_LOOKS_BETWEEN_READINGS = 8
_MAX_ENTRIES_READ_EACH_TIME = 1000


class PlaceChanges(NamedTuple):
    added: list[Place]
    removed: list[Place]
    touched: list[Place]  # A file that may be theirs has come or gone beside them.


class RepositoryPlaces:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_unreadable = False
        self._kinds: dict[str, bool] = {}  # Whether each entry is a folder.
        self._places: dict[str, Place] = {}  # By the entry's name.
        self._identity: tuple[int, ...] | None = None  # When it was last not empty.
        self._mark: tuple[int, ...] = ()
        self._skips_left = 0

    def has_changed(self) -> bool:
        """By its time alone, which may miss a change."""
        return mark_of(str(self.path)) != self._mark

    def loose_files(self) -> Iterator[str]:
        """The names of those that are no model."""
        return (name for name in self._kinds if name not in self._places)

    def refresh(self) -> PlaceChanges | None:
        """None if it has the same entries. Raises OSError, and then keeps its places."""
        if self._skips_left and not self.has_changed():
            self._skips_left -= 1
            return None
        self.is_unreadable, self._skips_left = True, 0
        self._mark = mark = mark_of(str(self.path))
        with os.scandir(self.path) as found:
            entries = {each.name: each for each in found if not each.name.startswith(".")}
        kinds = {name: layout.may_be_folder(entry) for name, entry in entries.items()}
        changed = sorted({name for name, _ in kinds.items() ^ self._kinds.items()})
        added = {
            name: place
            for name in changed
            if name in kinds and (place := layout.place_of(self.path, name, kinds[name]))
        }
        removed = [self._places[name] for name in changed if name in self._places]
        self._require_same_folder(mark[3:], len(self._places) + len(added) > len(removed))
        self.is_unreadable, self._kinds = False, kinds
        is_time_telling = not (is_recent(mark, time.time_ns()) or is_timeless(mark))
        if len(kinds) > _MAX_ENTRIES_READ_EACH_TIME and is_time_telling:
            self._skips_left = _LOOKS_BETWEEN_READINGS - 1
        if not changed:
            return None
        for name in changed:
            self._places.pop(name, None)
        touched = self._beside(changed)
        self._places |= added
        return PlaceChanges(list(added.values()), removed, touched)

    def _require_same_folder(self, identity: tuple[int, ...], has_places: bool) -> None:
        if has_places:
            self._identity = identity
        elif self._identity not in (None, identity):
            raise OSError(errno.ENODEV, "an empty folder is in its place, as if it were unmounted")

    def _beside(self, names: list[str]) -> list[Place]:
        stems = {name.partition(".")[0] for name in names}
        is_shared = not stems.isdisjoint(_SHARED_STEMS)
        return [
            place
            for name, place in self._places.items()
            if name.partition(".")[0] in stems or (is_shared and not place.is_folder)
        ]
