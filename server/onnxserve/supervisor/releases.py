"""Shows and replaces a model's release, and guards the versions that it names."""

import asyncio
import json
import logging
import os
import weakref

from onnxserve.config.release import NO_RELEASE, Release
from onnxserve.control import messages as control
from onnxserve.core.errors import (
    Conflict,
    InvalidInput,
    ModelNotFound,
    Outdated,
    Unavailable,
    quoted,
)
from onnxserve.repository import uploads
from onnxserve.repository.layout import Origin, Place
from onnxserve.repository.release_files import write_release_file
from onnxserve.supervisor.fleet import Fleet
from onnxserve.supervisor.model_record import ModelRecord
from onnxserve.supervisor.rollout import Rollout

log = logging.getLogger(__name__)


class Releases:
    def __init__(self, rollout: Rollout, fleet: Fleet) -> None:
        self._rollout = rollout
        self._fleet = fleet
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def turn(self, name: str) -> asyncio.Lock:
        """Changes to one model's release, and deletions of its versions, go one at a time."""
        return self._locks.setdefault(name, asyncio.Lock())

    def report(self, name: str) -> control.ReleaseReport:
        record = self._record(name)
        state = record.release
        in_force, problem = state.in_force or NO_RELEASE, state.problem(record)
        written = state.file.release or in_force
        if written != in_force and not problem:
            problem = "release.yaml comes into force once its versions have loaded"
        statuses = tuple(record.statuses())
        return control.ReleaseReport(written, state.file.tag(), in_force, problem, statuses)

    async def replace(self, name: str, release: Release, tag: str) -> control.ReleaseReport:
        """The file is written only once the release is known to work."""
        async with self.turn(name):
            await self._look(name)
            record = self._record(name)
            place, file = _writable_place(record), record.release.file
            self._rollout.catalog.sources.require_writable(place.path)
            if tag and tag != file.tag():
                raise Outdated("the release has changed since it was read")
            record.release.proposal = release
            try:
                await self._prepare(record, release)
                await self._look(name)
                if tag and tag != record.release.file.tag():
                    raise Outdated("the release has changed while its versions were loading")
                try:
                    await self._rollout.on_disk(write_release_file, place, file, release)
                except OSError as error:
                    raise uploads.cannot_write(error) from None
                log.info("model '%s' has a new release: %s", name, json.dumps(release.as_json()))
                await self._look(name)
            finally:
                record.release.proposal = None
                record.release.advance(record)
                self._rollout.converge(record)
                self._rollout.publish(name)
            await (self._fleet.in_effect() if record.serving else self._rollout.settled(name))
            return self.report(name)

    async def require_unnamed(self, name: str, version: int) -> None:
        """Raises Conflict for a version that the file, or the release in force, may need."""
        await self._look(name)
        if (record := self._rollout.records.get(name)) is None:
            return
        state, named = record.release, f"model {quoted(name)} version {version}"
        if state.file.problem:
            raise Conflict(f"{named} is not deleted while this is so: {state.file.problem}")
        for release in filter(None, (state.file.release, state.in_force)):
            if version in release.versions() and version in record.keys:
                raise Conflict(f"{named} is not deleted, as release.yaml names it")

    async def _prepare(self, record: ModelRecord, release: Release) -> None:
        state = record.release
        for version in state.due(record, release):  # It may have failed for want of memory, say.
            record.failures.pop(record.keys.get(version, ""), None)
        # Nothing is loaded while the file has been broken from the start.
        may_load = state.in_force is not None and not record.is_unloaded
        if may_load and state.due(record, release) and not state.obstacle(record, release):
            self._rollout.converge(record)
            await self._rollout.settled(record.name)
        if obstacle := state.obstacle(record, release):
            raise InvalidInput(f"the release cannot be used: {obstacle}")
        if may_load and state.due(record, release):
            raise Unavailable(f"the files of model {quoted(record.name)} are still changing")

    async def _look(self, name: str) -> None:
        await self._rollout.look_at(name)

    def _record(self, name: str) -> ModelRecord:
        record = self._rollout.records.get(name)
        if record is None or record.listing is None:
            raise ModelNotFound(f"no source has a model {quoted(name)}")
        return record


def _writable_place(record: ModelRecord) -> Place:
    assert record.listing
    place, named = record.listing.place, f"model {quoted(record.name)}"
    if record.listing.problem:
        raise Conflict(f"the files of {named} are in doubt: {record.listing.problem}")
    if not place.is_folder or place.origin is Origin.SUPPLIED:
        raise InvalidInput(
            f"{named} has no folder of its own, in which release.yaml could lie; "
            "serve it from a folder of models, as NAME/1/model.onnx"
        )
    if (file := record.release.file).is_foreign and file.path:
        raise Conflict(f"the {file.path.name} of {named} is another program's; rename it first")
    if not os.access(place.path, os.W_OK):
        raise InvalidInput(f"the folder of {named} cannot be written; change release.yaml there")
    return place
