"""What the sources hold. A change counts only once it has stopped changing. Blocks; one thread."""

import dataclasses
import errno
import functools
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from onnxserve.config.checks import ConfigError
from onnxserve.config.pipelines import ENSEMBLE, PYTHON
from onnxserve.config.settings import Settings
from onnxserve.core.errors import quoted
from onnxserve.core.names import check_model_name
from onnxserve.repository import layout, strays
from onnxserve.repository.config_layers import ConfigReader, Layers
from onnxserve.repository.layout import Origin, Place
from onnxserve.repository.listing import Listing, Version
from onnxserve.repository.model_files import ModelFiles, Stamp, examine, is_open_for_writing
from onnxserve.repository.pipeline_files import examine_code, examine_ensemble
from onnxserve.repository.sources import Sources

log = logging.getLogger(__name__)

# However short the poll interval: a model and its weights are often copied one after the other.
_MIN_SETTLE_S = 0.5
# A look that takes this long is waiting for a mount that does not answer.
_HUNG_SCAN_S = 60.0
_NO_STAMP = Stamp(0, 0, 0, 0, 0)


class Catalog:
    def __init__(self, sources: Sources, settings: Settings) -> None:
        """Raises StartupFailed if the server-wide defaults are bad."""
        self.sources = sources
        self._allows_python = settings.allow_python
        self._said: dict[str, None] = {}
        self._said_before: dict[str, None] = {}
        self.configs = ConfigReader(settings, self._warn)
        # By model and version: the file that was served, and those that were skipped for it.
        self._picks: dict[tuple[str, int], tuple[Path, set[Path]]] = {}
        self._files: dict[Path, ModelFiles] = {}
        self._accepted: dict[str, Listing] = {}
        self._pending: dict[str, tuple[Listing | None, float]] = {}
        self._has_looked = False
        self._identities: dict[Path, tuple[int, int]] = {}  # Of repositories, when last not empty.
        self._unreadable: set[Path] = set()  # Of this scan: what an earlier one stands in for.
        self._unusable_count = 0
        self._scanning_since: float | None = None
        self.being_written: set[str] = set()  # The models that the last look had to pass over.
        self.passed_over: list[str] = []  # Why the last scan left out what may be a model.
        self.warnings: list[str] = []  # All else that the last scan had to say.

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
        self._unreadable, self._scanning_since = set(), self._scanning_since or time.monotonic()
        self.configs.begin_scan()
        claims: dict[str, list[Listing]] = defaultdict(list)
        for place in self._places():
            try:
                listing = self._list(place)
            except OSError as error:
                message = f"{error.filename or place.path} cannot be read: {error.strerror}"
                self._note_unreadable(place, message)
                unreadable = Listing(place, problem=f"it cannot be read: {error.strerror}")
                # A stray link that leads nowhere is no model.
                listing = self._accepted.get(
                    place.name, unreadable if place.path.exists() else None
                )
            if listing is not None:
                claims[place.name].append(listing)
        seen = {name: _only_claim(listings) for name, listings in claims.items()}
        used = {each.files.path for listing in seen.values() for each in listing.versions.values()}
        self._files = {path: files for path, files in self._files.items() if path in used}
        self._warn_of_strays(seen.values())
        self.warnings = [each for each in self._said if each not in self.passed_over]
        self._unusable_count = len(self._unreadable) + self.configs.has_stale_defaults
        self._scanning_since = None
        return seen

    def count_unusable(self) -> int:
        """The sources whose changes cannot be followed just now. For any thread."""
        since = self._scanning_since
        is_hung = since is not None and time.monotonic() - since > _HUNG_SCAN_S
        return max(self._unusable_count, int(is_hung))

    def versions_of(self, place: Place, layers: Layers) -> layout.Versions:
        return layout.versions_of(place, functools.partial(self.configs.sought_in, place, layers))

    def _warn_of_strays(self, listings: Collection[Listing]) -> None:
        owned = set(self.sources.repositories)
        for repository in self.sources.repositories:
            for warning in strays.in_repository(repository):
                self._warn(warning)
        for listing in listings:
            for warning in strays.in_model(listing) if listing.versions else ():
                self._warn(f"model {quoted(listing.place.name)}: {warning}")
            if listing.place.is_folder and not listing.has_code():
                owned.add(listing.place.path)
                owned.update(each.files.path.parent for each in listing.versions.values())
        self.configs.warn_of_unread(_stems_by_folder(listings), owned)

    def _places(self) -> list[Place]:
        places = list(self.sources.models)
        for repository in self.sources.repositories:
            try:
                places += self._places_in(repository)
            except OSError as error:
                self._pass_over(
                    f"{repository} cannot be read: {error.strerror}; its models serve on"
                )
                self._unreadable.add(repository)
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
        for number, version in listing.versions.items():
            if any(map(is_open_for_writing, version.paths())):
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
            layers = self.configs.of_model(place)
        except ConfigError as error:
            return Listing(place, problem=str(error))
        found = self.versions_of(place, layers)
        if not found.files:
            problem = layout.why_no_model(place, layers.sought(), found)
            for warning in () if problem else strays.in_folder_without_model(place):
                self._warn(warning)
            return Listing(place, problem=problem, config_paths=layers.paths) if problem else None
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
        versions = {number: self._version(place, layers, found, number) for number in found.files}
        return Listing(place, layers.config().versions, versions, config_paths=layers.paths)

    def _version(self, place: Place, model: Layers, found: layout.Versions, number: int) -> Version:
        path = found.files[number]
        try:
            files = self._examine(path, found.kind(number), place, found.folders[number])
        except OSError as error:
            accepted = self._accepted.get(place.name)
            known = accepted.versions.get(number) if accepted else None
            if known and known.files.stamp != _NO_STAMP:
                message = f"{path} cannot be read: {error.strerror}; what was serving serves on"
                self._note_unreadable(place, message)
                return known  # With its settings, whose files may have gone too.
            files = ModelFiles(
                path, _NO_STAMP, problem=f"its file cannot be read: {error.strerror}"
            )
        kind = found.kind(number)
        try:
            own_file = None if kind == ENSEMBLE else files.path
            layers = self.configs.of_version(place, model, found.folders[number], own_file)
        except ConfigError as error:
            config = dataclasses.replace(model.config(), kind=kind)
            return Version(files, config, model.paths, problem=str(error))
        config = dataclasses.replace(layers.config(), kind=kind)
        if config.ensemble and kind != ENSEMBLE:
            problem = "`ensemble` belongs in the config.yaml of a folder of its own"
            return Version(files, config, layers.paths, problem=problem)
        problem = "" if config.file else self._why_no_stand_in(place, found, number)
        return Version(files, config, layers.paths, layers.label_files, problem or files.problem)

    def _why_no_stand_in(self, place: Place, found: layout.Versions, number: int) -> str:
        """A file that was skipped does not become the version because the model has gone."""
        path = found.files[number]
        served, skipped = self._picks.get((place.name, number), (path, set()))
        if path in skipped and not os.path.lexists(served):
            gone, other = (os.path.relpath(each, place.path) for each in (served, path))
            return (
                f"{gone} has gone, and {other} does not take its place; "
                "rename that, or pick it with `file:`"
            )
        if found.skipped:
            self._picks[place.name, number] = (path, set(found.skipped))
        else:
            self._picks.pop((place.name, number), None)
        return ""

    def _examine(self, path: Path, kind: str, place: Place, folder: Path) -> ModelFiles:
        if kind == ENSEMBLE:
            return examine_ensemble(path, folder)
        if kind == PYTHON:
            return examine_code(path, place.path, self._allows_python)
        files = self._files.get(path)
        if files is None or not files.is_current():
            files = self._files[path] = examine(path)
        return files

    def _note_unreadable(self, place: Place, message: str) -> None:
        if place.path.parent not in self._unreadable:  # A repository speaks for all its models.
            self._warn(message)
            if place.name in self._accepted:
                self._unreadable.add(place.path)

    def _pass_over(self, message: str) -> None:
        self.passed_over.append(message)
        self._warn(message)

    def _warn(self, message: str) -> None:
        """Once, for as long as each look finds it still so."""
        if message not in self._said and message not in self._said_before:
            log.warning(message)
        self._said[message] = None


def _only_claim(listings: list[Listing]) -> Listing:
    """Of the places that have one name. The same place may be reached in several ways."""
    if len(listings) == 1:
        return listings[0]
    by_path = {
        os.path.realpath(each.place.path): each
        for each in reversed(listings)
        if each.versions or _holds_a_model(each.place)
    }
    rivals = [each for each in listings if any(each is kept for kept in by_path.values())]
    if len(rivals) < 2:
        return (rivals or listings)[0]
    paths = " and ".join(str(each.place.path) for each in rivals)
    problem = f"{paths} have the same name; rename or remove one"
    return Listing(rivals[0].place, problem=problem, is_disputed=True)


def _holds_a_model(place: Place) -> bool:
    try:
        found = layout.versions_of(place, lambda _: layout.Sought())
    except OSError:
        return True
    return bool(found.files or found.skipped)


def _stems_by_folder(listings: Iterable[Listing]) -> dict[Path, set[str]]:
    """Where a config may have been put for each model, and what it may have been named for."""
    stems: dict[Path, set[str]] = defaultdict(set)
    for listing in listings:
        place = listing.place
        if place.origin is Origin.SUPPLIED or any(v.problem for v in listing.versions.values()):
            continue
        for version in listing.versions.values():
            file = version.files.path
            folders = [file.parent, *([place.path] if place.is_folder else [])]
            for folder in folders:
                stems[folder] |= {file.stem.lower(), place.name.lower()}
            if place.origin is Origin.REPOSITORY:
                stems[place.path.parent].add(place.name.lower())
    return stems
