"""The whole server's statistics: each worker's last report, and what departed workers left."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterable

from onnxserve.core import control
from onnxserve.core.errors import Unavailable
from onnxserve.core.statistics import ServerStatistics, StatisticsByVersion, add_statistics
from onnxserve.supervisor.worker_process import WorkerProcess

# A worker that is this slow to report is counted by its previous report.
_REPORT_TIMEOUT_S = 2.0


class Ledger:
    """Every figure is served from here, so none goes backwards when a worker dies."""

    def __init__(self) -> None:
        self._reports: dict[WorkerProcess, StatisticsByVersion] = {}
        self._departed: StatisticsByVersion = {}
        self._restarts: Counter[str] = Counter()
        self._interrupted: Counter[tuple[str, str]] = Counter()

    async def refresh(self, workers: Iterable[WorkerProcess]) -> None:
        # A late report must still be taken, since a worker sends each change only once.
        if asking := [
            asyncio.create_task(self._ask(each)) for each in workers if each.is_accepting
        ]:
            await asyncio.wait(asking, timeout=_REPORT_TIMEOUT_S)

    def totals(self) -> ServerStatistics:
        models: StatisticsByVersion = {}
        for report in (self._departed, *self._reports.values()):
            add_statistics(models, report)
        return ServerStatistics(models, dict(self._restarts), dict(self._interrupted))

    def close_account(self, worker: WorkerProcess) -> None:
        add_statistics(self._departed, self._reports.pop(worker, {}))

    def count_restart(self, cause: str, running_models: Iterable[str]) -> None:
        self._restarts[cause] += 1
        self._interrupted.update((cause, name) for name in running_models)

    async def _ask(self, worker: WorkerProcess) -> None:
        with contextlib.suppress(Unavailable):
            changed = await worker.channel.ask(control.ChangedStatistics())
            self._reports.setdefault(worker, {}).update(changed)
