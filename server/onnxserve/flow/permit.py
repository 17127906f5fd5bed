"""The bound on the memory that one worker's requests hold, from their arrival to their reply."""

import asyncio
from collections import defaultdict

from onnxserve.core.errors import TooLarge, Unavailable
from onnxserve.flow.offload import is_vast

# Requests and replies this small are bounded by their number, so large ones cannot crowd them out.
FREE_BYTES = 64 * 1024


class Budget:
    """For the event loop only."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = self.free_bytes = limit_bytes
        self.parsing: dict[bool, asyncio.Lock] = defaultdict(asyncio.Lock)


class Permit:
    """One request's share of the budget. Its transport releases it once the reply has left."""

    __slots__ = ("_budget", "held_bytes")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.held_bytes = 0

    def fits(self, size_bytes: int) -> bool:
        return size_bytes <= max(FREE_BYTES, self.held_bytes + self._budget.free_bytes)

    def require_room(self, size_bytes: int) -> None:
        if not self.fits(size_bytes):
            raise over_budget()

    def require_within_limit(self, size_bytes: int, what: str) -> None:
        """For what could never fit, however long its caller tried."""
        if size_bytes > (limit_bytes := self._budget.limit_bytes):
            raise TooLarge(
                f"{what} would take {size_bytes} bytes, over the limit of {limit_bytes} "
                "(--max-buffered-bytes)"
            )

    def receive(self, size_bytes: int) -> None:
        """Holds what has arrived of the request. Raises Unavailable unless that fits."""
        self.require_room(size_bytes)
        self.hold(size_bytes)

    def exchange(self, size_bytes: int) -> None:
        """Holds the request's tensors, its outputs or its reply in place of what it held.

        They exist already, so one request may overdraw. Raises Unavailable while another has.
        """
        if size_bytes > max(FREE_BYTES, self.held_bytes):
            self.require_room(FREE_BYTES + 1)
        self.hold(size_bytes)

    def turn_to_parse(self, work_bytes: int) -> asyncio.Lock:
        """A parsed body takes many times its size, so large ones become tensors one by one."""
        return self._budget.parsing[is_vast(work_bytes)]

    def release(self) -> None:
        self.hold(0)

    def hold(self, size_bytes: int) -> None:
        size_bytes = size_bytes if size_bytes > FREE_BYTES else 0
        self._budget.free_bytes -= size_bytes - self.held_bytes
        self.held_bytes = size_bytes


def over_budget() -> Unavailable:
    return Unavailable(
        "the server holds too many large requests and replies (--max-buffered-bytes)"
    )
