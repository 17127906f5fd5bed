"""Whether all the files of an update have arrived.

Nothing in a graph says which weights, tokenizer or labels it was made with. So once one of them
has new content, each of the others must be written or touched too, however long that takes.
"""

import dataclasses
import filecmp
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from onnxserve.config.pipelines import GRAPH
from onnxserve.core.errors import LoadFailed, quoted_list
from onnxserve.repository.listing import Version
from onnxserve.repository.model_files import Stamp

# A file that was touched longer than this before an update began is no part of that update.
_MAX_HEAD_START_NS = 3600 * 10**9


class Waiting(LoadFailed):
    """The files would make a model that is neither the old one nor the new."""


class _Part(NamedTuple):
    stamp: Stamp
    name_in_copy: str = ""
    labels: tuple[str, ...] | None = None  # A label file is read, and not copied.


@dataclass(frozen=True, slots=True)
class MatchedFiles:
    """The files of a version, when they were last known to belong together."""

    version: Version
    stamps: dict[Path, Stamp]
    # What a new version shares with an older one. Its own update of those may be on the way.
    inherited: frozenset[Path] = frozenset()
    copy: Path | None = None  # Of the model file, in the cache.

    def with_copy(self, copy: Path) -> "MatchedFiles":
        return dataclasses.replace(self, copy=copy)


def as_found(version: Version, others: Iterable[MatchedFiles] = ()) -> MatchedFiles:
    """For a version that is new, or that an operator has asked for as it stands."""
    stamps = {path: part.stamp for path, part in _parts(version).items()}
    shared = (path for each in others for path in stamps if each.stamps.get(path) == stamps[path])
    return MatchedFiles(version, stamps, frozenset(shared))


def after_update(before: MatchedFiles, version: Version, is_serving: bool) -> MatchedFiles:
    """Blocks. Raises Waiting if only some of the files have arrived."""
    graph, old_graph = version.files.path, before.version.files.path
    if version.config.file != before.version.config.file or graph.parent != old_graph.parent:
        return as_found(version)  # The operator has picked another model.
    if {version.config.kind, before.version.config.kind} != {GRAPH}:
        return as_found(version)  # It is usual to edit one file of some code alone.
    parts, old_parts = _parts(version), _parts(before.version)
    old_parts[graph] = old_parts.pop(old_graph)
    old_stamps = before.stamps | {graph: before.stamps[old_graph]}
    kept = [path for path in parts if path in old_parts]
    changed = [path for path in kept if _differs(path, parts[path], old_parts[path], before.copy)]
    rewritten = {path for path in kept if _is_rewritten(parts[path].stamp, old_stamps[path])}
    now_named = {name for name, _, _ in version.files.task_files}
    missing = [path for name, path, _ in before.version.files.task_files if name not in now_named]
    if missing and is_serving:
        raise Waiting(
            f"waiting for {_names(missing, graph)}, which it had before; "
            "put that back, or load the model or restart to do without"
        )
    if not changed:
        if len(rewritten) == len(kept):
            return as_found(version)
        # These may be the first files of an update, so they must still count as rewritten.
        stamps = {path: old_stamps.get(path, part.stamp) for path, part in parts.items()}
        return MatchedFiles(version, stamps, before.inherited)
    if before.inherited.issuperset(changed):
        rewritten |= parts.keys() - before.inherited
    earliest_ns = min(parts[path].stamp.changed_ns for path in changed) - _MAX_HEAD_START_NS
    arrived = {path for path in rewritten if parts[path].stamp.changed_ns >= earliest_ns}
    if awaited := [path for path in kept if path not in arrived and path not in changed]:
        raise Waiting(
            f"waiting for {_names(awaited, graph)} to go with the new {_names(changed, graph)}; "
            "copy or `touch` what is waited for, or load the model"
        )
    return as_found(version)


def while_not_loaded(before: MatchedFiles, version: Version) -> MatchedFiles:
    """Blocks. What a later load is to compare the files with, after they have changed."""
    try:
        return after_update(before, version, is_serving=False)
    except Waiting:
        return before


def _parts(version: Version) -> dict[Path, _Part]:
    sources = version.files.sources()
    copied = {sources[name]: _Part(at, name) for name, at in version.files.stamps().items() if at}
    return copied | {each.path: _Part(each.stamp, "", each.lines) for each in version.label_files}


def _is_rewritten(stamp: Stamp, old: Stamp) -> bool:
    """The time of change alone does not count, since `chmod` moves it too."""
    return stamp._replace(changed_ns=0) != old._replace(changed_ns=0)


def _differs(path: Path, part: _Part, old: _Part, copy: Path | None) -> bool:
    if part.stamp == old.stamp or part.labels is not None:
        return part.labels != old.labels
    if copy is None:  # It has not been loaded, so its old content is not known.
        return _is_rewritten(part.stamp, old.stamp)
    try:
        filecmp.clear_cache()  # It goes by the time of modification, which can be put back.
        return not filecmp.cmp(path, copy.parent / old.name_in_copy, shallow=False)
    except OSError:
        return True


def _names(paths: Collection[Path], graph: Path) -> str:
    return quoted_list([os.path.relpath(path, graph.parent) for path in paths])
