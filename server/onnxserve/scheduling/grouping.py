"""Chooses which requests run together, by measured cost."""

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxserve.core.tensors import Array, Value
from onnxserve.scheduling.job import Job
from onnxserve.scheduling.merging import Extent, Merger, Steps

# Merging saves one run's fixed cost for each request. Past these multiples of that cost, the
# saving is a few percent at best, and a larger working set takes it back.
_MAX_BATCH_TO_FIXED_COST = 25
_MAX_REQUEST_TO_FIXED_COST = 10
# How far down the queue a lane looks for company, as a multiple of the rows of a batch.
_LOOKAHEAD_BATCHES = 2


class Cost(NamedTuple):
    """A run takes a fixed time, and then some for each input element."""

    fixed_ns: float
    element_ns: float

    def is_worth_merging(self, elements: float) -> bool:
        return elements * self.element_ns <= _MAX_REQUEST_TO_FIXED_COST * self.fixed_ns

    def merging_up_to(self, elements: float) -> "Cost":
        """With a fixed time that lets at least two requests of that size run together."""
        least_ns = elements * self.element_ns / _MAX_REQUEST_TO_FIXED_COST
        return self._replace(fixed_ns=max(self.fixed_ns, least_ns))


NEVER_MERGED = Cost(0, 1)
_ALWAYS_MERGED = Cost(math.inf, 0)
# Requests whose sizes in bytes lie within a factor of two have the same.
size_class = int.bit_length


class Learned(NamedTuple):
    """By size class. `Gains` changes it while lanes read it."""

    costs: dict[int, Cost]
    wanted_alone: set[int]  # The next such request is to run alone, to be timed.


class Merging(NamedTuple):
    merger: Merger
    cost: Cost | None  # For sizes of which nothing has been learned. None merges whatever fits.
    max_rows: int
    max_bytes: int
    max_delay_ns: int
    learned: Learned | None = None
    is_forced: bool = False  # Whatever fits is merged, and costs only limit the padding.

    def cost_at(self, size_bytes: int) -> Cost:
        cost = self.cost or _ALWAYS_MERGED
        return self.learned.costs.get(size_class(size_bytes), cost) if self.learned else cost

    def wants_alone(self, size_bytes: int) -> bool:
        return self.learned is not None and size_class(size_bytes) in self.learned.wanted_alone


def divide(
    merging: Merging | None,
    inputs: Mapping[str, Value],
    stacks: Mapping[str, Array] | None,
    count: int,
    size_bytes: int,
    alone_count: int,
) -> list[tuple[slice, Mapping[str, Value], Extent | None]]:
    """The first `count` of some alike requests as jobs: the places and the inputs of each.

    The first `alone_count` get a job each. A job of several comes with an extent whose rows its
    outputs must have.
    """
    if stacks is None:
        return [(slice(0, 1), inputs, None)] * count
    extent = merging.merger.extent_if_ordinary(inputs, ()) if merging else None
    starts: Sequence[int] = range(count)
    if merging and extent and alone_count < count and merging.merger.may_join(stacks):
        cost = _ALWAYS_MERGED if merging.is_forced else merging.cost_at(size_bytes)
        step = _most_alike(merging, cost, extent, size_bytes)
        alone_count = alone_count or int(merging.wants_alone(size_bytes))
        starts = [*range(alone_count), *range(alone_count, count, step)]
    jobs: list[tuple[slice, Mapping[str, Value], Extent | None]] = []
    for start, stop in itertools.pairwise([*starts, count]):
        places = slice(start, stop)
        if merging and extent and stop - start > 1:
            joined = dict(inputs)
            for name in merging.merger.layout.row_inputs:
                joined[name] = stacks[name][places].reshape(-1, *stacks[name].shape[2:])
            jobs.append((places, joined, extent._replace(rows=extent.rows * (stop - start))))
        else:  # A slice may be unaligned, which changes how the runtime rounds.
            jobs.append(
                (places, {n: stack[start, ...].copy() for n, stack in stacks.items()}, None)
            )
    return jobs


def drop_taken(waiting: deque[Job]) -> bool:
    """Whether a job is left."""
    while waiting and waiting[0].is_taken:
        waiting.popleft()
    return bool(waiting)


def take(waiting: deque[Job], merging: Merging | None) -> list[Job]:
    """The oldest job, and those that are to run with it."""
    jobs = [first := waiting.popleft()]
    if merging and waiting and (extent := first.extent_from(merging.merger)):
        if merging.learned and first.count == 1 and merging.wants_alone(first.size_bytes):
            merging.learned.wanted_alone.discard(size_class(first.size_bytes))
        else:
            jobs += _company(merging, first, extent, waiting)
            if merging.merger.steps:
                jobs = _down_to_a_step(merging, merging.merger.steps, jobs)
    for job in jobs:
        job.is_taken = True
    return jobs


def _company(merging: Merging, job: Job, first: Extent, queue: deque[Job]) -> list[Job]:
    """Those to run with `job`, whose extent is `first`. It always runs, so no shape starves."""
    padding_cost = merging.cost_at(job.size_bytes)
    cost = _ALWAYS_MERGED if merging.is_forced else padding_cost
    if not cost.is_worth_merging(first.elements):
        return []
    untaken = (each for each in queue if not each.is_taken)
    others = list(itertools.islice(untaken, _LOOKAHEAD_BATCHES * merging.max_rows))
    waiting = [each.extent_from(merging.merger) for each in others]
    first_bytes, *sizes_bytes = [each.size_bytes * each.count for each in (job, *others)]
    if waiting.count(first) == len(waiting) and max(sizes_bytes, default=0) <= first_bytes:
        return others[: _most_alike(merging, cost, first, first_bytes) - 1]
    alike = [
        (index, each)
        for index, each in enumerate(waiting)
        if each is not None and each.key == first.key
    ]
    if merging.merger.padding:
        alike.sort(key=lambda pair: abs(pair[1].length - first.length))
    chosen, rows, length = [], first.rows, first.length
    unit_bytes = first_bytes / (first.rows * first.length)
    for index, extent in alike:
        new_rows, new_length = rows + extent.rows, max(length, extent.length)
        new_unit_bytes = max(unit_bytes, sizes_bytes[index] / (extent.rows * extent.length))
        elements = new_rows * new_length * first.width
        padding_elements = elements - rows * length * first.width - extent.elements
        if (
            new_rows <= merging.max_rows
            and new_rows * new_length * new_unit_bytes <= merging.max_bytes
            and elements * cost.element_ns <= _MAX_BATCH_TO_FIXED_COST * cost.fixed_ns
            # Half, because a request that is left waits for closer company, and does not run alone.
            and padding_elements * padding_cost.element_ns <= padding_cost.fixed_ns / 2
        ):
            chosen.append(others[index])
            rows, length, unit_bytes = new_rows, new_length, new_unit_bytes
    return chosen


def _down_to_a_step(merging: Merging, steps: Steps, jobs: list[Job]) -> list[Job]:
    """Leaves the last for the next run, if filling up to a step would cost more than a run."""
    extents = [job.extent for job in jobs if job.extent]
    ends = list(itertools.accumulate(extent.rows for extent in extents))
    first, length = extents[0], max(extent.length for extent in extents)
    row_bytes = jobs[0].size_bytes * jobs[0].count / (first.rows * first.length) * length
    step, cost = steps.above(ends[-1], row_bytes), merging.cost_at(jobs[0].size_bytes)
    if step and (step - ends[-1]) * length * first.width * cost.element_ns <= cost.fixed_ns:
        return jobs
    most_rows = steps.below(ends[-1])
    return jobs[: max(sum(end <= most_rows for end in ends), 1)]


def _most_alike(merging: Merging, cost: Cost, extent: Extent, size_bytes: int) -> int:
    """What the limits of `_company` come to, in requests, where all have the same extent."""
    most = min(merging.max_rows // extent.rows, merging.max_bytes // max(size_bytes, 1))
    if not cost.is_worth_merging(extent.elements):
        return 1
    if own_ns := extent.elements * cost.element_ns:
        most = min(most, int(_MAX_BATCH_TO_FIXED_COST * cost.fixed_ns / own_ns))
    if steps := merging.merger.steps:
        most = steps.below(most * extent.rows) // extent.rows
    return max(most, 1)
