"""What a config says of the inputs that the server fills in for each step of a sequence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from onnxserve.config import checks
from onnxserve.config.checks import Expected, Switch, Text

BATCH = "batch"  # In a state's shape: as many rows as the sequence's first request has.
START, END, READY, SEQUENCE_ID = "start", "end", "ready", "id"  # The kinds of control.


def _size(value: Any) -> Any:
    return BATCH if value == BATCH else checks.as_whole(value)


def _state(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {"output": value}
    return checks.known_keys(["output", "shape", "returned"], value)


# fmt: off
_Size = Annotated[int | Literal["batch"], Expected(
    f"a size, or the word {BATCH}", _size, holds=lambda it: it == BATCH or 0 <= it < 2**31)]
_Shape = Annotated[tuple[_Size, ...], Expected(
    f"a list of sizes, with the word {BATCH} at most once",
    lambda it: it if type(it) is list else None, holds=lambda it: it.count(BATCH) <= 1)]
# fmt: on


@dataclass(frozen=True, slots=True)
class State:
    output: Text  # It feeds the input at the next step.
    shape: _Shape | None = None  # Of the zeros that a sequence begins with.
    returned: Switch = False  # Callers get the output too.


StateEntry = Annotated[
    State, Expected("an output's name, or a mapping with `output`", _state, written=Text | State)
]


@dataclass(frozen=True, slots=True)
class TritonState:
    """Its shapes leave out the batch axis, if there is one."""

    output: str
    element_name: str
    dims: tuple[int, ...]
    initial_dims: tuple[int, ...] | None = None
    initial_data: bytes | None = None  # Raw, as in a request. Without it, zeros.


@dataclass(frozen=True, slots=True)
class TritonControl:
    kind: str
    element_name: str
    false_and_true: tuple[float, ...] = ()  # None for the id.


@dataclass(frozen=True, slots=True)
class TritonSequences:
    states: Mapping[str, TritonState]  # Both are by input.
    controls: Mapping[str, TritonControl]
