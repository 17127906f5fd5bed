"""Finds models, their config files and their versions in the layouts that a folder may have."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onnxserve.core.names import parse_version
from onnxserve.repository.checks import ConfigError

MODEL_FILE = "model.onnx"
_YAML_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True, slots=True)
class Place:
    """Where one model lives: a lone file or a folder of its own."""

    name: str
    path: Path
    is_folder: bool
    version: int = 1  # Unless the folder has numbered versions.


@dataclass(frozen=True, slots=True)
class Versions:
    files: dict[int, Path]
    skipped: tuple[Path, ...] = ()  # Other .onnx files, which the operator may have meant.
    is_numbered: bool = False  # There are numbered folders, with or without a model in them.


def is_model_folder(folder: Path) -> bool:
    if (folder / MODEL_FILE).is_file() or (folder / "onnx" / MODEL_FILE).is_file():
        return True
    return any(_onnx_files(each) for each in _numbered_folders(folder).values())


def places_in(repository: Path) -> Iterator[Place]:
    for entry in _visible_entries(repository):
        path = repository / entry.name
        # A link that leads nowhere may be a model's folder on a volume that is away.
        is_dangling = entry.is_symlink() and not path.exists()
        if _is_folder(entry) or (is_dangling and not _is_onnx(entry.name)):
            yield Place(entry.name, path, is_folder=True)
        elif _is_onnx(entry.name):
            yield Place(path.stem, path, is_folder=False)


def config_paths(place: Place) -> list[Path]:
    """In order of precedence, lowest first: YAML lies over config.pbtxt, key by key."""
    stem = place.path / "config.yaml" if place.is_folder else place.path
    yamls = [path for path in map(stem.with_suffix, _YAML_SUFFIXES) if _is_there(path)]
    if len(yamls) > 1:
        raise ConfigError(f"both {yamls[0].name} and {yamls[1].name} exist; keep one")
    triton = place.path / "config.pbtxt"
    return [triton, *yamls] if place.is_folder and _is_there(triton) else yamls


def _is_there(path: Path) -> bool:
    """A link that leads nowhere counts: that is a file which cannot be read."""
    return os.path.lexists(path) and not _is_folder(path)


def _is_folder(path: Path | os.DirEntry[str]) -> bool:
    try:
        return path.is_dir()
    except OSError:  # A link that loops, say.
        return False


def versions_of(place: Place, file: str | None) -> Versions:
    """No files means that there is no model here, or not yet."""
    if not place.is_folder:
        return Versions({place.version: place.path})
    numbered = {number: _pick(each, file) for number, each in _numbered_folders(place.path).items()}
    files = {number: chosen for number, (chosen, _) in numbered.items() if chosen}
    skipped = [path for _, others in numbered.values() for path in others]
    if files:
        return Versions(files, (*skipped, *_onnx_files(place.path)), is_numbered=True)
    chosen, others = _pick(place.path, file)
    if (place.path / "onnx").is_dir():
        inner, inner_others = _pick(place.path / "onnx", file)
        others += [*inner_others, inner] if chosen and inner else inner_others
        chosen = chosen or inner
    skipped += [path for path in others if path != chosen]
    return Versions(
        {place.version: chosen} if chosen else {}, tuple(skipped), bool(numbered) and not chosen
    )


def _pick(folder: Path, file: str | None) -> tuple[Path | None, list[Path]]:
    """The folder's model file, and its other .onnx files."""
    present = _onnx_files(folder)
    chosen: Path | None = folder / (file or MODEL_FILE)
    if chosen and not os.path.lexists(chosen):
        chosen = present[0] if len(present) == 1 and not file else None
    others = [path for path in present if path != chosen]
    # Triton's form for a model of several files.
    return (chosen / MODEL_FILE if chosen and chosen.is_dir() else chosen), others


def _numbered_folders(folder: Path) -> dict[int, Path]:
    """As in Triton, a name that starts with 0 is not a version."""
    numbers = {
        parse_version(entry.name): folder / entry.name
        for entry in _visible_entries(folder)
        if not entry.name.startswith("0") and _is_folder(entry)
    }
    return {number: path for number, path in numbers.items() if number is not None}


def _onnx_files(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _visible_entries(folder) if _is_onnx(entry.name)]


def _is_onnx(name: str) -> bool:
    return name.lower().endswith(".onnx")


def _visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """A leading dot marks Kubernetes's `..data`, rsync's partial files and our own uploads."""
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    return sorted(visible, key=lambda entry: entry.name)
