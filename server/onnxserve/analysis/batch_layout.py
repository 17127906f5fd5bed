"""How a model's values lie in a batch, and what has been decided about merging its requests."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

# What the graph shows holds for callers' floats up to this size, whose cubes are still finite.
ORDINARY_LIMIT = 1e10


class Padding(NamedTuple):
    """Requests that differ only along axis 1 of these inputs are padded there to one length."""

    fills: Mapping[str, float | str]  # By input.
    mask: str | None  # The input that marks what is padding, if one does.
    trimmed_axes: Mapping[str, tuple[int, ...]] = MappingProxyType({})  # By output.
    max_length: int | None = None
    obstacle: str = ""  # Why the graph does not show that padding changes nothing.


class BatchLayout(NamedTuple):
    # For each input that has rows on axis 0, a name for the size of each further axis.
    row_inputs: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    shared_inputs: tuple[str, ...] = ()  # These must be equal for requests to merge.
    # A request with a NaN or a float past ORDINARY_LIMIT in one of these must run alone.
    checked_inputs: tuple[str, ...] = ()
    padding: Padding | None = None
    obstacle: str = ""  # Why the graph does not show that rows stay apart.
    rounding: float = 0.0  # As `precision.rounding_of` gives it.


@dataclass(slots=True)
class BatchingVerdict:
    """It can change while the model serves."""

    mode: str
    safe: bool = False  # The graph and a probe both show that rows stay apart.
    active: bool = False
    pads: bool = False
    reason: str = ""
    padding_reason: str = ""  # Why a model with a mask, or with `pad` in its config, is not padded.

    def __str__(self) -> str:
        text = f"{'on' if self.active else 'off'}{', padded' if self.pads else ''}: {self.reason}"
        is_worth_saying = self.active and self.padding_reason
        return f"{text}; not padded: {self.padding_reason}" if is_worth_saying else text
