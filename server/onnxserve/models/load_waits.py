"""Callers who wait for a model that is loaded on demand. For the event loop only."""

import asyncio
import functools
import time
from collections.abc import Callable

from onnxserve.control import messages as control
from onnxserve.core.errors import DeadlineExceeded, ServeError, Unavailable, quoted
from onnxserve.scheduling.job import Deadline
from onnxserve.telemetry.histograms import Histogram

# Hears of None once it is worth looking for the model again.
OnEnd = Callable[[ServeError | None], None]

_MAX_CALLERS_PER_MODEL = 1024
# Others are asked for later, and only if their callers are still there. A model that takes long,
# as when its files are still being written, gives up its turn.
_MODELS_AT_ONCE = 4
_LONGEST_TURN_S = 1.0


class NotLoadedYet(Unavailable):
    """Whoever can wait for the model does, and others pass this on."""

    def __init__(self, name: str, waits: "LoadWaits | None" = None) -> None:
        super().__init__(f"model {quoted(name)} is not loaded yet")
        self._name, self._waits = name, waits

    def wait(self, deadline: Deadline, on_end: OnEnd) -> Callable[[], None]:
        """`on_end` is called later and once, unless the function that this gives comes first."""
        assert self._waits
        return self._waits.add(self._name, deadline, on_end)

    async def ended(self, deadline: Deadline) -> None:
        """Raises what `wait` would tell of."""
        outcomes: asyncio.Queue[ServeError | None] = asyncio.Queue()
        leave = self.wait(deadline, outcomes.put_nowait)
        try:
            if error := await outcomes.get():
                raise error
        finally:
            leave()


class _Caller:
    __slots__ = ("began_ns", "on_end", "timer")

    timer: asyncio.TimerHandle

    def __init__(self, on_end: OnEnd) -> None:
        self.on_end, self.began_ns = on_end, time.monotonic_ns()


class LoadWaits:
    def __init__(self, report: Callable[[object], None]) -> None:
        self.times = Histogram()  # Of the waits that a load has ended.
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._callers: dict[str, dict[_Caller, None]] = {}
        self._unasked: dict[str, None] = {}  # In order.
        self._turns: dict[str, asyncio.TimerHandle] = {}

    def add(self, name: str, deadline: Deadline, on_end: OnEnd) -> Callable[[], None]:
        if name not in self._callers:
            self._callers[name], self._unasked[name] = {}, None
            self._ask()
        caller, callers = _Caller(on_end), self._callers[name]
        left_s = (deadline.at_ns - caller.began_ns) / 1e9
        error: ServeError = DeadlineExceeded(
            f"no answer within {deadline.timeout_s:.3g} seconds: "
            f"model {quoted(name)} was still loading"
        )
        if len(callers) >= _MAX_CALLERS_PER_MODEL:
            left_s = 0
            error = Unavailable(f"too many requests wait for model {quoted(name)} to load")
        callers[caller] = None
        caller.timer = self._loop.call_later(max(left_s, 0), self._refuse, name, caller, error)
        return functools.partial(self._remove, name, caller)

    def note_unheld(self, name: str) -> None:
        """The supervisor may not have known of the model when it was asked."""
        if name in self._callers and name not in self._unasked:
            self._report(control.Hold(name))

    def end(self, name: str, error: ServeError | None = None) -> None:
        """The model has loaded, failed or gone."""
        self._unasked.pop(name, None)
        now_ns = time.monotonic_ns()
        for caller in self._callers.pop(name, ()):
            caller.timer.cancel()
            self.times.add(now_ns - caller.began_ns)
            caller.on_end(error)
        self._end_turn(name)

    def _ask(self) -> None:
        while self._unasked and len(self._turns) < _MODELS_AT_ONCE:
            del self._unasked[name := next(iter(self._unasked))]
            self._report(control.Hold(name))
            if name not in self._turns:
                self._turns[name] = self._loop.call_later(_LONGEST_TURN_S, self._end_turn, name)

    def _end_turn(self, name: str) -> None:
        if timer := self._turns.pop(name, None):
            timer.cancel()
            self._ask()

    def _refuse(self, name: str, caller: _Caller, error: ServeError) -> None:
        self._remove(name, caller)
        caller.on_end(error)

    def _remove(self, name: str, caller: _Caller) -> None:
        """A load that was asked for goes on, or one that outlasts deadlines would never end."""
        caller.timer.cancel()
        callers = self._callers.get(name, {})
        if caller in callers:
            del callers[caller]
            if not callers:
                del self._callers[name]
                self._unasked.pop(name, None)
