"""Owns the wanted state, and takes each model through the policy's steps.

A build is first staged: every worker loads and warms it up beside what it serves. Only then does
its model's entry make it serve, and drop the build that it replaces, in one step.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from onnxserve.config.model_config import ModelConfig
from onnxserve.control import messages as control
from onnxserve.control.interface import Interface
from onnxserve.core.errors import LoadFailed, MachineFault
from onnxserve.repository import arrivals, policy
from onnxserve.repository.arrivals import MatchedFiles, Waiting
from onnxserve.repository.cache import Cache, SourceChanged
from onnxserve.repository.catalog import Catalog
from onnxserve.repository.listing import Listing, Version
from onnxserve.repository.model_files import size_with_weights
from onnxserve.supervisor import members
from onnxserve.supervisor.fleet import Fleet
from onnxserve.supervisor.model_record import ModelRecord, Served
from onnxserve.supervisor.placement import Placer
from onnxserve.supervisor.shadow_processes import as_shadow
from onnxserve.supervisor.successions import check_succession

log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

# After a failure that is not the model's own. The delay doubles each time.
_FIRST_RETRY_S = 0.5
_MAX_RETRY_S = 60.0
_MAX_REMEMBERED_REMOVALS = 1000
_TIDY_PAUSE_S = 1.0
_COPIES_CHECKED_PER_POLL = 128


class Rollout:
    def __init__(self, catalog: Catalog, cache: Cache, fleet: Fleet, placer: Placer) -> None:
        self.catalog = catalog
        self.records: dict[str, ModelRecord] = {}
        self.has_settled = False  # Until then the banner speaks, and the log does not.
        self.is_held_back = False  # From being ready, by --strict-readiness.
        # The models that served until their files went, oldest first.
        self.removed: dict[str, None] = {}
        self.cache = cache
        # Gets what is not here yet of a version in a bucket, which gives it a new listing.
        self.download: Callable[[ModelRecord, int], Awaitable[None]] | None = None
        self._fleet = fleet
        self._placer = placer
        self._moves: set[asyncio.Task[None]] = set()
        # One thread, so the catalog and the cache need no locks.
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="disk")
        self._serials = itertools.count(1)
        self._staged: dict[int, tuple[control.Build, asyncio.Future[control.Loaded]]] = {}
        self._staged_by_name: dict[str, dict[int, control.Build]] = {}
        self._ready_names: set[str] = set()
        self._converging: dict[str, asyncio.Task[None]] = {}
        self._interrupted: set[str] = set()  # Their files changed under an attempt to load them.
        self._tidying: asyncio.TimerHandle | None = None
        self._next_tidy_at = 0.0
        self._next_to_restore = 0
        self._retries: dict[str, tuple[asyncio.TimerHandle, float]] = {}  # With the delay.
        # By model and version. They outlast a model's removal, which is how some updates begin.
        self._matched: dict[str, dict[int, MatchedFiles]] = {}
        # By name and key, the ensembles that have failed: each one's config, and its members then.
        self._failed_ensembles: dict[tuple[str, str], tuple[ModelConfig, list[object]]] = {}

    async def on_disk(self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)

    async def look(self, is_trusted: Callable[[str], bool] = lambda _: False) -> None:
        """Takes in the changes on disk, and starts on them."""
        await self.consult(self.catalog.look, is_trusted, self.names_in_use())
        for name in list(self._interrupted):
            self.converge(self.records[name])

    async def look_at(self, name: str, is_trusted: bool = True) -> bool:
        """As `look`, at one model. Whether its files may still be changing."""
        return await self.consult(self.catalog.look_at, name, is_trusted)

    async def consult(self, look: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Calls a method of the catalog, and starts on the listings that it has accepted."""
        result, changes = await self.on_disk(
            lambda: (look(*arguments), self.catalog.take_changes())
        )
        for name, listing in changes.items():
            self._take_in(self.records.get(name) or self._new_record(name), listing)
        return result

    def names_in_use(self) -> list[str] | None:
        """None if that is all of them."""
        return None

    def _new_record(self, name: str) -> ModelRecord:
        self.records[name] = ModelRecord(name)
        return self.records[name]

    def _take_in(self, record: ModelRecord, listing: Listing | None) -> None:
        record.set_listing(listing)
        self._note_removal(record)
        self.publish(record.name)
        self.converge(record)

    def converge(self, record: ModelRecord) -> None:
        if record.name not in self._converging:
            self._converging[record.name] = asyncio.create_task(self._converge(record))

    def unload(self, record: ModelRecord, version: int) -> None:
        del record.serving[version]
        matched = self._matched[record.name]
        if version in record.keys or len(matched[version].stamps) == 1:
            del matched[version]
        self.publish(record.name)
        log.info("model '%s' version %d is unloaded", record.name, version)

    async def settled(self, name: str | None = None) -> None:
        """Returns once the model, or every model, has no step left and the workers follow."""
        while tasks := [task for each, task in self._converging.items() if name in (None, each)]:
            await asyncio.wait(tasks)
        await self._fleet.in_effect()

    async def begin_serving(self) -> None:
        self.has_settled = True
        self._fleet.readiness_changed()
        await self._fleet.in_effect()

    async def try_out(self, name: str, version: int, path: Path, config: ModelConfig) -> None:
        """Loads and warms up a file without serving it. Raises LoadFailed."""
        size_bytes = await self.on_disk(size_with_weights, path)
        interface = await self._interface_of(name, version, path, config, size_bytes)
        if record := self.records.get(name):
            await check_succession(record, version, config, interface, self._look_at)

    async def _look_at(self, record: ModelRecord, version: int) -> Interface:
        if self.download:
            await self.download(record, version)
        listed = record.listing.versions.get(version) if record.listing else None
        if listed is None or listed.problem:
            raise LoadFailed
        copy = await self.on_disk(self.cache.copy_of, listed.files)
        size_bytes = sum(copy.sizes().values())
        return await self._interface_of(record.name, version, copy.path, listed.config, size_bytes)

    async def _interface_of(
        self, name: str, version: int, path: Path, config: ModelConfig, size_bytes: int
    ) -> Interface:
        placement = await self.on_disk(self._placer.place, name, config, size_bytes)
        with self._staging(name, version, path, config, placement) as (_, loaded):
            return (await loaded).interface

    def note_crash(self, suspects: Collection[str], cause: str, is_of_load: bool) -> None:
        """Moves the suspects into processes of their own, and those who are cleared back."""
        self._placer.note_crash(suspects, cause, is_of_load)
        for served in self._all_served():
            self._move_if_misplaced(served)

    def collect_loads(self, serials: Iterable[int] | None = None) -> None:
        """Of those builds, or of all."""
        for serial in self._staged.keys() & (self._staged if serials is None else serials):
            _, loaded = self._staged[serial]
            if not loaded.done() and (report := self._fleet.loaded_everywhere(serial)):
                loaded.set_result(report)

    def publish(self, name: str) -> None:
        """Call it whenever a model's builds or statuses have changed."""
        record = self.records.get(name)
        self._ready_names.discard(name)
        if record and record.ready_versions():
            self._ready_names.add(name)
        self._fleet.plan_changed(name)

    def names(self) -> Iterable[str]:
        return {**self.records, **self._staged_by_name}

    def builds_of(self, name: str) -> tuple[control.Build, ...]:
        return (*self._serving_builds(name), *self._staged_by_name.get(name, {}).values())

    def entry(self, name: str, worker_pid: int) -> control.Entry:
        record, staged = self.records.get(name), self._staged_by_name.get(name, {})
        statuses = tuple(record.statuses()) if record else ()
        return control.Entry(self._serving_builds(name), tuple(staged.values()), statuses)

    def is_ready(self) -> bool:
        return self.has_settled and not self.is_held_back and bool(self._ready_names)

    def _serving_builds(self, name: str) -> tuple[control.Build, ...]:
        record = self.records.get(name)
        return tuple(served.build for served in record.serving.values()) if record else ()

    def build_failed(self, serial: int, failure: LoadFailed) -> None:
        if serial in self._staged and not (loaded := self._staged[serial][1]).done():
            loaded.set_exception(failure)
        # A new worker could not load what the others serve. All must serve the same.
        for served in self._all_served():
            if served.build.serial == serial:
                record = self.records[served.build.name]
                del record.serving[served.build.version]
                if served.copy.is_whole() and served.key in record.keys.values():
                    record.failures[served.key] = failure
                self.publish(record.name)
                self.converge(record)

    def note_linked(self, linked: control.Linked) -> None:
        for served in self._all_served():
            build, record = served.build, self.records[served.build.name]
            if (
                build.serial != linked.serial
                or record.link_problem(build.version) == linked.problem
            ):
                continue
            serials = [each.build.serial for each in record.serving.values()]
            problems = record.link_problems | {build.serial: linked.problem}
            record.link_problems = {each: problems[each] for each in problems.keys() & serials}
            if linked.problem:
                log.error(
                    "model '%s' version %d cannot serve: %s",
                    *(build.name, build.version, linked.problem),
                )
            else:
                log.info("model '%s' version %d is ready", build.name, build.version)
            self.publish(record.name)
            self._retry_ensembles()

    def has_lost_copy(self, serial: int) -> bool:
        """Of a build that serves."""
        return any(
            each.build.serial == serial and not each.copy.is_whole() for each in self._all_served()
        )

    async def restore_copies(self) -> None:
        """Writes again what has been deleted from the cache."""
        copies = [each.copy for each in self._all_served()]
        await self.on_disk(lambda: list(map(self.cache.restore, copies)))

    async def check_some_copies(self) -> None:
        """In turn. If one has been deleted, others may have been too."""
        served = self._all_served()
        start = self._next_to_restore if self._next_to_restore < len(served) else 0
        self._next_to_restore = start + _COPIES_CHECKED_PER_POLL
        copies = [each.copy for each in served[start : self._next_to_restore]]
        if not await self.on_disk(lambda: all(each.is_whole() for each in copies)):
            await self.restore_copies()

    def _move_if_misplaced(self, served: Served) -> None:
        build, size_bytes = served.build, sum(served.copy.sizes().values())
        placement = self._placer.place(build.name, build.config, size_bytes)
        if build.placement.cause in (placement.cause, control.SHADOW):
            return
        log.warning(
            "model '%s' moves to %s: %s",
            *(build.name, "the workers" if placement.kind == "worker" else "another process"),
            placement.reason,
        )
        if build.placement.cause in ("default", "gpu"):  # Among others, it may not run again.
            moved = dataclasses.replace(
                build,
                serial=next(self._serials),
                placement=placement,
                moved_from=build.serial,
                description=served.announcement.description,
            )
            self._swap(served, moved)
        else:
            self._moves.add(task := asyncio.create_task(self._move(served, placement)))
            task.add_done_callback(self._moves.discard)

    async def _move(self, served: Served, placement: control.Placement) -> None:
        """It serves on from where it is, also if it cannot be loaded in the new place."""
        old = served.build
        with (
            contextlib.suppress(LoadFailed),
            self._staging(old.name, old.version, old.path, old.config, placement) as (new, loaded),
        ):
            await loaded
            self._swap(served, dataclasses.replace(new, moved_from=old.serial))

    def _swap(self, served: Served, build: control.Build) -> None:
        record = self.records.get(build.name)
        if record and record.serving.get(build.version) is served:
            record.serving[build.version] = dataclasses.replace(served, build=build)
            self.publish(record.name)

    def _note_removal(self, record: ModelRecord) -> None:
        if record.listing is not None:
            self.removed.pop(record.name, None)
        elif record.serving:
            self.removed[record.name] = None
            if len(self.removed) > _MAX_REMEMBERED_REMOVALS:
                del self.removed[next(iter(self.removed))]

    def _plan_retry(self, record: ModelRecord) -> None:
        timer, delay_s = self._retries.pop(record.name, (None, 0.0))
        if timer:
            timer.cancel()
        if record.machine_faults() and not record.is_unloaded:
            delay_s = min(max(2 * delay_s, _FIRST_RETRY_S), _MAX_RETRY_S)
            timer = asyncio.get_running_loop().call_later(delay_s, self._retry, record)
            self._retries[record.name] = (timer, delay_s)

    def _retry(self, record: ModelRecord) -> None:
        record.retrying = set(record.machine_faults())
        self.converge(record)

    def _retry_ensembles(self) -> None:
        """Those whose members have changed since they failed."""
        for (name, key), (config, serials) in list(self._failed_ensembles.items()):
            record = self.records.get(name)
            if record is None or key not in record.failures:
                del self._failed_ensembles[name, key]
            elif members.member_serials(config, self.records) != serials:
                del self._failed_ensembles[name, key], record.failures[key]
                self.converge(record)

    async def _wait_for_members(self, name: str, config: ModelConfig) -> None:
        """Raises LoadFailed."""
        members.refuse_cycle(name, config, self.records)
        if tasks := {self._converging.get(step.model) for step in config.ensemble} - {None}:
            await asyncio.wait(list(filter(None, tasks)))

    def _all_served(self) -> list[Served]:
        return [served for record in self.records.values() for served in record.serving.values()]

    async def _converge(self, record: ModelRecord) -> None:
        self._interrupted.discard(record.name)
        try:
            while step := record.next_step():
                if isinstance(step, policy.Load):
                    await self._load(record, step.version)
                else:
                    self.unload(record, step.version)
            for key in record.retrying:  # Its version is no longer wanted.
                record.failures.pop(key, None)
        except SourceChanged:
            self._interrupted.add(record.name)
            log.debug("model '%s' changed while it was being copied", record.name)
        finally:
            del self._converging[record.name]
            record.retrying.clear()
            self._plan_retry(record)
            self.publish(record.name)
        if self.has_settled:
            for problem in record.problems():
                if problem == record.release.problem(record):
                    log.error("model '%s': %s", record.name, problem)
                    continue
                outcome = "; what was serving serves on" if record.serving else ""
                if record.name in self._retries:
                    outcome += f"; trying again in {self._retries[record.name][1]:g} s"
                log.error("cannot load model '%s': %s%s", record.name, problem, outcome)
        if record.listing is None and not (record.serving or record.is_unloaded):
            self.records.pop(record.name, None)
            self._interrupted.discard(record.name)
        self._retry_ensembles()
        if self._tidying is None:
            loop = asyncio.get_running_loop()
            self._tidying = loop.call_at(self._next_tidy_at, self._tidy)

    def _tidy(self) -> None:
        self._tidying = None
        self._next_tidy_at = asyncio.get_running_loop().time() + _TIDY_PAUSE_S
        if self.has_settled or not self._converging:  # At start-up, old copies may yet be used.
            self._disk.submit(self.cache.tidy)

    async def _load(self, record: ModelRecord, version: int) -> None:
        assert record.listing is not None
        key, listed = record.keys[version], record.listing.versions[version]
        files, config = listed.files, listed.config
        record.loading_version, copy = version, None
        self.publish(record.name)
        member_serials = members.member_serials(config, self.records)
        try:
            if self.download:
                await self.download(record, version)
                if record.keys.get(version) != key:
                    return
            if listed.problem:
                raise LoadFailed(listed.problem)
            if config.ensemble:
                await self._wait_for_members(record.name, config)
                member_serials = members.member_serials(config, self.records)
                members.require_members(config, self.records)
            matched = await self._match(record, version, listed)
            copy = await self.on_disk(self.cache.copy_of, files)
            size_bytes = sum(copy.sizes().values())
            is_apart = record.release.runs_apart(record, version)
            placed = dataclasses.replace(config, placement="process") if is_apart else config
            place = await self.on_disk(self._placer.place, record.name, placed, size_bytes)
            place = as_shadow(place) if is_apart else place
            with self._staging(record.name, version, copy.path, config, place) as (build, loaded):
                announcement = await loaded
                if not copy.is_whole():  # A worker may have missed a file that it can do without.
                    raise MachineFault
                breaks = await check_succession(
                    record, version, config, announcement.interface, self._look_at
                )
                record.release.warnings[version] = breaks
                record.serving[version] = Served(key, files, copy, build, announcement)
                record.release.advance(record)
            self._move_if_misplaced(record.serving[version])  # It may have crashed meanwhile.
            record.failures.pop(key, None)
            self._matched.setdefault(record.name, {})[version] = matched.with_copy(copy.path)
            for warning in filter(None, (*announcement.warnings, breaks)):
                log.warning("model '%s' version %d: %s", record.name, version, warning)
            if self.has_settled:
                log.info("model '%s' version %d is ready", record.name, version)
        except LoadFailed as error:
            # A new error has no traceback, which would keep the copy in use.
            record.failures[key] = type(error)(*error.args)
            if config.ensemble:
                self._failed_ensembles[record.name, key] = config, member_serials
            if copy and not copy.is_whole():
                record.failures[key] = MachineFault("its copy was deleted from the cache")
        finally:
            record.loading_version = copy = None
            record.retrying.discard(key)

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
        self, name: str, version: int, path: Path, config: ModelConfig, placement: control.Placement
    ) -> Iterator[tuple[control.Build, asyncio.Future[control.Loaded]]]:
        build = control.Build(next(self._serials), name, version, path, config, placement)
        self._staged[build.serial] = (build, asyncio.get_running_loop().create_future())
        self._staged_by_name.setdefault(name, {})[build.serial] = build
        self.publish(name)
        try:
            yield self._staged[build.serial]
        finally:
            del self._staged[build.serial], self._staged_by_name[name][build.serial]
            if not self._staged_by_name[name]:
                del self._staged_by_name[name]
            self.publish(name)
