"""Keeps alive the model processes that builds are placed in, each linked to every worker."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from onnxserve.config.gpus import on_one_gpu
from onnxserve.config.pipelines import PYTHON
from onnxserve.config.settings import Settings
from onnxserve.control import messages as control
from onnxserve.control.scratch import memory_file
from onnxserve.core.errors import LoadFailed, MachineFault, quoted_list
from onnxserve.supervisor import blame
from onnxserve.supervisor.child_process import ChildProcess
from onnxserve.supervisor.deaths import Deaths, Plan
from onnxserve.supervisor.draining import Draining
from onnxserve.supervisor.ledger import Ledger
from onnxserve.supervisor.shadow_processes import lower_priority

log = logging.getLogger(__name__)

_MODULE = "onnxserve.model_process"
# One fatal request ends two processes: in a merged run, and then alone.
_FREE_RESTARTS = 2
_STEADY_LIFE_S = 10.0
_FIRST_BACKOFF_S = 0.5
# However long its crashes go on, a model spends at most about a fifth of its time starting.
_MAX_BACKOFF_TO_START_TIME = 4
_MIN_LONGEST_BACKOFF_S = 5.0
_LINK_RETRY_S = 0.1
_PROCESS_BYTES = 50 * 2**20
# For Triton's `finalize`.
_FINALIZE_LIMIT_S = 2.0


@dataclasses.dataclass(slots=True)
class _Host:
    """The place of one model process, which outlasts its restarts."""

    name: str
    planned: dict[int, control.Build] = dataclasses.field(default_factory=dict)  # By serial.
    # Those, and what workers still answer requests with. A restart brings back only the planned.
    kept: dict[int, control.Build] = dataclasses.field(default_factory=dict)
    descriptions: dict[int, bytes] = dataclasses.field(default_factory=dict)
    load_times_s: dict[int, float] = dataclasses.field(default_factory=dict)
    memory_bytes: dict[int, int] = dataclasses.field(default_factory=dict)
    process: ChildProcess | None = None
    runs_code: bool = False
    told: dict[str, control.Entry] = dataclasses.field(default_factory=dict)
    is_recovering: bool = False  # From an end that was not asked for, until the next has its links.
    link_fault: str | None = None  # It has been logged.

    def model_names(self) -> list[str]:
        return sorted({build.name for build in self.kept.values()})


class ModelProcesses:
    def __init__(
        self,
        settings: Settings,
        start: control.StartModels,
        ledger: Ledger,
        workers: Sequence[ChildProcess],
        on_described: Callable[[str], None],
    ) -> None:
        """`workers` is the fleet's own list, which changes. `on_described` takes a model's name."""
        self._settings = settings
        self._start = start
        self._ledger = ledger
        self._on_described = on_described
        self.draining = Draining(ledger, on_described)
        self._hosts: dict[str, _Host] = {}
        self._planned: dict[str, list[control.Build]] = {}  # By model.
        self._kept_names: set[str] = set()  # Of the models that any host keeps.
        self._workers = workers
        self._keeping: set[asyncio.Task[None]] = set()
        self._starting = asyncio.Semaphore(start.resources.cpu_budget)
        self._link_retry: asyncio.TimerHandle | None = None

    def begin(self, plan: Plan, deaths: Deaths) -> None:
        self._plan, self._deaths = plan, deaths

    def processes(self) -> list[ChildProcess]:
        return [host.process for host in self._hosts.values() if host.process]

    def processes_of(self, model: str) -> list[ChildProcess]:
        hosts = (host for host in self._hosts.values() if model in host.model_names())
        return [host.process for host in hosts if host.process]

    def news_for(
        self, worker: ChildProcess, builds: Iterable[control.Build]
    ) -> dict[int, tuple[bytes, ...]]:
        """The descriptions that it lacks, of builds that all their processes have loaded."""
        news = {}
        for build in builds:
            hosts = filter(None, map(self._hosts.get, build.placement.processes))
            found = tuple(filter(None, (host.descriptions.get(build.serial) for host in hosts)))
            if found and len(found) == len(build.placement.processes):
                news[build.serial] = found
        news = {serial: own for serial, own in news.items() if own != worker.described.get(serial)}
        worker.described |= news
        return news

    def load_time_s(self, serial: int) -> float:
        return max((host.load_times_s.get(serial, 0) for host in self._hosts.values()), default=0)

    def memory_bytes(self, build: control.Build) -> int:
        """In all its processes. Until one has loaded it, a guess."""
        hosts = map(self._hosts.get, build.placement.processes)
        guess = build.size_bytes + _PROCESS_BYTES
        return sum(host.memory_bytes.get(build.serial, guess) if host else guess for host in hosts)

    def follow(self, changed: Mapping[str, Iterable[control.Build]]) -> None:
        """Takes all the builds, wherever they run, of each model that has changed."""
        is_affected = not self._kept_names.isdisjoint(changed)
        for name, builds in changed.items():
            self._planned.pop(name, None)
            if own := [build for build in builds if build.placement.processes]:
                self._planned[name], is_affected = own, True
        if is_affected:
            self._place([build for own in self._planned.values() for build in own])

    def _place(self, planned: Sequence[control.Build]) -> None:
        serials = {build.serial for build in planned}
        for host in self._hosts.values():
            if host.process and host.process.is_accepting:
                left = (host.planned.keys() - serials) & host.descriptions.keys()
                self.draining.add(map(host.planned.__getitem__, left), host.process)
            host.planned = {}
        held_serials = {serial for worker in self._workers for serial in worker.described}
        held_serials.update(build.serial for build in self.draining.builds())
        for build in planned:
            for name in build.placement.processes:
                if name not in self._hosts:
                    self._hosts[name] = _Host(name, runs_code=build.config.kind == PYTHON)
                    self._keeping.add(task := asyncio.create_task(self._keep(self._hosts[name])))
                    task.add_done_callback(self._keeping.discard)
                self._hosts[name].planned[build.serial] = build
                if build.description:
                    self._hosts[name].descriptions.setdefault(build.serial, build.description)
        for host in self._hosts.values():
            held = host.kept.keys() & held_serials
            host.kept = {serial: host.kept[serial] for serial in held} | host.planned
            for by_serial in (host.descriptions, host.load_times_s, host.memory_bytes):
                for serial in by_serial.keys() - host.kept.keys():
                    del by_serial[serial]
            self._tell(host)
        self._kept_names = {name for host in self._hosts.values() for name in host.model_names()}
        self.link()

    def link(self) -> None:
        """Gives each pair of a worker and a model process that has none a link."""
        living = {worker.pid: worker for worker in self._workers if worker.last_heard_at}
        for host in self._hosts.values():
            if (process := host.process) and process.is_accepting:
                for pid in process.shared_memory_fds.keys() - living.keys():
                    os.close(process.shared_memory_fds.pop(pid))
                new, host.is_recovering = control.NewLink(host.name, host.is_recovering), False
                for pid in living.keys() - process.shared_memory_fds.keys():
                    try:
                        self._link(dataclasses.replace(new, worker_pid=pid), process, living[pid])
                        host.link_fault = None
                    except (ConnectionError, BlockingIOError):  # One has died, or reads slowly.
                        self._link_later()
                    except OSError as error:
                        if host.link_fault != error.strerror:
                            log.error(
                                "cannot share memory with model %s, so its requests wait: %s",
                                *(quoted_list(host.model_names()), error.strerror),
                            )
                        host.link_fault = error.strerror
                        self._link_later()

    async def stop(self) -> None:
        processes = self.processes()
        for task in self._keeping:
            task.cancel()
        for host in self._hosts.values():
            _end(host)
        await asyncio.gather(*(process.end_descendants() for process in processes))
        await asyncio.gather(*(process.ended() for process in processes))
        for process in processes:
            process.channel.close()
            while process.shared_memory_fds:
                os.close(process.shared_memory_fds.popitem()[1])

    def _link(self, new: control.NewLink, process: ChildProcess, worker: ChildProcess) -> None:
        one, other = socket.socketpair()
        with one, other, memory_file() as memory:
            memory.truncate(2 * self._start.shared_tensor_bytes)
            process.channel.send_files(new, [one.fileno(), memory.fileno()])
            kept_fd = os.dup(memory.fileno())
            try:
                worker.channel.send_files(new, [other.fileno(), kept_fd])
            except OSError:
                os.close(kept_fd)
                raise
            process.shared_memory_fds[worker.pid] = kept_fd

    def _link_later(self) -> None:
        if self._link_retry:
            self._link_retry.cancel()
        self._link_retry = asyncio.get_running_loop().call_later(_LINK_RETRY_S, self.link)

    def _tell(self, host: _Host) -> None:
        if (process := host.process) is None:
            return
        if not host.kept:
            _end(host)
            return
        draining = {build.serial for build in self.draining.builds()}
        entries: dict[str, control.Entry] = {}
        for serial, build in sorted(host.kept.items()):
            own, entry = (_as_placed(build, host.name),), entries.get(build.name, control.NO_ENTRY)
            # It takes traffic once it has what workers know of already.
            if serial in host.descriptions:
                entry = entry._replace(serving=entry.serving + own)
            else:
                entry = entry._replace(staged=entry.staged + own)
            entries[build.name] = entry._replace(
                draining=entry.draining + own * (serial in draining)
            )
        news = dict.fromkeys(host.told.keys() - entries.keys(), control.NO_ENTRY)
        news |= {name: entry for name, entry in entries.items() if entry != host.told.get(name)}
        if news:
            host.told = entries
            process.channel.send(control.Changes(news, is_ready=True))

    async def _keep(self, host: _Host) -> None:
        deaths, backoff_s = 0, 0.0
        while host.planned:
            began = time.monotonic()
            ready_at = await self._live(host, is_first=not deaths)
            now = time.monotonic()
            if ready_at and now - ready_at > _STEADY_LIFE_S:
                deaths, backoff_s = 0, 0.0
            deaths += 1
            if host.planned and (deaths > _FREE_RESTARTS or not ready_at):
                start_s = (ready_at or now) - began
                longest_s = max(_MAX_BACKOFF_TO_START_TIME * start_s, _MIN_LONGEST_BACKOFF_S)
                backoff_s = min(max(2 * backoff_s, _FIRST_BACKOFF_S), longest_s)
                await asyncio.sleep(backoff_s)
            if host.planned:
                await self._plan.restore_copies()
        del self._hosts[host.name]

    async def _live(self, host: _Host, is_first: bool) -> float | None:
        """One process, from its start to its end. Returns when it began to take traffic."""
        ready_at = None
        turn = contextlib.AsyncExitStack()
        is_imported = asyncio.Event()

        def hear(message: object) -> None:
            nonlocal ready_at
            is_imported.set()
            if isinstance(message, control.Accepting):
                ready_at = time.monotonic()
            self._hear(host, process, message)

        async def listen() -> None:
            await process.channel.listen(hear, _no_answer)
            is_imported.set()

        async with turn:
            if is_first:  # Hundreds that import at once would starve the workers.
                await turn.enter_async_context(self._starting)
            try:
                process = await ChildProcess.spawn(_MODULE, self._settings, self._start)
            except OSError as error:
                self._cannot_start(host, error.strerror or "")
                return None
            host.process, host.told, host.kept = process, {}, dict(host.planned)
            self._tell(host)
            listening = asyncio.create_task(listen())
            ending = asyncio.create_task(process.end_descendants())
            await is_imported.wait()
        await ending
        await listening
        self._bury(host, process, await process.ended())
        return ready_at

    def _hear(self, host: _Host, process: ChildProcess, message: object) -> None:
        process.last_heard_at = time.monotonic()
        match message:
            case control.Accepting():
                process.is_accepting = True
                self.link()
            case control.Loading(serial):
                process.loading_serial = serial
                process.is_shadow = any(
                    it.placement.cause == control.SHADOW for it in host.kept.values()
                )
            case control.Drained(serial):
                self.draining.note_drained(serial, process)
            case control.Described():
                self._describe(host, message.serial, message.description)
            case control.Loaded(serial):
                self._deaths.note_loaded(process, serial)
                host.load_times_s[serial] = message.load_s
                # A process of its own can be measured, which also shows what code has taken.
                host.memory_bytes[serial] = max(
                    message.memory_bytes, process.loaded_memory_bytes * (len(host.kept) == 1)
                )
                if process.is_shadow:
                    lower_priority(process.pid)
                self._describe(host, serial, message.description)
            case control.NotLoaded(serial, reason):
                process.loading_serial = None
                is_machine_fault = message.is_machine_fault or self._plan.has_lost_copy(serial)
                failure = MachineFault if is_machine_fault else LoadFailed
                self._plan.build_failed(serial, failure(reason))
            case control.MustRestart(serial, cause) if not process.killed_for:
                # All the runs on a GPU fail together, so the first to notice may be innocent.
                if cause != control.GPU_LOST:
                    self._deaths.note_culprit(process, serial, cause)
                process.kill(cause)

    def _describe(self, host: _Host, serial: int, description: bytes) -> None:
        host.descriptions[serial] = description
        self._tell(host)
        if build := host.kept.get(serial):
            self._on_described(build.name)

    def _bury(self, host: _Host, process: ChildProcess, ending: str) -> None:
        cause, runs = process.killed_for or ending, process.runs()
        suspected = blame.suspected_runs(runs, cause, process.crashed_thread, process.loop_thread())
        ended = control.ProcessEnded(host.name, cause, frozenset(run.member for run in suspected))
        for worker in self._workers:
            if worker.pid in process.shared_memory_fds:
                worker.channel.send(ended)
        for fd in process.shared_memory_fds.values():
            os.close(fd)
        process.shared_memory_fds.clear()
        host.process = None
        self.draining.note_end(process)
        self._ledger.close_account(process)
        if process.is_leaving:
            return
        host.is_recovering = True
        names = host.model_names()
        self._ledger.count_model_process_restart(cause, names)
        if self._deaths.judge(process, cause, "its process"):
            return
        log.error("the process of model %s ended (%s)", quoted_list(names), cause)
        if process.last_heard_at is None:
            self._cannot_start(host, cause)

    def _cannot_start(self, host: _Host, cause: str) -> None:
        """A model that has served keeps its place, and waits for the next try."""
        for serial in host.planned.keys() - host.descriptions.keys():
            self._plan.build_failed(serial, MachineFault(f"its process cannot start: {cause}"))


def _end(host: _Host) -> None:
    if (process := host.process) and not process.is_leaving:
        process.is_leaving = True
        if host.runs_code and process.is_accepting:
            process.ask_to_end(_FINALIZE_LIMIT_S)
        else:
            process.kill()


def _as_placed(build: control.Build, process_name: str) -> control.Build:
    """As that process is to load it: by itself, and on its own GPU."""
    config, placed = build.config, build.placement.processes
    if (gpu := placed[process_name]) is not None:
        config = on_one_gpu(config, [each for each in placed.values() if each is not None], gpu)
    return dataclasses.replace(build, config=config, placement=control.Placement())


async def _no_answer(_: object) -> None:
    """A model process asks nothing."""
