"""One request's use of a model: its lease, its run, and its place in the statistics."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from onnxserve.core.errors import (
    DeadlineExceeded,
    TooLarge,
    Unavailable,
    deadline_passed,
    outcome_of,
)
from onnxserve.core.tensors import Array, Value, size_bytes
from onnxserve.models.model import Model
from onnxserve.telemetry.observer import CURRENT_WATCH

# Enough for the scheduler to merge, and few enough that other callers get their turns.
_MAX_PARTS_AT_ONCE = 8


class Inference:
    """Decode, run and encode inside its `with` block."""

    __slots__ = (
        *("_began_ns", "_decoded_ns", "_queue_ns", "_ran_ns", "_rows", "_run_ns"),
        *("_dialect", "_max_output_bytes", "_model", "_timeout_s"),
        *("info", "output_bytes", "request_count"),
    )

    def __init__(self, model: Model, dialect: str, timeout_s: float, max_output_bytes: int) -> None:
        self._dialect = dialect
        self.info = model.info
        self.output_bytes = 0
        self.request_count = 1  # How many requests the statistics are to count this for.
        self._model = model
        self._timeout_s = timeout_s
        self._max_output_bytes = max_output_bytes
        self._decoded_ns = self._ran_ns = 0

    def __enter__(self) -> Self:
        self._model.begin_lease()
        self._began_ns = time.monotonic_ns()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._model.end_lease()
        if self.request_count:
            self._record(error, time.monotonic_ns())

    def check_room(self) -> None:
        """Raises Unavailable, so that no time goes into decoding what would be refused."""
        self._model.scheduler.check_room(self._timeout_s)

    async def run(
        self,
        inputs: Mapping[str, Value],
        output_names: Sequence[str],
        timeout_s: float | None = None,
    ) -> dict[str, Value]:
        """The outputs in the order asked for; all of them where `output_names` is empty."""
        form = self.info.signature.check_inputs(inputs)
        if not timeout_s or timeout_s > self._timeout_s:
            timeout_s = self._timeout_s
        self._rows, self._decoded_ns = form.rows, time.monotonic_ns()
        outputs, self._queue_ns, self._run_ns = await self._model.run(
            inputs, output_names, timeout_s, form
        )
        self._ran_ns = time.monotonic_ns()
        self._check_size(outputs.values())
        return outputs

    async def run_each(
        self,
        requests: Sequence[Mapping[str, Value]],
        output_names: Sequence[str],
        reduce: Callable[[int, Mapping[str, Value]], Array],
    ) -> list[Array]:
        """Runs the parts of one request, a few at a time, under one deadline.

        `reduce` takes a part's index and its outputs, and gives all that is kept of them.
        """
        forms = list(map(self.info.signature.check_inputs, requests))
        self._rows, self._decoded_ns = sum(form.rows for form in forms), time.monotonic_ns()
        reduced: dict[int, Array] = {}
        untaken, queue_times_ns = deque(range(len(requests))), []
        taker_count = min(len(requests), _MAX_PARTS_AT_ONCE)

        async def take_turns() -> None:
            nonlocal taker_count
            while untaken:
                at, left_s = untaken.popleft(), self.time_left_s()
                try:
                    result = await self._model.run(requests[at], output_names, left_s, forms[at])
                except DeadlineExceeded:
                    raise deadline_passed(self._timeout_s) from None
                except Unavailable:
                    if taker_count == 1:
                        raise
                    untaken.appendleft(at)  # The queue may be full of this request's own parts.
                    break
                queue_times_ns.append(result.queue_ns)
                reduced[at] = reduce(at, result.outputs)
            taker_count -= 1

        if taker_count <= 1:
            await take_turns()
        else:
            turns = [asyncio.ensure_future(take_turns()) for _ in range(taker_count)]
            try:
                await asyncio.gather(*turns)
            finally:
                for each in turns:
                    each.cancel()
        self._ran_ns, self._queue_ns = time.monotonic_ns(), min(queue_times_ns, default=0)
        self._run_ns = self._ran_ns - self._decoded_ns - self._queue_ns
        self._check_size(reduced.values())
        return [reduced[at] for at in range(len(requests))]

    def time_left_s(self) -> float:
        """Since the lease began. Raises DeadlineExceeded if none is. Any thread may ask."""
        left_s = self._timeout_s - (time.monotonic_ns() - self._began_ns) / 1e9
        if left_s <= 0:
            raise deadline_passed(self._timeout_s)
        return left_s

    def run_alike(
        self, input_name: str, stack: Array, output_names: Sequence[str]
    ) -> list[dict[str, Value]] | None:
        """Runs each `stack[i]` as the only input of a request, at once. None unless brief."""
        form = self.info.signature.check_inputs({input_name: stack[0, ...]})
        if not self._model.runs_briefly(form, output_names):
            return None
        self._rows, self._decoded_ns = form.rows, time.monotonic_ns()
        selected = self.info.signature.select_outputs(output_names)
        outputs = self._model.scheduler.run_alike(input_name, stack, selected, form)
        self._ran_ns = time.monotonic_ns()
        self._queue_ns, self._run_ns = 0, self._ran_ns - self._decoded_ns
        self._check_size(outputs[0].values())
        return outputs

    def _record(self, error: BaseException | None, now_ns: int) -> None:
        statistics, count = self._model.scheduler.statistics, self.request_count
        statistics.last_request_epoch_s = time.time()
        if watch := CURRENT_WATCH.get():
            watch.note_inference(self.info.name, self.info.version, self._stages(now_ns))
        if error is not None:
            statistics.requests[self._dialect, outcome_of(error)] += 1
            statistics.failed.add(now_ns - self._began_ns)
            vars(error)["is_counted"] = True  # The transport counts those that no model has.
            return
        statistics.requests[self._dialect, "success"] += count
        statistics.succeeded.add(now_ns - self._began_ns, count)
        statistics.decoding.add(self._decoded_ns - self._began_ns, count)
        statistics.queueing.add(self._queue_ns, count)
        statistics.running.add(self._run_ns, count)
        statistics.encoding.add(now_ns - self._ran_ns, count)
        statistics.row_count += self._rows * count

    def _stages(self, now_ns: int) -> dict[str, tuple[int, int]]:
        """Those that it reached. One whose run did not finish ends in the queue."""
        stages = {"decode": (self._began_ns, self._decoded_ns or now_ns)}
        if self._ran_ns:
            started_ns = self._decoded_ns + self._queue_ns
            stages["queue"] = self._decoded_ns, started_ns
            stages["run"] = started_ns, started_ns + self._run_ns
            stages["encode"] = self._ran_ns, now_ns
        elif self._decoded_ns:
            stages["queue"] = self._decoded_ns, now_ns
        return stages

    def _check_size(self, outputs: Iterable[Value]) -> None:
        self.output_bytes = sum(map(size_bytes, outputs))
        if self.output_bytes > self._max_output_bytes:
            raise TooLarge(
                f"the outputs take {self.output_bytes} bytes, over the limit of "
                f"{self._max_output_bytes} (--max-reply-bytes)"
            )
