"""Rows that are looked up by their own place, as in `mask[arange(batch), arange(length)]`.

transformers builds its attention masks so. A row's place may only be scaled, offset within the
row, and used to gather from that same row; anything else would let it reach the data.
"""

import dataclasses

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


def apply_rule(rule: Rule, node: Node) -> list[Fact]:
    """The operator's own rule, which need know nothing of indices; or one of those here."""
    given = [fact for fact in node.inputs if fact is not None]
    if node.operator == "Range" and (limit := _counted_to(given)):
        if limit == ROWS:
            return [Fact((ROWS,), indices=Indices(ONE, ONE))]
        if not limit.has_rows:
            return [Fact((limit,), indices=Indices(None, limit))]
    if node.operator in ("Identity", "Unsqueeze") and given[0].indices:
        return [dataclasses.replace(rule(node)[0], indices=given[0].indices)]
    if any(fact.tells_place for fact in given) and node.operator != "Shape":
        if len(given) == 2 and (result := _binary(node, *given)):
            return [result]
        raise RowsMayMix(USES_PLACE)
    return [
        dataclasses.replace(each, indices=None) if each.indices else each for each in rule(node)
    ]


def _counted_to(arguments: list[Fact]) -> Size | None:
    start, limit, step = (fact.items for fact in arguments)
    is_counting = start == (Size(0),) and step == (ONE,) and limit and limit[0].is_never_negative
    return limit[0] if limit and is_counting else None


def _binary(node: Node, first: Fact, second: Fact) -> Fact | None:
    place, other = (first, second) if first.tells_place else (second, first)
    assert place.indices and place.indices.row_step
    step, below = place.indices.row_step, place.indices.below
    if node.operator == "Gather" and place is second and not (other.items or other.filler):
        axis = axis_of(node.attribute("axis", 0), len(other.known_shape))
        is_own_row = other.known_shape[axis] == sizes.product([ROWS, step]) and below in (ONE, step)
        return Fact(replaced(other.known_shape, axis, *place.known_shape)) if is_own_row else None
    if not other.is_shared or below != ONE:
        return None
    shape = broadcast_shapes([place.known_shape, other.known_shape])
    if node.operator == "Mul" and other.items and len(other.items) == 1:
        return Fact(shape, indices=Indices(sizes.product([step, other.items[0]]), ONE))
    if node.operator == "Add" and other.indices:
        return Fact(shape, indices=Indices(step, other.indices.below))
    return None
