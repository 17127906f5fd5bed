"""Answers what workers ask on behalf of callers. Each answer holds for the whole server."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

from onnxserve.control import messages as control
from onnxserve.control.messages import State, VersionStatus
from onnxserve.core.errors import (
    CacheFull,
    Conflict,
    DiskFull,
    HeldBack,
    InvalidInput,
    LoadFailed,
    MachineFault,
    ModelNotFound,
    ServeError,
    Unavailable,
    quoted,
)
from onnxserve.repository import deletion, uploaded_folders, uploads
from onnxserve.supervisor.fleet import Fleet
from onnxserve.supervisor.ledger import Ledger
from onnxserve.supervisor.model_record import ModelRecord
from onnxserve.supervisor.releases import Releases
from onnxserve.supervisor.rollout import Rollout
from onnxserve.telemetry.statistics import DemandStatistics


class Management:
    def __init__(
        self, rollout: Rollout, fleet: Fleet, ledger: Ledger, model_memory_bytes: int | None
    ) -> None:
        """There is a `model_memory_bytes` only where models are loaded on demand."""
        self._model_memory_bytes = model_memory_bytes
        self._rollout = rollout
        self._fleet = fleet
        self._ledger = ledger
        self._releases = Releases(rollout, fleet)
        self._listing: asyncio.Task[list[VersionStatus]] | None = None

    async def answer(self, question: object) -> object:
        rollout, holds = self._rollout, self._rollout.holds
        needs_model = control.LoadModel | control.PublishUpload | control.SetRelease
        if not (holds and isinstance(question, needs_model)):
            return await self._answer(question)
        with holds.managing(question.name):  # What is new is checked against what serves.
            await rollout.look_at(question.name)
            holds.hold_everywhere(question.name)
            if record := rollout.records.get(question.name):
                rollout.converge(record)
                await rollout.converged(question.name)
            return await self._answer(question)

    async def _answer(self, question: object) -> object:
        match question:
            case control.LoadModel(name):
                await self._load(name)
            case control.UnloadModel(name):
                await self._unload(name)
            case control.PublishUpload(name, version, path, max_bytes):
                path = await self._unpacked(path, version, max_bytes)
                return await self._publish(name, version, path)
            case control.MakeRoom():
                await self._rollout.on_disk(self._rollout.cache.make_room)
            case control.DeleteVersion(name, version):
                async with self._releases.turn(name):
                    await self._releases.require_unnamed(name, version)
                    return await self._delete(name, version)
            case control.ShowRelease(name):
                return self._releases.report(name)
            case control.SetRelease(name, release, tag):
                return await self._releases.replace(name, release, tag)
            case control.ListRepository():
                # Any caller may ask, so those who ask together share one look at the disk.
                if self._listing is None or self._listing.done():
                    self._listing = asyncio.create_task(self._index())
                return await self._listing
            case control.WholeStatistics(also_of):
                await self._ledger.refresh(self._fleet.children())
                records, removed = self._rollout.records.values(), self._rollout.removed
                model_processes = self._fleet.model_processes.processes()
                unusable_count = self._rollout.catalog.count_unusable()
                return self._ledger.totals(
                    self._fleet.workers,
                    model_processes,
                    records,
                    removed,
                    unusable_count,
                    self._demand(),
                    also_of,
                )
        return None

    def _demand(self) -> DemandStatistics | None:
        if self._model_memory_bytes is None:
            return None
        loaded_count = sum(bool(each.serving) for each in self._rollout.records.values())
        standby_count = max(self._rollout.count_available() - loaded_count, 0)
        return DemandStatistics(loaded_count, standby_count, self._model_memory_bytes)

    async def load_members(self, name: str) -> None:
        await self._load_members(name, {name})

    async def _load(self, name: str) -> None:
        await self.load_members(name)
        record = await self._reload(name)
        if problems := record.problems():
            refusal = _refusal_for(record.failures.values())
            raise refusal(f"cannot load model {quoted(name)}: {'; '.join(problems)}")
        if record.next_step() or name in self._rollout.catalog.being_written:
            raise Unavailable(f"the files of model {quoted(name)} are still changing")

    async def _load_members(self, name: str, seen: set[str]) -> None:
        """As in Triton, loading an ensemble loads those of its members that do not serve."""
        await self._rollout.look_at(name)
        record = self._rollout.records.get(name)
        versions = record.listing.versions.values() if record and record.listing else ()
        for member in {step.model for each in versions for step in each.config.ensemble} - seen:
            seen.add(member)
            await self._load_members(member, seen)
            if (own := self._rollout.records.get(member)) and own.listing and not own.serving:
                await self._reload(member)

    async def _reload(self, name: str, version: int | None = None) -> ModelRecord:
        """The files of that version, or of all, are taken as they stand."""
        await self._rollout.look_at(name)
        record = self._rollout.records.get(name)
        if record is None or record.listing is None:
            raise ModelNotFound(f"no source has a model {quoted(name)}")
        record.is_unloaded = False
        if self._rollout.holds:
            self._rollout.holds.hold_everywhere(name)
        record.failures.clear()
        record.asked_for |= {key for each, key in record.keys.items() if version in (None, each)}
        self._rollout.converge(record)
        await self._rollout.settled(name)
        return record

    async def _unload(self, name: str) -> None:
        record = self._rollout.records.get(name)
        if record is None:
            raise ModelNotFound(f"unknown model {quoted(name)}")
        record.is_unloaded = True
        self._rollout.converge(record)
        await self._rollout.settled(name)

    async def _publish(self, name: str, version: int, upload: Path) -> VersionStatus:
        rollout = self._rollout
        await rollout.on_disk(uploads.check_upload, upload)
        target, config, model = await rollout.on_disk(
            uploads.destination, rollout.catalog, name, version, upload
        )
        if not await rollout.on_disk(uploads.is_in_place, upload, target):
            await rollout.on_disk(uploads.prepare_trial, upload, model, target)
            try:
                await rollout.try_out(name, version, model, config)
            except LoadFailed as error:
                raise _refusal_for([error])(f"the upload cannot be loaded: {error}") from None
            await self._store(name, version, upload)
        await rollout.on_disk(uploads.discard, upload)  # The private copy may need its room.
        record = await self._reload(name, version)
        if fault := record.machine_faults().get(record.keys.get(version, "")):
            raise _refusal_for([fault])(f"the upload is stored, but not served yet: {fault}")
        statuses = record.statuses()
        gone = VersionStatus(name, version, State.UNLOADED, "removed")
        return next((status for status in statuses if status.version == version), gone)

    async def _unpacked(self, upload: Path, version: int, max_bytes: int) -> Path:
        """In a thread of its own, since inflating takes far longer than copying."""
        try:
            return await asyncio.to_thread(uploaded_folders.unpacked, upload, version, max_bytes)
        except DiskFull:
            await self._rollout.on_disk(self._rollout.cache.make_room)
            return await asyncio.to_thread(uploaded_folders.unpacked, upload, version, max_bytes)

    async def _store(self, name: str, version: int, upload: Path) -> None:
        rollout = self._rollout
        try:
            await rollout.on_disk(uploads.publish, rollout.catalog, name, version, upload)
        except DiskFull:  # The cache may be on the same disk.
            await rollout.on_disk(rollout.cache.make_room)
            await rollout.on_disk(uploads.publish, rollout.catalog, name, version, upload)

    async def _delete(self, name: str, version: int) -> VersionStatus:
        rollout = self._rollout
        await rollout.on_disk(deletion.delete_version, rollout.catalog, name, version)
        await rollout.look_at(name)
        rollout.removed.pop(name, None)  # It was asked for.
        await rollout.settled(name)
        record = rollout.records.get(name)
        # The policy keeps a version for as long as no other can take over.
        if record and version in record.serving and version not in record.keys:
            rollout.unload(record, version)
            record.release.forget_holds(record)
            rollout.converge(record)
            await rollout.settled(name)
        return VersionStatus(name, version, State.UNLOADED, "deleted")

    async def _index(self) -> list[VersionStatus]:
        """Also lists what is on disk and has not been taken in, as with polling off."""
        rollout = self._rollout
        on_disk = await rollout.consult(rollout.catalog.unaccepted, rollout.names_in_use())
        found = {
            (name, number): VersionStatus(name, number, State.UNLOADED, "unloaded")
            for name, listing in on_disk.items()
            for number in listing.versions
        }
        for record in self._rollout.records.values():
            found |= {(status.name, status.version): status for status in record.statuses()}
        return [found[key] for key in sorted(found)]


def _refusal_for(failures: Iterable[LoadFailed]) -> type[ServeError]:
    kinds = set(map(type, failures))
    if kinds == {HeldBack}:
        return Conflict
    return (
        DiskFull if CacheFull in kinds else Unavailable if MachineFault in kinds else InvalidInput
    )
