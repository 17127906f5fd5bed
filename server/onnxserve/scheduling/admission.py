"""Decides whether one model's queue takes another request. Only the event loop changes it."""

import statistics

from onnxserve.core.errors import Unavailable

_RUNS_PER_ESTIMATE = 8
# Run times vary, so a request must be expected to finish within this share of its time.
_USABLE_SHARE = 0.7


class Admission:
    def __init__(self, max_waiting: int, max_bytes: int, concurrency: int) -> None:
        self.max_requests = max_waiting + concurrency
        self._max_bytes = max_bytes
        self._concurrency = concurrency
        self._requests = 0
        self._bytes = 0
        self._recent_runs: list[tuple[int, int]] = []  # The time of each, and its requests.
        self._typical_request_s = 0.0
        self.typical_run_ns = 0

    def check(self, size_bytes: int, timeout_s: float) -> None:
        """Raises Unavailable. A request that can run at once is always admitted."""
        if self._requests >= self._concurrency:
            if self._requests >= self.max_requests:
                raise Unavailable("the model's queue is full (queue.max_requests)")
            if self._bytes + size_bytes > self._max_bytes:
                raise Unavailable("the model's queue is full (queue.max_bytes)")
            # Without this, under overload every request starts just too late, and none succeeds.
            expected_s = (self._requests / self._concurrency + 1) * self._typical_request_s
            if expected_s > timeout_s * _USABLE_SHARE:
                raise too_busy(timeout_s)

    def admit(self, size_bytes: int, timeout_s: float) -> None:
        self.check(size_bytes, timeout_s)
        self._requests += 1
        self._bytes += size_bytes

    def release(self, size_bytes: int) -> None:
        self._requests -= 1
        self._bytes -= size_bytes

    def note_run(self, duration_ns: int, request_count: int) -> None:
        runs = self._recent_runs
        runs.append((duration_ns, request_count))
        if len(runs) == _RUNS_PER_ESTIMATE:
            self._typical_request_s = statistics.median(ns / count for ns, count in runs) / 1e9
            self.typical_run_ns = statistics.median_low(ns for ns, _ in runs)
            runs.clear()


def too_busy(timeout_s: float) -> Unavailable:
    return Unavailable(f"the model is too busy to answer within {timeout_s:.3g} seconds")
