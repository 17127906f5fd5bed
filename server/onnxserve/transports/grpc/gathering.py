"""Lets a backlog of calls that grpcio hands over one by one go on together.

Taken singly, each finds the CPU's caches emptied by grpcio's own work, and has no other to be
merged with. No clock is involved: calls go on as soon as the loop has turned a few times idly.
"""

import asyncio

_IDLE_TURNS = 16
_MAX_GATHERED = 16


class Gathering:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: list[asyncio.Future[None]] = []
        self._idle_turns = 0

    def note_activity(self) -> None:
        self._idle_turns = 0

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
