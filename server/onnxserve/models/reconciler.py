"""Makes what this process has loaded follow the supervisor's snapshots."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Sequence

from onnxserve.config.pipelines import PYTHON
from onnxserve.control import messages as control
from onnxserve.core.errors import LoadFailed, is_machine_fault
from onnxserve.models.ensembles.linking import Ensembles
from onnxserve.models.loader import Loader
from onnxserve.models.model import Model
from onnxserve.models.registry import Registry
from onnxserve.models.remote_models import RemoteModels, description_of
from onnxserve.scheduling.scheduler import Scheduler, StuckWatch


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
    ) -> None:
        """A worker has `remote` and `ensembles`, and a model process has `load_python`."""
        self._ensembles = ensembles
        self._load_python = load_python
        self.has_caught_up = asyncio.Event()  # Set once all that should serve has been loaded.
        self._registry = registry
        self._loader = loader
        self._remote = remote
        self._report = report
        self._stuck_timeout_s = stuck_timeout_s
        self._wanted = control.Wanted((), (), (), is_ready=False)
        self.loaded: dict[int, Model] = {}
        self._failed: set[int] = set()
        self._has_news = asyncio.Event()
        self._closing: set[asyncio.Task[None]] = set()

    def want(self, wanted: control.Wanted) -> None:
        """Takes effect at once for what is loaded. `run` loads the rest."""
        before, self._wanted = self._wanted, wanted
        if self._remote:
            self._remote.follow(wanted)
            self._take_over_moved(self._remote, before)
        self._apply()
        self._has_news.set()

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

    def _take_over_moved(self, remote: RemoteModels, before: control.Wanted) -> None:
        """A model that has just been moved out serves on without a gap, whatever else loads."""
        known = {build.serial for build in (*before.serving, *before.staged)}
        for build in self._wanted.serving:
            former = self.loaded.get(build.moved_from)
            if former and build.serial not in known and remote.can_load(build):
                self._add(build, remote.stand_in(build, former.info.task), load_s=0)

    def _next_missing(self) -> control.Build | None:
        for builds in ((*self._wanted.serving, *self._wanted.draining), self._wanted.staged):
            for build in builds:
                if build.serial in self.loaded or build.serial in self._failed:
                    continue
                if self._ensembles and build.serial in self._ensembles.loaded:
                    continue
                # No worker waits for a model process: its other models' callers would too.
                if not build.placement.processes or (self._remote and self._remote.can_load(build)):
                    return build
            if not self.has_caught_up.is_set():
                self._apply()
                self.has_caught_up.set()
        return None

    async def _load(self, build: control.Build) -> None:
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
        if self.has_caught_up.is_set() and all(
            each.serial != build.serial for each in self._wanted.staged
        ):
            self._apply()

    async def _load_ensemble(self, ensembles: Ensembles, build: control.Build) -> None:
        """One that serves already is ready whenever its members are, so it is not tried out."""
        began = time.monotonic()
        try:
            await ensembles.load(build)
            if any(each.serial == build.serial for each in self._wanted.staged):
                model = await ensembles.try_out(build)
                self._announce(build, model, time.monotonic() - began, b"")
            elif self.has_caught_up.is_set():
                self._apply()
        except LoadFailed as error:
            self._note_failure(build, error)

    def _note_failure(self, build: control.Build, error: LoadFailed) -> None:
        self._failed.add(build.serial)
        self._report(control.NotLoaded(build.serial, str(error), is_machine_fault(error)))

    def _add(self, build: control.Build, model: Model, load_s: float) -> None:
        self.loaded[build.serial] = model
        if model.info.state:
            self._registry.set_state_holders(self.loaded.values())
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
            )
        )

    def _apply(self) -> None:
        wanted = self._wanted
        serving = [
            self.loaded[each.serial] for each in wanted.serving if each.serial in self.loaded
        ]
        statuses: Sequence[control.VersionStatus] = wanted.statuses
        if self._ensembles:
            linked, statuses = self._ensembles.follow(wanted, serving)
            serving += linked
        self._registry.replace(serving, statuses)
        serials = {build.serial for build in wanted.builds}
        self._failed &= serials
        for serial in self.loaded.keys() - serials:
            task = asyncio.create_task(self._close(self.loaded.pop(serial)))
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
        self._registry.set_state_holders(self.loaded.values())

    async def _close(self, model: Model) -> None:
        await model.close()
        await asyncio.to_thread(self._loader.memory.give_back)
