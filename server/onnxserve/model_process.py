"""A process that runs models for all workers, and speaks no protocol.

The supervisor runs it as `python -m onnxserve.model_process FD`, where FD is the control channel.
"""

import gc
import signal

if __name__ == "__main__":
    gc.disable()  # Imports make no garbage, and looking for it takes a tenth of their time.
    # systemd signals every process at once, and workers that drain still need their models.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

import asyncio
import contextlib
import copy
import threading
import time
from pathlib import Path
from typing import cast

from onnxserve import child
from onnxserve.analysis.batch_layout import BatchingVerdict
from onnxserve.codecs.plain_json.config_values import CONFIG_VALUES
from onnxserve.control import messages as control
from onnxserve.control.channel import Channel
from onnxserve.flow.turns import Turns
from onnxserve.models.loader import Loader
from onnxserve.models.python.loader import PythonLoader
from onnxserve.models.reconciler import Reconciler
from onnxserve.models.registry import Registry
from onnxserve.models.remote_models import description_of
from onnxserve.runtime.memory import RunMemory
from onnxserve.runtime.pool import PoolOpener
from onnxserve.scheduling.job import HostedQueue
from onnxserve.scheduling.run_threads import RunThreads
from onnxserve.scheduling.sequence_scheduler import SequenceScheduler
from onnxserve.scheduling.worker_link import WorkerLink
from onnxserve.tasks.loading import load_task
from onnxserve.telemetry.logs import dropped_log_lines
from onnxserve.telemetry.statistics import WorkerStatistics

# When the machine runs out of memory, the kernel is to take a model process before a worker.
_OOM_SCORE_ADJUSTMENT = "1000"


class ModelProcess:
    def __init__(self, channel: Channel, board: memoryview, start: control.StartModels) -> None:
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._turns = Turns()
        self._memory = RunMemory(start.resources.run_memory_bytes)
        self._registry = Registry(any_name_matches=False, default_name=None)
        self._links: list[WorkerLink] = []
        self._told_verdicts: dict[int, BatchingVerdict] = {}
        threads = RunThreads(board)
        loader = Loader(
            PoolOpener(start.resources.cpu_budget),
            threads,
            self._memory,
            self._turns.at_end,
            CONFIG_VALUES,
            load_task,
            start.default_queue_bytes,
            self._on_gpu_lost,
            threads.note_members,
        )
        self._python = PythonLoader(loader, board, start.stuck_timeout_s, channel.send)
        self._reconciler = Reconciler(
            *(self._registry, loader, self._report, start.stuck_timeout_s),
            load_python=self._python.load,
        )
        self._is_to_end = asyncio.Event()

    async def serve(self) -> None:
        """Returns once the supervisor has gone, or has asked Python code to end."""
        async with asyncio.TaskGroup() as tasks:
            beat = child.beat(self._channel, self._memory, self._each_second)
            background = [*map(tasks.create_task, (beat, self._reconciler.run(), self._accept()))]
            listening = tasks.create_task(self._channel.listen(self._hear, self._answer))
            ending = tasks.create_task(self._end_when_asked())
            await asyncio.wait([listening, ending], return_when=asyncio.FIRST_COMPLETED)
            for task in (*background, listening, ending):
                task.cancel()

    async def _end_when_asked(self) -> None:
        await self._is_to_end.wait()
        for model in list(self._reconciler.loaded.values()):
            await model.close()

    async def _accept(self) -> None:
        await self._reconciler.has_caught_up.wait()
        self._channel.send(control.Accepting())

    def _hear(self, message: object) -> None:
        if isinstance(message, control.Changes):
            self._reconciler.want(message)
        elif isinstance(message, control.NewLink):
            socket_fd, memory_fd = self._channel.take_files()
            self._links.append(WorkerLink(memory_fd, self._turns.at_end, self._find_scheduler))
            self._links[-1].connect(socket_fd)
            for model in self._reconciler.loaded.values() if message.follows_crash else ():
                if isinstance(model.scheduler, SequenceScheduler):
                    model.scheduler.sequences.note_crash()
            self._python.others.add_link(message.worker_pid, self._links[-1])
        elif isinstance(message, control.Drain):
            self._is_to_end.set()

    async def _answer(self, _: object) -> WorkerStatistics:
        return WorkerStatistics(
            self._registry.take_changed_statistics(),
            queue_depths=self._registry.queue_depths(),
            cpu_s=time.process_time(),
            dropped_log_lines=dropped_log_lines(),
        )

    def _find_scheduler(self, serial: int) -> HostedQueue | None:
        model = self._reconciler.loaded.get(serial)
        return cast(HostedQueue, model.scheduler) if model else None

    def _report(self, message: object) -> None:
        if isinstance(message, control.Loaded):
            self._note_told(message.serial)
        self._channel.send(message)

    def _on_gpu_lost(self, serial: int) -> None:
        """The lane stays as it is until the process is killed. Its requests then fare as in a
        crash: what ran alone fails, and what was merged or waiting goes to the next process.
        """
        lost = control.MustRestart(serial, control.GPU_LOST)
        self._loop.call_soon_threadsafe(self._channel.send, lost)
        threading.Event().wait()

    def _note_told(self, serial: int) -> None:
        self._told_verdicts[serial] = copy.copy(self._reconciler.loaded[serial].info.batching)

    def _each_second(self) -> None:
        self._links = [link for link in self._links if not link.is_lost.is_set()]
        self._python.forget_lost_links()
        for link in self._links:
            link.tensors.give_back()
        for serial in self._reconciler.draining_serials():
            scheduler = self._find_scheduler(serial)
            if not isinstance(scheduler, SequenceScheduler) or scheduler.sequences.drain():
                self._channel.send(control.Drained(serial))
        for serial, verdict in list(self._told_verdicts.items()):
            if (model := self._reconciler.loaded.get(serial)) is None:
                del self._told_verdicts[serial]
            elif verdict != model.info.batching:
                self._note_told(serial)
                self._channel.send(control.Described(serial, description_of(model)))


async def _live(channel: Channel, board: memoryview, start: control.StartModels) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(_OOM_SCORE_ADJUSTMENT)
    process = ModelProcess(channel, board, start)
    child.tune_interpreter()
    await process.serve()


if __name__ == "__main__":
    child.run(_live)
