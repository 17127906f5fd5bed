"""The time that the command has, and its progress bar."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from time import perf_counter as now
from typing import NoReturn, Self

from tqdm import tqdm

from onnxserve.core.errors import CommandFailed, printable

DEFAULT_LIMIT_S = 120.0
# The rest is for Python to start, and for the last server to stop.
_USABLE_SHARE = 0.92


class OutOfTime(CommandFailed):
    pass


class Clock:
    def __init__(self, limit_s: float) -> None:
        self._limit_s, self._began_at = limit_s, now()
        self.ends_at = self._began_at + _USABLE_SHARE * limit_s
        self.scale = limit_s / DEFAULT_LIMIT_S  # Every planned span is multiplied by it.
        layout = "{percentage:3.0f}% |{bar:20}| {n:.0f} of at most {total:.0f} s  {desc}"
        self._bar = tqdm(total=limit_s, bar_format=layout, leave=False, disable=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    @property
    def left_s(self) -> float:
        return self.ends_at - now()

    def tick(self) -> None:
        self._bar.n = min(now() - self._began_at, self._limit_s)
        self._bar.refresh()

    def show(self, activity: str) -> None:
        self._bar.set_description_str(printable(activity), refresh=False)
        self.tick()

    def say(self, line: str) -> None:
        """Unlike the bar, it stays, and is also written where there is no terminal."""
        self._bar.write(printable(line), file=sys.stderr)

    def out_of_time(self, activity: str) -> OutOfTime:
        return OutOfTime(
            f"{activity} did not end within the {self._limit_s:g} seconds of --time-limit; raise it"
        )

    @contextlib.contextmanager
    def limiting(self, activity: str, spare_s: float = 0) -> Iterator[None]:
        """Interrupts blocking code with OutOfTime once only `spare_s` are left."""

        def interrupt(*_: object) -> NoReturn:
            raise self.out_of_time(activity)

        self.show(activity)
        before = signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, max(self.left_s - spare_s, 0.001))
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
