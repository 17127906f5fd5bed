"""Chooses which waiting requests join the oldest one, by measured cost. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from onnxserve.scheduling.merging import Merger, Ticket

# Merging saves one run's fixed cost for each request. Past these multiples of that cost, the
# saving is a few percent at best, and a larger working set takes it back.
_MAX_BATCH_TO_FIXED_COST = 25
_MAX_REQUEST_TO_FIXED_COST = 10


class Cost(NamedTuple):
    """A run takes a fixed time, and then some for each input element."""

    fixed_ns: float
    element_ns: float


class BatchPlan(NamedTuple):
    merger: Merger
    cost: Cost | None  # None merges whatever fits, as the operator has asked.
    max_rows: int
    max_bytes: int
    max_delay_ns: int


def choose(
    plan: BatchPlan,
    first: Ticket,
    waiting: Sequence[Ticket | None],
    first_bytes: int,
    sizes_bytes: Sequence[int],
) -> list[int]:
    """The indices in `waiting` to run with `first`. It always runs, so no shape starves."""
    fixed_ns, element_ns = plan.cost or (float("inf"), 0.0)
    if first.elements * element_ns > _MAX_REQUEST_TO_FIXED_COST * fixed_ns:
        return []
    if waiting.count(first) == len(waiting) and max(sizes_bytes, default=0) <= first_bytes:
        return list(range(min(most_alike(plan, first, first_bytes) - 1, len(waiting))))
    alike = [
        (index, each)
        for index, each in enumerate(waiting)
        if each is not None and each.key == first.key
    ]
    if plan.merger.padding:
        alike.sort(key=lambda pair: abs(pair[1].length - first.length))
    chosen, rows, length = [], first.rows, first.length
    unit_bytes = first_bytes / (first.rows * first.length)
    for index, ticket in alike:
        new_rows, new_length = rows + ticket.rows, max(length, ticket.length)
        new_unit_bytes = max(unit_bytes, sizes_bytes[index] / (ticket.rows * ticket.length))
        elements = new_rows * new_length * first.width
        padding_elements = elements - rows * length * first.width - ticket.elements
        if (
            new_rows <= plan.max_rows
            and new_rows * new_length * new_unit_bytes <= plan.max_bytes
            and elements * element_ns <= _MAX_BATCH_TO_FIXED_COST * fixed_ns
            # Half, because a request that is left waits for closer company, and does not run alone.
            and padding_elements * element_ns <= fixed_ns / 2
        ):
            chosen.append(index)
            rows, length, unit_bytes = new_rows, new_length, new_unit_bytes
    return chosen


def most_alike(plan: BatchPlan, ticket: Ticket, size_bytes: int) -> int:
    """What the limits of `choose` come to, in requests, where all have the same ticket."""
    most = min(plan.max_rows // ticket.rows, plan.max_bytes // max(size_bytes, 1))
    if plan.cost and (own_ns := ticket.elements * plan.cost.element_ns):
        if own_ns > _MAX_REQUEST_TO_FIXED_COST * plan.cost.fixed_ns:
            return 1
        most = min(most, int(_MAX_BATCH_TO_FIXED_COST * plan.cost.fixed_ns / own_ns))
    return max(most, 1)
