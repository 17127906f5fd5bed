"""Keeps the wanted number of workers alive, and tells each of them what has changed."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Awaitable, Callable

from onnxserve.control import messages as control
from onnxserve.core.errors import LoadFailed, MachineFault, StartupFailed, Unavailable, quoted_list
from onnxserve.supervisor.blame import FAILED_LOAD
from onnxserve.supervisor.child_process import ChildProcess
from onnxserve.supervisor.deaths import Deaths, Plan
from onnxserve.supervisor.ledger import Ledger
from onnxserve.supervisor.model_processes import ModelProcesses
from onnxserve.supervisor.model_record import EVERY_WORKER

log = logging.getLogger(__name__)

StartWorker = Callable[[control.Start], Awaitable[ChildProcess]]  # Raises OSError.

# A worker that lived this long is replaced at once; after shorter lives the delay doubles.
_STEADY_LIFE_S = 10.0
_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 1.0
_MAX_START_BACKOFF_S = 30.0
# A worker that is stuck cannot enforce its own limit on draining.
KILL_MARGIN_S = 2.0


@dataclasses.dataclass(slots=True)
class _Knowledge:
    """What one worker has been told."""

    stale_names: dict[str, None]  # Of the models whose entries may have changed since.
    entries: dict[str, control.Entry] = dataclasses.field(default_factory=dict)
    unanswered_names: set[str] = dataclasses.field(default_factory=set)  # Told even if unchanged.
    is_ready: bool | None = None
    applied_revision: int = 0


class Fleet:
    def __init__(
        self,
        start: control.Start,
        start_models: control.StartModels,
        ledger: Ledger,
        start_worker: StartWorker,
    ) -> None:
        self._start_worker = start_worker
        self.workers: list[ChildProcess] = []
        self.model_processes = ModelProcesses(
            start.settings, start_models, ledger, self.workers, self.plan_changed
        )
        self._start = start
        self._ledger = ledger
        self._progress = asyncio.Event()
        self._is_stopping = False
        self._has_started = False
        self._wanted_revision = 0
        self._knowledge: dict[ChildProcess, _Knowledge] = {}
        self._unplaced_names: dict[str, None] = {}  # Model processes have yet to follow these.
        self._tasks = asyncio.TaskGroup()

    async def run(
        self, count: int, plan: Plan, answer: Callable[[object], Awaitable[object]]
    ) -> None:
        """Returns once `stop` has ended every worker. Raises StartupFailed, in a group."""
        self._plan, self._answer, self._count = plan, answer, count
        self._deaths = Deaths(plan)
        self.model_processes.begin(plan, self._deaths)
        try:
            async with asyncio.TaskGroup() as beside:
                placing = beside.create_task(self._keep_models_placed())
                async with self._tasks:
                    for _ in range(count):
                        self._tasks.create_task(self._keep_one_worker())
                placing.cancel()
        finally:
            self.kill_all()
            await asyncio.gather(*(worker.ended() for worker in self.workers))
            await self.model_processes.stop()

    def children(self) -> list[ChildProcess]:
        return [*self.workers, *self.model_processes.processes()]

    def plan_changed(self, name: str) -> None:
        """For that model."""
        self._unplaced_names[name] = None
        for knowledge in self._knowledge.values():
            knowledge.stale_names[name] = None
        self.readiness_changed()

    def tell_again(self, name: str, worker_pid: int) -> None:
        for worker, knowledge in self._knowledge.items():
            if worker.pid == worker_pid:
                knowledge.stale_names[name] = None
                knowledge.unanswered_names.add(name)
        self.readiness_changed()

    def readiness_changed(self) -> None:
        self._wanted_revision += 1
        self.notify()

    def set_credentials(self, credentials: control.Credentials) -> None:
        self._start = dataclasses.replace(self._start, credentials=credentials)
        for worker in self.workers:
            worker.channel.send(credentials)

    def notify(self) -> None:
        self._progress.set()
        self._progress = asyncio.Event()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """The condition is looked at again whenever a worker or the plan changes."""
        while not condition():
            await self._progress.wait()

    async def in_effect(self) -> None:
        """Returns once every worker that takes traffic follows the plan as it is now."""
        revision = self._wanted_revision
        await self.wait_until(
            lambda: all(
                self._knowledge[each].applied_revision >= revision
                for each in self._staying()
                if each.is_accepting
            )
        )

    def loaded_everywhere(
        self, serial: int, is_wanted_by: Callable[[int], bool]
    ) -> control.Loaded | None:
        """`is_wanted_by` takes a pid. A worker that is leaving counts only if it alone wants it."""
        wanting = [worker for worker in self._staying() if is_wanted_by(worker.pid)]
        if not (wanting or is_wanted_by(EVERY_WORKER)):
            wanting = [worker for worker in self.workers if is_wanted_by(worker.pid)]
        reports = [worker.loaded.get(serial) for worker in wanting]
        if not (reports and all(reports) and (first := reports[0])):
            return None
        load_s = first.load_s + self.model_processes.load_time_s(serial)
        return dataclasses.replace(first, load_s=load_s)

    def is_complete(self) -> bool:
        return sum(worker.is_accepting for worker in self._staying()) == self._count

    def stop(self) -> None:
        self._is_stopping = True
        for worker in self.workers:
            if worker.is_accepting:
                worker.channel.send(control.Drain(is_shutdown=True))
            else:
                worker.kill()
        self.notify()

    def kill_all(self) -> None:
        for worker in self.workers:
            worker.kill()

    def _staying(self) -> list[ChildProcess]:
        return [worker for worker in self.workers if not worker.is_leaving]

    async def _keep_one_worker(self) -> None:
        backoff_s, is_replacement = 0.0, False
        while not self._is_stopping:
            if worker := await self._spawn(is_replacement):
                self._tasks.create_task(self._follow(worker))
                await self._wait_for_departure(worker)
            is_replacement = self._has_started
            if worker and time.monotonic() - worker.started_at > _STEADY_LIFE_S:
                backoff_s = 0.0
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(backoff_s):
                    await self.wait_until(lambda: self._is_stopping)
            # Callers can crash a worker at will, and must not be able to keep the server down.
            most_s = _MAX_BACKOFF_S if worker and worker.is_accepting else _MAX_START_BACKOFF_S
            backoff_s = min(max(2 * backoff_s, _FIRST_BACKOFF_S), most_s)
            if not self._is_stopping:
                await self._plan.restore_copies()

    async def _wait_for_departure(self, worker: ChildProcess) -> None:
        await self.wait_until(lambda: worker.is_leaving)
        self._plan.collect_loads()  # It may have been the only one still loading.

    async def _spawn(self, is_replacement: bool) -> ChildProcess | None:
        start = dataclasses.replace(self._start, is_replacement=is_replacement)
        try:
            worker = await self._start_worker(start)
        except OSError as error:
            self._cannot_start(f"cannot start a worker: {error.strerror}")
            return None
        self.workers.append(worker)
        worker.on_crashed_thread = lambda: self._deaths.note_crashed_thread(worker)
        worker.channel.send(self._start.credentials)  # They may have changed meanwhile.
        self._knowledge[worker] = _Knowledge(dict.fromkeys(self._plan.names()))
        if self._is_stopping:
            worker.kill()
        return worker

    async def _follow(self, worker: ChildProcess) -> None:
        updating = self._tasks.create_task(self._keep_updated(worker))
        await worker.channel.listen(lambda message: self._hear(worker, message), self._answer)
        ending = await worker.ended()
        updating.cancel()
        was_expected = self._is_stopping or (worker.is_leaving and ending == "exit status 0")
        worker.is_leaving = True
        self.workers.remove(worker)
        del self._knowledge[worker]
        self._ledger.close_account(worker)
        if not was_expected:
            self._report_death(worker, ending)
        self._plan.note_worker_ended(worker.pid)
        for name in self._deaths.names_of(worker.described):
            self.plan_changed(name)  # It holds no build of a model process any more.
        self.notify()

    def _place_changes(self) -> None:
        """Model processes follow them at once."""
        names, self._unplaced_names = self._unplaced_names, {}
        changed = {name: self._plan.builds_of(name) for name in names}
        self._deaths.keep_names(itertools.chain(*changed.values()), self.children())
        self.model_processes.follow(changed)

    async def _keep_models_placed(self) -> None:
        """Also while no worker asks for changes."""
        while True:
            await self.wait_until(lambda: self._unplaced_names)
            self._place_changes()

    async def _keep_updated(self, worker: ChildProcess) -> None:
        knowledge = self._knowledge[worker]
        with contextlib.suppress(Unavailable):  # It has died, which `_follow` deals with.
            while True:
                await self.wait_until(lambda: knowledge.applied_revision < self._wanted_revision)
                self._place_changes()
                revision = self._wanted_revision
                if changes := self._changes_for(worker, knowledge):
                    await worker.channel.ask(changes)
                knowledge.applied_revision = revision
                self.notify()

    def _changes_for(self, worker: ChildProcess, knowledge: _Knowledge) -> control.Changes | None:
        names, knowledge.stale_names = knowledge.stale_names, {}
        draining = self.model_processes.draining.builds()
        entries, builds = {}, list[control.Build]()
        for name in names:
            entry = self._plan.entry(name, worker.pid)
            own = tuple(build for build in draining if build.name == name)
            if own and entry.is_held:
                entry = entry._replace(draining=own)
            if self._start.settings.is_on_demand and (planned := self._plan.builds_of(name)):
                # Every worker makes room for its part, whether or not it holds the model.
                size_bytes = sum(map(self.model_processes.memory_bytes, planned))
                entry = entry._replace(shared_bytes=size_bytes // self._count)
            builds += entry.builds
            before = knowledge.entries.pop(name, control.NO_ENTRY)
            if entry != control.NO_ENTRY:
                knowledge.entries[name] = entry
            if entry != before or name in knowledge.unanswered_names:
                entries[name] = entry
                for serial in _serials(before) - _serials(entry):
                    worker.loaded.pop(serial, None)
        knowledge.unanswered_names.clear()
        descriptions = self.model_processes.news_for(worker, builds)
        was_ready, knowledge.is_ready = knowledge.is_ready, self._plan.is_ready()
        if entries or descriptions or knowledge.is_ready != was_ready:
            return control.Changes(entries, knowledge.is_ready, descriptions)
        return None

    def _hear(self, worker: ChildProcess, message: object) -> None:
        is_first, worker.last_heard_at = worker.last_heard_at is None, time.monotonic()
        if is_first:
            self.model_processes.link()
        match message:
            case control.Heartbeat():
                return
            case control.Accepting():
                worker.is_accepting = self._has_started = True
            case control.Loading(serial):
                worker.loading_serial = serial
                return
            case control.Loaded(serial):
                told = self._knowledge[worker].entries.get(self._deaths.names.get(serial, ""))
                if told and serial in _serials(told):
                    worker.loaded[serial] = message
                self._deaths.note_loaded(worker, serial)
                self._plan.collect_loads([serial])
            case control.NotLoaded():
                worker.loading_serial = None
                self._load_failed(worker, message)
            case control.MustRestart(serial, cause) if not worker.is_leaving:
                (name,) = self._deaths.names_of([serial])
                trouble = "cannot be stopped" if cause == control.STUCK_RUN else f"met a {cause}"
                remedy = "an engine cannot replace" if worker.is_in_this_process else "replacing"
                log.error("a run of model '%s' %s; %s its worker", name, trouble, remedy)
                self._deaths.note_culprit(worker, serial, cause)
                if not worker.is_in_this_process:
                    self._ledger.count_restart(cause, [name])
                    self._replace(worker)
            case control.Hold(name):
                self._plan.hold(name, worker.pid)
            case control.LetGo(name):
                self._plan.let_go(name, worker.pid)
            case control.Linked():
                self._plan.note_linked(message)
            case control.Released(serial):
                worker.described.pop(serial, None)
                self.plan_changed(*self._deaths.names_of([serial]))
            case control.Leaving() if not worker.is_leaving:
                self._replace(worker)
            case control.CannotStart(reason):
                worker.kill(reason)
        self.notify()

    def _load_failed(self, worker: ChildProcess, report: control.NotLoaded) -> None:
        serial, reason = report.serial, report.reason
        if self._plan.has_lost_copy(serial):
            reason = "its copy in the cache has gone"
        elif not report.is_machine_fault:
            self._plan.build_failed(serial, LoadFailed(reason))
            return
        elif self._start.settings.is_on_demand and self._serves(worker, serial):
            log.error("a worker cannot load model '%s': %s", self._deaths.names.get(serial), reason)
            return  # It tries again by itself, and the others serve on.
        is_served = any(each.is_accepting and serial in each.loaded for each in self._staying())
        if is_served and not worker.is_accepting:
            # One worker fewer for a while is better than taking the model from the others.
            log.error(
                "a new worker cannot load model '%s': %s", self._deaths.names.get(serial), reason
            )
            worker.kill(FAILED_LOAD)
        elif not worker.killed_for:
            self._plan.build_failed(serial, MachineFault(reason))

    def _serves(self, worker: ChildProcess, serial: int) -> bool:
        entry = self._knowledge[worker].entries.get(self._deaths.names.get(serial, ""))
        return entry is not None and any(build.serial == serial for build in entry.serving)

    def _replace(self, worker: ChildProcess) -> None:
        worker.is_leaving = True
        self._tasks.create_task(self._retire(worker))

    async def _retire(self, worker: ChildProcess) -> None:
        """Its other callers are served until the replacement is ready, and then drained."""
        await self.wait_until(lambda: self.is_complete() or worker not in self.workers)
        worker.channel.send(control.Drain(is_shutdown=False))
        limit_s = self._start.settings.drain_timeout_s + KILL_MARGIN_S
        asyncio.get_running_loop().call_later(limit_s, worker.kill, "it did not drain")

    def _report_death(self, worker: ChildProcess, ending: str) -> None:
        cause = worker.killed_for or ending
        running = self._deaths.names_of(
            {run.serial for run in worker.runs()} - {worker.loading_serial}
        )
        self._ledger.count_restart(cause, running)
        if self._deaths.judge(worker, cause, "the worker"):
            return
        if worker.is_accepting or self._has_started:
            log.error(
                "worker %d ended (%s); models running: %s", worker.pid, cause, quoted_list(running)
            )
        else:
            self._cannot_start(
                worker.killed_for or f"the worker ended before it was ready ({cause})"
            )

    def _cannot_start(self, reason: str) -> None:
        if not self._has_started:
            raise StartupFailed(reason)
        log.error(reason)


def _serials(entry: control.Entry) -> set[int]:
    return {build.serial for build in entry.builds}
