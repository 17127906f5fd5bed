"""How a model's values lie in a batch, and what has been decided about merging its requests."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple


class BatchLayout(NamedTuple):
    # For each input that has rows on axis 0, a name for the size of each further axis.
    row_inputs: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    shared_inputs: tuple[str, ...] = ()  # These must be equal for requests to merge.
    # For each output, which of those names each further axis has, as far as the graph shows.
    output_axes: Mapping[str, tuple[str | None, ...]] = MappingProxyType({})
    obstacle: str = ""  # Why the graph does not show that rows stay apart.


@dataclass(slots=True)
class BatchingVerdict:
    """It can change while the model serves."""

    mode: str
    safe: bool = False  # The graph and a probe both show that rows stay apart.
    active: bool = False
    pads: bool = False
    reason: str = ""

    def __str__(self) -> str:
        return f"{'on' if self.active else 'off'}{', padded' if self.pads else ''}: {self.reason}"
