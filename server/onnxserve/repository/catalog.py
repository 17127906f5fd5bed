"""What the sources hold. A change counts only once it has stopped changing. Blocks; one thread."""

import dataclasses
import errno
import hashlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from onnxserve.core.errors import StartupFailed, quoted
from onnxserve.core.model_config import ModelConfig
from onnxserve.core.names import check_model_name
from onnxserve.core.settings import Settings
from onnxserve.repository import config_schema, layout
from onnxserve.repository.checks import ConfigError
from onnxserve.repository.config_files import ConfigFile, read_defaults, read_model_config
from onnxserve.repository.layout import Place
from onnxserve.repository.model_files import ModelFiles, Stamp, examine, is_open_for_writing
from onnxserve.repository.sources import Sources

log = logging.getLogger(__name__)

# However short the poll interval: a model and its weights are often copied one after the other.
_MIN_SETTLE_S = 0.5
_NO_STAMP = Stamp(0, 0, 0, 0, 0)


@dataclass(frozen=True, slots=True)
class Listing:
    """One model as it lies on disk."""

    place: Place
    config: ModelConfig = field(default_factory=ModelConfig)
    versions: dict[int, ModelFiles] = field(default_factory=dict)
    problem: str = ""  # Why no version of it can be loaded.
    config_paths: tuple[Path, ...] = ()

    def keys(self) -> dict[int, str]:
        """For each version, a text that changes whenever it must be loaded again."""
        settings = dataclasses.replace(self.config, versions=ModelConfig().versions)
        digest = hashlib.sha256(repr(settings).encode(errors="replace")).hexdigest()
        return {number: f"{digest} {files.stamps()}" for number, files in self.versions.items()}


class Catalog:
    def __init__(self, sources: Sources, settings: Settings) -> None:
        """Raises StartupFailed if the server-wide defaults are bad."""
        self.sources = sources
        self._config_path = settings.config_path
        self._defaults: ConfigFile | None = None
        try:
            self._flags = config_schema.check_defaults(dict(settings.model_defaults), Path())
        except ConfigError as error:
            flag, _, rest = str(error).partition(" ")
            name = flag.removeprefix("session.").removesuffix(".mode").replace("_", "-")
            raise StartupFailed(f"--{name} {rest}") from None
        self._said: dict[str, None] = {}
        self._said_before: dict[str, None] = {}
        self._configs: dict[Path, ConfigFile] = {}
        self._files: dict[Path, ModelFiles] = {}
        self._accepted: dict[str, Listing] = {}
        self._pending: dict[str, tuple[Listing | None, float]] = {}
        self._has_looked = False
        self._identities: dict[Path, tuple[int, int]] = {}  # Of repositories, when last not empty.
        self.being_written: set[str] = set()  # The models that the last look had to pass over.
        self.passed_over: list[str] = []  # Why the last scan left out what may be a model.
        self._refresh_defaults()

    def look(self, is_trusted: Callable[[str], bool] = lambda _: False) -> dict[str, Listing]:
        """The accepted listings. Changes to the models that `is_trusted` names need not settle."""
        seen, now = self.scan(), time.monotonic()
        pending, self._pending, self.being_written = self._pending, {}, set()
        for name in seen | self._accepted:
            listing = seen.get(name)
            if listing != self._accepted.get(name) and self._has_looked:
                listing = self._without_open_files(name, listing)
            if listing == self._accepted.get(name):
                continue
            earlier, since = pending.get(name, (listing, now))
            since = since if earlier == listing else now
            if not is_trusted(name) and now - since < _MIN_SETTLE_S:
                self._pending[name] = (listing, since)
            elif listing is None:
                del self._accepted[name]
            else:
                self._accepted[name] = listing
        self._has_looked = True
        return dict(self._accepted)

    def scan(self) -> dict[str, Listing]:
        """What is there now. For what cannot be read, the last accepted listing stands in."""
        self._said_before, self._said, self.passed_over = self._said, {}, []
        self._refresh_defaults()
        seen: dict[str, Listing] = {}
        for place in self._places():
            try:
                listing = self._list(place)
            except OSError as error:
                self._warn(f"{error.filename or place.path} cannot be read: {error.strerror}")
                unreadable = Listing(place, problem=f"it cannot be read: {error.strerror}")
                # A stray link that leads nowhere is no model.
                listing = self._accepted.get(
                    place.name, unreadable if place.path.exists() else None
                )
            if listing is not None and seen.setdefault(place.name, listing) is not listing:
                self._pass_over(
                    f"{place.path} is skipped: its name is taken by {seen[place.name].place.path}"
                )
        used = {files.path for listing in seen.values() for files in listing.versions.values()}
        self._files = {path: files for path, files in self._files.items() if path in used}
        used = {path for listing in seen.values() for path in listing.config_paths}
        self._configs = {path: each for path, each in self._configs.items() if path in used}
        return seen

    def config_of(self, place: Place) -> tuple[ModelConfig, tuple[Path, ...]]:
        """The model's settings, and the files that they came from. Raises ConfigError."""
        layers = [self._defaults.layer if self._defaults else {}, self._flags]
        sources: list[Path] = []
        for path in layout.config_paths(place):
            own = self._configs.get(path)
            if own is None or not own.is_current():
                own = self._configs[path] = read_model_config(path)
            if own.problem:
                raise ConfigError(own.problem)
            if own.warning:
                self._warn(f"model {quoted(place.name)}: {own.warning}")
            layers.append(own.layer)
            sources += own.stamps
        return config_schema.model_config(*layers), tuple(sources)

    def _places(self) -> list[Place]:
        places = list(self.sources.models)
        for repository in self.sources.repositories:
            try:
                places += self._places_in(repository)
            except OSError as error:
                self._pass_over(
                    f"{repository} cannot be read: {error.strerror}; its models serve on"
                )
                known = (listing.place for listing in self._accepted.values())
                places += [place for place in known if place.path.parent == repository]
        return places

    def _places_in(self, repository: Path) -> list[Place]:
        places, found = list(layout.places_in(repository)), repository.stat()
        identity = (found.st_dev, found.st_ino)
        if places:
            self._identities[repository] = identity
        elif self._identities.get(repository, identity) != identity:
            raise OSError(errno.ENODEV, "an empty folder is in its place, as if it were unmounted")
        return places

    def _without_open_files(self, name: str, listing: Listing | None) -> Listing | None:
        """What a process is still writing stays as it was last accepted."""
        accepted = self._accepted.get(name)
        if listing is None:
            return None
        if any(map(is_open_for_writing, listing.config_paths)):
            self.being_written.add(name)
            return accepted
        versions = dict(listing.versions)
        for number, files in listing.versions.items():
            if any(map(is_open_for_writing, files.sources().values())):
                self.being_written.add(name)
                self._warn(
                    f"model {quoted(name)}: waiting for the writer of version {number} to finish"
                )
                del versions[number]
                if accepted and number in accepted.versions:
                    versions[number] = accepted.versions[number]
        return (
            dataclasses.replace(listing, versions=versions)
            if versions or listing.problem
            else accepted
        )

    def _list(self, place: Place) -> Listing | None:
        try:
            config, config_paths = self.config_of(place)
        except ConfigError as error:
            return Listing(place, problem=str(error))
        found = layout.versions_of(place, config.file)
        if not found.files:
            problem = self._why_no_model(place, config, found)
            return Listing(place, problem=problem, config_paths=config_paths) if problem else None
        try:
            check_model_name(place.name)
        except ValueError as error:
            self._pass_over(f"{place.path} is skipped: {error}")
            return None
        if found.skipped:
            names = ", ".join(str(path.relative_to(place.path)) for path in found.skipped)
            self._warn(
                f"model {quoted(place.name)}: skipped {names}; `file:` in its config picks another"
            )
        versions = {
            number: self._examine(place.name, number, path) for number, path in found.files.items()
        }
        return Listing(place, config, versions, config_paths=config_paths)

    def _why_no_model(self, place: Place, config: ModelConfig, found: layout.Versions) -> str:
        """Empty for a folder that just holds none, or none any more."""
        if found.skipped and config.file:
            return f"its config names the file {quoted(config.file)}, which does not exist"
        if found.skipped:
            return f"it has several .onnx files and no {layout.MODEL_FILE}; pick one with `file:`"
        is_meant = found.is_numbered or place in self.sources.models
        return "its folder holds no .onnx file" if is_meant else ""

    def _examine(self, name: str, version: int, path: Path) -> ModelFiles:
        try:
            files = self._files.get(path)
            if files is None or not files.is_current():
                files = self._files[path] = examine(path)
            return files
        except OSError as error:
            known = self._accepted[name].versions.get(version) if name in self._accepted else None
            if known and known.stamp != _NO_STAMP:
                self._warn(f"{path} cannot be read: {error.strerror}; what was serving serves on")
                return known
            return ModelFiles(path, _NO_STAMP, problem=f"its file cannot be read: {error.strerror}")

    def _refresh_defaults(self) -> None:
        if self._config_path is None:
            return
        try:
            if self._defaults and (
                self._defaults.is_current() or is_open_for_writing(self._config_path)
            ):
                return
            fresh = read_defaults(self._config_path)
        except OSError as error:
            fresh = ConfigFile({}, {}, problem=f"{self._config_path}: {error.strerror}")
        if not fresh.problem:
            self._defaults = fresh
        elif self._defaults is None:
            raise StartupFailed(fresh.problem)
        else:
            self._warn(f"{fresh.problem}; the previous defaults stay in effect")

    def _pass_over(self, message: str) -> None:
        self.passed_over.append(message)
        self._warn(message)

    def _warn(self, message: str) -> None:
        """Once, for as long as each look finds it still so."""
        if message not in self._said and message not in self._said_before:
            log.warning(message)
        self._said[message] = None
