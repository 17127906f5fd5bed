"""Operators that read, make or change shapes."""

from onnxserve.analysis.rows import sizes
from onnxserve.analysis.rows.constants import MAX_ITEMS, tensor_fact
from onnxserve.analysis.rows.facts import (
    Fact,
    Node,
    NotKnown,
    Shape,
    across,
    axis_of,
    broadcast_shapes,
    rule,
    vector,
)
from onnxserve.analysis.rows.sizes import ONE, RowsMayMix, Size


@rule("Shape")
def _shape(node: Node) -> list[Fact]:
    shape = node.raw(0).known_shape
    return [vector(shape[node.attribute("start", 0) : node.attribute("end", len(shape))])]


@rule("Size")
def _size(node: Node) -> list[Fact]:
    return [Fact((), (sizes.product(node.raw(0).known_shape),))]


def _regrouped(fact: Fact, shape: Shape) -> Fact:
    """The same elements in the same order. Rows stay whole if as much comes before them."""
    result = Fact(shape, fact.items if len(shape) <= 1 else None)
    if fact.counts_rows and result.items is None:
        raise RowsMayMix("uses the number of rows as data")
    before, after = fact.batch_axis, result.batch_axis
    if (before is None) != (after is None) or (
        sizes.product(fact.known_shape[: before or 0]) != sizes.product(shape[: after or 0])
    ):
        raise RowsMayMix("reshapes across the batch axis")
    return result


@rule("Reshape")
def _reshape(node: Node) -> list[Fact]:
    fact = node.raw(0)
    old = fact.known_shape
    target = [
        old[axis] if size == Size(0) and not node.attribute("allowzero") else size
        for axis, size in enumerate(node.raw(1).known_items)
    ]
    if Size(-1) in target:
        whole = sizes.product(old)
        rest = sizes.product(size for size in target if size != Size(-1))
        # Where a row does not fill whole parts, merged rows could still fill them together.
        left = sizes.exact_quotient(whole, rest)
        if left is None and whole.has_rows != rest.has_rows:
            raise RowsMayMix("reshapes across the batch axis")
        target[target.index(Size(-1))] = left or sizes.unknown("quotient", whole, rest)
    # A size that is computed may turn out to be -1, and then stands for something else.
    shape = [size if size.is_never_negative else node.unknown(at) for at, size in enumerate(target)]
    # The runtime need not reject a wrong element count: its optimiser may turn a size into -1.
    counts = [sizes.product(each) for each in (old, shape)]
    surplus, written = sizes.exact_quotient(*counts), node.raw(1).known_items
    is_decided = surplus or all(each.is_from_inputs for each in counts)
    if counts[0] != counts[1] and Size(-1) not in written:
        # A graph may count on a size being 1, as PP-OCR does for the height. A 0 that copies the
        # rows is left as it is.
        if is_decided and (
            not surplus or surplus.factor != 1 or surplus.has_rows or node.raw(1).counts_rows
        ):
            raise NotKnown("reshapes to another number of elements")
        # Any other size is in doubt, even one that is known here: the optimiser may not know it.
        shape = [size if size.has_rows else node.unknown(at) for at, size in enumerate(shape)]
    return [_regrouped(fact, tuple(shape))]


@rule("Flatten")
def _flatten(node: Node) -> list[Fact]:
    fact, axis = node.data(), node.attribute("axis", 1)
    shape = fact.known_shape
    if fact.filler is not None:
        if (len(shape), axis) != (2, 1):
            raise RowsMayMix("reshapes tokens whose number depends on the other rows")
        return [fact]
    return [_regrouped(fact, (sizes.product(shape[:axis]), sizes.product(shape[axis:])))]


@rule("Unsqueeze")
def _unsqueeze(node: Node) -> list[Fact]:
    fact, axes = node.raw(0), node.numbers("axes", 1) or []
    shape = list(fact.known_shape)
    for axis in sorted([axis_of(each, len(shape) + len(axes)) for each in axes]):
        shape.insert(axis, ONE)
    return [_regrouped(fact, tuple(shape))]


@rule("Squeeze")
def _squeeze(node: Node) -> list[Fact]:
    fact, axes = node.raw(0), node.numbers("axes", 1)
    shape = fact.known_shape
    if not axes:
        if any(size.symbols for size in shape):
            raise NotKnown("drops the batch axis when there is one row")
        axes = [axis for axis, size in enumerate(shape) if size == ONE]
    dropped = across(fact, axes, "squeezes")
    kept = tuple(size for axis, size in enumerate(shape) if axis not in dropped)
    return [Fact(kept, fact.items)]


@rule("Transpose")
def _transpose(node: Node) -> list[Fact]:
    shape = node.data().known_shape
    return [Fact(tuple(shape[axis] for axis in node.attribute("perm", range(len(shape))[::-1])))]


@rule("Expand")
def _expand(node: Node) -> list[Fact]:
    return [Fact(broadcast_shapes([node.data().known_shape, node.raw(1).known_items]))]


@rule("ConstantOfShape")
def _constant_of_shape(node: Node) -> list[Fact]:
    shape = node.raw(0).known_items
    fill = tensor_fact(node.attribute("value")).items if "value" in node.attributes else None
    length = shape[0].number if len(shape) == 1 else None
    return [
        Fact(shape, fill * length if fill and length is not None and length <= MAX_ITEMS else None)
    ]


@rule("Tile")
def _tile(node: Node) -> list[Fact]:
    pairs = list(zip(node.data().known_shape, node.raw(1).known_items, strict=True))
    if any(ONE not in pair and (pair[0].has_rows or pair[1].has_rows) for pair in pairs):
        raise RowsMayMix("repeats along the batch axis")
    return [Fact(tuple(map(sizes.product, pairs)))]


@rule("Range")
def _range(node: Node) -> list[Fact]:
    """`place_rules` has the ranges that count from 0."""
    node.require_shared_from(0)
    return [Fact((node.unknown(),))]
