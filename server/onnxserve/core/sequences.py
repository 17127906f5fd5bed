"""A request's place in a sequence of requests, between which a model keeps state."""

from collections.abc import Callable
from typing import Any

# Whose it is (a digest of the caller's key, or nothing on a server without keys), and its id.
SequenceKey = tuple[bytes, str]
# Takes what it joined with, the step, and whether that counts. None means that nobody knows.
Decide = Callable[[Any, "SequenceStep", bool | None], None]


class SequenceStep:
    """For the event loop only.

    A run does not change a sequence. Its new state is set aside, and the sequence waits, until
    whoever answers the caller decides. So a request that fails anywhere, even while its reply is
    written or in another member of an ensemble, leaves every state as it was.
    """

    __slots__ = ("_joined", "is_end", "is_over", "is_start", "key", "number")

    def __init__(self, key: SequenceKey, is_start: bool, is_end: bool, number: int) -> None:
        self.key, self.is_start, self.is_end = key, is_start, is_end
        self.number = number  # Its place, from 1, if the caller says; otherwise 0.
        self.is_over = False
        self._joined: list[tuple[Decide, Any]] = []

    def join(self, decide: Decide, token: Any) -> None:
        """For whoever has taken the step, and holds its sequence until it is decided."""
        if self.is_over:
            decide(token, self, False)
        else:
            self._joined.append((decide, token))

    def take_back(self) -> None:
        """Undoes it wherever it has been taken, so that its request can be run again."""
        self.end(False)
        self.is_over = False

    def end(self, counts: bool | None) -> None:
        joined, self._joined, self.is_over = self._joined, [], True
        for decide, token in joined:
            decide(token, self, counts)
