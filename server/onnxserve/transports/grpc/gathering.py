"""Lets a backlog of calls that grpcio hands over one by one go on together.

Taken singly, each finds the CPU's caches emptied by grpcio's own work, and has no other to be
merged with. Nothing sleeps: calls go on as soon as the loop has turned a few times idly.
"""

import asyncio
import time

_IDLE_TURNS = 16
_MAX_GATHERED = 16
# Calls that begin further apart than this are no backlog.
_BACKLOG_GAP_S = 0.0015


class Gathering:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: list[asyncio.Future[None]] = []
        self._idle_turns = 0
        self._last_began = self._usual_gap_s = 0.0

    @property
    def has_backlog(self) -> bool:
        return self._usual_gap_s < _BACKLOG_GAP_S

    def note_call(self) -> None:
        now = time.monotonic()
        gap_s = min(now - self._last_began, 4 * _BACKLOG_GAP_S)
        self._usual_gap_s += (gap_s - self._usual_gap_s) / 16
        self._last_began, self._idle_turns = now, 0

    def join(self) -> asyncio.Future[None]:
        if not self._waiting:
            self._loop.call_soon(self._on_turn)
        self._idle_turns = 0
        self._waiting.append(self._loop.create_future())
        return self._waiting[-1]

    def _on_turn(self) -> None:
        self._idle_turns += 1
        if self._idle_turns < _IDLE_TURNS and len(self._waiting) < _MAX_GATHERED:
            self._loop.call_soon(self._on_turn)
            return
        for waiter in self._waiting:
            if not waiter.done():
                waiter.set_result(None)
        self._waiting.clear()
