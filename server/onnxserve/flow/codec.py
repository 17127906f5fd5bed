"""What the flow asks of a wire format. A codec does no I/O, and any thread may call it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from onnxserve.core.errors import ServeError
from onnxserve.core.tensors import INLINE_BYTES, Array, Stack, Value
from onnxserve.flow.request import Reply, Request
from onnxserve.models.info import ModelInfo

# Writes a dialect's JSON error body from the HTTP status and the message.
ErrorBody: TypeAlias = Callable[[int, str], bytes]
# Takes requests of one form, and each output of them all.
Encode: TypeAlias = Callable[[Sequence[Request], Mapping[str, Stack]], list[Reply]]


class Decoding(Protocol):
    """A request's encoded files, which become tensors before it runs. Both steps block."""

    tensor_bytes: int  # Once it has been measured.

    def measure(self) -> int:
        """Reads only their headers, and gives the most bytes that `decode` will hold."""

    def decode(self, check_wanted: Callable[[], None]) -> None:
        """It calls `check_wanted` now and then, and lets it raise."""


@dataclass(slots=True)
class Decoded:
    """One request's checked tensors, and the way to read and answer all of its form."""

    inputs: dict[str, Value]
    output_names: Sequence[str]  # Empty means all.
    encode: Encode
    # Gives each input of such requests, from their `values` and form. It need not word errors, and
    # may refuse what is valid, but whatever it takes must be what `decode` gives for each alone.
    stack: Callable[[Sequence[Request], Hashable], dict[str, Array]] | None = None
    timeout_s: float | None = None
    timeout_advice: str = ""  # Added to the error if the request's time runs out for that timeout.
    decoding: Decoding | None = None  # It puts its tensors into `inputs`, and checks them all.


class Part(NamedTuple):
    """Members of a `Work` that have the same shapes. Each is run as a request of its own is."""

    stacks: Mapping[str, Stack]  # Each input of them all.
    member_count: int
    output_names: Sequence[str]

    @classmethod
    def of_one(cls, inputs: Mapping[str, Value], output_names: Sequence[str]) -> "Part":
        return cls({name: _stack_of(value) for name, value in inputs.items()}, 1, output_names)


def _stack_of(value: Value) -> Stack:
    return value[None] if isinstance(value, np.ndarray) else [value]


class Work(Protocol):
    """A request that takes any number of runs, such as a list of texts."""

    size: int  # In any unit that grows with the time of its runs; a short sentence is about 50.
    answer_cost: int  # Of making the reply from each byte that it keeps, as `run_sized` counts.

    @property
    def work_bytes(self) -> int:
        """What `prepare` costs, likewise."""

    def prepare(self, check_wanted: Callable[[], None]) -> list[Part]:
        """It calls `check_wanted` now and then, and lets it raise."""

    def keep(self, index: int, members: range, outputs: Mapping[str, Stack]) -> int:
        """Keeps what it needs of the outputs of some of a part, and gives that size in bytes."""

    def blame(self, index: int, member: int, error: ServeError) -> ServeError:
        """The request's error, where that member of that part has failed alone."""


@dataclass(slots=True)
class DecodedWork:
    work: Work
    encode: Callable[[], Reply]  # Once the work has kept all its outputs.
    decoding: Decoding | None = None  # Before the work is prepared.


@dataclass(eq=False)
class Codec:
    max_values: int

    dialect = ""  # For metrics.
    reads_query = False
    inline_bytes = INLINE_BYTES  # No smaller body is worth a thread, whatever it holds.

    def error_body(self, status: int, message: str) -> bytes | None:
        """Where it is not the route's."""
        return None

    def work_bytes(self, request: Request) -> int:
        """What parsing and decoding a large body cost, as `run_sized` counts. It never raises."""
        return len(request.body)

    def parse(self, request: Request, is_hasty: bool = False) -> None:
        """Sets the request's `message`. It may also name the model, or hand over to a codec.

        A hasty parse is only for `split`. It may leave checks to `stack`, and raise anything.
        """
        raise NotImplementedError

    def timeout_in_body_s(self, request: Request) -> float | None:
        """Of one that is parsed, and must wait before it is decoded. It never raises."""
        return None

    def peek(self, request: Request) -> bool:
        """Whether a body that is too large for a group names a sequence. It never raises.

        If so, it sets the request's model, and any `sequence_fields`. That is for formats in
        which a caller may send several requests in order without waiting.
        """
        return False

    def split(self, request: Request) -> Hashable:
        """Moves the tensors' data from `message` to `values`, and gives the form that is left.

        Requests of one form differ only in that data and their `id`. None, or an error, leaves
        the request on its own.
        """
        return None

    def decode(self, request: Request, info: ModelInfo) -> Decoded | DecodedWork:
        raise NotImplementedError
