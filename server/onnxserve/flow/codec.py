"""What the flow asks of a wire format. A codec does no I/O, and any thread may call it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from onnxserve.core.tensors import Array, Stack, Value
from onnxserve.flow.request import Reply, Request
from onnxserve.models.info import ModelInfo

# Writes a dialect's JSON error body from the HTTP status and the message.
ErrorBody: TypeAlias = Callable[[int, str], bytes]
# Takes requests of one form, and each output of them all.
Encode: TypeAlias = Callable[[Sequence[Request], Mapping[str, Stack]], list[Reply]]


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


class Work(Protocol):
    """A task's request, which takes any number of runs."""

    size: int  # In any unit that grows with the time of its runs; a short sentence is about 50.
    work_bytes: int  # What `prepare` costs, as `run_sized` counts.
    output_names: Sequence[str]

    def prepare(self, check_wanted: Callable[[], None]) -> list[dict[str, Value]]:
        """The inputs of each run. It calls `check_wanted` now and then, and lets it raise."""

    def keep(self, index: int, outputs: Mapping[str, Value]) -> int:
        """Keeps what it needs of one run's outputs, and gives the size of that in bytes."""


@dataclass(slots=True)
class DecodedWork:
    work: Work
    encode: Callable[[], Reply]  # Once the work has kept all its outputs.


@dataclass(eq=False)
class Codec:
    max_values: int

    dialect = ""  # For metrics.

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

    def split(self, request: Request) -> Hashable:
        """Moves the tensors' data from `message` to `values`, and gives the form that is left.

        Requests of one form differ only in that data and their `id`. None, or an error, leaves
        the request on its own.
        """
        return None

    def decode(self, request: Request, info: ModelInfo) -> Decoded | DecodedWork:
        raise NotImplementedError
