"""Takes a task's request through its runs, a few at a time, under one deadline."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from onnxserve.core.errors import deadline_passed
from onnxserve.core.tensors import Value, first_of, total_bytes
from onnxserve.flow.codec import Work
from onnxserve.flow.offload import run_sized
from onnxserve.flow.request import Request
from onnxserve.models.model import Model
from onnxserve.scheduling.job import Deadline, Job, RunResult
from onnxserve.scheduling.long_work import SHORT_SIZE

# Enough for the scheduler to merge, and little enough that other callers get their turns.
_QUEUED_BYTES_PER_SLOT = 12 * 1024
_MAX_QUEUED_RUNS = 32


@dataclass(slots=True)
class Progress:
    prepared_ns: int
    started_ns: int = 0
    rows: int = 0
    kept_bytes: int = 0


async def run_work(work: Work, request: Request, model: Model, deadline: Deadline) -> Progress:
    """It is admitted whole, before it is prepared."""

    def check_wanted() -> None:
        if request.is_over:
            raise deadline_passed(deadline.timeout_s)

    model.scheduler.check_room(deadline)
    try:
        async with (
            asyncio.timeout((deadline.at_ns - time.monotonic_ns()) / 1e9),
            model.long_work.turn(work.size, deadline) as report,
        ):
            parts = await run_sized(work.work_bytes, work.prepare, check_wanted)
            request.permit.exchange(len(request.body) + sum(map(total_bytes, parts)))
            report(0)
            return await _run_parts(work, parts, model, deadline, report)
    except TimeoutError:
        raise deadline_passed(deadline.timeout_s) from None


async def _run_parts(
    work: Work,
    parts: list[dict[str, Value]],
    model: Model,
    deadline: Deadline,
    report: Callable[[float], None],
) -> Progress:
    progress, slots = Progress(time.monotonic_ns()), model.scheduler.slot_count
    untaken, queued = deque(enumerate(parts)), set[Job]()
    ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    all_bytes, done_bytes = sum(map(total_bytes, parts)), 0

    def queue_more() -> None:
        while untaken and (len(queued) <= slots or has_room()):
            index, inputs = untaken.popleft()
            model.info.signature.check_inputs(inputs)
            is_admitted = index > 0 or work.size > SHORT_SIZE
            queued.update(
                model.add([index], inputs, None, work.output_names, deadline, on_done, is_admitted)
            )
        if not queued:
            ended.set_result(None)

    def has_room() -> bool:
        queued_bytes = sum(job.size_bytes for job in queued)
        return len(queued) < _MAX_QUEUED_RUNS and queued_bytes < _QUEUED_BYTES_PER_SLOT * slots

    def on_done(jobs: list[Job]) -> None:
        nonlocal done_bytes
        if ended.done():
            return
        try:
            for job in jobs:
                queued.remove(job)
                if not isinstance(job.outcome, RunResult):
                    raise job.outcome or AssertionError
                index, stacks = job.members[0], (model.outputs_of([job]) or {}).items()
                progress.kept_bytes += work.keep(index, {n: first_of(own) for n, own in stacks})
                progress.rows += job.rows
                progress.started_ns = progress.started_ns or job.outcome.started_ns
                done_bytes += total_bytes(parts[index])
            report(done_bytes / all_bytes)
            queue_more()
        except Exception as error:
            ended.set_exception(error)

    try:
        queue_more()
        await ended
    finally:
        for job in queued:
            model.scheduler.leave(job, 0)
        # The functions above refer to each other, and would keep these until a collection.
        untaken.clear()
        parts.clear()
    progress.started_ns = progress.started_ns or progress.prepared_ns
    return progress
