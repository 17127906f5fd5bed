"""One call's deadline, and when to try it again. Never sleeps, so both clients can use it."""

import math
import random
import time

from onnxserve_client._errors import DeadlineExceeded, Unavailable

_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 8.0
_LONGEST_TIMEOUT_S = 20 * 24 * 3600  # Timers overflow not far beyond.


class Attempts:
    def __init__(self, timeout_s: float, retries: int) -> None:
        if not 0 < timeout_s < math.inf:
            raise ValueError(f"timeout_s is {timeout_s}; expected a finite number above 0")
        self._timeout_s = timeout_s = min(timeout_s, _LONGEST_TIMEOUT_S)
        self._deadline = time.monotonic() + timeout_s
        self._retries_left = retries
        self._backoff_s = _FIRST_PAUSE_S

    def remaining_s(self) -> float:
        """Raises once there is none."""
        remaining_s = self._deadline - time.monotonic()
        if remaining_s <= 0:
            raise self.expired()
        return remaining_s

    def expired(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"no answer within {self._timeout_s:.3g} seconds")

    def pause_after(self, refusal: Unavailable, is_repeatable: bool) -> float:
        """Seconds to wait before the next attempt. Raises the refusal if there can be none."""
        # The server's own refusals say when to return. A proxy's may come after the call has run.
        if refusal.retry_after_s is None and not is_repeatable:
            raise refusal
        # The random part keeps callers that were refused together from returning together.
        pause_s = (refusal.retry_after_s or 0) + self._backoff_s * random.uniform(0.5, 1)
        if self._retries_left <= 0 or time.monotonic() + pause_s >= self._deadline:
            raise refusal
        self._retries_left -= 1
        self._backoff_s = min(2 * self._backoff_s, _LONGEST_PAUSE_S)
        return pause_s
