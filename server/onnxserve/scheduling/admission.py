"""Decides how many more requests one model's queue takes. For the event loop only."""

from collections import deque
from collections.abc import Iterable, Sequence
from statistics import median_low

from onnxserve.core.errors import TooBusy, Unavailable
from onnxserve.scheduling.job import Job

# Run times vary, so a request must be expected to finish within this share of its time.
USABLE_SHARE = 0.7
# What was measured is forgotten after this long, or after twice its run if that is longer.
MEMORY_NS = 2 * 10**9
_RUNS_PER_ESTIMATE = 5


class _RunTimes:
    """Recent runs of requests whose sizes lie within a factor of two."""

    __slots__ = ("byte_ns", "forgotten_at_ns", "run_ns", "samples")

    def __init__(self) -> None:
        self.samples: deque[tuple[float, int]] = deque(maxlen=_RUNS_PER_ESTIMATE)
        self.byte_ns, self.run_ns, self.forgotten_at_ns = 0.0, 0, 0

    def add(self, byte_ns: float, run_ns: int, now_ns: int) -> None:
        if now_ns > self.forgotten_at_ns:
            self.samples.clear()
        self.samples.append((byte_ns, run_ns))
        # One run alone may be slow by chance.
        self.byte_ns, self.run_ns = median_low(self.samples) if len(self.samples) > 1 else (0, 0)
        self.forgotten_at_ns = now_ns + max(MEMORY_NS, 2 * run_ns)


class Admission:
    def __init__(self, max_waiting: int, max_bytes: int, concurrency: int) -> None:
        self.max_requests = max_waiting + concurrency
        self._max_bytes = max_bytes
        self._concurrency = concurrency
        self._requests = self._bytes = self._backlog_ns = 0
        self._run_times: dict[int, _RunTimes] = {}  # By the bit length of a request's size.

    def room(self, size_bytes: int, left_ns: int, now_ns: int) -> tuple[int, str]:
        """How many requests of this size fit, and what limits that. Free slots are always given."""
        count, limit = self.max_requests - self._requests, "queue.max_requests"
        if (by_bytes := (self._max_bytes - self._bytes) // (size_bytes or 1)) < count:
            count, limit = by_bytes, "queue.max_bytes"
        # Without this, under overload every request starts just too late, and none succeeds.
        own_ns, run_ns = self._expected(size_bytes, now_ns)
        spare_ns = (left_ns * USABLE_SHARE - run_ns) * self._concurrency - self._backlog_ns
        if (by_time := int(spare_ns // (own_ns or 1)) + 1) < count:
            count, limit = by_time, ""
        return max(count, self._concurrency - self._requests, 0), limit

    def enter(self, job: Job) -> None:
        self._requests += job.count
        self._bytes += job.size_bytes * job.count
        self._estimate(job, job.queued_ns)

    def leave(self, job: Job) -> None:
        self._requests -= job.count
        self._bytes -= job.size_bytes * job.count
        self._backlog_ns -= job.expected[0]

    def hopeless(self, waiting: Iterable[Job], now_ns: int) -> list[Job]:
        """Those that were let in before it was known that the work ahead outlasts them."""
        found, ahead_ns = [], 0
        for job in waiting:
            self._estimate(job, now_ns)
            own_ns, run_ns = job.expected
            if ahead_ns and now_ns + ahead_ns / self._concurrency + run_ns > job.deadline.at_ns:
                found.append(job)
            else:
                ahead_ns += own_ns
        return found

    def note_run(self, jobs: Sequence[Job], run_ns: int, now_ns: int) -> None:
        byte_ns = run_ns / sum([(job.size_bytes or 1) * job.count for job in jobs])
        for size_class in {job.size_bytes.bit_length() for job in jobs}:
            if size_class not in self._run_times:
                self._run_times[size_class] = _RunTimes()
            self._run_times[size_class].add(byte_ns, run_ns, now_ns)

    def _estimate(self, job: Job, now_ns: int) -> None:
        own_ns, run_ns = self._expected(job.size_bytes, now_ns)
        self._backlog_ns += own_ns * job.count - job.expected[0]
        job.expected = own_ns * job.count, run_ns

    def _expected(self, size_bytes: int, now_ns: int) -> tuple[int, int]:
        """Nothing for a size that has not run lately: such requests are let in, and teach."""
        times = self._run_times.get(size_bytes.bit_length())
        if times is None or now_ns > times.forgotten_at_ns:
            return 0, 0
        return int(times.byte_ns * (size_bytes or 1)), times.run_ns


def no_room(limit: str, timeout_s: float) -> Unavailable:
    """An empty `limit` stands for time."""
    if limit:
        return Unavailable(f"the model's queue is full ({limit})")
    return TooBusy(f"the model is too busy to answer within {timeout_s:.3g} seconds")
