"""Control flow, which is safe if no row can steer it; and operators that are never safe."""

import dataclasses
from collections.abc import Callable, Sequence

from onnxserve.analysis.rows.facts import (
    RULES,
    Fact,
    Node,
    NotKnown,
    Rule,
    across,
    axis_of,
    replaced,
    rule,
)
from onnxserve.analysis.rows.sizes import RowsMayMix, Size

_STEERED = "has control flow that depends on the rows"
_MAX_LOOP_PASSES = 5
_SCAN_WITHOUT_BATCH_FROM_OPSET = 9
_STACKS_NOTHING = "stacks rows over its iterations, of which there may be none"


def _either(node: Node, index: int, first: Fact, second: Fact) -> Fact:
    """What holds for a value that may be one or the other."""
    if first == second:
        return first
    shapes = [first.shape or (), second.shape or ()]
    own = [[size if size.has_rows else None for size in shape] for shape in shapes]
    if own[0] != own[1] and first.is_shared and second.is_shared:
        return Fact(None)
    if own[0] != own[1] or first.counts_rows or second.counts_rows or first.filler != second.filler:
        raise RowsMayMix("gives values whose rows lie differently from one path to another")
    if first.shape is None or second.shape is None:
        return Fact(None)
    pairs = enumerate(zip(*shapes, strict=True))
    shape = tuple(
        one if one == other else node.unknown(index, axis) for axis, (one, other) in pairs
    )
    return Fact(shape, filler=first.filler)


@rule("If")
def _if(node: Node) -> list[Fact]:
    condition = node.raw(0)
    if not condition.is_shared:
        raise RowsMayMix(_STEERED)
    branches = [node.attribute(name) for name in ("else_branch", "then_branch")]
    if condition.items and condition.items[0].number is not None:
        return node.follow_subgraph(branches[bool(condition.items[0].factor)], [])
    results = [node.follow_subgraph(branch, []) for branch in branches]
    return [_either(node, index, *pair) for index, pair in enumerate(zip(*results, strict=True))]


@rule("Loop")
def _loop(node: Node) -> list[Fact]:
    if not all(fact is None or fact.is_shared for fact in node.inputs[:2]):
        raise RowsMayMix(_STEERED)

    def iteration(carried: list[Fact]) -> list[Fact]:
        condition, *results = node.follow_subgraph(
            node.attribute("body"), [Fact(None), Fact(None), *carried]
        )
        if not condition.is_shared:
            raise RowsMayMix(_STEERED)
        return results

    initial = [node.raw(index) for index in range(2, len(node.inputs))]
    carried, stacked = _settled(node, initial, iteration)
    if not all(fact.is_shared for fact in stacked):
        raise RowsMayMix(_STACKS_NOTHING)
    return [*carried, *[Fact(None)] * len(stacked)]


def _settled(
    node: Node, carried: list[Fact], iteration: Callable[[list[Fact]], list[Fact]]
) -> tuple[list[Fact], list[Fact]]:
    """What holds in every iteration: for the carried values, and for the body's other results."""
    carried = [dataclasses.replace(fact, made_by=None) for fact in carried]  # Only at first.
    for _ in range(_MAX_LOOP_PASSES):
        results = iteration(carried)
        widened = [
            _either(node, at, *pair) for at, pair in enumerate(zip(carried, results, strict=False))
        ]
        if widened == carried:
            return carried, results[len(carried) :]
        carried = widened
    raise RowsMayMix("carries values whose shapes keep changing")


def scanned_axes(node: Node) -> list[tuple[Fact, int]]:
    """Each input that a Scan steps through, with the axis."""
    count = node.attribute("num_scan_inputs")
    pairs = zip(
        node.all_data()[-count:], node.attribute("scan_input_axes", [0] * count), strict=True
    )
    return [(fact, across(fact, [axis], "steps")[0]) for fact, axis in pairs]


def _may_be_empty(shape: Sequence[Size]) -> bool:
    """A request with an empty input is never merged."""
    return not all(size.is_from_inputs and size != Size(0) for size in shape)


def _require_transposable(fact: Fact, axis: int) -> None:
    """Moving an axis of an empty tensor can end the process, with two rows but not with one."""
    if axis and not fact.is_shared and _may_be_empty(fact.known_shape):
        raise RowsMayMix("transposes a tensor that may be empty")


@rule("Scan")
def _scan(node: Node) -> list[Fact]:
    if node.opset < _SCAN_WITHOUT_BATCH_FROM_OPSET:
        raise NotKnown("has a form that its rule does not cover")
    scanned = scanned_axes(node)
    slices = [Fact(replaced(each.known_shape, at), bounds=each.bounds) for each, at in scanned]
    steps = scanned[0][0].known_shape[scanned[0][1]]
    if _may_be_empty([steps]):
        raise RowsMayMix(_STACKS_NOTHING)
    for fact, axis in scanned:
        _require_transposable(fact, axis)

    def iteration(states: list[Fact]) -> list[Fact]:
        results = node.follow_subgraph(node.attribute("body"), [*states, *slices])
        for fact in results:
            if fact.filler is not None or any(item.symbols for item in fact.items or ()):
                raise RowsMayMix("gives what depends on the sizes of the whole batch")
        return results

    states, parts = _settled(node, node.all_data()[: -len(scanned)], iteration)
    stacked = []
    for part, given in zip(
        parts, node.attribute("scan_output_axes", [0] * len(parts)), strict=True
    ):
        shape = part.known_shape
        axis = axis_of(given, len(shape) + 1)
        stacked.append(Fact((*shape[:axis], steps, *shape[axis:]), bounds=part.bounds))
        _require_transposable(stacked[-1], axis)
    return [*states, *stacked]


def _never_safe(reason: str) -> Rule:
    def refuse(_: Node) -> list[Fact]:
        raise RowsMayMix(reason)

    return refuse


for _reason, _operators in {
    "takes one scale from all rows": ["DynamicQuantizeLinear"],
    "is random": [
        *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"),
        *("RandomUniform", "RandomUniformLike"),
    ],
    "gives a number of results that depends on the data": [
        *("Compress", "NonMaxSuppression", "NonZero", "Unique"),
    ],
}.items():
    RULES.update({("", _operator): _never_safe(_reason) for _operator in _operators})
for _operator in ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM"):
    RULES["com.microsoft", _operator] = RULES["", "DynamicQuantizeLinear"]
