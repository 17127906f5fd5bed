"""Operators that work along some axes. Each is safe where none of those is the batch axis."""

from onnxserve.analysis.rows import sizes
from onnxserve.analysis.rows.constants import MAX_ITEMS
from onnxserve.analysis.rows.facts import (
    Fact,
    Node,
    NotKnown,
    across,
    axis_of,
    broadcast_shapes,
    replaced,
    rule,
    vector,
)
from onnxserve.analysis.rows.sizes import ONE, RowsMayMix, Size

# Exporters write the end of an axis as the largest 32-bit or 64-bit integer.
_TO_THE_END = 2**31 - 1
_SOFTMAX_ON_ONE_AXIS_FROM_OPSET = 13


def reduced_axes(node: Node) -> list[int]:
    fact = node.data()
    if node.operator in ("ArgMax", "ArgMin"):
        return across(fact, [node.attribute("axis", 0)], "reduces")
    axes = node.numbers("axes", 1) or []
    if not axes and not node.attribute("noop_with_empty_axes"):
        axes = list(range(len(fact.known_shape)))
    return sorted(set(across(fact, axes, "reduces")))


@rule(*(f"Reduce{how}" for how in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()))
@rule("ArgMax", "ArgMin")
def _reduce(node: Node) -> list[Fact]:
    kept = [ONE] if node.attribute("keepdims", 1) else []
    shape = node.data().known_shape
    for axis in reversed(reduced_axes(node)):
        shape = replaced(shape, axis, *kept)
    return [Fact(shape)]


def normalized_axes(node: Node) -> list[int]:
    fact = node.data()
    axes = [node.attribute("axis", -1)]
    if node.opset < _SOFTMAX_ON_ONE_AXIS_FROM_OPSET and node.operator != "LpNormalization":
        rank = len(fact.known_shape)
        axes = list(range(axis_of(node.attribute("axis", 1), rank), rank))
    return across(fact, axes, "normalises")


@rule("Softmax", "LogSoftmax", "Hardmax", "LpNormalization")
def _normalize(node: Node) -> list[Fact]:
    normalized_axes(node)
    return [Fact(node.data().shape)]


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_normalization(node: Node) -> list[Fact]:
    fact = node.data()
    rank = len(fact.known_shape)
    axes = across(fact, range(axis_of(node.attribute("axis", -1), rank), rank), "normalises")
    statistics = Fact((*fact.known_shape[: axes[0]], *[ONE] * len(axes)))
    node.require_shared_from(1)
    return [
        Fact(broadcast_shapes([each.known_shape for each in node.all_data()])),
        statistics,
        statistics,
    ]


@rule("CumSum")
def _cumulative_sum(node: Node) -> list[Fact]:
    across(node.data(), node.numbers("axis", 1) or [0], "accumulates")
    return [Fact(node.data().shape)]


@rule("TopK")
def _top_k(node: Node) -> list[Fact]:
    node.require_shared_from(1)
    (axis,) = across(node.data(), [node.attribute("axis", -1)], "sorts")
    given = node.optional(1)
    count = (given.items or [node.unknown()])[0] if given else Size(node.attribute("k"))
    return [Fact(replaced(node.data().known_shape, axis, count))] * 2


@rule("Trilu")
def _triangle(node: Node) -> list[Fact]:
    node.require_shared_from(1)
    across(node.data(), [-2, -1], "masks")
    return [Fact(node.data().shape)]


@rule("Gather")
def _gather(node: Node) -> list[Fact]:
    source, indices = node.raw(0), node.data(1)
    numbers = [item.number for item in indices.items or ()]
    if source.items is not None and indices.items is not None and None not in numbers:
        return [Fact(indices.shape, tuple(source.items[at] for at in numbers if at is not None))]
    (axis,) = across(node.data(), [node.attribute("axis", 0)], "gathers")
    return [Fact(replaced(source.known_shape, axis, *indices.known_shape))]


@rule("GatherElements")
def _gather_elements(node: Node) -> list[Fact]:
    source, indices = node.all_data()
    across(source, [node.attribute("axis", 0)], "gathers")
    own = [
        [size if size.has_rows else None for size in each.known_shape] for each in (source, indices)
    ]
    if own[0] != own[1]:
        raise RowsMayMix("gathers by a row's place in the batch")
    return [Fact(indices.shape)]


@rule("GatherND")
def _gather_by_coordinates(node: Node) -> list[Fact]:
    """`place_rules` has those that look up a row by its place."""
    source, indices = node.all_data()
    shape, (*listed, count) = source.known_shape, indices.known_shape
    if count.number is None:
        raise NotKnown("has an unknown number of coordinates")
    paired = node.attribute("batch_dims", 0)
    across(source, range(paired, paired + count.factor), "gathers")
    if shape[:paired] != indices.known_shape[:paired]:
        raise NotKnown("gathers by a row's place in the batch")
    return [Fact((*listed, *shape[paired + count.factor :]))]


@rule("OneHot")
def _one_hot(node: Node) -> list[Fact]:
    node.require_shared_from(1)
    shape = node.data().known_shape
    axis = axis_of(node.attribute("axis", -1), len(shape) + 1)
    return [Fact((*shape[:axis], (node.data(1).items or [node.unknown()])[0], *shape[axis:]))]


@rule("Concat")
def _concat(node: Node) -> list[Fact]:
    parts = [node.raw(index).items for index in range(len(node.inputs))]
    if None not in parts and sum(len(part or ()) for part in parts) <= MAX_ITEMS:
        return [vector(item for part in parts for item in part or ())]
    facts = node.all_data()
    (axis,) = {across(fact, [node.attribute("axis")], "joins")[0] for fact in facts}
    shape = []
    for index, column in enumerate(zip(*(fact.known_shape for fact in facts), strict=True)):
        if index != axis and len(set(column)) > 1 and any(size.has_rows for size in column):
            raise RowsMayMix("joins the rows to something that has none")
        shape.append(
            sizes.total(column) if index == axis else min(column, key=lambda size: size.symbols)
        )
    return [Fact(tuple(shape))]


@rule("Split")
def _split(node: Node) -> list[Fact]:
    node.require_shared_from(1)
    shape, count = node.data().known_shape, len(node.output_names)
    (axis,) = across(node.data(), [node.attribute("axis", 0)], "splits")
    if given := node.optional(1):
        parts = list(given.items or ())
    elif "split" in node.attributes:
        parts = list(map(Size, node.attribute("split")))
    else:
        equal = sizes.exact_quotient(shape[axis], Size(count))
        parts = [equal] * count if equal else []
    parts = parts or [node.unknown(index) for index in range(count)]
    return [Fact(replaced(shape, axis, part)) for part in parts]


def slices_of(node: Node) -> list[tuple[Size, Size, int, int]]:
    """The start, end, axis and step of each that may leave something out."""
    starts, ends = (_bounds(node, name, index) for name, index in (("starts", 1), ("ends", 2)))
    axes = node.numbers("axes", 3) or list(range(len(starts)))
    steps = node.numbers("steps", 4) or [1] * len(starts)
    return [
        (start, end, axis, step)
        for start, end, axis, step in zip(starts, ends, axes, steps, strict=True)
        if (start, step) != (Size(0), 1) or (end.number or 0) < _TO_THE_END
    ]


@rule("Slice")
def _slice(node: Node) -> list[Fact]:
    node.require_shared_from(1)
    fact = node.raw(0)
    shape, items = fact.known_shape, fact.items
    for start, end, axis, step in slices_of(node):
        (axis,) = across(fact, [axis], "slices")
        is_constant = not (start.symbols or end.symbols or shape[axis].symbols) and step > 0
        if is_constant:
            size = Size(len(range(shape[axis].factor)[start.factor : end.factor : step]))
            items = items and items[start.factor : end.factor : step]
        else:
            is_prefix = (start, step) == (Size(0), 1) and end.is_never_negative
            origin = (shape[axis], start, end, step)
            size = sizes.at_most(end, *origin) if is_prefix else sizes.unknown("slice", *origin)
            node.data()  # The items are lost here, so the number of rows must not be among them.
            items = None
        shape = replaced(shape, axis, size)
    return [Fact(shape, items)]


def _bounds(node: Node, name: str, index: int) -> list[Size]:
    given = node.optional(index)
    if given is None:
        return list(map(Size, node.attribute(name)))
    count = given.known_shape[0].number
    if count is None:
        raise NotKnown(f"has an unknown number of {name}")
    return list(
        given.items
        or (sizes.unknown(node.identity, name, at, is_signed=True) for at in range(count))
    )


@rule("Pad")
def _pad(node: Node) -> list[Fact]:
    node.require_shared_from(1)
    shape, pads = node.data().known_shape, node.numbers("pads", 1) or []
    axes = node.numbers("axes", 3) or range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before or after:
            (axis,) = across(node.data(), [axis], "pads")
            shape = replaced(shape, axis, sizes.total([shape[axis], Size(before + after)]))
    return [Fact(shape)]
