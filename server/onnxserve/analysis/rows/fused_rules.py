"""Attention as one operator, and what else onnxruntime's optimiser and quantiser write.

The kernels take the size of the batch from their first input, and find a row in the others by
counting. So those must have just the same rows on axis 0, or, where the kernel allows it, one.
"""

from itertools import starmap
from typing import NamedTuple

from onnxserve.analysis.rows import sizes
from onnxserve.analysis.rows.facts import (
    Fact,
    Node,
    NotKnown,
    across,
    axis_of,
    broadcast_shapes,
    replaced,
    rule,
)
from onnxserve.analysis.rows.sizes import ONE, RowsMayMix, Size

_MICROSOFT = "com.microsoft"
_COMMON_ATTRIBUTES = {"num_heads", "scale", "unidirectional", "mask_filter_value"}
# The optimiser writes out attributes that have their defaults too.
_SWITCHED_OFF = {
    **dict.fromkeys(["do_rotary", "rotary_embedding_dim", "past_present_share_buffer"], 0),
    **dict.fromkeys(["left_window_size", "right_window_size"], -1),
}


class AttentionForm(NamedTuple):
    """Which input is which. The query is the first."""

    key: int
    value: int
    weights: tuple[int, ...]
    mask: int | None  # Integers: 1 for each token that may be seen, or how many there are.
    bias: int  # Added to the scores. In the standard operator it may be a mask of bools instead.
    attributes: set[str]  # Those whose meaning the rules know.


_FORMS = {
    (_MICROSOFT, "Attention"): AttentionForm(
        0, 0, (1, 2), 3, 5, {*_COMMON_ATTRIBUTES, "qkv_hidden_sizes"}
    ),
    (_MICROSOFT, "MultiHeadAttention"): AttentionForm(1, 2, (3,), 4, 5, _COMMON_ATTRIBUTES),
    ("", "Attention"): AttentionForm(
        1, 2, (), None, 3,
        {"q_num_heads", "kv_num_heads", "scale", "is_causal", "softcap", "softmax_precision",
         "qk_matmul_output_mode"},
    ),
}  # fmt: skip


def attention_form(node: Node) -> AttentionForm:
    return _FORMS[node.domain, node.operator]


def _require_rows(fact: Fact, *allowed: Size) -> None:
    if fact.known_shape[0] not in allowed or fact.batch_axis not in (0, None):
        raise RowsMayMix("has an input that does not follow the rows")


def _require_shared(node: Node, *indices: int) -> None:
    if not all(fact.is_shared for fact in map(node.optional, indices) if fact):
        raise RowsMayMix("takes its parameters from the rows, or from their number")


@rule("Attention")
@rule("Attention", "MultiHeadAttention", domain=_MICROSOFT)
def _attention(node: Node) -> list[Fact]:
    form, query = attention_form(node), node.data()
    covered = {0, form.key, form.value, *form.weights, form.mask, form.bias}
    if node.output_count > 1 or any(
        fact and index not in covered for index, fact in enumerate(node.inputs)
    ):
        raise NotKnown("has past state, or another input or output that its rule does not cover")
    others = node.attributes.keys() - form.attributes
    if any(node.attribute(name) != _SWITCHED_OFF.get(name) for name in others):
        raise NotKnown("has an attribute that its rule does not cover")
    shape, values = query.known_shape, node.data(form.value).known_shape
    across(query, range(1, len(shape)), "attends")
    _require_shared(node, *form.weights)
    for fact in (query, node.data(form.key), node.data(form.value)):
        if len(fact.known_shape) != len(shape) or len(shape) not in (
            (3,) if node.domain else (3, 4)
        ):
            raise NotKnown("has packed inputs")
        _require_rows(fact, shape[0])
    if form.mask and node.optional(form.mask):
        # A longer vector has all the rows' ends, and then all their starts.
        _require_rows(node.data(form.mask), shape[0])
        if len(node.data(form.mask).known_shape) > 3:
            raise NotKnown("has a mask of a form that its rule does not cover")
    if node.optional(form.bias):
        bias = node.data(form.bias)
        if len(bias.known_shape) == 4:
            _require_rows(bias, shape[0], ONE)
        elif node.domain or not bias.is_shared or bias.known_shape[:-2] not in ((), (ONE,)):
            raise RowsMayMix("has an input that does not follow the rows")
    return [Fact((*shape[:-1], _attended_width(node, values[-1])))]


def _attended_width(node: Node, value_width: Size) -> Size:
    if (node.domain, node.operator) == (_MICROSOFT, "Attention"):
        if widths := node.attribute("qkv_hidden_sizes"):
            return Size(widths[2])
        return sizes.exact_quotient(node.data(1).known_shape[1], Size(3)) or node.unknown()
    is_grouped = node.attribute("q_num_heads") != node.attribute("kv_num_heads")
    return node.unknown() if is_grouped and len(node.data().known_shape) == 3 else value_width


@rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=_MICROSOFT)
def _skip_normalization(node: Node) -> list[Fact]:
    node.require_shared_from(2)
    if any(node.output_names[1:3]):
        raise NotKnown("gives statistics, which not every kernel fills in")
    fact, skip = node.data(), node.data(1)
    shape = fact.known_shape
    across(fact, [-1], "normalises")
    # The kernel starts on `skip` anew whenever that runs out, which is not broadcasting.
    pairs = list(zip(shape[::-1], skip.known_shape[::-1], strict=False))
    if skip.known_shape[:-2] == (ONE,):
        pairs.pop()  # One sequence, which each row gets whole.
    if len(skip.known_shape) not in (2, len(shape)) or not all(starmap(_may_be_equal, pairs)):
        raise RowsMayMix("has an input that does not follow the rows")
    return [Fact(shape)] * node.output_count


def _may_be_equal(one: Size, other: Size) -> bool:
    """The kernel checks that they are, but that must not depend on the number of rows."""
    return one == other or not (one.has_rows or other.has_rows or ONE in (one, other))


@rule("EmbedLayerNormalization", domain=_MICROSOFT)
def _embedding_normalization(node: Node) -> list[Fact]:
    _require_shared(node, *range(2, 7))
    across(node.data(), [1], "numbers the tokens")
    rows, length = node.data().known_shape
    # Segments, the mask, and positions.
    for index, allowed in {1: [rows], 7: [rows], 8: [rows, ONE]}.items():
        if node.optional(index):
            _require_rows(node.data(index), *allowed)
    embedded = Fact((rows, length, node.data(2).known_shape[1]))
    return [embedded, Fact((rows,)), embedded]


@rule("MatMulNBits", domain=_MICROSOFT)
def _quantized_product(node: Node) -> list[Fact]:
    """Where the kernel quantises its input too, each block of each row has a scale of its own."""
    node.require_shared_from(1)
    across(node.data(), [-1], "sums")
    return [Fact((*node.data().known_shape[:-1], Size(node.attribute("N"))))]


@rule("GatherBlockQuantized", domain=_MICROSOFT)
def _quantized_gather(node: Node) -> list[Fact]:
    _require_shared(node, 0, 2, 3)
    table = node.data().known_shape
    axis = axis_of(node.attribute("gather_axis", 0), len(table))
    # Bytes may hold several elements each, so the table's sizes need not be the result's.
    kept = tuple(map(node.unknown, range(len(table))))
    return [Fact(replaced(kept, axis, *node.data(1).known_shape))]


@rule("FusedMatMul", domain=_MICROSOFT)
def _transposing_product(node: Node) -> list[Fact]:
    left, right = node.all_data()
    first, second = left.known_shape, right.known_shape
    if node.attribute("transBatchA") or node.attribute("transBatchB"):
        raise NotKnown("has an attribute that its rule does not cover")
    (left_sum,) = across(left, [-2 if node.attribute("transA") else -1], "sums")
    (right_sum,) = across(right, [-1 if node.attribute("transB") else -2], "sums")
    height, width = replaced(first, left_sum)[-1], replaced(second, right_sum)[-1]
    return [Fact((*broadcast_shapes([first[:-2], second[:-2]]), height, width))]
