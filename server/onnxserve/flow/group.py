"""Requests of one form, from the lease of their model on: decode, run, encode, record."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from onnxserve.core.errors import (
    DeadlineExceeded,
    InvalidInput,
    TooBusy,
    TooLarge,
    Unavailable,
    outcome_of,
    without_frames,
)
from onnxserve.core.tensors import INLINE_BYTES, Stack, total_bytes
from onnxserve.flow.codec import Decoded, DecodedWork, Encode
from onnxserve.flow.decoders import Decoders
from onnxserve.flow.offload import run_sized
from onnxserve.flow.payloads import PayloadLog
from onnxserve.flow.permit import FREE_BYTES
from onnxserve.flow.request import Reply, Request
from onnxserve.flow.sequences import Sequences
from onnxserve.flow.taps import Tap
from onnxserve.flow.work import run_work
from onnxserve.models.model import Model
from onnxserve.scheduling.job import Deadline, Job, RunResult
from onnxserve.telemetry.statistics import ModelStatistics

_UNREPORTED = ModelStatistics()  # A shadow's errors are nobody's failed requests.


class _Ran(NamedTuple):
    requests: Sequence[Request]
    rows: int  # Of each.
    started_ns: int
    run_ns: int


class Group:
    """For the event loop only, apart from `decode`. It holds its lease until all are answered."""

    __slots__ = (
        *("_began_ns", "_deadline", "_decoded_ns", "_dialect", "_encode", "_jobs", "_max_bytes"),
        *("_open_count", "_take_alone", "_tasks", "_timeout_advice", "_decoders", "model"),
        *("_sequences", "_samples", "_statistics", "tap"),
    )

    _encode: Encode

    def __init__(
        self,
        model: Model,
        requests: Sequence[Request],
        deadline: Deadline,
        max_output_bytes: int,
        decoders: Decoders,
        take_alone: Callable[[Sequence[Request]], None],
        sequences: Sequences,
        payloads: PayloadLog | None = None,
    ) -> None:
        self.model = model
        self.tap: Tap | None = None
        self._statistics = _UNREPORTED if requests[0].pinned_version else model.scheduler.statistics
        self._dialect = requests[0].codec.dialect
        self._began_ns, self._decoded_ns = requests[0].received_ns, 0
        self._deadline, self._timeout_advice = deadline, ""
        self._max_bytes = max_output_bytes
        self._decoders, self._take_alone, self._sequences = decoders, take_alone, sequences
        self._open_count = len(requests)
        self._jobs: list[Job] = []
        self._tasks: list[asyncio.Future[Any]] = []
        self._samples = payloads.sample(requests, model.info) if payloads else None
        model.begin_lease()
        on_abandon, version = self._on_abandon, model.info.version
        for request in requests:
            request.on_abandon, request.served_version = on_abandon, version

    def hold(self, task: asyncio.Future[Any] | None) -> None:
        """The task is cancelled if every caller leaves."""
        if task:
            self._tasks.append(task)
            task.add_done_callback(self._tasks.remove)

    def decode(self, request: Request) -> Decoded | DecodedWork:
        try:
            return request.codec.decode(request, self.model.info)
        finally:
            request.message = None  # Parsed numbers take many times the memory of their arrays.

    def run(
        self, requests: Sequence[Request], decoded: Decoded | DecodedWork, form: Hashable = None
    ) -> None:
        """`decoded` is of the first request."""
        if isinstance(decoded, DecodedWork) or decoded.decoding:
            if isinstance(decoded, DecodedWork) and requests[0].sequence_step:
                raise InvalidInput(
                    "a step of a sequence is one run, so it cannot have rows of unequal length or "
                    "go to a task's route"
                )
            if len(requests) > 1:
                self._start_again(requests)
                return
            self._decoded_ns = time.monotonic_ns()
            self._start(requests, self._go_on_alone(requests[0], decoded))
            return
        stacks = None
        if len(requests) > 1:
            if not (decoded.stack and decoded.inputs and self.model.info.signature.can_stack):
                self._start_again(requests)
                return
            stacks = decoded.stack(requests, form)
            for request in requests:
                request.values = None
        if self._samples:
            self._samples.note_inputs(requests, decoded.inputs, stacks)
        deadline = self._shortened(requests[-1], decoded) if decoded.timeout_s else self._deadline
        self._encode, self._decoded_ns = decoded.encode, time.monotonic_ns()
        steps: Any = [each.sequence_step for each in requests] if requests[0].sequence_step else ()
        self._jobs = self.model.add(
            requests,
            decoded.inputs,
            stacks,
            decoded.output_names,
            deadline,
            self._on_done,
            sequence_steps=steps,
        )

    def fail(self, requests: Sequence[Request], error: Exception) -> None:
        """Only the want of room or time is known to hold for each of several requests."""
        error = without_frames(error)
        if self._timeout_advice and isinstance(error, DeadlineExceeded | TooBusy):
            error = type(error)(f"{error}; {self._timeout_advice}")
        if len(requests) > 1 and not isinstance(error, Unavailable | DeadlineExceeded):
            self._start_again(requests)
            return
        for request in requests:
            if not request.is_over:
                self._record_failure(request, error)
                request.refuse(error)

    def _shortened(self, request: Request, decoded: Decoded) -> Deadline:
        """By the timeout in the request's own body."""
        if not decoded.timeout_s or decoded.timeout_s >= self._deadline.timeout_s:
            return self._deadline
        self._timeout_advice = decoded.timeout_advice
        return Deadline.after(request.received_ns, decoded.timeout_s)

    def _start_again(self, requests: Sequence[Request]) -> None:
        requests = [each for each in requests if not each.is_over]
        for request in requests:
            request.on_abandon = request.values = None
            if request.sequence_step:
                request.sequence_step.take_back()
        self._take_alone(requests)
        self._close(len(requests))

    def _on_done(self, jobs: list[Job]) -> None:
        runs, good = [], []
        for job in jobs:
            if isinstance(result := job.outcome, RunResult):
                runs.append(_Ran(job.members, job.rows, result.started_ns, result.run_ns))
                good.append(job)
            elif result is not None:
                self.fail(job.members, result)
        if not good:
            return
        requests = runs[0].requests if len(runs) == 1 else [r for ran in runs for r in ran.requests]
        try:
            outputs = self.model.outputs_of(good)
        except Exception as error:
            if len(good) == 1:  # It comes of their shapes, which are the same.
                for request in requests:
                    self.fail([request], error)
                return
            outputs = None
        if outputs is None:
            for job in good:
                self._on_done([job])
            return
        if self.tap:
            self.tap.note_outputs(good, outputs)
        self._reply(runs, requests, outputs)

    def _reply(
        self, runs: Sequence[_Ran], requests: Sequence[Request], outputs: Mapping[str, Stack]
    ) -> None:
        try:
            size_bytes = total_bytes(outputs)
            self._check_size(size_bytes)  # If several are over it, each is judged alone.
            if self._samples:
                self._samples.note_outputs(requests, outputs, size_bytes)
            if size_bytes > INLINE_BYTES:
                self._start(requests, self._encode_large(runs, requests, outputs, size_bytes))
                return
            replies = self._encode(requests, outputs)
        except Exception as error:
            if len(requests) == 1:
                self.fail(requests, error)
                return
        else:
            self._answer(runs, replies)
            return
        self._reply_to_each(runs, outputs)

    def _reply_to_each(self, runs: Sequence[_Ran], outputs: Mapping[str, Stack]) -> None:
        """From the outputs that they have: a second run would repeat what a model's code did."""
        alone = [ran._replace(requests=[request]) for ran in runs for request in ran.requests]
        for at, ran in enumerate(alone):
            if not ran.requests[0].is_over:
                own = {name: stack[at : at + 1] for name, stack in outputs.items()}
                self._reply([ran], ran.requests, own)

    async def _encode_large(
        self,
        runs: Sequence[_Ran],
        requests: Sequence[Request],
        outputs: Mapping[str, Stack],
        size_bytes: int,
    ) -> None:
        try:
            for request in requests:
                if not request.is_over:
                    request.permit.exchange(size_bytes // len(requests))
            replies = await run_sized(size_bytes, self._encode, requests, outputs)
        except Exception:
            if len(requests) == 1:
                raise
        else:
            self._answer(runs, replies)
            return
        for request in requests:  # Alone, some of them may fit.
            if not request.is_over:
                request.permit.release()
        self._reply_to_each(runs, outputs)

    async def _go_on_alone(self, request: Request, decoded: Decoded | DecodedWork) -> None:
        if decoding := decoded.decoding:
            check_room, decoded.decoding = self.model.scheduler.check_room, None
            deadline = self._deadline
            if isinstance(decoded, Decoded):
                deadline = self._shortened(request, decoded)
            await self._decoders.run(decoding, request, deadline, check_room)
        if isinstance(decoded, DecodedWork):
            await self._work(request, decoded)
        else:
            self.run([request], decoded)

    async def _work(self, request: Request, decoded: DecodedWork) -> None:
        done = await run_work(decoded.work, request, self.model, self._deadline, self._check_size)
        request.permit.exchange(done.kept_bytes)
        ran = _Ran([request], done.rows, done.started_ns, time.monotonic_ns() - done.started_ns)
        self._decoded_ns = done.prepared_ns
        answer_bytes = done.kept_bytes * decoded.work.answer_cost
        self._answer([ran], [await run_sized(answer_bytes, decoded.encode)])

    def _start(self, requests: Sequence[Request], step: Coroutine[Any, Any, None]) -> None:
        def on_end(task: asyncio.Future[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.fail(requests, error)

        self.hold(task := asyncio.ensure_future(step))
        task.add_done_callback(on_end)

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_bytes:
            raise TooLarge(
                f"the outputs take {size_bytes} bytes, over the limit of "
                f"{self._max_bytes} (--max-reply-bytes)"
            )

    def _answer(self, runs: Sequence[_Ran], replies: Sequence[Reply]) -> None:
        now_ns, unsent = time.monotonic_ns(), iter(replies)
        due: list[tuple[Request, Reply]] = []
        statistics = self._statistics
        for ran in runs:
            count_before = len(due)
            for request, reply in zip(ran.requests, unsent, strict=False):
                if request.is_over:
                    continue
                if len(reply.body) > FREE_BYTES:
                    try:
                        request.permit.exchange(len(reply.body))
                    except Unavailable as error:
                        self.fail([request], error)
                        continue
                request.is_over, request.on_abandon = True, None
                due.append((request, reply))
            ran_ns = ran.started_ns + ran.run_ns
            times_ns = self._began_ns, self._decoded_ns, ran.started_ns, ran_ns, now_ns
            statistics.add_successes(self._dialect, len(due) - count_before, ran.rows, times_ns)
            if ran.requests[0].watch:
                for request, _ in due[count_before:]:
                    self._tell_watch(request, times_ns)
        if due and due[0][0].sequence_step:
            for request, _ in due:
                self._sequences.end(request, self.model)
        if self._samples:
            self._samples.note_replies(due)
        self._close(len(due))
        # In a loop of their own, since each write leaves the CPU's caches cold for other work.
        for request, reply in due:
            request.answer(reply)
        if self.tap and due:
            self.tap.note_answers(due, times_ns)

    def _on_abandon(self, request: Request) -> None:
        self._record_failure(request, asyncio.CancelledError())
        for job in self._jobs:
            if request in job.members:
                self.model.scheduler.leave(job, job.members.index(request))
        for task in () if self._open_count else self._tasks:
            task.cancel()

    def _record_failure(self, request: Request, error: BaseException) -> None:
        now_ns = time.monotonic_ns()
        request.is_over, request.on_abandon = True, None
        self._statistics.add_failure(self._dialect, outcome_of(error), now_ns - self._began_ns)
        # One whose run did not finish ends in the queue.
        decoded_ns = (self._decoded_ns,) if self._decoded_ns else ()
        self._tell_watch(request, (self._began_ns, *decoded_ns, now_ns))
        if self._samples:
            self._samples.note_failure(request, error)
        self._sequences.end(request, None)
        self._close(1)

    def _tell_watch(self, request: Request, times_ns: Sequence[int]) -> None:
        if request.watch:
            request.watch.note_inference(self.model.info.name, self.model.info.version, times_ns)
            if request.sequence_step:
                request.watch.note_sequence(request.sequence_step.key[1])

    def _close(self, count: int) -> None:
        self._open_count -= count
        if count and not self._open_count:
            self.model.end_lease()
            if self._samples:
                self._samples.close()
