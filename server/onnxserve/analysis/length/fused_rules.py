"""Where the length axis goes in the operators of `rows/fused_rules.py`."""

import math

from onnxserve.analysis.length.carrying import (
    LENGTH,
    REAL,
    PaddingMayMatter,
    Region,
    bounds_in,
    carried,
    from_the_right,
    has_length,
    length_axes,
    padding_along,
    with_regions,
)
from onnxserve.analysis.length.rules import in_place, length_rule, vanishes
from onnxserve.analysis.rows import bounds
from onnxserve.analysis.rows.bound_rules import attention_scores, projected
from onnxserve.analysis.rows.bounds import ANYTHING, UNIT, ZERO, Bounds
from onnxserve.analysis.rows.facts import Fact, Node, axis_of
from onnxserve.analysis.rows.fused_rules import attention_form
from onnxserve.analysis.rows.sizes import ONE

_NOT_HIDDEN = "attends along the length, and no mask hides the padding"
_OTHER_AXIS = "lines the length up with another axis"
_DEFAULT_MASK_FILTER = -10000.0
_TOKENS = -2  # Their axis in a query, a key, a value and the result.


@length_rule("Attention", "MultiHeadAttention")
def _attention(node: Node, result: Fact) -> Fact:
    """Of a sequence to itself, or to another of the same length."""
    form, rank = attention_form(node), len(result.known_shape)
    tokens = [node.raw(index) for index in (0, form.key, form.value)]
    for fact in tokens:
        if length_axes(fact) != [rank + _TOKENS] or fact.known_shape[_TOKENS] != LENGTH:
            raise PaddingMayMatter("has queries, keys or values that do not follow the length")
    if any(length_axes(fact) for fact in map(node.optional, form.weights) if fact):
        raise PaddingMayMatter("has weights that may vary along the length")
    if node.attribute("softcap"):  # Some kernels cap the scores after they have masked them.
        raise PaddingMayMatter("caps its scores, which may undo the mask")

    def scores(is_query_padding: bool, is_key_padding: bool) -> Bounds:
        query, key = _of_tokens(tokens[0], is_query_padding), _of_tokens(tokens[1], is_key_padding)
        added = _added_to_scores(node, is_query_padding, is_key_padding)
        return bounds.added(attention_scores(node, query, key), added)

    real_values, padded_values = _of_tokens(tokens[2], False), _of_tokens(tokens[2], True)
    if not (
        vanishes(scores(False, False), scores(False, True))
        and projected(node, padded_values).is_finite
    ):
        raise PaddingMayMatter(_NOT_HIDDEN)
    is_spread = scores(True, False).is_finite and scores(True, True).high < math.inf
    in_padding = projected(node, tokens[2].bounds) if is_spread else ANYTHING
    return with_regions(
        result, {REAL: projected(node, real_values), frozenset([rank + _TOKENS]): in_padding}
    )


def _of_tokens(fact: Fact, is_padding: bool) -> Bounds:
    return bounds_in(fact, frozenset(length_axes(fact)) if is_padding else REAL)


def _added_to_scores(node: Node, is_query_padding: bool, is_key_padding: bool) -> Bounds:
    """A causal mask is left out. It hides the same keys whatever the padding, and never all."""
    form, added = attention_form(node), ZERO
    hiding = node.attribute("mask_filter_value", _DEFAULT_MASK_FILTER)
    if not hiding < 0:
        raise PaddingMayMatter(_NOT_HIDDEN)
    if mask := form.mask and node.optional(form.mask):
        if len(mask.known_shape) > 1:
            seen = bounds_in(mask, _region(mask, is_query_padding, is_key_padding))
        elif _is_own_length(mask):
            seen = ZERO if is_key_padding else UNIT
        else:
            raise PaddingMayMatter(_NOT_HIDDEN)
        added = _masking(seen, hiding)
    if bias := node.optional(form.bias):
        given = bounds_in(bias, _region(bias, is_query_padding, is_key_padding))
        added = bounds.added(added, _masking(given, -math.inf) if bias.is_bool else given)
    return added


def _masking(seen: Bounds, hiding: float) -> Bounds:
    return ZERO if seen == UNIT else Bounds(hiding, hiding if seen == ZERO else 0)


def _region(mask: Fact, is_query_padding: bool, is_key_padding: bool) -> Region:
    """Its last axis is the keys', and the one before that may be the queries'."""
    shape, keys = mask.known_shape, len(mask.known_shape) - 1
    queries = [keys - 1] if len(shape) > 2 and shape[-2] != ONE else []
    if length_axes(mask) != [*queries, keys] or any(shape[at] != LENGTH for at in (*queries, keys)):
        raise PaddingMayMatter(_OTHER_AXIS)
    return frozenset(queries * is_query_padding + [keys] * is_key_padding)


def _marks_tokens(mask: Fact | None) -> bool:
    return (
        mask is not None
        and length_axes(mask) == [1]
        and mask.known_shape[1:] == (LENGTH,)
        and (bounds_in(mask, REAL), padding_along(mask, [1])) == (UNIT, ZERO)
    )


def _is_own_length(counts: Fact) -> bool:
    """Whether this vector has the number of each row's real tokens."""
    maker = counts.made_by
    if maker and maker.operator == "ReduceSum":
        return _marks_tokens(maker.raw(0)) and maker.numbers("axes", 1) in ([1], [-1])
    is_embedding = maker and maker.operator == "EmbedLayerNormalization"
    return bool(maker and is_embedding and _marks_tokens(maker.optional(7)))


@length_rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_normalization(node: Node, result: Fact) -> Fact:
    skip = node.raw(1)
    for size, other in zip(skip.known_shape[-2:], result.known_shape[-2:], strict=True):
        if has_length(size) != has_length(other):
            raise PaddingMayMatter(_OTHER_AXIS)
    places = [*from_the_right(skip, result)][:-1]
    return carried(node, result, {0: in_place(node.raw(0), [-1]), 1: [*places, None]})


@length_rule("EmbedLayerNormalization")
def _embedding_normalization(node: Node, result: Fact) -> Fact:
    by_token = {index: fact for index in (0, 1, 7, 8) if (fact := node.optional(index))}
    for fact in by_token.values():
        if length_axes(fact) != [1] or fact.known_shape[1] != LENGTH:
            raise PaddingMayMatter(_OTHER_AXIS)
    if len(result.known_shape) > 1:
        return carried(node, result, dict.fromkeys(by_token, (0, 1)))
    if 7 in by_token and not _marks_tokens(by_token[7]):
        raise PaddingMayMatter("counts along the length, and no mask hides the padding")
    return result


@length_rule("MatMulNBits")
def _quantized_product(node: Node, result: Fact) -> Fact:
    return carried(node, result, {0: in_place(node.raw(0), [-1])})


@length_rule("GatherBlockQuantized")
def _quantized_gather(node: Node, result: Fact) -> Fact:
    axis = axis_of(node.attribute("gather_axis", 0), len(node.raw(0).known_shape))
    return carried(node, result, {1: range(axis, axis + len(node.raw(1).known_shape))})
