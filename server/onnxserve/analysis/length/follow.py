"""Takes the length axis through one node after another."""

import dataclasses

from onnxserve.analysis.length import fused_rules  # noqa: F401  Importing registers them.
from onnxserve.analysis.length.carrying import (
    LENGTH,
    SETTLED,
    PaddingMayMatter,
    carried,
    counts_length,
    has_length,
    length_axes,
)
from onnxserve.analysis.length.rules import LENGTH_RULES
from onnxserve.analysis.rows.axis_rules import slices_of
from onnxserve.analysis.rows.control_rules import scanned_axes
from onnxserve.analysis.rows.facts import Fact, Node, axis_of, replaced
from onnxserve.analysis.rows.sizes import ONE, Size

# The input that may have the length among its items.
_SHAPE_ARGUMENTS = {
    "Reshape": 1,
    "Expand": 1,
    "Tile": 1,
    "ConstantOfShape": 0,
    "Range": 1,
    "Slice": 2,
}


class LengthFollower:
    def __init__(self) -> None:
        self.max_length: int | None = None  # Past it, the graph would cut a request short.

    def refine(self, node: Node, results: list[Fact]) -> list[Fact]:
        """Raises PaddingMayMatter."""
        given = [fact for fact in node.inputs if fact is not None]
        is_decided = node.operator == "If" and given[0].items and not given[0].items[0].symbols
        if node.operator in ("If", "Loop") and not is_decided:
            raise PaddingMayMatter("has control flow, through which the length is not followed")
        if node.operator == "Scan":
            _require_steps_apart_from_length(node, results)
        if node.operator in ("Identity", "If", "Scan") or not any(
            length_axes(fact) or counts_length(fact) for fact in given
        ):
            return results
        if node.operator == "Mul" and results[0].tells_place:
            return results  # Where each row starts, which may serve only to look up that row.
        if results[0].items is not None:
            _require_no_new_size(given, results[0])
            return results
        for index, fact in enumerate(node.inputs):
            if fact and counts_length(fact) and index != _SHAPE_ARGUMENTS.get(node.operator):
                raise PaddingMayMatter("uses the length as data")
        rule = self._slice if node.operator == "Slice" else LENGTH_RULES.get(node.operator)
        if rule is None:
            raise PaddingMayMatter("has no rule that shows it to ignore padding")
        return [rule(node, result) for result in results]

    def _slice(self, node: Node, result: Fact) -> Fact:
        """A table of positions that is cut to the length, or the first token."""
        old, shape = node.raw(0).known_shape, result.known_shape
        places: list[int | None] = list(range(len(old)))
        for start, end, given_axis, step in slices_of(node):
            axis = axis_of(given_axis, len(old))
            is_prefix, size = (start, step) == (Size(0), 1), old[axis]
            if is_prefix and (size, end) == (LENGTH, ONE):
                shape, places[axis] = replaced(shape, axis, ONE), SETTLED
            elif is_prefix and size == end == LENGTH:
                shape = replaced(shape, axis, LENGTH)
            elif (
                is_prefix and LENGTH in (size, end) and (most := size.number or end.number or 0) > 0
            ):
                self.max_length = min(self.max_length or most, most)
                shape, places[axis] = (
                    replaced(shape, axis, LENGTH),
                    axis if size == LENGTH else None,
                )
            elif has_length(size) or has_length(end):
                raise PaddingMayMatter("slices along the length")
            else:
                places[axis] = None
        return carried(node, dataclasses.replace(result, shape=shape), {0: places})


def _require_steps_apart_from_length(node: Node, results: list[Fact]) -> None:
    """The nodes of the Scan's body have been through `refine` by now."""
    scanned = scanned_axes(node)
    if any(has_length(fact.known_shape[axis]) for fact, axis in scanned):
        raise PaddingMayMatter("steps along the length, and so through the padding")
    given = node.all_data()
    if any(map(counts_length, given)):
        raise PaddingMayMatter("uses the length as data")
    if any(
        old.shape != new.shape for old, new in zip(given[: -len(scanned)], results, strict=False)
    ):
        raise PaddingMayMatter("carries values whose shapes change")


def _require_no_new_size(given: list[Fact], result: Fact) -> None:
    """A size such as the length plus 1 becomes an unknown, in which the length would be lost."""
    known = {
        symbol
        for fact in given
        for size in (*(fact.shape or ()), *(fact.items or ()))
        for symbol in size.symbols
    }
    if any(not known.issuperset(item.symbols) for item in result.known_items):
        raise PaddingMayMatter("computes with the length")
