"""Which release is in force for one model, and when the next takes its place. Pure.

A release comes into force whole, in the snapshot in which the last of its versions serves. Until
then nothing moves, so a version that is loaded for it cannot take traffic by being the newest.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from onnxserve.config.pipelines import ENSEMBLE, GRAPH
from onnxserve.config.release import NO_RELEASE, Release
from onnxserve.control.interface import Interface, breaking_changes
from onnxserve.control.messages import SHADOW, Role
from onnxserve.core.errors import HeldBack
from onnxserve.repository import policy
from onnxserve.repository.release_files import NO_FILE, ReleaseFile

if TYPE_CHECKING:
    from onnxserve.supervisor.model_record import ModelRecord


@dataclass(slots=True)
class ReleaseState:
    """Each method takes the record that it belongs to."""

    file: ReleaseFile = NO_FILE
    in_force: Release | None = None  # None until a good file, or none, has been seen.
    proposal: Release | None = None  # Its versions are loaded before it is written.
    newest: int | None = None  # It takes the traffic where the release gives no shares.
    # Of `traffic`: those that were missing or failed. They get none while they are tried again.
    lost: set[int] = field(default_factory=set)
    warnings: dict[int, str] = field(default_factory=dict)  # Of breaking changes, by version.
    interfaces: dict[str, Interface] = field(default_factory=dict)  # Of older versions, by key.

    @property
    def target(self) -> Release:
        return self.proposal or self.file.release or self.in_force or NO_RELEASE

    @property
    def main(self) -> int | None:
        """The version that gets the most traffic."""
        has_shares = self.in_force and self.in_force.traffic
        return self.in_force.versions()[0] if self.in_force and has_shares else self.newest

    def take_listing(self, record: "ModelRecord") -> None:
        if record.listing and not record.listing.problem:
            self.file = record.listing.release
        self.interfaces = {
            key: self.interfaces[key] for key in self.interfaces.keys() & record.keys.values()
        }
        self.forget_holds(record)
        self.advance(record)

    def forget_holds(self, record: "ModelRecord") -> None:
        """Call it when what they were held back for may have changed."""
        for key, failure in list(record.failures.items()):
            if isinstance(failure, HeldBack):
                del record.failures[key]

    def advance(self, record: "ModelRecord") -> None:
        """Call it whenever what serves has changed."""
        release = self.file.release or self.in_force
        if release is None or not record.keys:
            return
        if self.in_force is None or (release != self.in_force and self._is_ready(record, release)):
            self.in_force = release
        self.lost = {
            version
            for version in (self.in_force or release).traffic.keys() - record.serving.keys()
            if version in self.lost or not _may_serve(record, version)
        }
        is_frozen = self.proposal or self.file.release != self.in_force
        if not is_frozen or self.newest not in record.serving:
            selected = self._selected(record, self.in_force or release)
            ready = [each for each in (*selected, self.newest) if each in record.serving]
            self.newest = next(iter([*ready, *selected]), None)

    def kept(self, record: "ModelRecord") -> list[int]:
        """The versions to load and keep whatever the policy says, most urgent first."""
        in_force = self.in_force or NO_RELEASE
        is_frozen = self.proposal or self.file.release != in_force
        holds_newest = is_frozen and not in_force.traffic and self.newest in record.serving
        newest = [self.newest or 0] if holds_newest else []
        return list(dict.fromkeys([*self.target.versions(), *in_force.versions(), *newest]))

    def runs_apart(self, record: "ModelRecord", version: int) -> bool:
        """Whether it is only a shadow, which then gets a process of its own."""
        if version != self.target.shadow or not record.listing or version not in record.keys:
            return False
        config, in_force = record.listing.versions[version].config, self.in_force or NO_RELEASE
        answering = [*self.target.answering_versions(), *in_force.answering_versions(), self.main]
        return version not in answering and config.kind != ENSEMBLE and config.placement != "worker"

    def is_misplaced(self, record: "ModelRecord", version: int) -> bool:
        """Of one that serves. A shadow that is on its way out may stay where it is."""
        is_apart = record.serving[version].build.placement.cause == SHADOW
        if is_apart and version not in self._needed(record, self.target):
            return False
        return is_apart != self.runs_apart(record, version)

    def due(self, record: "ModelRecord", release: Release) -> list[int]:
        """The versions that must still be loaded for it."""
        return [
            version
            for version in self._needed(record, release)
            if version not in record.serving or self.is_misplaced(record, version)
        ]

    def obstacle(self, record: "ModelRecord", release: Release) -> str:
        """Why no amount of waiting would bring it into force."""
        if record.listing is None:
            return ""
        due = self.due(record, release)
        for version in release.versions():
            if version not in record.keys:
                return f"version {version} does not exist"
            failure = version in due and record.failures.get(record.keys[version])
            if problem := failure or record.link_problem(version):
                return f"version {version} cannot be loaded: {problem}"
        if release.shadow is not None and not self._may_shadow(record, release.shadow):
            return (
                f"version {release.shadow} has Python code, steps or state, so a second run may "
                "have effects; `allow_shadow: true` in its config lets it be a shadow"
            )
        if release.traffic:
            return ""
        if selected := self._selected(record, release):
            return self._why_held(record, selected[0])
        return "" if release.shadow is None else "no version is left to answer, beside the shadow"

    def problem(self, record: "ModelRecord") -> str:
        """Why callers do not get what the file asks for."""
        release = self.file.release
        if release == self.in_force == NO_RELEASE or record.is_unloaded or not record.keys:
            return ""
        problem = self.file.problem
        if release and (obstacle := self.obstacle(record, release)):
            problem = f"release.yaml: {obstacle}"
        if problem and self.in_force is not None and release != self.in_force:
            return f"{problem}; the last good release stays in force"
        return problem

    def roles(self, record: "ModelRecord") -> dict[int, Role]:
        """Empty where workers may simply take the highest ready version."""
        release = self.in_force or NO_RELEASE
        if release == NO_RELEASE and (
            not record.serving or (self.newest == max(record.serving) and not self.kept(record))
        ):
            return {}
        shares = release.traffic or ({} if self.newest is None else {self.newest: 100})
        living = {
            at: share
            for at, share in shares.items()
            if share and at not in self.lost and not record.link_problem(at)
        }
        labels = release.version_labels
        return {
            version: Role(
                (living or shares).get(version, 0),
                tuple(label for label in labels if labels[label] == version),
                version == release.shadow and self._may_shadow(record, version),
            )
            for version in {*record.keys, *record.serving, *release.versions()}
        }

    def _is_ready(self, record: "ModelRecord", release: Release) -> bool:
        """While nothing serves, as on standby, no caller could be kept from waiting for a load."""
        return not (
            self.obstacle(record, release) or (record.serving and self.due(record, release))
        )

    def _needed(self, record: "ModelRecord", release: Release) -> list[int]:
        return release.versions() + ([] if release.traffic else self._selected(record, release)[:1])

    def _selected(self, record: "ModelRecord", release: Release) -> list[int]:
        usable = [at for at in record.keys if at != release.shadow and _may_serve(record, at)]
        return policy.select(record.listing.policy, usable) if record.listing else []

    def _may_shadow(self, record: "ModelRecord", version: int) -> bool:
        configs = [record.serving[version].build.config] if version in record.serving else []
        if record.listing and version in record.keys:
            configs = [record.listing.versions[version].config]
        return all(it.allow_shadow or (it.kind == GRAPH and not it.has_state) for it in configs)

    def _why_held(self, record: "ModelRecord", version: int) -> str:
        """Of a version that was loaded for another purpose, and would now take the traffic."""
        old, new = record.serving.get(self.main or 0), record.serving.get(version)
        if not (old and new and version > old.build.version):
            return ""
        changes = breaking_changes(old.announcement.interface, new.announcement.interface)
        if changes and new.build.config.breaking_changes == "hold":
            return f"version {version} is held back, as {described(old.build.version, changes)}"
        return ""


def described(old_version: int, changes: list[str]) -> str:
    more = f"; and {len(changes) - 8} more" if changes[8:] else ""
    return f"it would break callers of version {old_version}: {'; '.join(changes[:8])}{more}"


def _may_serve(record: "ModelRecord", version: int) -> bool:
    key = record.keys.get(version)
    return version in record.serving or (key is not None and key not in record.failures)
