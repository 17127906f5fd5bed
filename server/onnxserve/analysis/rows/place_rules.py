"""Rows that are looked up by their own place, as in `mask[arange(batch), arange(length)]`.

transformers builds its attention masks so. A row's place may only be scaled, offset within the
row, and used to gather from that same row; anything else would let it reach the data.
"""

import dataclasses
from collections.abc import Callable

from onnxserve.analysis.rows import sizes
from onnxserve.analysis.rows.facts import (
    Fact,
    Indices,
    Node,
    Rule,
    axis_of,
    broadcast_shapes,
    replaced,
)
from onnxserve.analysis.rows.sizes import ONE, ROWS, RowsMayMix, Size

USES_PLACE = "uses a row's place in the batch as data"
# It tells the place in a way that is not followed. No axis has such a size, so nothing can be
# gathered with it.
_UNFOLLOWED = Indices(sizes.unknown("unfollowed step"), sizes.unknown("unfollowed offset"))


def apply_rule(rule: Rule, node: Node) -> list[Fact]:
    """The operator's own rule, which need know nothing of indices; or one of those here."""
    given = [fact for fact in node.inputs if fact is not None]
    if node.operator == "Range" and (limit := _counted_to(given)):
        if limit == ROWS:
            return [Fact((ROWS,), indices=Indices(ONE, ONE))]
        if not limit.has_rows:
            return [Fact((limit,), indices=Indices(None, limit))]
    if node.operator in ("Identity", "Unsqueeze", "Expand") and (indices := given[0].indices):
        (result,) = rule(node)
        return [dataclasses.replace(result, indices=_moved(node, indices, result))]
    if any(fact.tells_place for fact in given) and node.operator != "Shape":
        use = _USES.get(node.operator)
        if found := use and use(node, rule):
            return [found]
        raise RowsMayMix(USES_PLACE)
    return [
        dataclasses.replace(each, indices=None) if each.indices else each for each in rule(node)
    ]


def _counted_to(arguments: list[Fact]) -> Size | None:
    start, limit, step = (fact.items for fact in arguments)
    is_counting = start == (Size(0),) and step == (ONE,) and limit and limit[0].is_never_negative
    return limit[0] if limit and is_counting else None


def _moved(node: Node, indices: Indices, result: Fact) -> Indices:
    if node.operator != "Unsqueeze":
        return indices
    rank = len(result.known_shape)
    added = {axis_of(axis, rank) for axis in node.numbers("axes", 1) or ()}
    kept = [axis - rank for axis in range(rank) if axis not in added]
    return indices._replace(axis=kept[indices.axis])


def _stays_in_own_row(indices: Indices | None, size: Size) -> bool:
    """Whether they pick, from an axis of this size, nothing that belongs to another row."""
    if indices is None or indices.row_step is None:
        return not size.has_rows
    step = indices.row_step
    return size == sizes.product([ROWS, step]) and indices.below in (ONE, step)


def _arithmetic(node: Node, _: Rule) -> Fact | None:
    place, other = sorted(node.all_data(), key=lambda fact: not fact.tells_place)
    assert place.indices and place.indices.row_step
    step = place.indices.row_step
    if not other.is_shared or place.indices.below != ONE:
        return None
    shape = broadcast_shapes([place.known_shape, other.known_shape])
    if node.operator == "Mul" and other.items and len(other.items) == 1:
        return Fact(shape, indices=Indices(sizes.product([step, other.items[0]]), ONE))
    if node.operator == "Add" and other.indices:
        return Fact(shape, indices=other.indices._replace(row_step=step))
    return None


def _common_shape(node: Node, rule: Rule) -> Fact:
    """PyTorch takes the maximum of several indices, only to learn their broadcast shape."""
    return Fact(rule(node)[0].shape, indices=_UNFOLLOWED)


def _stacked(node: Node, rule: Rule) -> Fact | None:
    """One index for each axis of what GatherND will read."""
    parts, shape = node.all_data(), rule(node)[0].known_shape
    is_last = axis_of(node.attribute("axis"), len(shape)) == len(shape) - 1
    if not is_last or any(part.known_shape != (*shape[:-1], ONE) for part in parts):
        return None
    return Fact(shape, indices=_UNFOLLOWED, coordinates=tuple(part.indices for part in parts))


def _gather(node: Node, _: Rule) -> Fact | None:
    source, place = node.all_data()
    axis = axis_of(node.attribute("axis", 0), len(source.known_shape))
    if source.tells_place or not _stays_in_own_row(place.indices, source.known_shape[axis]):
        return None
    return Fact(replaced(source.known_shape, axis, *place.known_shape))


def _gather_by_coordinates(node: Node, _: Rule) -> Fact | None:
    source, place = node.all_data()
    shape, count = source.known_shape, len(place.coordinates)
    if source.tells_place or node.attribute("batch_dims") or not 0 < count <= len(shape):
        return None
    if not all(map(_stays_in_own_row, place.coordinates, shape)):
        return None
    return Fact((*place.known_shape[:-1], *shape[count:]))


_USES: dict[str, Callable[[Node, Rule], Fact | None]] = {
    "Add": _arithmetic,
    "Mul": _arithmetic,
    "Max": _common_shape,
    "Concat": _stacked,
    "Gather": _gather,
    "GatherND": _gather_by_coordinates,
}
