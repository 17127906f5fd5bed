"""One loaded version, lent to requests and closed after the last of them."""

import asyncio

from onnxserve.core.model_info import ModelInfo
from onnxserve.core.statistics import ModelStatistics
from onnxserve.runtime.pool import Pool
from onnxserve.scheduling.scheduler import Scheduler


class Model:
    """For the event loop only."""

    def __init__(self, info: ModelInfo, pool: Pool, scheduler: Scheduler) -> None:
        self.info = info
        self.scheduler = scheduler
        self.statistics = ModelStatistics()
        self.example_body: str | None = None  # A request that warm-up saw work.
        self._pool = pool
        self._lease_count = 0
        self._last_lease_ended: asyncio.Event | None = None

    def begin_lease(self) -> None:
        self._lease_count += 1

    def end_lease(self) -> None:
        self._lease_count -= 1
        if self._last_lease_ended is not None and not self._lease_count:
            self._last_lease_ended.set()

    async def close(self) -> None:
        """Call once no new request can find this model."""
        if self._lease_count:
            self._last_lease_ended = asyncio.Event()
            await self._last_lease_ended.wait()
        await self.scheduler.wait_until_idle()
        await asyncio.to_thread(self._pool.close)
