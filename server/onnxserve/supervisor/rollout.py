"""Owns the wanted state, and takes each model through the policy's steps.

A build is first staged: every worker loads and warms it up beside what it serves. Only then does
a snapshot make it serve, and drop the build that it replaces, in one step.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from onnxserve.config.model_config import ModelConfig
from onnxserve.control import messages as control
from onnxserve.core.errors import LoadFailed
from onnxserve.repository import arrivals, policy
from onnxserve.repository.arrivals import MatchedFiles, Waiting
from onnxserve.repository.cache import Cache, SourceChanged, is_whole
from onnxserve.repository.catalog import Catalog
from onnxserve.repository.listing import Version
from onnxserve.supervisor.fleet import Fleet
from onnxserve.supervisor.model_record import ModelRecord, Served

log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class Rollout:
    def __init__(self, catalog: Catalog, cache: Cache, fleet: Fleet) -> None:
        self.catalog = catalog
        self.records: dict[str, ModelRecord] = {}
        self.has_settled = False  # Until then the banner speaks, and the log does not.
        self._cache = cache
        self._fleet = fleet
        # One thread, so the catalog and the cache need no locks.
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="disk")
        self._serials = itertools.count(1)
        self._staged: dict[int, tuple[control.Build, asyncio.Future[control.Loaded]]] = {}
        self._converging: dict[str, asyncio.Task[None]] = {}
        # By model and version. They outlast a model's removal, which is how some updates begin.
        self._matched: dict[str, dict[int, MatchedFiles]] = {}

    async def on_disk(self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)

    async def look(self, is_trusted: Callable[[str], bool] = lambda _: False) -> None:
        """Takes in the changes on disk, and starts on them."""
        listings = await self.on_disk(self.catalog.look, is_trusted)
        for name in listings | self.records:
            record = self.records.setdefault(name, ModelRecord(name))
            if record.listing is not listings.get(name):
                record.set_listing(listings.get(name))
                self.converge(record)
            elif record.next_step():  # Its files changed under an earlier attempt.
                self.converge(record)

    def converge(self, record: ModelRecord) -> None:
        if record.name not in self._converging:
            self._converging[record.name] = asyncio.create_task(self._converge(record))

    def unload(self, record: ModelRecord, version: int) -> None:
        del record.serving[version]
        matched = self._matched[record.name]
        if version in record.keys or len(matched[version].stamps) == 1:
            del matched[version]
        self._fleet.plan_changed()
        log.info("model '%s' version %d is unloaded", record.name, version)

    async def settled(self, name: str | None = None) -> None:
        """Returns once the model, or every model, has no step left and the workers follow."""
        while tasks := [task for each, task in self._converging.items() if name in (None, each)]:
            await asyncio.wait(tasks)
        await self._fleet.in_effect()

    async def begin_serving(self) -> None:
        self.has_settled = True
        self._fleet.plan_changed()
        await self._fleet.in_effect()

    async def try_out(self, name: str, version: int, path: Path, config: ModelConfig) -> None:
        """Loads and warms up a file without serving it. Raises LoadFailed."""
        with self._staging(name, version, path, config) as (_, loaded):
            await loaded

    def collect_loads(self, serials: Iterable[int]) -> None:
        for serial in self._staged.keys() & serials:
            _, loaded = self._staged[serial]
            if not loaded.done() and (report := self._fleet.loaded_everywhere(serial)):
                loaded.set_result(report)

    def snapshot(self) -> control.Wanted:
        serving = tuple(served.build for served in self._all_served())
        statuses = tuple(status for record in self.records.values() for status in record.statuses())
        staged = tuple(build for build, _ in self._staged.values())
        return control.Wanted(serving, staged, statuses, self.has_settled and bool(serving))

    def build_failed(self, serial: int, reason: str) -> None:
        if serial in self._staged and not (loaded := self._staged[serial][1]).done():
            loaded.set_exception(LoadFailed(reason))
        # A new worker could not load what the others serve. All must serve the same.
        for served in self._all_served():
            if served.build.serial == serial:
                record = self.records[served.build.name]
                del record.serving[served.build.version]
                if is_whole(served.build.path, served.files):
                    record.failures[served.key] = LoadFailed(reason)
                self._fleet.plan_changed()
                self.converge(record)

    async def restore_copies(self) -> None:
        """Copies again what has been deleted from the cache, where the source is still the same."""
        served = self._all_served()

        def restore() -> None:
            for each in served:
                with contextlib.suppress(SourceChanged, LoadFailed, OSError):
                    if not is_whole(each.build.path, each.files) and each.files.is_current():
                        self._cache.copy_of(each.files)

        await self.on_disk(restore)

    def _all_served(self) -> list[Served]:
        return [served for record in self.records.values() for served in record.serving.values()]

    async def _converge(self, record: ModelRecord) -> None:
        try:
            while step := record.next_step():
                if isinstance(step, policy.Load):
                    await self._load(record, step.version)
                else:
                    self.unload(record, step.version)
        except SourceChanged:
            log.debug("model '%s' changed while it was being copied", record.name)
        finally:
            del self._converging[record.name]
            self._fleet.plan_changed()
        if self.has_settled:
            for problem in record.problems():
                outcome = "; what was serving serves on" if record.serving else ""
                log.error("cannot load model '%s': %s%s", record.name, problem, outcome)
        if record.listing is None and not (record.serving or record.is_unloaded):
            self.records.pop(record.name, None)
        if not self._converging:
            in_use = [served.build.path for served in self._all_served()]
            self._disk.submit(self._cache.tidy, in_use)

    async def _load(self, record: ModelRecord, version: int) -> None:
        assert record.listing is not None
        key, listed = record.keys[version], record.listing.versions[version]
        files, config = listed.files, listed.config
        record.loading_version, path = version, None
        self._fleet.plan_changed()
        try:
            if listed.problem:
                raise LoadFailed(listed.problem)
            matched = await self._match(record, version, listed)
            path = await self.on_disk(self._cache.copy_of, files)
            with self._staging(record.name, version, path, config) as (build, loaded):
                record.serving[version] = Served(key, files, build, await loaded)
            self._matched.setdefault(record.name, {})[version] = matched.with_copy(path)
            for warning in record.serving[version].announcement.warnings:
                log.warning("model '%s' version %d: %s", record.name, version, warning)
            if self.has_settled:
                log.info("model '%s' version %d is ready", record.name, version)
        except LoadFailed as error:
            # A copy that was deleted under the load is no fault of the model's.
            if path is None or is_whole(path, files):
                record.failures[key] = error.with_traceback(None)
        finally:
            record.loading_version = None

    async def _match(self, record: ModelRecord, version: int, listed: Version) -> MatchedFiles:
        """Raises Waiting for an update of which only some files have arrived."""
        known = self._matched.get(record.name, {})
        if version not in known:
            return arrivals.as_found(listed, known.values() if self.has_settled else ())
        try:
            is_serving = version in record.serving
            return await self.on_disk(arrivals.after_update, known[version], listed, is_serving)
        except Waiting:
            if listed.key() not in record.asked_for:
                raise
        return arrivals.as_found(listed)

    @contextlib.contextmanager
    def _staging(
        self, name: str, version: int, path: Path, config: ModelConfig
    ) -> Iterator[tuple[control.Build, asyncio.Future[control.Loaded]]]:
        build = control.Build(next(self._serials), name, version, path, config)
        self._staged[build.serial] = (build, asyncio.get_running_loop().create_future())
        self._fleet.plan_changed()
        try:
            yield self._staged[build.serial]
        finally:
            del self._staged[build.serial]
            self._fleet.plan_changed()
