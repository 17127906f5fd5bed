"""Learns from real runs what merging gains, for each size of request. For the event loop only.

A machine's speed drifts, so only neighbours are compared: a trial is a merged run and the next lone
one. While requests are merged one is set apart for that, and while they are not a few are merged.
No trial decides alone. Each adds to a sum of evidence, and the verdict turns at that sum's bounds.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxserve.scheduling.grouping import NEVER_MERGED, Cost, Learned, size_class
from onnxserve.scheduling.job import Job
from onnxserve.scheduling.merging import Merger

# A little over 1, since merging has costs outside the run, and makes the first caller wait.
_BREAK_EVEN_SPEEDUP = 1.03
# Evidence is the logarithm of a speedup. However far off one trial is, it counts only this much.
_MAX_TRIAL_EVIDENCE = 0.2
# The bound doubles at each turn, so a model that just breaks even turns ever more rarely.
_FIRST_BOUND, _MAX_BOUND = 1.0, 16.0
_MIN_RUNS_BETWEEN_TRIALS, _MAX_RUNS_BETWEEN_TRIALS = 4, 512
_MIN_COSTS, _KEPT_COSTS = 3, 9
_NEIGHBOURING_NS = 10**9
# Callers would feel it if runs this long were merged only to see what happens.
_MAX_TRIED_RUN_NS = 500_000_000
# Two runs that are closer in size than this cannot tell the fixed cost from the rest.
_MIN_SIZE_RATIO = 1.5


class _Timing(NamedTuple):
    request_count: int
    elements: int
    cpu_ns: int
    ended_ns: int
    setting: Hashable  # What else its time depends on.


@dataclass(slots=True)
class _Size:
    """Requests whose sizes lie within a factor of two."""

    number: int
    most_elements: float
    cost: Cost
    pays: bool
    evidence: float
    bound: float = _FIRST_BOUND
    is_settled: bool = False  # The evidence has reached a bound.
    runs_between_trials: int = _MIN_RUNS_BETWEEN_TRIALS
    runs_to_trial: int = 0
    merged: _Timing | None = None  # The first half of a trial.
    costs: deque[Cost] = field(default_factory=lambda: deque(maxlen=_KEPT_COSTS))

    def weigh(self, speedup: float) -> None:
        least, most = math.exp(-_MAX_TRIAL_EVIDENCE), math.exp(_MAX_TRIAL_EVIDENCE)
        self.evidence += math.log(min(max(speedup / _BREAK_EVEN_SPEEDUP, least), most))
        if abs(self.evidence) < self.bound:
            self.runs_between_trials = max(self.runs_between_trials // 2, _MIN_RUNS_BETWEEN_TRIALS)
            return
        if self.pays != (self.evidence > 0):
            self.pays, self.bound = not self.pays, min(2 * self.bound, _MAX_BOUND)
        self.evidence, self.is_settled = math.copysign(self.bound, self.evidence), True
        self.try_less_often()

    def revise(self, cost: Cost) -> None:
        """Only the ratio of a cost's two parts is used, so the machine's speed cancels out."""
        self.costs.append(cost)
        if len(self.costs) >= _MIN_COSTS:
            ranked = sorted(self.costs, key=lambda each: math.atan2(each.fixed_ns, each.element_ns))
            self.cost = ranked[len(ranked) // 2]

    def try_less_often(self) -> None:
        self.runs_between_trials = min(2 * self.runs_between_trials, _MAX_RUNS_BETWEEN_TRIALS)


class Gains:
    def __init__(
        self, merger: Merger, first_cost: Cost, on_change: Callable[[bool], None] | None
    ) -> None:
        """`on_change` hears if merging pays at any size. Without it, only costs are learned."""
        self.learned = Learned({}, set())
        self._merger = merger
        self._first_cost = first_cost
        self._on_change = on_change
        self._sizes: dict[int, _Size] = {}
        self._pays = True

    def note_run(self, jobs: Sequence[Job], cpu_ns: int, now_ns: int) -> None:
        first = jobs[0]
        size = self._sizes.get(size_class(first.size_bytes)) or self._new_size(first)
        if size is None:
            return
        if size.runs_to_trial:
            size.runs_to_trial -= 1
        elif len(jobs) > 1 or first.count > 1:
            extents = [job.extent for job in jobs if job.extent]
            length = max(each.length for each in extents)
            elements = sum(each.rows * length * each.width for each in extents)
            count = sum(job.count for job in jobs)
            size.merged = _Timing(count, elements, cpu_ns, now_ns, _setting(first))
            self.learned.wanted_alone.add(size.number)
            self._publish(size, size.pays)
        elif size.merged:
            alone = _Timing(1, self._elements(first), cpu_ns, now_ns, _setting(first))
            self._end_trial(size, size.merged, alone)
        elif not size.pays:
            self._publish(size, cpu_ns <= _MAX_TRIED_RUN_NS)

    def _new_size(self, job: Job) -> _Size | None:
        if not (elements := self._elements(job)):
            return None
        number, cost = size_class(job.size_bytes), self._first_cost
        pays = cost.is_worth_merging(elements)
        most_elements = elements * 2**number / (job.size_bytes or 1)
        evidence = _FIRST_BOUND / 2 if pays else -_FIRST_BOUND / 2
        self._sizes[number] = size = _Size(number, most_elements, cost, pays, evidence)
        self._publish(size, pays)
        return size

    def _end_trial(self, size: _Size, merged: _Timing, alone: _Timing) -> None:
        if _are_comparable(merged, alone):
            element_ns = (merged.cpu_ns - alone.cpu_ns) / (merged.elements - alone.elements)
            fixed_ns = alone.cpu_ns - element_ns * alone.elements
            size.revise(Cost(max(fixed_ns, 0), max(element_ns, 0)))
            size.weigh(1 + (merged.request_count - 1) * fixed_ns / merged.cpu_ns)
        else:
            size.try_less_often()
        size.merged, size.runs_to_trial = None, size.runs_between_trials
        self.learned.wanted_alone.discard(size.number)
        self._publish(size, size.pays)
        tried = [each for each in self._sizes.values() if each.costs]
        pays = any(each.pays for each in tried) or not any(each.is_settled for each in tried)
        if self._on_change and pays != self._pays:
            self._pays = pays
            self._on_change(pays)

    def _publish(self, size: _Size, may_merge: bool) -> None:
        cost = size.cost.merging_up_to(size.most_elements)
        self.learned.costs[size.number] = cost if may_merge or not self._on_change else NEVER_MERGED

    def _elements(self, job: Job) -> int:
        """Of each member; 0 for a request that could not be merged, or whose caller has gone."""
        extent = self._merger.extent_if_ordinary(job.inputs, ())
        return extent.elements // job.count if extent else 0


def _setting(job: Job) -> Hashable:
    return tuple(job.output_names), job.run and job.run.control.is_crowded


def _are_comparable(merged: _Timing, alone: _Timing) -> bool:
    return (
        merged.setting == alone.setting
        and min(merged.cpu_ns, alone.cpu_ns) > 0
        and 0 < alone.elements * _MIN_SIZE_RATIO <= merged.elements
        and alone.ended_ns - merged.ended_ns <= _NEIGHBOURING_NS + 2 * alone.cpu_ns
    )
