"""The whole server's statistics: each process's last report, and what departed ones left."""

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from onnxserve.control import messages as control
from onnxserve.control.messages import State
from onnxserve.core.errors import Unavailable
from onnxserve.supervisor.child_process import ChildProcess
from onnxserve.supervisor.credentials import CredentialFiles
from onnxserve.supervisor.model_record import ModelRecord
from onnxserve.telemetry.logs import dropped_log_lines
from onnxserve.telemetry.process_memory import resident_memory_bytes
from onnxserve.telemetry.statistics import (
    DemandStatistics,
    ServerStatistics,
    Version,
    WorkerStatistics,
)

# A worker that is this slow to report is counted by its previous report.
_REPORT_TIMEOUT_S = 2.0


class Ledger:
    """Every figure is served from here, so none goes backwards when a worker dies."""

    def __init__(self, credentials: CredentialFiles) -> None:
        self._credentials = credentials
        self._reports: dict[ChildProcess, WorkerStatistics] = {}
        self._departed = WorkerStatistics()
        self._restarts: Counter[str] = Counter()
        self._model_process_restarts: Counter[tuple[str, str]] = Counter()
        self._interrupted: Counter[tuple[str, str]] = Counter()

    async def refresh(self, workers: Iterable[ChildProcess]) -> bool:
        """Whether all of them have reported in time."""
        asking = [asyncio.create_task(self._ask(each)) for each in workers if each.is_accepting]
        if not asking:
            return True
        # A late report must still be taken, since a worker sends each change only once.
        _, late = await asyncio.wait(asking, timeout=_REPORT_TIMEOUT_S)
        return not late

    def totals(
        self,
        workers: Sequence[ChildProcess],
        model_processes: Sequence[ChildProcess],
        records: Collection[ModelRecord],
        removed: Iterable[str],
        unusable_source_count: int,
        demand: DemandStatistics | None,
        also_of: str,
    ) -> ServerStatistics:
        """With `demand`, models that are not loaded are left out, unless they have failed."""
        statuses = [status for record in records for status in record.statuses()]
        if demand:
            statuses = [each for each in statuses if each.state in (State.READY, State.FAILED)]
        names = {also_of, *(each.name for each in records if each.serving)} if demand else None
        totals = WorkerStatistics(cpu_s=time.process_time(), dropped_log_lines=dropped_log_lines())
        children = (*workers, *model_processes)
        for report in (self._departed, *self._reports.values()):
            totals.include(report, names)
        return ServerStatistics(
            totals,
            dict(self._restarts),
            dict(self._interrupted),
            statuses,
            {
                (record.name, version): served.announcement.load_s
                for record in records
                for version, served in record.serving.items()
            },
            sum(each.is_accepting and not each.is_leaving for each in workers),
            sum(map(resident_memory_bytes, {os.getpid(), *(each.pid for each in children)})),
            {
                (record.name, version): record.update_state(version)
                for record in records
                for version in record.serving
            },
            list(removed),
            unusable_source_count,
            self._credentials.unusable(),
            {
                (record.name, version): served.build.placement
                for record in records
                for version, served in record.serving.items()
            },
            sum(each.is_accepting for each in model_processes),
            dict(self._model_process_restarts),
            sum(each.shared_memory_bytes() for each in model_processes),
            demand,
        )

    def has_sequences(self, versions: Collection[Version]) -> bool:
        """Open ones, as last reported."""
        found = (report.models.get(each) for report in self._reports.values() for each in versions)
        return any(each and each.sequences.open_count for each in found)

    def close_account(self, worker: ChildProcess) -> None:
        self._departed.include(self._reports.pop(worker, WorkerStatistics()))
        self._departed.queue_depths.clear()
        self._departed.model_memory_bytes = 0
        for statistics in self._departed.models.values():
            statistics.sequences.lose_all()

    def count_restart(self, cause: str, running_models: Iterable[str]) -> None:
        self._restarts[cause] += 1
        self._interrupted.update((cause, name) for name in running_models)

    def count_model_process_restart(self, cause: str, models: Iterable[str]) -> None:
        self._model_process_restarts.update((cause, name) for name in models)

    async def _ask(self, worker: ChildProcess) -> None:
        with contextlib.suppress(Unavailable):
            report: WorkerStatistics = await worker.channel.ask(control.ChangedStatistics())
            if worker.is_in_this_process:  # `totals` counts these.
                report.cpu_s = report.dropped_log_lines = 0
            if earlier := self._reports.get(worker):
                report.models = earlier.models | report.models
            for version in report.evicted:
                report.models.pop(version, None)
            self._departed.include(WorkerStatistics(report.evicted))
            self._reports[worker], report.evicted = report, {}
