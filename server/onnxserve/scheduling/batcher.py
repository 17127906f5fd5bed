"""Decides whether one model's requests are merged. For the event loop only.

`safe` merges once the graph shows that rows stay apart, and a probe agrees. `auto` starts in the
same way, whatever the probe's timings say, and stops while real runs show no gain.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import cast

import numpy as np

from onnxserve.analysis.batch_layout import BatchingVerdict, BatchLayout
from onnxserve.analysis.made_up_inputs import Shapes
from onnxserve.config.model_config import BatchingConfig
from onnxserve.core.errors import ServeError
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array, total_bytes
from onnxserve.scheduling import probe
from onnxserve.scheduling.gains import Gains
from onnxserve.scheduling.grouping import Cost, Merging
from onnxserve.scheduling.job import Job, RunResult
from onnxserve.scheduling.merging import Merger
from onnxserve.scheduling.probe import Request
from onnxserve.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)

_SAFE = "rows are independent"
_NO_GAIN = f"{_SAFE}, but merged runs have proved no faster"
_PROBE_TIMEOUT_S = 10.0
_MAX_SAMPLE_BYTES = 4 * 2**20
_MAX_SAMPLES = 8
_REQUESTS_BEFORE_LATE_PROBE = 64


class Batcher:
    def __init__(
        self,
        name: str,
        config: BatchingConfig,
        layout: BatchLayout,
        graph: Signature,
        scheduler: Scheduler,
    ) -> None:
        self.verdict = BatchingVerdict(config.mode)
        # Awaited once merging has proved safe, with a request that the model answers.
        self.on_safe: Callable[[Merger, Request], Awaitable[None]] | None = None
        self._name = name
        self._config = config
        self._graph = graph
        self._scheduler = scheduler
        self._merger = Merger(layout)
        self.verdict.padding_reason = layout.padding.obstacle if layout.padding else ""
        self._samples: dict[Hashable, Request] = {}
        self._probing: asyncio.Task[None] | None = None
        scheduler.on_mismatch = self._turn_off
        if config.mode == "off":
            self.verdict.reason = "the config says so"
        elif config.mode == "on" and layout.row_inputs:
            self._activate(None, "the config says so")
            self._want_samples(not layout.obstacle)
        elif layout.obstacle:
            self.verdict.reason = layout.obstacle
        else:
            self.verdict.reason = "it waits for two different requests to probe with"
            self._want_samples(True)

    async def probe_with_synthetic_rows(self, working_shapes: Shapes | None) -> None:
        """At usual sizes, whose timings say more; failing that, at those that warm-up found."""
        for shapes in ({}, working_shapes) if working_shapes else ({},):
            is_undecided = self._scheduler.on_answered is not None
            if is_undecided and (
                requests := probe.synthetic_requests(self._graph, self._merger, shapes)
            ):
                await self.decide(requests)

    def probe_once_busy(self, working_shapes: Shapes | None) -> None:
        """For a model that may be evicted after one request. A probe costs more than its load."""
        if self._scheduler.on_answered is None:
            return
        requests_left = _REQUESTS_BEFORE_LATE_PROBE

        def count(jobs: Sequence[Job], *_: int) -> None:
            nonlocal requests_left
            requests_left -= sum(job.count for job in jobs)
            if requests_left <= 0:
                self._scheduler.on_run = None
                self._probing = asyncio.create_task(probe_now())

        async def probe_now() -> None:
            self._want_samples(True)
            await self.probe_with_synthetic_rows(working_shapes)

        self._want_samples(False)
        self._scheduler.on_run = count
        if not self.verdict.active:
            self.verdict.reason = f"it is probed after {requests_left} requests"

    async def wait_until_idle(self) -> None:
        if self._probing:
            await asyncio.wait([self._probing])

    def _want_samples(self, are_wanted: bool) -> None:
        self._scheduler.on_answered = self._take_sample if are_wanted else None

    def _take_sample(self, job: Job) -> None:
        """Probes once the model has answered two different requests that could merge."""
        if self._probing and not self._probing.done():
            return
        request = job.inputs
        extent = self._merger.extent(request, ())
        if extent is None or total_bytes(request) > _MAX_SAMPLE_BYTES:
            return
        earlier = self._samples.setdefault((extent.key, extent.rows), request)
        pairs = (
            cast(tuple[Array, Array], (earlier[name], request[name]))
            for name in self._merger.layout.row_inputs
        )
        if not all(np.array_equal(*pair) for pair in pairs):
            self._want_samples(False)
            self._probing = asyncio.create_task(self.decide([earlier, request]))
        elif len(self._samples) > _MAX_SAMPLES:
            del self._samples[next(iter(self._samples))]

    async def decide(self, requests: Sequence[Request]) -> None:
        """Leaves the question open if the model rejects the requests, or is too busy for them."""
        try:
            finding = await probe.probe(self._run, self._merger, requests)
            if not finding.difference:
                await self._try_padding(requests)
                if self.on_safe:
                    await self.on_safe(self._merger, requests[0])
        except ServeError as error:
            log.debug("model '%s' was not probed: %s", self._name, error)
            self._want_samples(True)
            return
        self._want_samples(False)
        self._samples = {}
        self.verdict.safe = not finding.difference
        # However noisy the timings were, requests like the probe's start out being merged.
        extent = self._merger.extent(requests[0], ())
        cost = finding.cost.merging_up_to(2 * extent.elements if extent else 0)
        if self._config.mode == "on":
            if self.verdict.active:
                self._activate(cost, self.verdict.reason)
        elif finding.difference:
            self.verdict.reason = f"in a probe, {finding.difference}"
        else:
            self._activate(cost, _SAFE)

    async def _try_padding(self, requests: Sequence[Request]) -> None:
        layout = self._merger.layout
        if layout.padding is None or layout.padding.obstacle:
            return
        padder = Merger(layout, layout.padding)
        if difference := await probe.compare_padded(self._run, padder, requests):
            self.verdict.padding_reason = f"in a probe, {difference}"
        else:
            self._merger = padder

    async def _run(self, request: Request) -> RunResult:
        return await self._scheduler.run_own(
            request, self._graph.select_outputs(()), _PROBE_TIMEOUT_S
        )

    def _activate(self, cost: Cost | None, reason: str) -> None:
        config, is_forced, learned = self._config, self._config.mode != "auto", None
        if cost and (self._merger.padding or not is_forced):
            gains = Gains(self._merger, cost, None if is_forced else self._on_gain_changed)
            self._scheduler.on_run, learned = gains.note_run, gains.learned
        self._scheduler.merging = Merging(
            self._merger, cost, config.max_rows, config.max_bytes, 0, learned, is_forced
        )
        self._set_active(True, reason)

    def _on_gain_changed(self, pays: bool) -> None:
        self._set_active(pays, _SAFE if pays else _NO_GAIN)
        log.info("model '%s': batching is now %s", self._name, self.verdict)

    def _set_active(self, is_active: bool, reason: str) -> None:
        """Trials go on while it is not active, but nobody waits for company."""
        if merging := self._scheduler.merging:
            delay_ns = round(self._config.max_delay_ms * 1e6) if is_active else 0
            self._scheduler.merging = merging._replace(max_delay_ns=delay_ns)
        self.verdict.active, self.verdict.reason = is_active, reason
        self.verdict.pads = is_active and self._merger.padding is not None

    def _turn_off(self, reason: str) -> None:
        if self.verdict.active:
            log.warning("model '%s': batching is now off: %s", self._name, reason)
        self._scheduler.merging = self._scheduler.on_run = None
        self._want_samples(False)
        self.verdict.safe = self.verdict.active = self.verdict.pads = False
        self.verdict.reason = reason
