"""Finds models, their config files and their versions in the layouts that a folder may have."""

import enum
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from onnxserve.config.checks import ConfigError
from onnxserve.config.pipelines import ENSEMBLE, GRAPH, PYTHON
from onnxserve.core.errors import quoted, quoted_list
from onnxserve.core.names import parse_version
from onnxserve.repository.other_formats import unconverted_in

MODEL_FILE = "model.onnx"
CODE_FILE = "model.py"
CONFIG_STEM = "config"
NEEDS_SIGNATURE = f"its {CODE_FILE} needs `inputs` and `outputs` in a config.yaml"
_HUB_FOLDER = "onnx"
YAML_SUFFIXES = (".yaml", ".yml")


class Origin(enum.Enum):
    REPOSITORY = enum.auto()
    NAMED = enum.auto()  # On the command line.
    SUPPLIED = enum.auto()  # By a hub or this package, so the files around it are not settings.


@dataclass(frozen=True, slots=True)
class Place:
    """Where one model lives: a lone file or a folder of its own."""

    name: str
    path: Path
    is_folder: bool
    version: int = 1  # Unless the folder has numbered versions.
    origin: Origin = Origin.REPOSITORY


class Sought(NamedTuple):
    """What a folder's settings say that its model is."""

    file: str | None = None
    is_python: bool = False  # Whatever lies in the folder.
    has_signature: bool = False  # Then a model.py is the model, if there is one.
    ensemble_path: Path | None = None  # The config that has its steps.


@dataclass(frozen=True, slots=True)
class Versions:
    files: dict[int, Path]
    skipped: tuple[Path, ...] = ()  # Other .onnx files, which the operator may have meant.
    is_numbered: bool = False  # There are numbered folders, with or without a model in them.
    folders: dict[int, Path] = field(default_factory=dict)  # Where each version's config may be.
    kinds: dict[int, str] = field(default_factory=dict)  # Of the versions that are no graph.

    def kind(self, number: int) -> str:
        return self.kinds.get(number, GRAPH)


def is_model_folder(folder: Path) -> bool:
    if (folder / MODEL_FILE).is_file() or (folder / _HUB_FOLDER / MODEL_FILE).is_file():
        return True
    numbered = _numbered_folders(folder).values()
    if any(map(_onnx_files, numbered)):
        return True
    if any(_is_there(each / CODE_FILE) for each in numbered) and not any(
        not each.is_folder or _may_hold_a_model(each) for each in places_in(folder)
    ):
        return True  # Beside other models, it is only a folder of a repository.
    return _is_hub_model_of_parts(folder)


def _is_hub_model_of_parts(folder: Path) -> bool:
    """Taken for a repository, it would hold only a model named `onnx` that cannot load."""
    inner = folder / _HUB_FOLDER
    if not is_folder(inner) or len(_onnx_files(inner)) < 2 or _numbered_folders(inner):
        return False
    stems = (inner / CONFIG_STEM, inner / "model", inner)
    if any(_is_there(Path(f"{stem}{end}")) for stem in stems for end in (*YAML_SUFFIXES, ".pbtxt")):
        return False  # It may pick a file.
    others = (each for each in places_in(folder) if each.path != inner)
    return not any(not each.is_folder or _may_hold_a_model(each) for each in others)


def _may_hold_a_model(place: Place) -> bool:
    try:
        return bool(unnumbered_files(place) or _numbered_folders(place.path))
    except OSError:
        return True


def places_in(repository: Path) -> Iterator[Place]:
    entries = visible_entries(repository)
    return filter(None, (place_of(repository, each.name, may_be_folder(each)) for each in entries))


def may_be_folder(entry: os.DirEntry[str]) -> bool:
    """A link that leads nowhere may be a model's folder on a volume that is away."""
    if is_folder(entry):
        return True
    return entry.is_symlink() and not _is_onnx(entry.name) and not Path(entry.path).exists()


def place_of(repository: Path, entry_name: str, is_folder: bool) -> Place | None:
    if is_folder:
        return Place(entry_name, repository / entry_name, is_folder=True)
    if _is_onnx(entry_name):
        return Place(entry_name.rpartition(".")[0], repository / entry_name, is_folder=False)
    return None


def glance_at(place: Place) -> tuple[tuple[int, ...], list[str]]:
    """The versions that it seems to have, by one look into its folder; and its YAML files."""
    if not place.is_folder:
        return (place.version,), []
    with os.scandir(place.path) as found:
        entries = [entry for entry in found if not entry.name.startswith((".", "0"))]
    numbers = [parse_version(entry.name) for entry in entries if is_folder(entry)]
    has_file = any(_is_onnx(entry.name) or entry.name == _HUB_FOLDER for entry in entries)
    versions = tuple(filter(None, numbers)) or (place.version,) * has_file
    return versions, [entry.path for entry in entries if entry.name.endswith(YAML_SUFFIXES)]


def config_paths(folder: Path) -> list[Path]:
    """In order of precedence, lowest first: YAML lies over config.pbtxt, key by key."""
    triton, yamls = folder / f"{CONFIG_STEM}.pbtxt", yaml_paths(folder / CONFIG_STEM)
    return [triton, *yamls] if _is_there(triton) else yamls


def yaml_paths(stem: Path) -> list[Path]:
    """The one YAML file of that name, if there is one."""
    yamls = [path for suffix in YAML_SUFFIXES if _is_there(path := Path(f"{stem}{suffix}"))]
    if len(yamls) > 1:
        raise ConfigError(f"both {yamls[0].name} and {yamls[1].name} exist; keep one")
    return yamls


def folders_around(file: Path) -> list[Path]:
    """The model's folder, if the file is in a version's or in `onnx`; and then the file's own."""
    name = Path(os.path.normpath(file.parent.absolute())).name
    if name == _HUB_FOLDER or (parse_version(name) and not name.startswith("0")):
        return [Path(os.path.normpath(file.parent / "..")), file.parent]
    return [file.parent]


def unnumbered_files(place: Place) -> list[Path]:
    """Every .onnx file of a model's folder that could be served without a numbered folder."""
    inner = place.path / _HUB_FOLDER
    return _onnx_files(place.path) + (_onnx_files(inner) if inner.is_dir() else [])


def _is_there(path: Path) -> bool:
    """A link that leads nowhere counts: that is a file which cannot be read."""
    return os.path.lexists(path) and not is_folder(path)


def is_folder(path: Path | os.DirEntry[str]) -> bool:
    try:
        return path.is_dir()
    except OSError:  # A link that loops, say.
        return False


def versions_of(place: Place, sought_in: Callable[[Path], Sought]) -> Versions:
    """No files means no model here, or not yet."""
    if not place.is_folder:
        return Versions({place.version: place.path}, folders={place.version: place.path.parent})
    folders = _numbered_folders(place.path)
    files, kinds, skipped = {}, {}, []
    for number, folder in folders.items():
        sought = sought_in(folder)
        if pipeline := _pipeline_in(folder, sought):
            kinds[number], files[number] = pipeline
        elif not sought.is_python:
            chosen, others = pick_model_file(folder, sought.file)
            skipped += others
            files |= {number: chosen} if chosen else {}
    if files:
        unused = [] if kinds else unnumbered_files(place)  # Python code may open them itself.
        return Versions(files, (*skipped, *unused), True, folders, kinds)
    folder, only = place.path, place.version
    sought = sought_in(folder)
    if pipeline := _pipeline_in(folder, sought):
        return Versions({only: pipeline[1]}, folders={only: folder}, kinds={only: pipeline[0]})
    if sought.is_python:
        return Versions({}, is_numbered=bool(folders))
    chosen, _ = pick_model_file(folder, sought.file)
    if not chosen and (place.path / _HUB_FOLDER).is_dir():
        folder = place.path / _HUB_FOLDER
        chosen, _ = pick_model_file(folder, sought_in(folder).file)
    skipped += [
        path for path in unnumbered_files(place) if not (chosen and chosen.is_relative_to(path))
    ]
    if not (chosen or skipped):  # Triton's Python models need no config.
        paths = {number: each / CODE_FILE for number, each in folders.items()}
        if files := {number: path for number, path in paths.items() if _is_there(path)}:
            return Versions(files, (), True, folders, dict.fromkeys(files, PYTHON))
    if not chosen:
        return Versions({}, tuple(skipped), bool(folders))
    return Versions({place.version: chosen}, tuple(skipped), folders={place.version: folder})


def _pipeline_in(folder: Path, sought: Sought) -> tuple[str, Path] | None:
    """Its kind and its file. A model.py is often only the script that made the graph beside it."""
    if sought.ensemble_path:
        return ENSEMBLE, sought.ensemble_path
    path = folder / (sought.file or CODE_FILE)
    is_meant = sought.is_python or (sought.has_signature and not sought.file)
    return (PYTHON, path) if is_meant and _is_there(path) else None


def why_no_model(place: Place, sought: Sought, found: Versions) -> str:
    """Empty for a folder that just holds none, or none any more."""
    file = sought.file
    if sought.is_python and (found.is_numbered or place.origin is Origin.NAMED):
        return f"it is a Python model, and its folder holds no {file or CODE_FILE}"
    if place.origin is Origin.NAMED and not found.skipped and _is_there(place.path / CODE_FILE):
        return NEEDS_SIGNATURE
    if found.skipped and file:
        return f"its config names the file {quoted(file)}, which does not exist"
    if found.skipped:
        names = [path.name for path in found.skipped]
        return (
            f"it has several .onnx files, {quoted_list(names)}, and no {MODEL_FILE}; "
            f"pick one with `file:` in its config{advice_on_parts(list(map(str, found.skipped)))}"
        )
    if not (found.is_numbered or place.origin is Origin.NAMED):
        return ""
    other = next(unconverted_in(place.path), "")
    return f"its folder holds no .onnx file{other and ': '}{other}"


def advice_on_parts(sources: Sequence[str]) -> str:
    """A sentence to add, if these are an encoder and a decoder."""
    parts = {
        part: min(fitting, key=len)
        for part in ("encoder", "decoder")
        if (fitting := [each for each in sources if part in Path(each).name.lower()])
    }
    if len(set(parts.values())) < 2:
        return ""
    words = shlex.join(f"{part}={source}" for part, source in parts.items())
    return (
        ". An encoder and a decoder are two models, and the caller passes the outputs of one to "
        f"the other: `onnxserve serve {words}`"
    )


def pick_model_file(folder: Path, file: str | None) -> tuple[Path | None, list[Path]]:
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
        for entry in visible_entries(folder)
        if not entry.name.startswith("0") and is_folder(entry)
    }
    return {number: path for number, path in numbers.items() if number is not None}


def _onnx_files(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in visible_entries(folder) if _is_onnx(entry.name)]


def _is_onnx(name: str) -> bool:
    return name.lower().endswith(".onnx")


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """A leading dot marks Kubernetes's `..data`, rsync's partial files and our own uploads."""
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    return sorted(visible, key=lambda entry: entry.name)
