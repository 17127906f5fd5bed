"""How a shadow's answers compare with those of a version that serves."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxserve.telemetry.histograms import Histogram

DIFFERENCE_BOUNDS = [0.0, *(10.0**power for power in range(-6, 4))]


class ShadowKey(NamedTuple):
    model: str
    version: int
    serving_version: int


@dataclass(slots=True)
class ShadowStatistics:
    # `same`, `different`, `dropped`, or the outcome of the shadow's error.
    outcomes: Counter[str] = field(default_factory=Counter)
    differing_outputs: Counter[str] = field(default_factory=Counter)
    # Of each answer's largest difference. Not cumulative; the last is for what lies beyond.
    differences: list[int] = field(default_factory=lambda: [0] * (len(DIFFERENCE_BOUNDS) + 1))
    difference_total: float = 0.0
    largest_difference: float = 0.0
    # Of the same requests.
    serving_runs: Histogram = field(default_factory=Histogram)
    shadow_runs: Histogram = field(default_factory=Histogram)

    def add(
        self, outputs: Sequence[str], difference: float | None, serving_ns: int, shadow_ns: int
    ) -> None:
        self.outcomes["different" if outputs else "same"] += 1
        self.differing_outputs.update(outputs)
        self.serving_runs.add(serving_ns)
        self.shadow_runs.add(shadow_ns)
        if difference is not None:
            self.differences[bisect_left(DIFFERENCE_BOUNDS, difference)] += 1
            self.difference_total += difference
            self.largest_difference = max(self.largest_difference, difference)

    def include(self, other: "ShadowStatistics") -> None:
        self.outcomes.update(other.outcomes)
        self.differing_outputs.update(other.differing_outputs)
        self.differences = list(map(sum, zip(self.differences, other.differences, strict=True)))
        self.difference_total += other.difference_total
        self.largest_difference = max(self.largest_difference, other.largest_difference)
        self.serving_runs.include(other.serving_runs)
        self.shadow_runs.include(other.shadow_runs)
