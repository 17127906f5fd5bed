"""Owns the wanted state, and takes each model through the policy's steps.

A build is first staged: every worker loads and warms it up beside what it serves. Only then does
its model's entry make it serve, and drop the build that it replaces, in one step.
"""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from onnxserve.config.model_config import ModelConfig
from onnxserve.config.settings import Settings
from onnxserve.control import messages as control
from onnxserve.control.interface import Interface
from onnxserve.core.errors import LoadFailed, MachineFault
from onnxserve.repository import arrivals, policy
from onnxserve.repository.arrivals import MatchedFiles, Waiting
from onnxserve.repository.cache import Cache, SourceChanged
from onnxserve.repository.catalog import Catalog
from onnxserve.repository.layout import Origin
from onnxserve.repository.listing import Listing, Version
from onnxserve.repository.model_files import size_with_weights
from onnxserve.supervisor import members
from onnxserve.supervisor.fleet import Fleet
from onnxserve.supervisor.holds import Holds
from onnxserve.supervisor.ledger import Ledger
from onnxserve.supervisor.model_record import EVERY_WORKER, Evicted, ModelRecord, Served
from onnxserve.supervisor.moves import Moves
from onnxserve.supervisor.placement import Placer
from onnxserve.supervisor.retries import Retries
from onnxserve.supervisor.shadow_processes import as_shadow
from onnxserve.supervisor.staging import Stage, Unheld
from onnxserve.supervisor.successions import check_succession

log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_MAX_REMEMBERED_REMOVALS = 1000
_TIDY_PAUSE_S = 1.0
_COPIES_CHECKED_PER_POLL = 128


class Rollout:
    def __init__(
        self,
        catalog: Catalog,
        cache: Cache,
        fleet: Fleet,
        placer: Placer,
        ledger: Ledger,
        settings: Settings,
    ) -> None:
        self._settings = settings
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
        self.holds = (
            Holds(self, fleet, ledger, settings.startup_models) if settings.is_on_demand else None
        )
        self._stage = Stage(self.records, fleet, self.publish)
        self._moves = Moves(self.records, placer, self._stage, self.publish)
        self._retries = Retries(self.records, self.converge)
        self._said: dict[str, dict[object, list[str]]] = {}  # By model, and then by topic.
        # One thread, so the catalog and the cache need no locks.
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="disk")
        self._ready_names: set[str] = set()
        self._converging: dict[str, asyncio.Task[None]] = {}
        self._interrupted: set[str] = set()  # Their files changed under an attempt to load them.
        self._tidying: asyncio.TimerHandle | None = None
        self._next_tidy_at = 0.0
        self._next_to_restore = 0
        # By model and version. They outlast a model's removal, which is how some updates begin.
        self._matched: dict[str, dict[int, MatchedFiles]] = {}

    def close(self) -> None:
        """Blocks until the work on the disk that is under way has ended."""
        self._disk.shutdown(cancel_futures=True)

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
            self._take_in(self.records.get(name) or self._new_record(name, listing), listing)
        if self.holds and changes:
            self.holds.review_pins()
            self._retries.review_ensembles()
        return result

    def names_in_use(self) -> list[str] | None:
        """None if every model is to be followed closely."""
        settings, records = self._settings, self.records.values()
        is_checking_all = settings.exit_on_error and settings.is_on_demand and not self.has_settled
        if "*" in settings.startup_models or is_checking_all:
            return None
        if not (settings.is_on_demand or settings.is_explicit):
            return None
        in_use = (each.name for each in records if each.holders and not each.is_unloaded)
        return [*settings.startup_models, *in_use]

    def _new_record(self, name: str, listing: Listing | None) -> ModelRecord:
        self.records[name] = record = ModelRecord(name)
        if self.holds:
            record.is_on_demand, record.holders = True, set()
        elif self._settings.is_explicit and listing and listing.place.origin is Origin.REPOSITORY:
            record.is_unloaded = {"*", name}.isdisjoint(self._settings.startup_models)
        return record

    def _take_in(self, record: ModelRecord, listing: Listing | None) -> None:
        before = record.listing
        record.set_listing(listing)
        self._note_removal(record)
        if self.holds:
            is_local = self._is_local(record)
            if is_local and before and listing and not record.serving:
                self._follow_arrivals(record.name, before, listing)
            self.holds.note_listing(record)
            if is_local and not record.holders:
                record.note_listed_problems()
        self.publish(record.name)
        is_wanted = record.holders and not record.is_unloaded
        if is_wanted or record.serving or listing is None or record.problems():
            self.converge(record)

    def _is_local(self, record: ModelRecord) -> bool:
        """A bucket's files come and go as they are needed, and its updates arrive whole."""
        return bool(record.listing and not self.catalog.sources.is_in_bucket(record.listing.place))

    def _follow_arrivals(self, name: str, before: Listing, listing: Listing) -> None:
        """Of a model on standby, so that it is not loaded from an update that is half there."""
        for number in before.versions.keys() & listing.versions.keys():
            old, new = before.versions[number], listing.versions[number]
            known = self._matched.get(name, {}).get(number) or arrivals.as_found(old)
            if len(known.stamps) > 1 and old != new:
                # Without its copy, which would be compared on this thread.
                known = arrivals.while_not_loaded(dataclasses.replace(known, copy=None), new)
                self._matched.setdefault(name, {})[number] = known

    def hold(self, name: str, worker_pid: int) -> None:
        assert self.holds
        self.holds.hold(name, [worker_pid])

    def let_go(self, name: str, worker_pid: int) -> None:
        assert self.holds
        self.holds.let_go(name, worker_pid)

    def note_worker_ended(self, worker_pid: int) -> None:
        if self.holds:
            self.holds.note_worker_ended(worker_pid)

    def note_holder_left(self, record: ModelRecord) -> None:
        self._stage.note_holder_left(record)
        self.publish(record.name)
        if record.serving and not record.holders:
            self.converge(record)

    def converge(self, record: ModelRecord) -> None:
        if record.name not in self._converging:
            self._converging[record.name] = asyncio.create_task(self._converge(record))

    def unload(self, record: ModelRecord, version: int) -> None:
        served = record.serving.pop(version)
        is_evicted = record.listing and not (record.holders or record.is_unloaded)
        matched = self._matched.get(record.name, {})
        is_lone = version in matched and len(matched[version].stamps) == 1
        if is_lone or (version in record.keys and not (is_evicted and self._is_local(record))):
            matched.pop(version, None)
        if not matched:
            self._matched.pop(record.name, None)
        if is_evicted:
            copy = served.copy if served.key != record.keys.get(version) else None
            listed = Version(served.files, served.build.config)
            record.evicted[version] = Evicted(served.key, listed, copy)
        self.publish(record.name)
        level = logging.DEBUG if is_evicted else logging.INFO
        log.log(level, "model '%s' version %d is unloaded", record.name, version)

    def is_converging(self, name: str) -> bool:
        return name in self._converging

    async def converged(self, name: str) -> None:
        while task := self._converging.get(name):
            await asyncio.wait([task])

    async def settled(self, name: str | None = None) -> None:
        """Returns once the model, or every model, has no step left and the workers follow."""
        starting = self.holds.starting if self.holds and name is None else {}
        while tasks := [
            task
            for each, task in (*self._converging.items(), *starting.items())
            if name in (None, each)
        ]:
            await asyncio.wait(tasks)
        await self._fleet.in_effect()

    async def begin_serving(self) -> None:
        self.has_settled = True
        self._fleet.readiness_changed()
        await self._fleet.in_effect()

    async def try_out(self, name: str, version: int, path: Path, config: ModelConfig) -> None:
        """Loads and warms up a file without serving it. Raises LoadFailed."""
        size_bytes = await self.on_disk(size_with_weights, path)
        interface = await self._interface_of(name, version, path, config, size_bytes, is_trial=True)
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
        self,
        name: str,
        version: int,
        path: Path,
        config: ModelConfig,
        size_bytes: int,
        is_trial: bool = False,
    ) -> Interface:
        placement = await self.on_disk(self._placer.place, name, config, size_bytes)
        staging = self._stage.staging(name, version, path, config, placement, size_bytes, is_trial)
        with staging as (_, loaded):
            return (await loaded).interface

    def note_crash(self, suspects: Collection[str], cause: str, is_of_load: bool) -> None:
        """Moves the suspects into processes of their own, and those who are cleared back."""
        self._placer.note_crash(suspects, cause, is_of_load)
        for served in self._all_served():
            self._moves.move_if_misplaced(served)

    def collect_loads(self, serials: Iterable[int] | None = None) -> None:
        self._stage.collect_loads(serials)

    def publish(self, name: str) -> None:
        """Call it whenever a model's builds or statuses have changed."""
        record = self.records.get(name)
        self._ready_names.discard(name)
        if record and (record.ready_versions() or record.standby_versions()):
            self._ready_names.add(name)
        self._fleet.plan_changed(name)

    def names(self) -> Iterable[str]:
        return dict.fromkeys((*self.records, *self._stage.names()))

    def builds_of(self, name: str) -> tuple[control.Build, ...]:
        return (*self._serving_builds(name), *self._stage.builds_of(name))

    def entry(self, name: str, worker_pid: int) -> control.Entry:
        record, staged = self.records.get(name), self._stage.builds_of(name)
        statuses = tuple(record.statuses()) if record else ()
        if not (record and record.is_on_demand and statuses):
            return control.Entry(self._serving_builds(name), staged, statuses)
        own = tuple(build for build in staged if self._stage.is_for(build, worker_pid))
        if not record.is_held_by(worker_pid):  # It need not hear of other workers' loads.
            return control.Entry((), own, tuple(map(_on_standby, statuses)), is_held=False)
        faults = () if record.serving else record.machine_faults().values()
        return control.Entry(
            *(self._serving_builds(name), own, statuses),
            is_pinned=EVERY_WORKER in record.holders,
            is_starting=record.is_starting or (name in self._converging and not record.serving),
            fault=str(next(iter(faults), "")),
        )

    def is_ready(self) -> bool:
        has_models = bool(self._ready_names) or self._settings.is_explicit
        return self.has_settled and not self.is_held_back and has_models

    def count_available(self) -> int:
        """The models that serve, or are on standby."""
        return len(self._ready_names)

    def _serving_builds(self, name: str) -> tuple[control.Build, ...]:
        record = self.records.get(name)
        return tuple(served.build for served in record.serving.values()) if record else ()

    def build_failed(self, serial: int, failure: LoadFailed) -> None:
        self._stage.fail(serial, failure)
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
            self._retries.review_ensembles()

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

    def _note_removal(self, record: ModelRecord) -> None:
        if record.listing is not None:
            self.removed.pop(record.name, None)
        elif record.serving:
            self.removed[record.name] = None
            if len(self.removed) > _MAX_REMEMBERED_REMOVALS:
                del self.removed[next(iter(self.removed))]

    async def _wait_for_members(self, name: str, config: ModelConfig) -> None:
        """Raises LoadFailed."""
        members.refuse_cycle(name, config, self.records)
        names = {step.model for step in config.ensemble}
        if self.holds:
            self.holds.hold_members(self.records[name])
            if starts := list(filter(None, map(self.holds.starting.get, names))):
                await asyncio.wait(starts)
        if tasks := list(filter(None, map(self._converging.get, names))):
            await asyncio.wait(tasks)

    def _all_served(self) -> list[Served]:
        return [served for record in self.records.values() for served in record.serving.values()]

    async def _converge(self, record: ModelRecord) -> None:
        self._interrupted.discard(record.name)
        try:
            while True:
                with contextlib.suppress(Unheld):
                    if not await self._take_step(record):
                        break
            for key in record.retrying:  # Its version is no longer wanted.
                record.failures.pop(key, None)
        except SourceChanged:
            self._interrupted.add(record.name)
            log.debug("model '%s' changed while it was being copied", record.name)
        finally:
            del self._converging[record.name]
            record.retrying.clear()
            retry_s = self._retries.plan(record)
            self.publish(record.name)
        if self.holds:
            self.holds.review_pins()
        problems = self._news(record.name, "problems", record.problems())
        if self.has_settled:
            for problem in problems:
                if problem == record.release.problem(record):
                    log.error("model '%s': %s", record.name, problem)
                    continue
                outcome = "; what was serving serves on" if record.serving else ""
                if retry_s:
                    outcome += f"; trying again in {retry_s:g} s"
                log.error("cannot load model '%s': %s%s", record.name, problem, outcome)
        if record.listing is None and not (record.serving or record.is_unloaded):
            self.records.pop(record.name, None)
            self._interrupted.discard(record.name)
            self._said.pop(record.name, None)
        self._retries.review_ensembles()
        if self._tidying is None:
            loop = asyncio.get_running_loop()
            self._tidying = loop.call_at(self._next_tidy_at, self._tidy)

    async def _take_step(self, record: ModelRecord) -> bool:
        """Whether there was one."""
        if record.holders and not record.is_unloaded and (lost := record.versions_to_restore()):
            with contextlib.suppress(SourceChanged):  # The cache no longer has it.
                await self._load(record, lost[0], record.evicted.pop(lost[0]))
        elif isinstance(step := record.next_step(), policy.Load):
            await self._load(record, step.version)
        elif step:
            self.unload(record, step.version)
        else:
            return False
        return True

    def _news(self, name: str, topic: object, messages: list[str]) -> list[str]:
        """Those to log. A model that is loaded on demand would say the same at each load."""
        if self.holds is None or not (messages or name in self._said):
            return messages
        said = self._said.setdefault(name, {})
        before, said[topic] = said.get(topic, []), messages
        return [each for each in messages if each not in before]

    def _tidy(self) -> None:
        self._tidying = None
        self._next_tidy_at = asyncio.get_running_loop().time() + _TIDY_PAUSE_S
        if self.has_settled or not self._converging:  # At start-up, old copies may yet be used.
            self._disk.submit(self.cache.tidy)

    async def _load(self, record: ModelRecord, version: int, former: Evicted | None = None) -> None:
        """From the files that are listed, or from the cache's copy of the `former` ones."""
        assert record.listing is not None
        key, listed = (
            former[:2] if former else (record.keys[version], record.listing.versions[version])
        )
        files, config = listed.files, listed.config
        record.loading_version, copy = version, None
        self.publish(record.name)
        member_serials = members.member_serials(config, self.records)
        try:
            if self.download and not former:
                await self.download(record, version)
                if record.keys.get(version) != key:
                    return
            if listed.problem:
                raise LoadFailed(listed.problem)
            if config.ensemble:
                await self._wait_for_members(record.name, config)
                member_serials = members.member_serials(config, self.records)
                members.require_members(config, self.records)
            matched = None if former else await self._match(record, version, listed)
            copy = await self.on_disk(self.cache.copy_of, files)
            size_bytes = sum(copy.sizes().values())
            is_apart = record.release.runs_apart(record, version)
            placed = dataclasses.replace(config, placement="process") if is_apart else config
            place = await self.on_disk(self._placer.place, record.name, placed, size_bytes)
            place = as_shadow(place) if is_apart else place
            staging = self._stage.staging(
                record.name, version, copy.path, config, place, size_bytes
            )
            with staging as (build, loaded):
                announcement = await loaded
                if not copy.is_whole():  # A worker may have missed a file that it can do without.
                    raise MachineFault
                breaks = await check_succession(
                    record, version, config, announcement.interface, self._look_at
                )
                record.release.warnings[version] = breaks
                record.serving[version] = Served(key, files, copy, build, announcement)
                record.release.advance(record)
            self._moves.move_if_misplaced(record.serving[version])  # It may have crashed by now.
            record.failures.pop(key, None)
            if record.holders:
                record.evicted.pop(version, None)
            if matched:
                self._matched.setdefault(record.name, {})[version] = matched.with_copy(copy.path)
            warnings = list(filter(None, (*announcement.warnings, breaks)))
            for warning in self._news(record.name, version, warnings):
                log.warning("model '%s' version %d: %s", record.name, version, warning)
            if self.has_settled:
                level = logging.DEBUG if record.is_starting else logging.INFO
                log.log(level, "model '%s' version %d is ready", record.name, version)
        except LoadFailed as error:
            # A new error has no traceback, which would keep the copy in use.
            record.failures[key] = type(error)(*error.args)
            if config.ensemble:
                self._retries.note_failed_ensemble(record.name, key, config, member_serials)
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


def _on_standby(status: control.VersionStatus) -> control.VersionStatus:
    is_ready = status.state is control.State.READY
    return dataclasses.replace(status, state=control.State.STANDBY) if is_ready else status
