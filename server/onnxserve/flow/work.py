"""Takes a request of many runs through them, a few at a time, under one deadline."""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from onnxserve.core.errors import DeadlineExceeded, ServeError, Unavailable, deadline_passed
from onnxserve.core.tensors import Array, first_of, total_bytes
from onnxserve.flow.codec import Part, Work
from onnxserve.flow.offload import run_sized
from onnxserve.flow.request import Request
from onnxserve.models.model import Model
from onnxserve.scheduling.job import Deadline, Job, RunResult
from onnxserve.scheduling.long_work import SHORT_SIZE

# Enough for the scheduler to merge, and little enough that other callers get their turns.
_QUEUED_BYTES_PER_SLOT = 12 * 1024
_MAX_QUEUED_MEMBERS = 32
# Members count against the limit of the model's queue, of which other callers need the rest.
_MAX_SHARE_OF_QUEUE = 0.25


@dataclass(slots=True)
class Progress:
    prepared_ns: int
    started_ns: int = 0
    rows: int = 0
    kept_bytes: int = 0


@dataclass(eq=False, slots=True)
class _Share:
    """Members of one part that enter the model's queue together."""

    index: int
    members: range
    member_bytes: int
    open_count: int = 0
    jobs: Sequence[Job] = ()


async def run_work(
    work: Work,
    request: Request,
    model: Model,
    deadline: Deadline,
    check_size: Callable[[int], None],
) -> Progress:
    """It is admitted whole, before it is prepared. `check_size` may refuse the outputs so far."""

    def check_wanted() -> None:
        if request.is_over:
            raise deadline_passed(deadline.timeout_s)

    def hold(kept_bytes: int) -> None:
        check_size(kept_bytes)
        request.permit.exchange(len(request.body) + runs.input_bytes + kept_bytes)

    model.scheduler.check_room(deadline)
    try:
        async with (
            asyncio.timeout((deadline.at_ns - time.monotonic_ns()) / 1e9),
            model.long_work.turn(work.size, deadline) as report,
        ):
            parts = await run_sized(work.work_bytes, work.prepare, check_wanted)
            runs = _Runs(work, parts, model, deadline)
            hold(0)
            report(0)
            return await runs.run(hold, report)
    except TimeoutError:
        raise deadline_passed(deadline.timeout_s) from None


class _Runs:
    def __init__(self, work: Work, parts: list[Part], model: Model, deadline: Deadline) -> None:
        self._work, self._parts, self._model, self._deadline = work, parts, model, deadline
        # With a byte for each member, so that an empty one counts too.
        self._part_bytes = [total_bytes(part.stacks) + part.member_count for part in parts]
        self.input_bytes, self._done_bytes = sum(self._part_bytes), 0
        self._progress = Progress(time.monotonic_ns())
        self._queued: set[_Share] = set()
        self._to_repeat: deque[_Share] = deque()  # Those that failed in company.
        self._is_admitted = work.size > SHORT_SIZE
        self._share_ended = asyncio.Event()
        self._error: Exception | None = None

    async def run(self, hold: Callable[[int], None], report: Callable[[float], None]) -> Progress:
        progress, untaken = self._progress, self._shares()
        try:
            while self._queue_more(untaken):
                await self._share_ended.wait()
                self._share_ended.clear()
                if self._error:
                    raise self._error
                hold(progress.kept_bytes)
                report(self._done_bytes / self.input_bytes)
        finally:
            for share in self._queued:
                for job in share.jobs:
                    for place in range(job.count):
                        self._model.scheduler.leave(job, place)
            # Errors and queued jobs refer to this object, and would keep these until a collection.
            self._queued.clear()
            self._parts.clear()
            self._error = None
        progress.started_ns = progress.started_ns or progress.prepared_ns
        return progress

    def _shares(self) -> Iterator[_Share]:
        info, slots = self._model.info, self._model.scheduler.slot_count
        room = int(info.config.queue.max_requests * _MAX_SHARE_OF_QUEUE / (slots + 1))
        most = min(room, info.config.batching.max_rows) if info.signature.can_stack else 1
        for index, size_bytes in enumerate(self._part_bytes):
            members = range(self._parts[index].member_count)
            member_bytes, step = size_bytes // len(members), 1
            if info.batching.active and self._parts[index].stacks:
                step = max(1, min(most, _QUEUED_BYTES_PER_SLOT // member_bytes))
            for start in range(0, len(members), step):
                yield _Share(index, members[start : start + step], member_bytes)

    def _queue_more(self, untaken: Iterator[_Share]) -> bool:
        """Whether any run is still to end."""
        while self._has_room() and (
            share := self._to_repeat.popleft() if self._to_repeat else next(untaken, None)
        ):
            try:
                self._queue(share)
            except ServeError as error:
                raise self._work.blame(share.index, share.members[0], error) from None
        return bool(self._queued)

    def _has_room(self) -> bool:
        queued, slots = self._queued, self._model.scheduler.slot_count
        return len(queued) <= slots or (
            sum([each.open_count for each in queued]) < _MAX_QUEUED_MEMBERS
            and sum([each.open_count * each.member_bytes for each in queued])
            < _QUEUED_BYTES_PER_SLOT * slots
        )

    def _queue(self, share: _Share) -> None:
        part, members = self._parts[share.index], share.members
        stacks = {name: own[members.start : members.stop] for name, own in part.stacks.items()}
        if len(members) == 1 and members.start:  # The runtime rounds differently on a slice.
            stacks = {name: own.copy() for name, own in stacks.items()}
        inputs = {name: first_of(own) for name, own in stacks.items()}
        self._model.info.signature.check_inputs(inputs)
        several = cast(dict[str, Array], stacks) if len(members) > 1 else None
        share.jobs = self._model.add(
            *(members, inputs, several, part.output_names, self._deadline),
            functools.partial(self._on_done, share),
            self._is_admitted or len(members) > 1,  # They must not be refused one by one.
        )
        share.open_count, self._is_admitted = len(members), True
        self._queued.add(share)

    def _on_done(self, share: _Share, jobs: list[Job]) -> None:
        if self._error or share not in self._queued:
            return
        try:
            for job in jobs:
                self._take_outcome(share, job)
                share.open_count -= job.count
        except Exception as error:
            self._error = error
        if not share.open_count:
            self._queued.remove(share)
            share.jobs = ()
        self._share_ended.set()

    def _take_outcome(self, share: _Share, job: Job) -> None:
        outcome, members, progress = job.outcome, cast(range, job.members), self._progress
        assert outcome is not None
        if isinstance(outcome, RunResult):
            outputs = self._model.outputs_of([job]) or {}
            progress.kept_bytes += self._work.keep(share.index, members, outputs)
            progress.rows += job.rows * job.count
            progress.started_ns = progress.started_ns or outcome.started_ns
            self._done_bytes += share.member_bytes * job.count
        elif isinstance(outcome, Unavailable | DeadlineExceeded):
            raise outcome
        elif job.count > 1:
            alone = (range(member, member + 1) for member in members)
            self._to_repeat.extend(_Share(share.index, each, share.member_bytes) for each in alone)
        elif isinstance(outcome, ServeError):
            raise self._work.blame(share.index, members[0], outcome)
        else:
            raise outcome
