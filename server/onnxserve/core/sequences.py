"""A request's place in a sequence of requests, between which a model keeps state."""

from collections.abc import Callable
from typing import Any, NamedTuple

from onnxserve.core.errors import InvalidInput

ID_HEADER, START_HEADER = b"x-sequence-id", b"x-sequence-start"
END_HEADER, NUMBER_HEADER = b"x-sequence-end", b"x-sequence-step"
# With these, an example is a whole sequence. Its id suits a model that takes it as an int32, and
# is far from those that callers count up to.
ONE_STEP_HEADERS = {
    "x-sequence-id": "2147483647",
    "x-sequence-start": "true",
    "x-sequence-end": "true",
}
ONE_STEP_OPTIONS = [word for pair in ONE_STEP_HEADERS.items() for word in ("-H", ": ".join(pair))]
_MAX_ID_CHARACTERS = 128  # As in Triton.

# Whose it is (a digest of the caller's key, or nothing on a server without keys), and its id.
SequenceKey = tuple[bytes, str]
# Takes what it joined with, the step, and whether that counts. None means that nobody knows.
Decide = Callable[[Any, "SequenceStep", bool | None], None]


class SequenceFields(NamedTuple):
    """What a request says, in its parameters or its headers."""

    id: str  # A number counts as its digits.
    is_start: bool
    is_end: bool
    number: int

    @classmethod
    def checked(cls, text: str, is_start: bool, is_end: bool, number: int) -> "SequenceFields":
        if len(text) > _MAX_ID_CHARACTERS:
            raise InvalidInput(
                f"the sequence id has {len(text)} characters; the limit is {_MAX_ID_CHARACTERS}"
            )
        if number and is_start != (number == 1):
            raise InvalidInput(
                f"the request is step {number} of its sequence, and "
                f"{'has' if is_start else 'lacks'} the start flag, which belongs to step 1"
            )
        return cls(text, is_start, is_end, number)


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
