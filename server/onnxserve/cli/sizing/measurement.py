"""What came of sending requests at one rate."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Seconds = NDArray[np.float64]

REQUESTS_FOR_P99 = 100
# A rate this much over what the server can carry makes latency grow by as much of each second.
_MAX_LATENCY_GROWTH = 0.02
_MIN_REQUESTS_FOR_TREND = 40


@dataclass(frozen=True, slots=True)
class Measurement:
    """A request that failed or got no reply has an endless latency."""

    rate: float  # Requests a second.
    requests: int
    failures: int
    p50_s: float
    p99_s: float
    falls_behind: bool = False  # A short run can end before a growing queue breaks the bound.
    generator_load: float = 0.0  # The share of one core that it took.
    generator_delay_s: float = 0.0  # The p99 of how late it was, with a connection at hand.

    def holds(self, bound_s: float) -> bool:
        return self.p99_s <= bound_s and not self.falls_behind


def percentile(values: Seconds, share: float) -> float:
    """By nearest rank, so the p99 of fewer than 100 values is the largest."""
    return float(np.sort(values)[math.ceil(share * len(values)) - 1]) if len(values) else 0.0


def falls_behind(due_s: Seconds, latencies_s: Seconds) -> bool:
    """Whether latency rises from each third of the run to the next, and by more than chance."""
    if len(due_s) < _MIN_REQUESTS_FOR_TREND:
        return False
    first, middle, last = (percentile(each, 0.5) for each in np.array_split(latencies_s, 3))
    span_s = float(due_s[-1] - due_s[0]) * 2 / 3
    return first < middle < last and last - first > max(_MAX_LATENCY_GROWTH * span_s, first)
