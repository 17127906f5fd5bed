"""The versions that this worker serves, and which one a request means."""

import dataclasses
from collections import Counter
from collections.abc import Container, Iterable, Sequence, Sized
from typing import TypeVar

from onnxserve.control.messages import SHADOW, State, VersionStatus
from onnxserve.core.errors import ModelNotFound, Unavailable, quoted, quoted_list
from onnxserve.core.names import DEFAULT_MODEL, parse_version
from onnxserve.models.lineup import Lineup
from onnxserve.models.load_waits import LoadWaits, NotLoadedYet
from onnxserve.models.model import Model
from onnxserve.models.routing import Routing, routings_of
from onnxserve.telemetry.statistics import ModelStatistics, StatisticsByVersion

Items = TypeVar("Items", bound=Sized)


class Registry:
    """For the event loop only."""

    def __init__(
        self, any_name_matches: bool, default_name: str | None, waits: LoadWaits | None = None
    ) -> None:
        """With `waits`, models are loaded on demand."""
        self._waits = waits
        self._cold: set[str] = set()  # The models that a request must wait for.
        self._standby_names: set[str] = set()
        self._faults: dict[str, str] = {}
        self._default_name = default_name
        self._any_name_matches = any_name_matches
        self.has_heard = False  # From the supervisor, of which models there are.
        self.has_state = False  # Some build holds sequences.
        self.has_rivals = False  # Some sequence may lie on another build than a request means.
        self._holders: dict[str, list[Model]] = {}
        self._names_with_rivals: set[str] = set()
        self._ready: dict[str, dict[int, Model]] = {}
        self.routings: dict[str, Routing] = {}  # Of the models that have a release.
        self.lineup = Lineup(self._ready, self.routings)
        self._older_lineups: list[Lineup] = []
        self._statuses: dict[str, dict[int, VersionStatus]] = {}
        self._statistics: StatisticsByVersion = {}
        self._reported_counts: dict[tuple[str, int], int] = {}

    def update(
        self,
        name: str,
        serving: Iterable[Model],
        statuses: Sequence[VersionStatus],
        loaded: Iterable[Model],
    ) -> None:
        """All of one model in one step, so a request finds either the old versions or the new.

        `loaded` also has builds that drain, and staged ones, which another worker may serve first.
        """
        ready = {model.info.version: model for model in serving}
        if name in self._ready and (self._ready[name] != ready or name in self.routings):
            self._keep_for_lineups(name)
        self.routings.pop(name, None)
        self.routings |= routings_of(statuses)
        holders = [model for model in loaded if model.info.state]
        for model in (*ready.values(), *holders):
            # Counts belong to the version, and so outlive a reload.
            model.scheduler.statistics = self._statistics.setdefault(
                (name, model.info.version), ModelStatistics()
            )
        own = {
            each.version: each
            if each.state is not State.READY or each.version in ready
            else dataclasses.replace(
                each, state=State.STANDBY if self._waits else State.LOADING, reason=""
            )
            for each in statuses
        }
        _set_unless_empty(self._ready, name, ready)
        _set_unless_empty(self._statuses, name, own)
        _set_unless_empty(self._holders, name, holders)
        self._standby_names.discard(name)
        if any(each.state is State.STANDBY for each in own.values()):
            self._standby_names.add(name)
        self._names_with_rivals.discard(name)
        if holders and (len(holders) > 1 or holders != list(ready.values())):
            self._names_with_rivals.add(name)
        self.has_state, self.has_rivals = bool(self._holders), bool(self._names_with_rivals)

    def set_cold(self, name: str, is_cold: bool, is_evicted: bool, fault: str) -> None:
        """Comes before `update`. `fault` says why it has not loaded, if it is not to blame."""
        (self._cold.add if is_cold else self._cold.discard)(name)
        _set_unless_empty(self._faults, name, fault)
        if is_evicted:  # No lineup keeps it: a request that still needs it loads it again.
            self._ready.pop(name, None)

    def is_ready(self, name: str) -> bool:
        return name in self._ready

    def _keep_for_lineups(self, name: str) -> None:
        lineups = (*self._older_lineups, self.lineup)
        self._older_lineups = [each for each in lineups if each.holder_count]
        self.lineup = Lineup(self._ready, self.routings)
        for lineup in self._older_lineups:
            lineup.keep(name)

    def rival_holders(self, name: str, version: str) -> tuple[Model, ...]:
        """The builds on which such a request's sequence may lie; none if `find` gives the only one.

        Raises as `find` does for a model that is not served at all.
        """
        meant: Model | None
        name = (meant := self.find(name, "")).info.name
        holders, routing = self._holders.get(name, []), self.routings.get(name)
        if routing and (not version or version in routing.labels):
            # The label or the shares may have moved since the sequence began.
            holders = [each for each in holders if each.info.placement.cause != SHADOW]
            meant = None if version or routing.is_split else meant
        elif version and not self._any_name_matches:
            number = parse_version(version)
            holders = [each for each in holders if each.info.version == number]
            meant = self._ready[name].get(number or 0)
        return () if holders == [meant] else tuple(holders)

    def routing_of(self, name: str) -> Routing | None:
        """Raises ModelNotFound if no name is given, and one is needed."""
        name = DEFAULT_MODEL if self._any_name_matches else name or self._unnamed_model()
        return self.routings.get(name)

    def version_with(self, routing: Routing, fingerprint: str) -> str:
        """Among those that share the traffic. Empty if none has that fingerprint."""
        ready = self._ready.get(routing.name, {})
        found = {str(at) for at, model in ready.items() if model.info.fingerprint == fingerprint}
        return next((version for version in routing.shares if version in found), "")

    def ready_names(self) -> list[str]:
        """With the models on standby."""
        return sorted(self._ready.keys() | self._standby_names)

    def take_changed_statistics(self) -> StatisticsByVersion:
        """Those that requests or runs have added to since the last call."""
        changed = {}
        for version, statistics in self._statistics.items():
            count = statistics.succeeded.count + statistics.failed.count
            count += sum(runs.count for runs in statistics.runs_by_rows.values())
            count += statistics.sequences.change_count()
            if count != self._reported_counts.get(version, 0):
                self._reported_counts[version], changed[version] = count, statistics
        return changed

    def take_statistics_of_evicted(self, is_closing: Container[str]) -> StatisticsByVersion:
        """They are forgotten here, and start from nothing when the model is loaded again."""
        gone = {
            version: statistics
            for version, statistics in self._statistics.items()
            if version[0] in self._cold or version[0] not in self._statuses
            if version[0] not in is_closing and version[0] not in self._holders
        }
        for version in gone:
            del self._statistics[version]
            self._reported_counts.pop(version, None)
        return gone

    def queue_depths(self) -> Counter[tuple[str, int]]:
        models = (model for versions in self._ready.values() for model in versions.values())
        if self._waits:  # Of a thousand, few have requests. In a worker each of those has a lease.
            models = (model for model in models if model.is_leased)
        depths = {
            (each.info.name, each.info.version): each.scheduler.depth() + each.long_work.depth()
            for each in models
        }
        return +Counter(depths)

    def find(self, name: str, version: str) -> Model:
        """Raises ModelNotFound or Unavailable.

        `version` may be a label. Without one, it is the version that gets the most traffic.
        """
        if not version and (ready := self._ready.get(name)) and name not in self.routings:
            return ready[max(ready)]
        if self._waits and (meant := self.statuses(name, "")[0].name) in self._cold:
            raise NotLoadedYet(meant, self._waits)  # Also for a version that is not known yet.
        statuses = self.statuses(name, version)
        if statuses[0].role and len(statuses) > 1:
            statuses = [max(statuses, key=lambda each: each.role.share if each.role else 0)]
        for status in statuses:
            if status.state is State.READY:
                return self._ready[status.name][status.version]
        newest = statuses[0]
        if any(status.state is State.LOADING for status in statuses):
            raise Unavailable(f"model {quoted(newest.name)} is still loading")
        if newest.name in self._faults or any(each.state is State.STANDBY for each in statuses):
            fault = self._faults.get(newest.name, "its files cannot be read")
            raise Unavailable(f"model {quoted(newest.name)} cannot be loaded just now: {fault}")
        named = f"model {quoted(newest.name)}" + (f" version {newest.version}" if version else "")
        if failed := [status for status in statuses if status.state is State.FAILED]:
            raise ModelNotFound(f"{named} failed to load: {failed[0].reason}")
        raise ModelNotFound(f"{named} is not loaded")

    def statuses(self, name: str, version: str) -> list[VersionStatus]:
        """Of the one version or of all, highest first. Raises ModelNotFound."""
        if not self.has_heard:
            raise Unavailable("the server is starting")
        if self._any_name_matches:  # And so does any version, unless a release names it.
            routing = self.routings.get(name := DEFAULT_MODEL)
            version = version if routing and version in routing.named else ""
        name = name or self._unnamed_model()
        versions = self._statuses.get(name)
        if not versions:
            choices = quoted_list(self.ready_names())
            raise ModelNotFound(f"unknown model {quoted(name)}; the models are {choices}")
        if not version:
            return [versions[number] for number in sorted(versions, reverse=True)]
        labels = self.routings[name].labels if name in self.routings else {}
        number = parse_version(labels.get(version, version))
        if number is None or number not in versions:
            what = "version or label" if version[0].isalpha() else "version"
            raise ModelNotFound(
                f"model {quoted(name)} has no {what} {quoted(version)}; "
                f"its versions are {quoted_list([str(each) for each in sorted(versions)])}"
                + (f", and its labels {quoted_list(sorted(labels))}" if labels else "")
            )
        return [versions[number]]

    def _unnamed_model(self) -> str:
        if self._default_name:
            return self._default_name
        if DEFAULT_MODEL in self._statuses:
            return DEFAULT_MODEL
        # A model that failed still counts: its callers must not be given the other one's answers.
        if len(self._statuses) == 1:
            return next(iter(self._statuses))
        raise ModelNotFound(
            f"the request names no model, and none is called '{DEFAULT_MODEL}'; "
            f"name one of {quoted_list(sorted(self._statuses))}"
        )


def _set_unless_empty(by_name: dict[str, Items], name: str, items: Items) -> None:
    if items:
        by_name[name] = items
    else:
        by_name.pop(name, None)
