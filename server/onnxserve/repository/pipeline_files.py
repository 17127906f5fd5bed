"""The files of a Python model or an ensemble. Blocks."""

import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onnxserve.core.names import parse_version
from onnxserve.repository import layout
from onnxserve.repository.model_files import ModelFiles, Stamp, find_task_files, stamp_or_none

# Each is looked at in every poll. A virtual environment has far more.
_MAX_ENTRIES = 2000
_CACHE_FOLDER = "__pycache__"


@dataclass(frozen=True, slots=True)
class PipelineFiles(ModelFiles):
    listed: tuple[tuple[str, Path, Stamp], ...] = ()  # Each under its name in a copy; `path` first.

    @property
    def name_in_copy(self) -> str:
        return self.listed[0][0]

    def stamps(self) -> dict[str, Stamp | None]:
        return {name: stamp for name, _, stamp in self.listed}

    def sources(self) -> dict[str, Path]:
        return {name: path for name, path, _ in self.listed}

    def is_current(self) -> bool:
        return all(stamp_or_none(path) == stamp for _, path, stamp in self.listed)


def examine_ensemble(config_path: Path, folder: Path) -> ModelFiles:
    """`folder` is the version's. Raises OSError."""
    own = (config_path.name, config_path, _stamp(config_path))
    task_files = find_task_files(folder / config_path.name, may_take_pictures=True)
    return PipelineFiles(config_path, own[2], listed=(own, *task_files))


def examine_code(path: Path, model_folder: Path, is_allowed: bool) -> ModelFiles:
    """All of the model's folder but its other versions, laid out as there. Raises OSError."""
    stamp, inner = _stamp(path), path.relative_to(model_folder)
    if not is_allowed:
        problem = "it is Python code, which runs only with --allow-python"
        return ModelFiles(path, stamp, problem=problem)
    own_version = inner.parts[0] if parse_version(inner.parts[0]) else None
    listed = {path: (str(inner), path, stamp)}
    for count, each in enumerate(_entries_under(model_folder, own_version)):
        if count == _MAX_ENTRIES:
            problem = f"its folder has over {_MAX_ENTRIES} files; install packages outside it"
            return ModelFiles(path, stamp, problem=problem)
        if found := stamp_or_none(each):
            listed.setdefault(each, (str(each.relative_to(model_folder)), each, found))
    task_files = [
        (str(inner.parent / name), source, found)
        for name, source, found in find_task_files(path, may_take_pictures=True)
    ]
    return PipelineFiles(path, stamp, listed=(*listed.values(), *task_files))


def _entries_under(top: Path, own_version: str | None) -> Iterator[Path]:
    waiting = [top]
    while waiting:
        folder = waiting.pop()
        for entry in layout.visible_entries(folder):
            if layout.is_folder(entry):
                is_version = own_version and folder == top and parse_version(entry.name)
                if entry.name == _CACHE_FOLDER or (is_version and entry.name != own_version):
                    continue
                waiting.append(folder / entry.name)
            yield folder / entry.name


def _stamp(path: Path) -> Stamp:
    if (stamp := stamp_or_none(path)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path.name)
    return stamp
