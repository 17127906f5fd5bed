"""What the sources hold. A change counts only once it has stopped changing. Blocks; one thread.

A model is listed again only when its footprint has changed. Of the models that are not in use, a
look takes only some in turn, since each is looked at anyway before it is loaded.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from onnxserve.config.checks import ConfigError
from onnxserve.config.pipelines import ENSEMBLE, PYTHON
from onnxserve.config.settings import Settings
from onnxserve.core.errors import is_machine_fault, quoted
from onnxserve.core.names import check_model_name
from onnxserve.repository import layout, strays
from onnxserve.repository.config_files import ConfigFile
from onnxserve.repository.config_layers import ConfigReader, Layers
from onnxserve.repository.footprint import Footprint, footprint_of
from onnxserve.repository.layout import Origin, Place
from onnxserve.repository.listing import Listing, Version
from onnxserve.repository.model_files import ModelFiles, Stamp, examine, is_open_for_writing
from onnxserve.repository.pipeline_files import examine_code, examine_ensemble
from onnxserve.repository.places import RepositoryPlaces
from onnxserve.repository.release_files import NO_FILE, read_release_file
from onnxserve.repository.remarks import Remarks
from onnxserve.repository.sources import Sources

# However short the poll interval: a model and its weights are often copied one after the other.
MIN_SETTLE_S = 0.5
# A look that takes this long is waiting for a mount that does not answer.
_HUNG_SCAN_S = 60.0
_NO_STAMP = Stamp(0, 0, 0, 0, 0)
_UNUSED_PER_LOOK = 128
_MAX_READ_AT_ONCE = 256  # Of new models that are not in use.
_READ_AT_A_TIME = 8
_MAX_GLANCED_BYTES = 2**16
# Times may mislead in ways that a footprint does not know of. So each look lists some models in
# full: all, if there are few, and otherwise a few in turn.
_FEW_MODELS = 32
_LISTED_IN_FULL_PER_LOOK = 4


@dataclasses.dataclass(slots=True, eq=False)
class _Site:
    """A place, and what was found there last."""

    place: Place
    repository: RepositoryPlaces | None
    listing: Listing | None = None
    footprint: Footprint | None = None  # Without one, it is listed whenever it is looked at.
    config_files: Mapping[Path, ConfigFile] = dataclasses.field(default_factory=dict)


class Catalog:
    def __init__(self, sources: Sources, settings: Settings) -> None:
        """Raises StartupFailed if the server-wide defaults are bad."""
        self.sources = sources
        self._allows_python = settings.allow_python
        self._remarks = Remarks()
        self.configs = ConfigReader(settings, self._warn)
        # By model and version: the file that was served, and those that were skipped for it.
        self._picks: dict[tuple[str, int], tuple[Path, set[Path]]] = {}
        self._files: dict[Path, ModelFiles] = {}  # Of the place that is being listed, as they were.
        self._named_count = 0
        self._repositories: dict[Path, RepositoryPlaces] = {}
        self._sites: dict[str, list[_Site]] = {}
        self._seen: dict[str, Listing] = {}
        self._accepted: dict[str, Listing] = {}
        self._changes: dict[str, Listing | None] = {}
        # Names, in order.
        self._due: dict[str, None] = {}  # Their places have changed.
        self._unread: dict[str, None] = {}
        self._unsettled: dict[str, None] = {}  # What was seen of them may not be what is accepted.
        self._sweep: deque[str] = deque()
        self._full_sweep: deque[str] = deque()
        self._pending: dict[str, tuple[Listing | None, float]] = {}
        self._has_looked = False
        self._may_have_new_strays = True
        self._unreadable: set[Path] = set()  # The places for which an earlier listing stands in.
        self._unusable_count = 0
        self._scanning_since: float | None = None
        self.being_written: set[str] = set()  # The models that a look has had to pass over.

    @property
    def passed_over(self) -> list[str]:
        """Why what may be a model was left out."""
        return self._remarks.listed(are_passed_over=True)

    @property
    def warnings(self) -> list[str]:
        """All else that there is to say."""
        return self._remarks.listed(are_passed_over=False)

    def look(
        self,
        is_trusted: Callable[[str], bool] = lambda _: False,
        in_use: Collection[str] | None = None,
    ) -> Mapping[str, Listing]:
        """The accepted listings. Changes to the models that `is_trusted` names need not settle.

        Without `in_use`, every model is. With it, new models may be left for `read_on`.
        """
        with self._scanning():
            if in_use is not None and self._has_looked:
                in_use = [*in_use, *filter(is_trusted, self._sites)]
            self._go_over(in_use)
            self._settle(list(self._unsettled), is_trusted)
        self._has_looked = True
        return self._accepted

    def look_at(self, name: str, is_trusted: bool) -> bool:
        """At that model alone. Whether its files may still be changing."""
        with self._scanning():
            if is_trusted or any(each.has_changed() for each in self._repositories.values()):
                self._follow_places()
            self._check(name, in_full=is_trusted)
            # Files that have been as they are for a while need no second look.
            is_old = name in self._seen and all(site.footprint for site in self._sites[name])
            self._settle(self._unsettled.keys() & {name}, lambda _: is_trusted or is_old)
        return name in self._unsettled

    def read_on(self) -> bool:
        """Reads a few of the models that a look has left unread. Whether there are more."""
        with self._scanning():
            names = list(itertools.islice(self._unread, _READ_AT_A_TIME))
            for name in names:
                self._check(name)
            self._settle(self._unsettled.keys() & names, lambda _: False)
        return bool(self._unread)

    def take_changes(self) -> dict[str, Listing | None]:
        """The listings that were accepted since the last call, with None for what has gone."""
        changes, self._changes = self._changes, {}
        return changes

    def scan(self) -> dict[str, Listing]:
        """What is there now. For what cannot be read, the last accepted listing stands in."""
        with self._scanning():
            self._go_over(in_use=None)
        return dict(self._seen)

    def find(self, name: str) -> Listing | None:
        """As `scan`, of one model."""
        with self._scanning():
            self._follow_places()
            self._check(name, in_full=True)
        return self._seen.get(name)

    def unaccepted(self, in_use: Collection[str] | None) -> dict[str, Listing]:
        """What a look would find there now, and has not been taken in."""
        with self._scanning():
            self._go_over(in_use)
        return {name: self._seen[name] for name in self._unsettled if name in self._seen}

    def count_unusable(self) -> int:
        """The sources whose changes cannot be followed just now. For any thread."""
        since = self._scanning_since
        is_hung = since is not None and time.monotonic() - since > _HUNG_SCAN_S
        buckets = sum(bool(each.problems) for each in self.sources.mirrors)
        return max(self._unusable_count, int(is_hung)) + buckets

    def versions_of(self, place: Place, layers: Layers) -> layout.Versions:
        return layout.versions_of(place, functools.partial(self.configs.sought_in, place, layers))

    @contextlib.contextmanager
    def _scanning(self) -> Iterator[None]:
        self._scanning_since = self._scanning_since or time.monotonic()
        with self._remarks.about("defaults"):
            if self.configs.begin_scan():
                for site in itertools.chain(*self._sites.values()):
                    site.footprint = None
        yield
        away = sum(each.is_unreadable for each in self._repositories.values())
        self._unusable_count = away + len(self._unreadable) + self.configs.has_stale_defaults
        self._scanning_since = None

    def _go_over(self, in_use: Collection[str] | None) -> None:
        self._follow_places()
        names: Iterable[str] = list(self._sites)
        if in_use is not None:
            if len(self._due) > _MAX_READ_AT_ONCE:
                self._put_off_reading(self._due.keys() - in_use)
            unused = self._next_of(self._sweep, _UNUSED_PER_LOOK)
            unsettled = [name for name in self._unsettled if name not in self._unread]
            names = [*in_use, *unsettled, *unused]
        is_few = len(self._sites) <= _FEW_MODELS
        count = _FEW_MODELS if is_few else _LISTED_IN_FULL_PER_LOOK
        in_full = self._next_of(self._full_sweep, count)
        for name in dict.fromkeys([*self._due, *names, *in_full]):
            self._check(name, name in in_full)
        if (is_few or self._may_have_new_strays) and not self._unread:
            self._may_have_new_strays = False
            with self._remarks.about("strays"):
                self._warn_of_strays_around()

    def _next_of(self, turns: deque[str], count: int) -> list[str]:
        if len(turns) < count:
            turns += self._sites
        names = (turns.popleft() for _ in range(min(count, len(turns))))
        return [name for name in names if name not in self._unread]

    def _follow_places(self) -> None:
        for place in self.sources.models[self._named_count :]:
            self._add_site(_Site(place, None))
        self._named_count = len(self.sources.models)
        for path in self.sources.repositories:
            if path not in self._repositories:
                self._repositories[path] = RepositoryPlaces(path)
            with self._remarks.about(path):
                self._follow_repository(self._repositories[path])

    def _follow_repository(self, repository: RepositoryPlaces) -> None:
        try:
            changes = repository.refresh()
        except OSError as error:
            path = repository.path
            self._pass_over(f"{path} cannot be read: {error.strerror}; its models serve on")
            # A repository speaks for all its models.
            self._unreadable = {each for each in self._unreadable if each.parent != path}
            return
        if changes is None:
            return
        self._may_have_new_strays = True
        for place in changes.removed:
            self._due[place.name] = None
            self._remove_site(self._site_at(place))
        for place in changes.added:
            self._add_site(_Site(place, repository))
        for place in changes.touched:
            self._due[place.name] = self._site_at(place).footprint = None

    def _site_at(self, place: Place) -> _Site:
        return next(site for site in self._sites[place.name] if site.place is place)

    def _add_site(self, site: _Site) -> None:
        self._sites.setdefault(site.place.name, []).append(site)
        self._due[site.place.name] = None

    def _remove_site(self, site: _Site) -> None:
        name = site.place.name
        self._sites[name].remove(site)
        if not self._sites[name]:
            del self._sites[name]
        self._remarks.forget(site)
        self._unreadable.discard(site.place.path)

    def _put_off_reading(self, names: Collection[str]) -> None:
        """Of new models whose layout is plain to see, unless their settings may pin them."""
        beside = defaultdict(list)
        for each in self._repositories.values():
            for file in each.loose_files():
                if file.endswith(layout.YAML_SUFFIXES):
                    beside[file.rpartition(".")[0]].append(f"{each.path}/{file}")
        for name in [each for each in self._due if each in names and each not in self._seen]:
            sites = self._sites.get(name, [])
            if len(sites) != 1 or sites[0].repository is None:
                continue
            with contextlib.suppress(OSError, ValueError):
                check_model_name(name)
                versions, settings = layout.glance_at(sites[0].place)
                if versions and not any(map(_may_pin, (*settings, *beside.get(name, ())))):
                    sites[0].listing = Listing(sites[0].place, unread_versions=versions)
                    self._seen[name] = sites[0].listing
                    self._accept(name, sites[0].listing)
                    self._unread[name] = self._due.pop(name)

    def _check(self, name: str, in_full: bool = False) -> None:
        """Brings what is seen of that model up to date."""
        sites, has_changed = self._sites.get(name, ()), name in self._due
        for site in sites:
            if site.repository and site.repository.is_unreadable:
                continue
            if in_full or not (site.footprint and site.footprint.is_current()):
                has_changed |= self._list_again(site)
        self._unread.pop(name, None)
        if has_changed:
            self._due.pop(name, None)
            self._seen.pop(name, None)
            if claims := [site.listing for site in sites if site.listing]:
                self._seen[name] = claim = _only_claim(claims)
                if claim.problem != (shown := self.sources.shown(claim.problem)):
                    self._seen[name] = dataclasses.replace(claim, problem=shown)
            self._unsettled[name] = None
            self._may_have_new_strays = True

    def _list_again(self, site: _Site) -> bool:
        """Whether its listing has changed."""
        place, before, began_ns = site.place, site.listing, time.time_ns()
        versions = before.versions.values() if before else ()
        self._files = {each.files.path: each.files for each in versions}
        self._unreadable.discard(place.path)
        with self._remarks.about(site), self.configs.recording(site.config_files) as config_files:
            listing = self._list_or_stand_in(place)
            if listing and listing.versions:
                self._warn_of_strays_in(listing, config_files)
        site.config_files, site.footprint = config_files, None
        if not (place.path in self._unreadable or (listing and _may_pass(listing))):
            read = (path for each in config_files.values() for path in each.stamps)
            site.footprint = footprint_of(place, listing, read, began_ns)
        if listing == before:
            return False
        site.listing = listing
        return True

    def _list_or_stand_in(self, place: Place) -> Listing | None:
        try:
            return self._list(place)
        except OSError as error:
            message = f"{error.filename or place.path} cannot be read: {error.strerror}"
            self._note_unreadable(place, message)
            if (accepted := self._accepted.get(place.name)) and not accepted.unread_versions:
                return accepted
            unreadable = Listing(place, problem=f"it cannot be read: {error.strerror}")
            return unreadable if place.path.exists() else None  # A stray link is no model.

    def _settle(self, names: Iterable[str], is_trusted: Callable[[str], bool]) -> None:
        now = time.monotonic()
        for name in names:
            listing, accepted = self._seen.get(name), self._accepted.get(name)
            changed = (listing or accepted) if listing != accepted and self._has_looked else None
            if changed and self.sources.is_damaged(changed.place):
                continue
            self.being_written.discard(name)
            with self._remarks.about(("writers", name)):
                if listing != accepted and self._has_looked:
                    listing = self._without_open_files(name, listing)
            earlier, since = self._pending.pop(name, (listing, now))
            since = since if earlier == listing else now
            if listing != accepted:
                # As at start-up, a first reading takes the files that are there.
                is_first = accepted and accepted.unread_versions
                if not (is_first or is_trusted(name) or now - since >= MIN_SETTLE_S):
                    self._pending[name] = (listing, since)
                    continue
                self._accept(name, listing)
            if name not in self.being_written:
                del self._unsettled[name]

    def _accept(self, name: str, listing: Listing | None) -> None:
        self._changes[name] = listing
        if listing is None:
            del self._accepted[name]
        else:
            self._accepted[name] = listing

    def _warn_of_strays_in(self, listing: Listing, read: Mapping[Path, ConfigFile]) -> None:
        place = listing.place
        for warning in strays.in_model(listing):
            self._warn(f"model {quoted(place.name)}: {warning}")
        if place.is_folder and _may_have_misplaced_config(listing):
            stems = _stems_by_folder([listing])
            self.configs.warn_of_unread(stems, () if listing.has_code() else stems, read)

    def _warn_of_strays_around(self) -> None:
        """In the repositories themselves, and beside the files that were named."""
        named = (site.listing for place in self.sources.models for site in self._sites[place.name])
        stems = _stems_by_folder(
            each
            for each in filter(None, named)
            if not each.place.is_folder and _may_have_misplaced_config(each)
        )
        for repository in self._repositories.values():
            if next(repository.loose_files(), None) is None:
                continue
            for warning in strays.in_repository(repository.path):
                self._warn(warning)
            stems[repository.path].update(
                name.lower()
                for name, sites in self._sites.items()
                for site in sites
                if site.repository is repository
                and site.listing
                and site.listing.versions
                and _may_have_misplaced_config(site.listing)
            )
        if stems := {folder: names for folder, names in stems.items() if names}:
            sites = itertools.chain(*self._sites.values())
            read = {path for site in sites for path in site.config_files}
            self.configs.warn_of_unread(stems, self._repositories, read)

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
            files = examine(path)
        return files

    def _note_unreadable(self, place: Place, message: str) -> None:
        self._warn(message)
        if place.name in self._accepted:
            self._unreadable.add(place.path)

    def _pass_over(self, message: str) -> None:
        self._remarks.say(self.sources.shown(message), is_passed_over=True)

    def _warn(self, message: str) -> None:
        self._remarks.say(self.sources.shown(message))


def _may_pin(settings_path: str) -> bool:
    with Path(settings_path).open("rb") as file:
        return b"pinned" in file.read(_MAX_GLANCED_BYTES)


def _may_pass(listing: Listing) -> bool:
    """Whether it has a problem that may end with no change to any file."""
    if listing.release.path and not listing.release.stamp:  # It could not be read.
        return True
    problems = (listing.problem, *(each.problem for each in listing.versions.values()))
    return any(each and is_machine_fault(OSError(each)) for each in problems)


def _may_have_misplaced_config(listing: Listing) -> bool:
    is_supplied = listing.place.origin is Origin.SUPPLIED
    return not (is_supplied or any(each.problem for each in listing.versions.values()))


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
        for version in listing.versions.values():
            file = version.files.path
            folders = [file.parent, *([place.path] if place.is_folder else [])]
            for folder in folders:
                stems[folder] |= {file.stem.lower(), place.name.lower()}
    return stems
