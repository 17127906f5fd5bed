"""Counts of durations."""

from bisect import bisect_left
from dataclasses import dataclass, field

# The upper bounds of a histogram's buckets, from 50 microseconds to 100 seconds.
BUCKET_BOUNDS_NS = [step * 10**power for power in range(3, 10) for step in (50, 100, 250)][:-1]


@dataclass(slots=True)
class Tally:
    count: int = 0
    total_ns: int = 0

    def add(self, duration_ns: int, count: int = 1) -> None:
        self.count += count
        self.total_ns += duration_ns * count

    def include(self, other: "Tally") -> None:
        self.count += other.count
        self.total_ns += other.total_ns


@dataclass(slots=True)
class Histogram(Tally):
    # Not cumulative. The last is for what lies beyond all bounds.
    buckets: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_BOUNDS_NS) + 1))

    def add(self, duration_ns: int, count: int = 1) -> None:
        self.count += count
        self.total_ns += duration_ns * count
        self.buckets[bisect_left(BUCKET_BOUNDS_NS, duration_ns)] += count

    def include(self, other: Tally) -> None:
        assert isinstance(other, Histogram)
        Tally.include(self, other)
        self.buckets = [own + more for own, more in zip(self.buckets, other.buckets, strict=True)]
