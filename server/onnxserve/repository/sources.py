"""Turns the sources on the command line into single models and repository folders."""

import dataclasses
import itertools
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from onnxserve.config.checks import ConfigError
from onnxserve.config.settings import Settings
from onnxserve.core.errors import StartupFailed, printable, quoted
from onnxserve.core.names import DEFAULT_MODEL, check_model_name
from onnxserve.repository import hub, layout
from onnxserve.repository.config_files import read_model_config
from onnxserve.repository.config_layers import Layers
from onnxserve.repository.layout import Origin, Place, is_model_folder
from onnxserve.repository.other_formats import unconverted_in

log = logging.getLogger(__name__)

_DEMO_PATH = Path(__file__).parent.parent / "demo/iris.onnx"
_MAX_REMARKS = 3


@dataclass(frozen=True, slots=True)
class Sources:
    models: tuple[Place, ...]  # Named one by one, so each must load at start-up.
    repositories: tuple[Path, ...]


def resolve_sources(settings: Settings) -> Sources:
    """Downloads what is on the hub. Raises StartupFailed."""
    models, repositories = [], [_folder(Path(each).expanduser()) for each in settings.repositories]
    for source in settings.sources:
        name, location = _split(source)
        if location.startswith(hub.SCHEME):
            repository_name, path = hub.download(location)
            models.append(Place(name or repository_name, path, False, origin=Origin.SUPPLIED))
        elif "://" in location and not os.path.lexists(location):
            raise StartupFailed(
                f"{location.partition('://')[0]}:// sources are not read: download the model, or "
                f"name one on Hugging Face as {hub.FORM}"
            )
        elif place := _place(name, Path(location).expanduser()):
            models.append(place)
        else:
            repositories.append(Path(location).expanduser())
    if settings.model_path:
        name = settings.model_name or DEFAULT_MODEL
        place = _place(name, settings.model_path)
        assert place is not None
        models.append(dataclasses.replace(place, version=settings.model_version))
    if settings.demo:
        models.append(Place("iris", _DEMO_PATH, is_folder=False, origin=Origin.SUPPLIED))
    if not (models or repositories):
        raise StartupFailed(
            "nothing to serve: give a model file or a folder, or try `onnxserve serve --demo`"
        )
    _check_names([place.name for place in models])
    for repository in dict.fromkeys(repositories):
        for remark in itertools.islice(unconverted_in(repository), _MAX_REMARKS):
            log.warning("not served from %s: %s", repository, printable(remark))
    return Sources(tuple(models), tuple(dict.fromkeys(repositories)))


def _split(source: str) -> tuple[str, str]:
    name, separator, location = source.partition("=")
    if separator and not (source.startswith(hub.SCHEME) or os.path.lexists(source)):
        return name, location
    return "", source


def _place(name: str, path: Path) -> Place | None:
    """None for a repository. A folder that is given a name is one model."""
    try:
        if path.is_file():
            return Place(name or path.stem, path, is_folder=False, origin=Origin.NAMED)
        if name or is_model_folder(_folder(path)) or _is_pipeline(path):
            # Not `resolve`: a link named for the model may point at a folder named for a release.
            folder_name = Path(os.path.normpath(path.absolute())).name
            return Place(name or folder_name, _folder(path), is_folder=True, origin=Origin.NAMED)
    except OSError as error:
        raise StartupFailed(f"{path} cannot be read: {error.strerror}") from None
    return None


def _is_pipeline(folder: Path) -> bool:
    """Whether its own config makes the folder an ensemble or a Python model."""
    try:
        files = list(map(read_model_config, layout.config_paths(folder)))
    except ConfigError:
        return False
    has_code = (folder / layout.CODE_FILE).is_file()
    sought = Layers().under(files).sought()
    has_mistake = any(each.problem and not each.is_foreign for each in files)
    return bool(sought.ensemble_path or sought.is_python) or (
        has_code and (sought.has_signature or has_mistake)
    )


def _folder(path: Path) -> Path:
    if not path.is_dir():
        problem = "is not a regular file or a folder" if path.exists() else "does not exist"
        raise StartupFailed(f"{path} {'is not a folder' if path.is_file() else problem}")
    return path


def _check_names(names: list[str]) -> None:
    seen = set()
    for name in names:
        try:
            check_model_name(name)
        except ValueError as error:
            raise StartupFailed(f"{error}; give another with NAME=FILE") from None
        if name in seen:
            raise StartupFailed(f"two models are named {quoted(name)}; use NAME=FILE")
        seen.add(name)
