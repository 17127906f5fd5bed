"""What is known of one value of a graph, and how a rule sees one node.

A value is one of three things:

- Rows. One axis has a size of the number of rows times k, and each row owns k consecutive
  places along it. What is there depends on that row alone.
- A shape: a short integer vector with the number of rows among its items. It may become an
  operator's shape argument, and never its data.
- Shared. It is the same for every request that could be merged, and for the merged run.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnxserve.analysis.rows import sizes
from onnxserve.analysis.rows.bounds import ANYTHING, Bounds
from onnxserve.analysis.rows.sizes import RowsMayMix, Size
from onnxserve.schemas.onnx_messages import onnx_pb

Shape = tuple[Size, ...]

_BOOL = onnx_pb.TensorProto.BOOL
_GIVE_BOOLS = (
    "And",
    "Or",
    "Xor",
    "Not",
    "Equal",
    "Less",
    "LessOrEqual",
    "Greater",
    "GreaterOrEqual",
)
_KEEP_TYPE = ("Identity", "Expand", "Reshape", "Unsqueeze", "Slice", "Tile", "Gather", "GatherND")


class NotKnown(RowsMayMix):
    """A rule lacks a shape or a constant. That is harmless if the node sees only shared values."""


class Indices(NamedTuple):
    """Each element is its row's place times `row_step`, plus something from 0 up to `below`."""

    row_step: Size | None  # None for a shared value.
    below: Size
    axis: int = -1  # Along it, that something counts up from 0. It is counted from the end.


@dataclass(frozen=True, slots=True)
class Fact:
    shape: Shape | None  # None only for a shared value.
    items: Shape | None = None  # The elements of an integer or bool scalar or short vector.
    floats: tuple[float, ...] | None = None  # Those of a short float constant.
    elements: tuple[int, ...] | None = None  # Those of a small matrix. Only `folding` sets it.
    # Tokenizer's filler: the length of the last axis depends on the other rows.
    filler: bytes | None = None
    indices: Indices | None = None  # Only `place_rules` sets it.
    # Where the last axis lists a place along each axis of another value: what is known of each.
    coordinates: tuple[Indices | None, ...] = ()
    bounds: Bounds = ANYTHING  # A rule may leave it to `bound_rules`.
    # While the length is followed: the bounds of the elements that lie in the padding along just
    # these axes. `length/carrying.py` has the rest.
    regions: Mapping[frozenset[int], Bounds] = field(default_factory=dict)
    made_by: "Node | None" = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if sum(size.has_rows for size in self.shape or ()) > 1:
            raise RowsMayMix("pairs every row with every other")

    @property
    def batch_axis(self) -> int | None:
        return next((axis for axis, size in enumerate(self.shape or ()) if size.has_rows), None)

    @property
    def counts_rows(self) -> bool:
        return any(item.has_rows for item in self.items or ())

    @property
    def tells_place(self) -> bool:
        return self.indices is not None and self.indices.row_step is not None

    @property
    def is_bool(self) -> bool:
        """Whether the operator that made it shows that. Element types are not followed."""
        maker = self.made_by
        while maker and maker.operator in _KEEP_TYPE:
            maker = maker.raw(0).made_by
        is_cast = maker and maker.operator == "Cast" and maker.attribute("to") == _BOOL
        return bool(maker and (is_cast or maker.operator in _GIVE_BOOLS))

    @property
    def is_shared(self) -> bool:
        return self.batch_axis is None and not self.counts_rows

    @property
    def known_shape(self) -> Shape:
        if self.shape is None:
            raise NotKnown("has an input whose rank is not known")
        return self.shape

    @property
    def known_items(self) -> Shape:
        if self.items is None:
            raise NotKnown("has a shape argument that is not known")
        return self.items


def vector(items: Iterable[Size]) -> Fact:
    listed = tuple(items)
    return Fact((Size(len(listed)),), listed)


@dataclass(frozen=True, slots=True)
class Node:
    domain: str
    operator: str
    opset: int
    inputs: Sequence[Fact | None]
    output_names: Sequence[str]  # That of an output which is not wanted is empty.
    attributes: Mapping[str, onnx_pb.AttributeProto]
    identity: int  # Tells this node's unknown sizes from any other's.
    follow_subgraph: Callable[[onnx_pb.GraphProto, Sequence[Fact]], list[Fact]]

    @property
    def output_count(self) -> int:
        """Up to the last one that is wanted."""
        return max((index + 1 for index, name in enumerate(self.output_names) if name), default=0)

    def optional(self, index: int) -> Fact | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def raw(self, index: int) -> Fact:
        """An input of any kind, for the rules that handle shapes."""
        fact = self.optional(index)
        if fact is None:
            raise NotKnown("lacks an input")
        return fact

    def data(self, index: int = 0) -> Fact:
        fact = self.raw(index)
        if fact.counts_rows:
            raise RowsMayMix("uses the number of rows as data")
        return fact

    def all_data(self) -> list[Fact]:
        return [self.data(index) for index, fact in enumerate(self.inputs) if fact is not None]

    def require_shared_from(self, start: int) -> None:
        if not all(fact is None or fact.is_shared for fact in self.inputs[start:]):
            raise RowsMayMix("takes its parameters from the rows, or from their number")

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.attributes.get(name)
        if found is None:
            return default
        member = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 6: "floats", 7: "ints", 8: "strings"}[
            found.type
        ]
        value = getattr(found, member)
        return list(value) if member.endswith("s") and member != "s" else value

    def numbers(self, name: str, index: int) -> list[int] | None:
        """A list that is an attribute in old opsets and an input in new ones; None if absent."""
        if self.optional(index) is None:
            listed: list[int] | None = self.attribute(name)
            return listed
        if not self.raw(index).is_shared:
            raise RowsMayMix(f"takes its {name} from the rows, or from their number")
        numbers = [item.number for item in self.raw(index).known_items]
        if None in numbers:
            raise NotKnown(f"has {name} that are not constant")
        return [number for number in numbers if number is not None]

    def unknown(self, *origin: object) -> Size:
        return sizes.unknown(self.identity, *origin)


Rule = Callable[[Node], list[Fact]]
RULES: dict[tuple[str, str], Rule] = {}


def rule(*operators: str, domain: str = "") -> Callable[[Rule], Rule]:
    """Registers a function that gives a node's outputs, or raises RowsMayMix."""

    def register(function: Rule) -> Rule:
        RULES.update({(domain, operator): function for operator in operators})
        return function

    return register


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise NotKnown("has an axis that is out of range")
    return axis % rank


def across(fact: Fact, axes: Iterable[int], verb: str) -> list[int]:
    """The axes along which an operator works, made positive. The batch axis is refused."""
    positive = [axis_of(axis, len(fact.known_shape)) for axis in axes]
    if fact.batch_axis in positive:
        raise RowsMayMix(f"{verb} across the batch axis")
    return positive


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    result = [sizes.ONE] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            result[axis] = sizes.broadcast(result[axis], size)
    return tuple(result)


def replaced(shape: Shape, axis: int, *new: Size) -> Shape:
    return (*shape[:axis], *new, *shape[axis + 1 :])
