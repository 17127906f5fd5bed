"""Makes what this process has loaded follow the supervisor's entries."""

import asyncio
import functools
import gc
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

from onnxserve.config.pipelines import PYTHON
from onnxserve.control import messages as control
from onnxserve.control.public_text import public_reason
from onnxserve.core.errors import LoadFailed, MachineFault, is_machine_fault
from onnxserve.models.ensembles.linking import Ensembles
from onnxserve.models.eviction import Eviction
from onnxserve.models.interface import interface_of
from onnxserve.models.load_waits import LoadWaits
from onnxserve.models.loader import Loader
from onnxserve.models.model import Model
from onnxserve.models.registry import Registry
from onnxserve.models.remote_models import RemoteModels, description_of
from onnxserve.scheduling.scheduler import Scheduler, StuckWatch

# Returning memory to the system takes milliseconds, and the next small model reuses it anyway.
_GIVE_BACK_FROM_BYTES = 4 * 2**20
_RETRY_S = 1.0


class Demand(NamedTuple):
    """What a worker has if it loads models on demand."""

    waits: LoadWaits
    eviction: Eviction


class Reconciler:
    """For the event loop only."""

    def __init__(
        self,
        registry: Registry,
        loader: Loader,
        report: Callable[[object], None],
        stuck_timeout_s: float,
        remote: RemoteModels | None = None,
        ensembles: Ensembles | None = None,
        load_python: Callable[[control.Build], Awaitable[Model]] | None = None,
        demand: Demand | None = None,
    ) -> None:
        """A worker has `remote` and `ensembles`, and a model process has `load_python`."""
        self._demand = demand
        self._ensembles = ensembles
        self._load_python = load_python
        self.has_caught_up = asyncio.Event()  # Set once all that should serve has been loaded.
        self._registry = registry
        self._loader = loader
        self._remote = remote
        self._report = report
        self._stuck_timeout_s = stuck_timeout_s
        self._entries: dict[str, control.Entry] = {}
        self._wanted: set[int] = set()  # The serials of all their builds.
        self.loaded: dict[int, Model] = {}
        self._failed: dict[int, str] = {}  # With the reason, if the model is not to blame.
        # By serial, in the order in which they are to load.
        self._missing: dict[int, control.Build] = {}
        self._missing_staged: dict[int, control.Build] = {}
        self._has_news = asyncio.Event()
        self._closing: dict[asyncio.Task[None], Model] = {}
        self._is_closing = False

    def want(self, changes: control.Changes) -> None:
        """Takes effect at once for what is loaded. `run` loads the rest."""
        known = [build for name in changes.entries for build in self._entry(name).builds]
        for name, entry in changes.entries.items():
            self._take_in(name, entry)
        if self._remote:
            serving = [build for entry in changes.entries.values() for build in entry.serving]
            self._remote.follow(self._wanted, serving, changes.descriptions)
            self._take_over_moved(self._remote, serving, {build.serial for build in known})
        self._registry.has_heard = True
        self._apply(changes.entries)
        for build in known:
            if build.serial not in self._wanted:
                self._drop(build.serial)
        self._has_news.set()

    def draining_serials(self) -> list[int]:
        return [build.serial for entry in self._entries.values() for build in entry.draining]

    def closing_names(self) -> set[str]:
        return {model.info.name for model in self._closing.values()}

    async def run(self) -> None:
        """One load at a time: it bounds memory, and a crash then has one suspect."""
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            while build := self._next_missing():
                if self._ensembles and build.config.ensemble:
                    await self._load_ensemble(self._ensembles, build)
                else:
                    await self._load(build)
                self._strike_off(build)
                self._apply([build.name])
                if build.serial not in self._wanted:
                    self._drop(build.serial)

    async def close(self) -> None:
        """Unloads everything, each model after its last lease. `run` must have ended."""
        self._is_closing = True
        self.want(control.Changes(dict.fromkeys(self._entries, control.NO_ENTRY), is_ready=False))
        await asyncio.gather(*self._closing)

    def _entry(self, name: str) -> control.Entry:
        return self._entries.get(name, control.NO_ENTRY)

    def _take_in(self, name: str, entry: control.Entry) -> None:
        for build in self._entry(name).builds:
            self._wanted.discard(build.serial)
            self._strike_off(build)
        self._entries[name] = entry
        if entry == control.NO_ENTRY:
            del self._entries[name]
        for build in entry.builds:
            self._wanted.add(build.serial)
            if not (self._has_loaded(build) or build.serial in self._failed):
                missing = self._missing_staged if self._is_staged(build) else self._missing
                missing[build.serial] = build

    def _has_loaded(self, build: control.Build) -> bool:
        return build.serial in self.loaded or bool(
            self._ensembles and build.serial in self._ensembles.loaded
        )

    def _is_staged(self, build: control.Build) -> bool:
        return any(each.serial == build.serial for each in self._entry(build.name).staged)

    def _strike_off(self, build: control.Build) -> None:
        self._missing.pop(build.serial, None)
        self._missing_staged.pop(build.serial, None)

    def _take_over_moved(
        self, remote: RemoteModels, serving: Iterable[control.Build], known_serials: set[int]
    ) -> None:
        """A model that has just been moved out serves on without a gap, whatever else loads."""
        for build in serving:
            former = self.loaded.get(build.moved_from)
            if former and build.serial not in known_serials and remote.can_load(build):
                self._strike_off(build)
                self._add(build, remote.stand_in(build, former.info.task), load_s=0)

    def _next_missing(self) -> control.Build | None:
        for builds in (self._missing, self._missing_staged):
            for build in builds.values():
                # No worker waits for a model process: its other models' callers would too.
                if not build.placement.processes or (self._remote and self._remote.can_load(build)):
                    return build
            self.has_caught_up.set()
        return None

    async def _load(self, build: control.Build) -> None:
        try:
            await self._make_room(build)
        except LoadFailed as error:
            self._note_failure(build, error)
            return
        if build.serial not in self._wanted:
            return
        self._report(control.Loading(build.serial))
        began = time.monotonic()
        load: Callable[[control.Build], Awaitable[Model]] = self._loader.load
        if self._remote and build.placement.processes:
            load = self._remote.load
        elif self._load_python and build.config.kind == PYTHON:
            load = self._load_python
        try:
            model = await load(build)
        except LoadFailed as error:
            self._note_failure(build, error)
            return
        if isinstance(model.scheduler, Scheduler):
            stuck = control.MustRestart(build.serial, control.STUCK_RUN)
            report_stuck = functools.partial(self._report, stuck)
            model.scheduler.stuck_watch = StuckWatch(self._stuck_timeout_s, report_stuck)
        self._add(build, model, time.monotonic() - began)
        if self._demand:
            # Evictions free as many objects as loads make, so the collector would come seldom, and
            # then hold up every request while it went through hundreds of new models.
            gc.collect(1)

    async def _make_room(self, build: control.Build) -> None:
        """Raises MachineFault."""
        if self._demand is None or build.placement.processes:
            return
        eviction = self._demand.eviction
        if build.size_bytes >= _GIVE_BACK_FROM_BYTES:  # Only then is it worth waiting for.
            await eviction.make_room(build.size_bytes)
            if idle := [task for task, model in self._closing.items() if not model.is_leased]:
                await asyncio.wait(idle)
        eviction.require_room(build.size_bytes)

    async def _load_ensemble(self, ensembles: Ensembles, build: control.Build) -> None:
        """One that serves already is ready whenever its members are, so it is not tried out."""
        began = time.monotonic()
        try:
            await ensembles.load(build)
            if self._is_staged(build):
                model = await ensembles.try_out(build)
                self._announce(build, model, time.monotonic() - began, b"")
        except LoadFailed as error:
            self._note_failure(build, error)

    def _note_failure(self, build: control.Build, error: LoadFailed) -> None:
        may_pass = isinstance(error, MachineFault) or is_machine_fault(error)
        self._failed[build.serial] = public_reason(str(error)) if may_pass else ""
        self._report(control.NotLoaded(build.serial, str(error), may_pass))
        if self._demand and may_pass and not self._is_staged(build):  # Others go on serving it.
            asyncio.get_running_loop().call_later(_RETRY_S, self._retry, build)

    def _retry(self, build: control.Build) -> None:
        if self._failed.pop(build.serial, None):
            self._missing[build.serial] = build
            self._has_news.set()

    def _add(self, build: control.Build, model: Model, load_s: float) -> None:
        self.loaded[build.serial] = model
        self._announce(build, model, load_s, description_of(model))

    def _announce(
        self, build: control.Build, model: Model, load_s: float, description: bytes
    ) -> None:
        self._report(
            control.Loaded(
                build.serial,
                tuple(model.lines()),
                model.example(),
                load_s,
                model.warm_up_doubt,
                tuple(model.warnings),
                description,
                model.memory_bytes,
                interface_of(model.info),
            )
        )

    def _apply(self, names: Iterable[str]) -> None:
        """To those models, and to the ensembles that run them."""
        ensembles, demand, settled = self._ensembles, self._demand, []
        for name in ensembles.with_users(names) if ensembles else names:
            entry = self._entry(name)
            is_cold = bool(demand) and self._note_whether_cold(name, entry)
            serving, loaded = self._models(entry.serving), self._models(entry.builds)
            statuses: Sequence[control.VersionStatus] = entry.statuses
            if is_cold:  # Or the first version to load would get the requests for all.
                serving = []
            elif ensembles and any(build.config.ensemble for build in entry.serving):
                linked, statuses = ensembles.follow(entry, self._is_complete(name))
                serving, loaded = [*serving, *linked], [*loaded, *linked]
            self._registry.update(name, serving, statuses, loaded)
            if demand:
                demand.eviction.note(name, entry, loaded, is_cold)
                if not entry.is_held:
                    demand.waits.note_unheld(name)
                settled += [] if is_cold else [name]
        if demand:
            for name in settled:
                demand.waits.end(name)
            demand.eviction.evict()

    def _note_whether_cold(self, name: str, entry: control.Entry) -> bool:
        """Whether its requests must wait."""
        fault = next(filter(None, (self._failed.get(it.serial) for it in entry.serving)), "")
        is_usable = self._registry.is_ready(name) or fault or self._is_complete(name)
        is_cold = bool(entry.statuses) and not (entry.is_held and is_usable)
        self._registry.set_cold(name, is_cold, not entry.is_held, fault or entry.fault)
        return is_cold

    def _models(self, builds: Iterable[control.Build]) -> list[Model]:
        return [self.loaded[each.serial] for each in builds if each.serial in self.loaded]

    def _is_complete(self, name: str, users: tuple[str, ...] = ()) -> bool:
        """Whether all that is to serve of it, and of an ensemble's members, is loaded here."""
        if self._entry(name).is_starting:
            return False
        builds = self._entry(name).serving
        members = {step.model for build in builds for step in build.config.ensemble}
        return all(map(self._has_loaded, builds)) and all(
            self._is_complete(member, (*users, name)) for member in members.difference(users)
        )

    def _drop(self, serial: int) -> None:
        self._failed.pop(serial, None)
        if self._ensembles:
            self._ensembles.drop(serial)
        if model := self.loaded.pop(serial, None):
            self._closing[task := asyncio.create_task(self._close(model))] = model
            task.add_done_callback(self._closing.pop)

    async def _close(self, model: Model) -> None:
        await model.close()
        is_worth_it = not self._demand or model.memory_bytes >= _GIVE_BACK_FROM_BYTES
        if is_worth_it and not self._is_closing:
            await asyncio.to_thread(self._loader.memory.give_back)
