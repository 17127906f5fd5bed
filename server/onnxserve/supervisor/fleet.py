"""Keeps the wanted number of workers alive, and all of them on the newest snapshot."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

from onnxserve.control import messages as control
from onnxserve.core.errors import LoadFailed, MachineFault, StartupFailed, Unavailable, quoted_list
from onnxserve.supervisor.ledger import Ledger
from onnxserve.supervisor.worker_process import WorkerProcess

log = logging.getLogger(__name__)

# A worker that lived this long is replaced at once; after shorter lives the delay doubles.
_STEADY_LIFE_S = 10.0
_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 1.0
_MAX_START_BACKOFF_S = 30.0
# A snapshot lists every model, so with many of them it is sent less often.
_SNAPSHOT_PAUSE_PER_MODEL_S = 1e-4
# A worker that is stuck cannot enforce its own limit on draining.
KILL_MARGIN_S = 2.0
_FAILED_LOAD = "failed load"
# These ends of a worker are never the doing of the model that it was loading.
_BLAMELESS_CAUSES = ("SIGTERM", "SIGINT", "SIGQUIT", _FAILED_LOAD)


class Plan(Protocol):
    """What the fleet is to serve."""

    def snapshot(self) -> control.Wanted: ...
    def build_failed(self, serial: int, failure: LoadFailed) -> None: ...
    def has_lost_copy(self, serial: int) -> bool: ...
    def collect_loads(self, serials: Iterable[int]) -> None: ...
    async def restore_copies(self) -> None: ...


class Fleet:
    def __init__(self, start: control.Start, ledger: Ledger) -> None:
        self.workers: list[WorkerProcess] = []
        self._start = start
        self._ledger = ledger
        self._progress = asyncio.Event()
        self._is_stopping = False
        self._has_started = False
        self._wanted_revision = 0
        self._applied_revisions: dict[WorkerProcess, int] = {}
        self._names: dict[int, str] = {}  # By serial, for the builds that a worker may be running.
        self._suspects: set[int] = set()
        self._tasks = asyncio.TaskGroup()

    async def run(
        self, count: int, plan: Plan, answer: Callable[[object], Awaitable[object]]
    ) -> None:
        """Returns once `stop` has ended every worker. Raises StartupFailed, in a group."""
        self._plan, self._answer, self._count = plan, answer, count
        try:
            async with self._tasks:
                for _ in range(count):
                    self._tasks.create_task(self._keep_one_worker())
        finally:
            self.kill_all()
            await asyncio.gather(*(worker.ended() for worker in self.workers))

    def plan_changed(self) -> None:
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
                self._applied_revisions[w] >= revision for w in self._staying() if w.is_accepting
            )
        )

    def loaded_everywhere(self, serial: int) -> control.Loaded | None:
        reports = [worker.loaded.get(serial) for worker in self._staying()]
        return reports[0] if reports and all(reports) else None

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

    def _staying(self) -> list[WorkerProcess]:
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

    async def _wait_for_departure(self, worker: WorkerProcess) -> None:
        await self.wait_until(lambda: worker.is_leaving)
        self._plan.collect_loads(self._names)  # It may have been the only one still loading.

    async def _spawn(self, is_replacement: bool) -> WorkerProcess | None:
        start = dataclasses.replace(self._start, is_replacement=is_replacement)
        try:
            worker = await WorkerProcess.spawn(start)
        except OSError as error:
            self._cannot_start(f"cannot start a worker: {error.strerror}")
            return None
        self.workers.append(worker)
        worker.channel.send(self._start.credentials)  # They may have changed meanwhile.
        self._applied_revisions[worker] = 0
        if self._is_stopping:
            worker.kill()
        return worker

    async def _follow(self, worker: WorkerProcess) -> None:
        updating = self._tasks.create_task(self._keep_updated(worker))
        await worker.channel.listen(lambda message: self._hear(worker, message), self._answer)
        ending = await worker.ended()
        updating.cancel()
        was_expected = self._is_stopping or (worker.is_leaving and ending == "exit status 0")
        worker.is_leaving = True
        self.workers.remove(worker)
        del self._applied_revisions[worker]
        self._ledger.close_account(worker)
        if not was_expected:
            self._report_death(worker, ending)
        self.notify()

    async def _keep_updated(self, worker: WorkerProcess) -> None:
        with contextlib.suppress(Unavailable):  # It has died, which `_follow` deals with.
            while True:
                await self.wait_until(
                    lambda: self._applied_revisions[worker] < self._wanted_revision
                )
                revision, wanted = self._wanted_revision, self._plan.snapshot()
                names = {build.serial: build.name for build in (*wanted.serving, *wanted.staged)}
                running = {serial for each in self.workers for serial in each.running_serials()}
                self._names = {
                    each: self._names[each] for each in running & self._names.keys()
                } | names
                worker.loaded = {each: worker.loaded[each] for each in names.keys() & worker.loaded}
                await worker.channel.ask(wanted)
                self._applied_revisions[worker] = revision
                self.notify()
                await asyncio.sleep(len(wanted.statuses) * _SNAPSHOT_PAUSE_PER_MODEL_S)

    def _hear(self, worker: WorkerProcess, message: object) -> None:
        worker.last_heard_at = time.monotonic()
        match message:
            case control.Heartbeat():
                return
            case control.Accepting():
                worker.is_accepting = self._has_started = True
            case control.Loading(serial):
                worker.loading_serial = serial
                return
            case control.Loaded(serial):
                worker.loading_serial, worker.loaded[serial] = None, message
                self._suspects.discard(serial)
                self._plan.collect_loads([serial])
            case control.NotLoaded():
                worker.loading_serial = None
                self._load_failed(worker, message)
            case control.RunIsStuck(name) if not worker.is_leaving:
                log.error("a run of model '%s' cannot be stopped; replacing its worker", name)
                self._ledger.count_restart("stuck run", [name])
                self._replace(worker)
            case control.Leaving() if not worker.is_leaving:
                self._replace(worker)
            case control.CannotStart(reason):
                worker.kill(reason)
        self.notify()

    def _load_failed(self, worker: WorkerProcess, report: control.NotLoaded) -> None:
        serial, reason = report.serial, report.reason
        if self._plan.has_lost_copy(serial):
            reason = "its copy in the cache has gone"
        elif not report.is_machine_fault:
            self._plan.build_failed(serial, LoadFailed(reason))
            return
        is_served = any(each.is_accepting and serial in each.loaded for each in self._staying())
        if is_served and not worker.is_accepting:
            # One worker fewer for a while is better than taking the model from the others.
            log.error("a new worker cannot load model '%s': %s", self._names.get(serial), reason)
            worker.kill(_FAILED_LOAD)
        elif not worker.killed_for:
            self._plan.build_failed(serial, MachineFault(reason))

    def _replace(self, worker: WorkerProcess) -> None:
        worker.is_leaving = True
        self._tasks.create_task(self._retire(worker))

    async def _retire(self, worker: WorkerProcess) -> None:
        """Its other callers are served until the replacement is ready, and then drained."""
        await self.wait_until(lambda: self.is_complete() or worker not in self.workers)
        worker.channel.send(control.Drain(is_shutdown=False))
        limit_s = self._start.settings.drain_timeout_s + KILL_MARGIN_S
        asyncio.get_running_loop().call_later(limit_s, worker.kill, "it did not drain")

    def _report_death(self, worker: WorkerProcess, ending: str) -> None:
        cause = worker.killed_for or ending
        serials, loading = worker.running_serials(), worker.loading_serial
        running = sorted({self._names.get(serial, "?") for serial in serials - {loading}})
        self._ledger.count_restart(cause, running)
        if loading is not None and cause not in _BLAMELESS_CAUSES:
            # A run beside the load, or a kill from outside, may be the real cause: try once more.
            is_doubtful = bool(running) or cause == "SIGKILL"
            if not is_doubtful or loading in self._suspects:
                stage = "its warm-up" if loading in serials else "loading it"
                self._plan.build_failed(loading, LoadFailed(f"{stage} ended the worker ({cause})"))
                return
            self._suspects.add(loading)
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
