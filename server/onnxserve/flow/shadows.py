"""Sends answered requests on to a model's shadow, and compares. For the event loop only.

A copy of the request takes the whole way again, since the shadow may read it differently: it can
have another tokenizer, or other types. Copies go through a flow of their own, after the real reply
has left, one group at a time for each model, and only while the worker has time to spare.
"""

import asyncio
import functools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxserve.core.errors import Conflict, ModelNotFound, Unavailable, outcome_of
from onnxserve.core.names import FINGERPRINT_HEADER
from onnxserve.core.sequences import SequenceStep
from onnxserve.core.tensors import INLINE_BYTES, Stack, total_bytes
from onnxserve.flow.differences import Difference, between_outputs, between_replies
from onnxserve.flow.permit import Budget, Permit
from onnxserve.flow.request import Reply, Request
from onnxserve.flow.taps import Answered, Tap
from onnxserve.models.ensembles.queue import EnsembleQueue
from onnxserve.models.model import Model
from onnxserve.models.registry import Registry
from onnxserve.telemetry.shadow_statistics import ShadowKey, ShadowStatistics

log = logging.getLogger(__name__)

_MAX_WAITING_REQUESTS = 256  # For each model.
_MAX_WAITING_BYTES = 32 * 2**20  # For all of them.
_WORKING_BYTES = 512 * 2**20  # For decoded pictures, mostly.
_REPLY_LEAVES_S = 0.002
_MEASURED_NS = 20_000_000
_MOST_BUSY_SHARE = 0.5  # Of the event loop's time, with the shadows' own part.
_LONG_WAIT_NS = 5_000_000
_PAUSE_NS = 100_000_000


class _Copy(Request):
    """It holds the answer that the real request got."""

    expected: Mapping[str, Any] | bytes
    given: Mapping[str, Any] | bytes | Exception
    run_ns = 0

    def __init__(self, real: Request, body: bytes, version: int, budget: Budget) -> None:
        headers = dict(real.headers)
        headers.pop(FINGERPRINT_HEADER, None)
        super().__init__(Permit(budget), headers)
        self.codec, self.body, self.query = real.route_codec, body, real.query
        self.model_name, self.pinned_version = real.model_name, str(version)
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def answer(self, reply: Reply) -> None:
        self._end(reply.body)

    def refuse(self, error: Exception) -> None:
        self._end(error)

    def _end(self, given: bytes | Exception) -> None:
        self.given = given
        self.permit.release()
        if self.sequence_step:
            self.sequence_step.end(isinstance(given, bytes))
        if not self.ended.done():
            self.ended.set_result(None)

    def was_dropped(self) -> bool:
        """Once a sequence has missed a step, the shadow refuses the rest of it."""
        if self.sequence_step and (type(self.given) is Conflict or "START flag" in str(self.given)):
            return True
        return isinstance(self.given, Unavailable | ModelNotFound)

    def difference(self) -> Difference:
        if isinstance(self.expected, bytes) and isinstance(self.given, bytes):
            return between_replies(self.expected, self.given)
        if isinstance(self.expected, Mapping) and isinstance(self.given, Mapping):
            return between_outputs(self.expected, self.given)
        return Difference(["reply"], None)


@dataclass(slots=True)
class _Batch:
    key: ShadowKey
    copies: list[_Copy]
    size_bytes: int
    serving_run_ns: int


class Shadows:
    submit: Callable[[Request], None]  # To the flow that has `tap_for_copies`.

    def __init__(self, registry: Registry) -> None:
        self.statistics: dict[ShadowKey, ShadowStatistics] = defaultdict(ShadowStatistics)
        self._registry = registry
        self._budget = Budget(_WORKING_BYTES)  # Apart, so that no real request is refused for it.
        self._lines: dict[str, deque[_Batch]] = {}
        self._counts: dict[str, int] = defaultdict(int)
        self._tasks: set[asyncio.Task[None]] = set()
        self._free_bytes = _MAX_WAITING_BYTES
        self._large: Request | None = None
        self._measured_at_ns = self._cpu_ns = self._paused_until_ns = 0

    def tap_for(self, model: Model, requests: Sequence[Request]) -> Tap | None:
        """For real requests that are about to be decoded."""
        first, info = requests[0], model.info
        routing = self._registry.routings.get(info.name)
        if not routing or routing.shadow in (None, info.version) or first.model_version:
            return None
        # The flow lets go of a large body once it is decoded. One at a time is kept for longer.
        body, is_free = b"", self._large is None or self._large.is_over
        if INLINE_BYTES < len(first.body) <= self._free_bytes and is_free:
            body, self._large = first.body, first
        key = ShadowKey(info.name, routing.shadow or 0, info.version)
        delay_ns = int(info.config.batching.max_delay_ms * 1e6)
        return Tap(functools.partial(self._take, key, body, delay_ns))

    def tap_for_copies(self, _: Model, _copies: Sequence[Request]) -> Tap:
        return Tap(_note_shadows_answers)

    def _take(self, key: ShadowKey, large_body: bytes, delay_ns: int, answered: Answered) -> None:
        if answered.waited_ns - delay_ns > max(_LONG_WAIT_NS, answered.run_ns // 2):
            self._paused_until_ns = time.monotonic_ns() + _PAUSE_NS
        batch = _Batch(key, [], 0, answered.run_ns)
        for real, reply in answered.replies[: _MAX_WAITING_REQUESTS - self._counts[key.model]]:
            stacks, place, number = answered.outputs.get(real, (None, 0, 0))
            body, step = real.body or large_body, real.sequence_step
            size_bytes = len(body) + (_size_of(stacks) if stacks else len(reply.body))
            if size_bytes > self._free_bytes:
                break
            if not body or (step and not number):
                continue
            copy = _Copy(real, body, key.version, self._budget)
            copy.expected = _own(stacks, place) if stacks else reply.body
            if step:  # A sequence of its own, and numbered, so that a missed step cannot go unseen.
                own_key = b"shadow " + step.key[0], step.key[1]
                copy.sequence_step = SequenceStep(own_key, step.is_start, step.is_end, number)
                copy.is_located = True
            batch.copies.append(copy)
            batch.size_bytes += size_bytes
            self._free_bytes -= size_bytes
        self.statistics[key].outcomes["dropped"] += len(answered.replies) - len(batch.copies)
        if batch.copies:
            self._counts[key.model] += len(batch.copies)
            if key.model not in self._lines:
                self._lines[key.model] = deque()
                self._tasks.add(task := asyncio.create_task(self._work_off(key.model)))
                task.add_done_callback(self._tasks.discard)
            self._lines[key.model].append(batch)

    async def _work_off(self, name: str) -> None:
        line = self._lines[name]
        await asyncio.sleep(_REPLY_LEAVES_S)
        while line:
            while self._is_busy() or self._would_crowd_members(line[0].key):
                await asyncio.sleep(_MEASURED_NS / 1e9)
            batch = line.popleft()
            try:
                await self._compare(batch)
            except Exception:
                log.exception("comparing the shadow of model '%s' failed", name)
            self._free_bytes += batch.size_bytes
            self._counts[name] -= len(batch.copies)
        del self._lines[name], self._counts[name]

    def _is_busy(self) -> bool:
        now_ns = time.monotonic_ns()
        if (passed_ns := now_ns - self._measured_at_ns) >= _MEASURED_NS:
            cpu_ns = time.thread_time_ns()
            if cpu_ns - self._cpu_ns > passed_ns * _MOST_BUSY_SHARE:
                self._paused_until_ns = now_ns + _PAUSE_NS
            self._measured_at_ns, self._cpu_ns = now_ns, cpu_ns
        return now_ns < self._paused_until_ns

    def _would_crowd_members(self, key: ShadowKey) -> bool:
        """An ensemble's steps share their members with real requests, whose waits it cannot see."""
        models = (self._registry.lineup.get(key.model, at) for at in key[1:])
        shadow, serving = (model and model.scheduler for model in models)
        if not isinstance(shadow, EnsembleQueue):
            return False
        return shadow.is_crowded() or (isinstance(serving, EnsembleQueue) and serving.is_crowded())

    async def _compare(self, batch: _Batch) -> None:
        statistics, routing = (
            self.statistics[batch.key],
            self._registry.routings.get(batch.key.model),
        )
        if not routing or routing.shadow != batch.key.version:
            statistics.outcomes["dropped"] += len(batch.copies)
            return
        for copy in batch.copies:
            self.submit(copy)
        await asyncio.wait([copy.ended for copy in batch.copies])
        for copy in batch.copies:
            if not isinstance(copy.given, Exception):
                is_small = batch.size_bytes <= INLINE_BYTES
                found = copy.difference() if is_small else await asyncio.to_thread(copy.difference)
                statistics.add(*found, batch.serving_run_ns, copy.run_ns)
            else:
                statistics.outcomes[
                    "dropped" if copy.was_dropped() else outcome_of(copy.given)
                ] += 1


def _note_shadows_answers(answered: Answered) -> None:
    for copy, _ in answered.replies:
        assert isinstance(copy, _Copy)
        copy.run_ns = answered.run_ns
        if copy in answered.outputs:
            copy.given = _own(*answered.outputs[copy][:2])


def _size_of(stacks: Mapping[str, Stack]) -> int:
    """Of one request's part."""
    return total_bytes({name: stack[:1] for name, stack in stacks.items()})


def _own(stacks: Mapping[str, Stack], place: int) -> dict[str, Any]:
    """A copy, which holds on to none of the memory that is shared with a model process."""
    return {
        name: stack[place] if isinstance(stack, list) else stack[place, ...].copy()
        for name, stack in stacks.items()
    }
