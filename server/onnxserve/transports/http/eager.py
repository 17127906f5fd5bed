"""Runs a coroutine at once and without a Task, which costs as much as decoding a small request."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class EagerRun:
    """The coroutine may await futures, but has no current task, which `asyncio.timeout` needs."""

    __slots__ = ("_awaited", "_coroutine", "_must_cancel")

    def __init__(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._coroutine = coroutine
        self._awaited: asyncio.Future[Any] | None = None
        self._must_cancel = False

    def step(self, _finished: object = None) -> None:
        """Call it once, to begin. It runs the coroutine up to the next thing that it waits for."""
        self._awaited = None
        try:
            if self._must_cancel:
                self._must_cancel = False
                awaited = self._coroutine.throw(asyncio.CancelledError())
            else:
                awaited = self._coroutine.send(None)
        except (StopIteration, asyncio.CancelledError):
            return
        awaited._asyncio_future_blocking = False  # As asyncio asks of whatever drives a coroutine.
        awaited.add_done_callback(self.step)
        self._awaited = awaited

    def cancel(self) -> None:
        if self._awaited is None or not self._awaited.cancel():
            self._must_cancel = True
