"""Between a program's event loops and an engine's, which runs in a thread of its own."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Callable
from typing import Any

from onnxserve.core.errors import Unavailable

log = logging.getLogger(__name__)

_Loop = asyncio.AbstractEventLoop
_Step = tuple[Callable[..., object], tuple[Any, ...]]

_DRAIN_CHECK_S = 0.005


class Bridge:
    """What one turn of a loop sends crosses together and in order.

    Waking another thread costs more than a small request does, and only requests that arrive
    together can be decoded together.
    """

    def __init__(self) -> None:
        """Make it on the engine's loop."""
        self._loop = asyncio.get_running_loop()
        self._is_open = True
        # By the loop that sends and the one that receives. Only the first touches an entry.
        self._unsent: dict[tuple[_Loop, _Loop], list[_Step]] = {}
        self._waiting: dict[asyncio.Future[Any], Callable[[], object]] = {}

    # For the program's loops.

    def expect(self, answer: asyncio.Future[Any], abandon: Callable[[], object]) -> None:
        """The engine does not stop before `forget`, unless it fails `answer` and calls `abandon`.

        Raises Unavailable once it is stopping.
        """
        self._waiting[answer] = abandon  # First, so that `drain` sees it or it sees `drain`.
        if not self._is_open:
            self.forget(answer)
            raise Unavailable("the engine is stopping")

    def forget(self, answer: asyncio.Future[Any]) -> None:
        self._waiting.pop(answer, None)

    def to_engine(self, step: Callable[..., object], *arguments: object) -> None:
        self.send(self._loop, step, *arguments)

    # For either side.

    def send(self, target: _Loop, step: Callable[..., object], *arguments: object) -> None:
        source = asyncio.get_running_loop()
        if (steps := self._unsent.get((source, target))) is None:
            steps = self._unsent[source, target] = []
            source.call_soon(self._flush, source, target)
        steps.append((step, arguments))

    # For the engine's loop.

    def settle(self, answer: asyncio.Future[Any], outcome: object) -> None:
        """An exception is raised to whoever waits."""
        self.send(answer.get_loop(), _settle, answer, outcome)

    async def drain(self, timeout_s: float) -> None:
        """Refuses new calls, and fails those that are not answered in time."""
        self._is_open = False
        deadline = self._loop.time() + timeout_s
        while self._waiting and self._loop.time() < deadline:
            await asyncio.sleep(_DRAIN_CHECK_S)
        for answer, abandon in self._waiting.copy().items():
            abandon()
            self.settle(answer, Unavailable("the engine stopped before it had answered"))

    def _flush(self, source: _Loop, target: _Loop) -> None:
        steps = self._unsent.pop((source, target))
        with contextlib.suppress(RuntimeError):  # That loop has closed.
            # One caller's context variables must not follow everyone's requests.
            target.call_soon_threadsafe(_take, steps, context=contextvars.Context())


def _take(steps: list[_Step]) -> None:
    for step, arguments in steps:
        try:
            step(*arguments)
        except Exception:  # The other steps are other callers'.
            log.exception("a call between the program and its engine failed")


def _settle(answer: asyncio.Future[Any], outcome: object) -> None:
    if answer.done():
        return
    if isinstance(outcome, Exception):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
