"""What the supervisor knows of one model: what is on disk, what serves, and what failed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxserve.control.messages import Build, Loaded, Role, State, VersionStatus
from onnxserve.core.errors import LoadFailed, MachineFault
from onnxserve.repository import policy
from onnxserve.repository.arrivals import Waiting
from onnxserve.repository.cache import Copy
from onnxserve.repository.listing import Listing, Version
from onnxserve.repository.model_files import ModelFiles
from onnxserve.supervisor.release_state import ReleaseState

# Among the holders of a model, in place of a pid.
EVERY_WORKER = 0


@dataclass(frozen=True, slots=True)
class Served:
    key: str
    files: ModelFiles
    copy: Copy
    build: Build
    announcement: Loaded


class Evicted(NamedTuple):
    """A version as it last served. It comes back from the cache if newer files do not load."""

    key: str
    listed: Version
    copy: Copy | None  # Kept in use only if the files on disk were already of no use.


@dataclass(slots=True)
class ModelRecord:
    name: str
    listing: Listing | None = None  # None once it has left the disk.
    keys: dict[int, str] = field(default_factory=dict)  # Of the listed versions.
    serving: dict[int, Served] = field(default_factory=dict)
    failures: dict[str, LoadFailed] = field(default_factory=dict)  # By key.
    retrying: set[str] = field(default_factory=set)  # Keys that stay failed until they load.
    asked_for: set[str] = field(default_factory=set)  # Keys to load without waiting for more files.
    # Of an ensemble, by serial: why a build that was loaded does not fit its members just now.
    link_problems: dict[int, str] = field(default_factory=dict)
    loading_version: int | None = None
    is_unloaded: bool = False  # By an operator, and so until they load it again.
    release: ReleaseState = field(default_factory=ReleaseState)
    is_on_demand: bool = False
    holders: set[int] = field(default_factory=lambda: {EVERY_WORKER})  # The workers that load it.
    is_starting: bool = False  # It has got its first holder, and has neither loaded nor failed yet.
    evicted: dict[int, Evicted] = field(default_factory=dict)

    def is_held_by(self, pid: int) -> bool:
        return EVERY_WORKER in self.holders or pid in self.holders

    def set_listing(self, listing: Listing | None) -> None:
        self.listing = listing
        versions = listing.versions if listing else {}
        self.keys = {number: version.key() for number, version in versions.items()}
        self.asked_for &= set(self.keys.values())
        self.failures = {
            key: self.failures[key] for key in self.failures.keys() & self.keys.values()
        }
        self.release.take_listing(self)

    def next_step(self) -> policy.Load | policy.Unload | None:
        if self.is_unloaded or self.listing is None or not self.holders:
            return policy.Unload(min(self.serving)) if self.serving else None
        return self._policy_step()

    def lacks_only_its_shadow(self) -> bool:
        """No caller is to wait for that, and it is loaded last."""
        loading = self.loading_version
        return bool(self.serving and loading and self.release.runs_apart(self, loading))

    def note_listed_problems(self) -> None:
        """For one on standby: what is known not to load need not wait for a request to fail."""
        while self.listing and isinstance(step := self._policy_step(), policy.Load):
            key, problem = self.keys[step.version], self.listing.versions[step.version].problem
            if not problem or key in self.failures:
                return
            self.failures[key] = LoadFailed(problem)

    def versions_to_restore(self) -> list[int]:
        """The evicted ones that would have served on through an update that has failed."""
        return [
            number
            for number, former in self.evicted.items()
            if number not in self.serving and former.key != self.keys.get(number)
            if self._whole_problem() or self.keys.get(number) in self.failures
        ]

    def standby_versions(self) -> list[int]:
        """Those that a request would have loaded."""
        is_settled = self.serving and self.holders and not self.is_starting
        if not self.is_on_demand or self.is_unloaded or is_settled or self.listing is None:
            return []
        if self._whole_problem():
            return self.versions_to_restore()
        usable = [number for number, key in self.keys.items() if key not in self.failures]
        named = [number for number in self.release.kept(self) if number in usable]
        others = {*usable, *self.listing.unread_versions} - {self.release.target.shadow or -1}
        return [*self.versions_to_restore(), *named, *policy.select(self.listing.policy, others)]

    def _policy_step(self) -> policy.Load | policy.Unload | None:
        assert self.listing
        (release := self.release).advance(self)
        if self.listing.problem or release.in_force is None:
            return None
        serving = {
            number: "" if release.is_misplaced(self, number) else served.key
            for number, served in self.serving.items()
        }
        failed = self.failures.keys() - self.retrying
        return policy.next_step(
            self.listing.policy,
            self.keys,
            serving,
            failed,
            release.kept(self),
            release.target.shadow,
        )

    def problems(self) -> list[str]:
        """Why what serves is not what the disk asks for."""
        if self.listing is None or self.is_unloaded:
            return []
        if whole := self._whole_problem():
            return [whole]
        wanted = policy.select(self.listing.policy, self.keys) if self.serving else self.keys
        failed = [number for number in wanted if self.keys[number] in self.failures]
        prefix = "version {}: " if len(self.keys) > 1 else ""
        problems = {number: self.link_problem(number) for number in self.serving}
        problems |= {number: str(self.failures[self.keys[number]]) for number in failed}
        found = [prefix.format(number) + problem for number, problem in problems.items() if problem]
        return found + list(filter(None, [self.release.problem(self)]))

    def link_problem(self, version: int) -> str:
        served = self.serving.get(version)
        return self.link_problems.get(served.build.serial, "") if served else ""

    def ready_versions(self) -> list[int]:
        return [version for version in self.serving if not self.link_problem(version)]

    def machine_faults(self) -> dict[str, MachineFault]:
        """The failures that are worth another try, by key."""
        return {key: each for key, each in self.failures.items() if isinstance(each, MachineFault)}

    def update_state(self, version: int) -> str:
        """Of a version that serves: `failed`, `waiting`, or nothing if it is up to date."""
        failure = self.failures.get(self.keys.get(version, ""))
        if self._whole_problem() or self.release.problem(self):
            return "failed"
        return "" if failure is None else "waiting" if isinstance(failure, Waiting) else "failed"

    def statuses(self) -> Iterator[VersionStatus]:
        whole = self._whole_problem()
        roles, unreleased = self.release.roles(self), self.release.problem(self)
        standby, unread = self.standby_versions(), self.listing and self.listing.unread_versions
        numbers = {*self.keys, *self.serving, *roles, *standby, *(unread or ())}
        for number in sorted(numbers or ([self.listing.place.version] if self.listing else [])):
            failure = self.failures.get(self.keys.get(number, ""))
            reason = whole or str(failure or "")
            if unlinked := self.link_problem(number):
                state, reason = State.FAILED, reason or unlinked
            elif number in self.serving and isinstance(failure, Waiting) and not whole:
                state, reason = State.READY, f"an update is {reason}"
            elif number in self.serving:
                state, reason = State.READY, reason and f"an update failed: {reason}"
                reason = reason or (unreleased if number == self.release.main else "")
            elif number in standby:
                state, reason = State.STANDBY, reason and f"an update failed: {reason}"
            elif self.is_unloaded:
                state, reason = State.UNLOADED, "unloaded"
            elif number == self.loading_version and not failure:
                state = State.LOADING
            elif number in roles and number not in self.keys:
                state, reason = State.FAILED, "release.yaml names it, and it does not exist"
            elif roles.get(number, Role()) != Role() and not reason:
                state = State.LOADING  # Its turn is next.
            else:
                state, reason = (State.FAILED, reason) if reason else (State.UNLOADED, "unloaded")
            warning = self.release.warnings.get(number, "") if number in self.serving else ""
            yield VersionStatus(self.name, number, state, reason, roles.get(number), warning)

    def _whole_problem(self) -> str:
        if self.listing is None:
            return ""
        versions = self.listing.policy
        if self.keys and not policy.select(versions, self.keys):
            return (
                f"its config asks for versions {list(versions.specific)}, and none of them exists"
            )
        return self.listing.problem or (
            self.release.file.problem if not self.release.in_force else ""
        )
