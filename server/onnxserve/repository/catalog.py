"""What the sources hold. A change counts only once it has stopped changing. Blocks; one thread.

A model is listed again only when its footprint has changed. Of the models that are not in use, a
look takes only some in turn, since each is looked at anyway before it is loaded.
"""

import contextlib
import dataclasses
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from onnxserve.config.settings import Settings
from onnxserve.core.errors import is_machine_fault, quoted
from onnxserve.core.names import check_model_name
from onnxserve.repository import layout, strays
from onnxserve.repository.config_files import ConfigFile
from onnxserve.repository.config_layers import ConfigReader
from onnxserve.repository.footprint import Footprint, footprint_of
from onnxserve.repository.layout import Place
from onnxserve.repository.lister import Lister, only_claim
from onnxserve.repository.listing import Listing
from onnxserve.repository.model_files import is_open_for_writing
from onnxserve.repository.places import RepositoryPlaces
from onnxserve.repository.remarks import Remarks
from onnxserve.repository.sources import Sources

# However short the poll interval: a model and its weights are often copied one after the other.
MIN_SETTLE_S = 0.5
# A look that takes this long is waiting for a mount that does not answer.
_HUNG_SCAN_S = 60.0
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
        self._remarks = Remarks()
        self.configs = ConfigReader(settings, self._warn)
        self._named_count = 0
        self._repositories: dict[Path, RepositoryPlaces] = {}
        self._sites: dict[str, list[_Site]] = {}
        self._seen: dict[str, Listing] = {}
        self._accepted: dict[str, Listing] = {}
        self.lister = Lister(
            self.configs, self._accepted, settings.allow_python, self._warn, self._pass_over
        )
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

    @contextlib.contextmanager
    def _scanning(self) -> Iterator[None]:
        self._scanning_since = self._scanning_since or time.monotonic()
        with self._remarks.about("defaults"):
            if self.configs.begin_scan():
                for site in itertools.chain(*self._sites.values()):
                    site.footprint = None
        yield
        away = sum(each.is_unreadable for each in self._repositories.values())
        self._unusable_count = away + len(self.lister.unreadable) + self.configs.has_stale_defaults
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
            unreadable = self.lister.unreadable
            unreadable -= {each for each in unreadable if each.parent == path}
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
        self.lister.unreadable.discard(site.place.path)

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
                self._seen[name] = claim = only_claim(claims)
                if claim.problem != (shown := self.sources.shown(claim.problem)):
                    self._seen[name] = dataclasses.replace(claim, problem=shown)
            self._unsettled[name] = None
            self._may_have_new_strays = True

    def _list_again(self, site: _Site) -> bool:
        """Whether its listing has changed."""
        place, before, began_ns = site.place, site.listing, time.time_ns()
        with self._remarks.about(site), self.configs.recording(site.config_files) as config_files:
            listing = self.lister.list_place(place, before)
            if listing and listing.versions:
                self.lister.warn_of_strays_in(listing, config_files)
        site.config_files, site.footprint = config_files, None
        if not (place.path in self.lister.unreadable or (listing and _may_pass(listing))):
            read = (path for each in config_files.values() for path in each.stamps)
            site.footprint = footprint_of(place, listing, read, began_ns)
        if listing == before:
            return False
        site.listing = listing
        return True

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

    def _warn_of_strays_around(self) -> None:
        """In the repositories themselves, and beside the files that were named."""
        named = (site.listing for place in self.sources.models for site in self._sites[place.name])
        stems = strays.stems_by_folder(
            each
            for each in filter(None, named)
            if not each.place.is_folder and strays.may_have_misplaced_config(each)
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
                and strays.may_have_misplaced_config(site.listing)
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
