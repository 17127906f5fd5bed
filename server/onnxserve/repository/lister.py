"""What one model's file or folder holds now: its versions, their files and their config. Blocks."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from onnxserve.config.checks import ConfigError
from onnxserve.config.pipelines import ENSEMBLE, PYTHON
from onnxserve.core.errors import quoted
from onnxserve.core.names import check_model_name
from onnxserve.repository import layout, strays
from onnxserve.repository.config_files import ConfigFile
from onnxserve.repository.config_layers import ConfigReader, Layers
from onnxserve.repository.layout import Place
from onnxserve.repository.listing import Listing, Version
from onnxserve.repository.model_files import ModelFiles, Stamp, examine
from onnxserve.repository.pipeline_files import examine_code, examine_ensemble
from onnxserve.repository.release_files import NO_FILE, read_release_file

_NO_STAMP = Stamp(0, 0, 0, 0, 0)


class Lister:
    def __init__(
        self,
        configs: ConfigReader,
        accepted: Mapping[str, Listing],
        allows_python: bool,
        warn: Callable[[str], None],
        pass_over: Callable[[str], None],
    ) -> None:
        """The catalog keeps `accepted` current. `pass_over` says why a model is left out."""
        self._configs = configs
        self._accepted = accepted
        self._allows_python = allows_python
        self._warn = warn
        self._pass_over = pass_over
        # By model and version: the file that was served, and those that were skipped for it.
        self._picks: dict[tuple[str, int], tuple[Path, set[Path]]] = {}
        self._files: dict[Path, ModelFiles] = {}  # Of the place that is being listed, as they were.
        self.unreadable: set[Path] = set()  # The places for which an earlier listing stands in.

    def list_place(self, place: Place, before: Listing | None) -> Listing | None:
        """For what cannot be read, the accepted listing stands in."""
        versions = before.versions.values() if before else ()
        self._files = {each.files.path: each.files for each in versions}
        self.unreadable.discard(place.path)
        try:
            return self._list(place)
        except OSError as error:
            message = f"{error.filename or place.path} cannot be read: {error.strerror}"
            self._note_unreadable(place, message)
            if (accepted := self._accepted.get(place.name)) and not accepted.unread_versions:
                return accepted
            unreadable = Listing(place, problem=f"it cannot be read: {error.strerror}")
            return unreadable if place.path.exists() else None  # A stray link is no model.

    def versions_of(self, place: Place, layers: Layers) -> layout.Versions:
        return layout.versions_of(place, functools.partial(self._configs.sought_in, place, layers))

    def warn_of_strays_in(self, listing: Listing, read: Mapping[Path, ConfigFile]) -> None:
        place = listing.place
        for warning in strays.in_model(listing):
            self._warn(f"model {quoted(place.name)}: {warning}")
        if place.is_folder and strays.may_have_misplaced_config(listing):
            stems = strays.stems_by_folder([listing])
            self._configs.warn_of_unread(stems, () if listing.has_code() else stems, read)

    def _list(self, place: Place) -> Listing | None:
        try:
            layers = self._configs.of_model(place)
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
        accepted = self._accepted.get(place.name)
        release = read_release_file(place, accepted.release if accepted else NO_FILE)
        paths = (*layers.paths, *filter(None, [release.path]))
        return Listing(place, layers.config().versions, versions, "", paths, release=release)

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
            layers = self._configs.of_version(place, model, found.folders[number], own_file)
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
            files = examine(path)
        return files

    def _note_unreadable(self, place: Place, message: str) -> None:
        self._warn(message)
        if place.name in self._accepted:
            self.unreadable.add(place.path)


def only_claim(listings: list[Listing]) -> Listing:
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
