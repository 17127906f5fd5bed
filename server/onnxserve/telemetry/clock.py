"""Turns the monotonic clock's times into dates that keep their order."""

import time

_TOLERANCE_NS = 1_000_000
_offset_ns = time.time_ns() - time.monotonic_ns()


def epoch_offset_ns() -> int:
    """What to add to a monotonic time. It changes only when the machine's date has been set.

    A thread may be held up between reading one clock and the other, so an offset that was measured
    afresh each time would put requests in the wrong order.
    """
    global _offset_ns
    before_ns, epoch_ns, after_ns = time.monotonic_ns(), time.time_ns(), time.monotonic_ns()
    if not before_ns - _TOLERANCE_NS <= epoch_ns - _offset_ns <= after_ns + _TOLERANCE_NS:
        _offset_ns = epoch_ns - after_ns
    return _offset_ns
