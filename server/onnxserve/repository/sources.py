"""Turns the sources on the command line into single models and repository folders."""

import dataclasses
import itertools
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from onnxserve.config.checks import ConfigError
from onnxserve.config.extras import require_extra
from onnxserve.config.settings import Settings
from onnxserve.core.errors import Conflict, StartupFailed, printable, quoted
from onnxserve.core.names import DEFAULT_MODEL, check_model_name
from onnxserve.repository import hub, layout
from onnxserve.repository.buckets.access import tidy_variables
from onnxserve.repository.buckets.address import BUCKET_SCHEMES, parse_address
from onnxserve.repository.buckets.mirror import Mirror
from onnxserve.repository.config_files import read_model_config
from onnxserve.repository.config_layers import Layers
from onnxserve.repository.layout import Origin, Place, is_model_folder
from onnxserve.repository.other_formats import unconverted_in

log = logging.getLogger(__name__)

_DEMO_PATH = Path(__file__).parent.parent / "demo/iris.onnx"
_MAX_REMARKS = 3


class RemoteSource(NamedTuple):
    location: str  # On the hub, or in a bucket.
    name: str = ""
    is_repository: bool = False  # Otherwise what it holds decides.
    version: int = 1


@dataclass(frozen=True, slots=True)
class Sources:
    models: tuple[Place, ...]  # Named one by one, so each must load at start-up.
    repositories: tuple[Path, ...]  # Local folders come first.
    remote: tuple[RemoteSource, ...] = ()  # They join the others once the ports are open.
    mirrors: tuple[Mirror, ...] = ()

    def shown(self, text: str) -> str:
        """With the address of each object in place of its path in a mirror."""
        for mirror in self.mirrors:
            text = mirror.shown(text)
        return text

    def is_damaged(self, place: Place) -> bool:
        """Whether it is a bucket's, and something other than the bucket has changed its files."""
        mirror = self._mirror_of(place.path)
        return mirror is not None and not mirror.is_whole(place.name)

    def is_in_bucket(self, place: Place) -> bool:
        return self._mirror_of(place.path) is not None

    def require_writable(self, path: Path) -> None:
        """Raises Conflict for a place in a bucket."""
        if mirror := self._mirror_of(path):
            raise Conflict(
                f"the server only reads buckets: change {mirror.shown(str(path))} with your "
                "cloud's own tools, and every server that reads it will follow"
            )

    def _mirror_of(self, path: Path) -> Mirror | None:
        return next((each for each in self.mirrors if each.key_of(path) is not None), None)


def resolve_sources(settings: Settings) -> Sources:
    """It asks nothing of the network. Raises StartupFailed."""
    models, repositories, remote = [], [], []
    for location in settings.repositories:
        if location.startswith(hub.SCHEME):
            raise StartupFailed(f"{hub.SCHEME} names one model: give it without --model-repository")
        if _is_remote(location):
            remote.append(RemoteSource(location, is_repository=True))
        else:
            repositories.append(_folder(Path(location).expanduser()))
    for source in settings.sources:
        name, location = _split(source)
        if _is_remote(location):
            remote.append(RemoteSource(location, name))
        elif place := _place(name, Path(location).expanduser()):
            models.append(place)
        else:
            repositories.append(Path(location).expanduser())
    if settings.model_path:
        name = settings.model_name or DEFAULT_MODEL
        # As a path, an address has lost one of its slashes.
        location = re.sub(r"^(\w+):/", r"\1://", str(settings.model_path))
        if not os.path.lexists(settings.model_path) and _is_remote(location):
            remote.append(RemoteSource(location, name, version=settings.model_version))
        else:
            place = _place(name, settings.model_path)
            assert place is not None
            models.append(dataclasses.replace(place, version=settings.model_version))
    if settings.demo:
        models.append(Place("iris", _DEMO_PATH, is_folder=False, origin=Origin.SUPPLIED))
    if not (models or repositories or remote):
        raise StartupFailed(
            "nothing to serve: give a model file or a folder, or try `onnxserve serve --demo`"
        )
    _check_names([each.name for each in models] + [each.name for each in remote if each.name])
    for repository in dict.fromkeys(repositories):
        _warn_of_unconverted(repository, str(repository))
    once = {(each.location.removesuffix("/"), each.name): each for each in reversed(remote)}
    return Sources(tuple(models), tuple(dict.fromkeys(repositories)), (*reversed(once.values()),))


def with_hub_model(sources: Sources, source: RemoteSource) -> Sources:
    """Downloads it. Raises StartupFailed."""
    name, path = hub.download(source.location)
    place = Place(source.name or name, path, False, source.version, Origin.SUPPLIED)
    return _with_model(sources, place)


def with_mirror(sources: Sources, source: RemoteSource, mirror: Mirror) -> Sources:
    """Also tells the mirror whether it holds one model. Raises StartupFailed."""
    sources = dataclasses.replace(sources, mirrors=(*sources.mirrors, mirror))
    if not source.is_repository and (place := _place(source.name, mirror.top)):
        mirror.is_one_model = True
        return _with_model(sources, dataclasses.replace(place, version=source.version))
    _warn_of_unconverted(mirror.top, str(mirror.address))
    return dataclasses.replace(sources, repositories=(*sources.repositories, mirror.top))


def _with_model(sources: Sources, place: Place) -> Sources:
    _check_names([each.name for each in (*sources.models, place)])
    return dataclasses.replace(sources, models=(*sources.models, place))


def _warn_of_unconverted(repository: Path, shown: str) -> None:
    for remark in itertools.islice(unconverted_in(repository), _MAX_REMARKS):
        log.warning("not served from %s: %s", shown, printable(remark))


def _is_remote(location: str) -> bool:
    """Raises StartupFailed for an address that cannot work."""
    if location.startswith(hub.SCHEME):
        hub.parse_address(location)
        require_extra("hf", "huggingface_hub", location)
    elif location.startswith(BUCKET_SCHEMES):
        address = parse_address(location)
        require_extra("cloud", "obstore", str(address))
        tidy_variables(address.scheme)
    elif "://" in location and not os.path.lexists(location):
        raise StartupFailed(
            f"{location.partition('://')[0]}:// sources are not read: download the model, or name "
            f"one in a bucket ({', '.join(BUCKET_SCHEMES)}) or on Hugging Face ({hub.FORM})"
        )
    else:
        return False
    return True


def _split(source: str) -> tuple[str, str]:
    name, separator, location = source.partition("=")
    if separator and not ("://" in name or os.path.lexists(source)):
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
