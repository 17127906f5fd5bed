"""The layers of neural networks: products, convolutions, pooling and recurrence."""

import math
from collections.abc import Sequence

from onnxserve.analysis.rows import sizes
from onnxserve.analysis.rows.facts import (
    Fact,
    Node,
    NotKnown,
    Shape,
    across,
    broadcast_shapes,
    rule,
)
from onnxserve.analysis.rows.sizes import ONE, RowsMayMix, Size

_SHIFTING_RESIZE_MODES = (b"tf_crop_and_resize", b"tf_half_pixel_for_nn")


@rule("MatMul")
def _matrix_product(node: Node) -> list[Fact]:
    left, right = node.all_data()
    first, second = left.known_shape, right.known_shape
    across(left, [-1], "sums")
    across(right, [-2 if len(second) > 1 else -1], "sums")
    stacks = broadcast_shapes([first[:-2], second[:-2]])
    return [Fact((*stacks, *first[-2:-1], *(second[-1:] if len(second) > 1 else ())))]


@rule("Gemm")
@rule("FusedGemm", domain="com.microsoft")
def _general_product(node: Node) -> list[Fact]:
    left, right, *bias = node.all_data()
    (left_sum,) = across(left, [0 if node.attribute("transA") else 1], "sums")
    (right_sum,) = across(right, [1 if node.attribute("transB") else 0], "sums")
    shape = (left.known_shape[1 - left_sum], right.known_shape[1 - right_sum])
    return [Fact(broadcast_shapes([shape, *(each.known_shape for each in bias)]))]


@rule("Einsum")
def _einsum(node: Node) -> list[Fact]:
    terms, arrow, result = node.attribute("equation").decode().replace(" ", "").partition("->")
    if not arrow or "." in terms:
        raise NotKnown("has an equation that does not name every axis")
    by_letter: dict[str, Size] = {}
    for term, fact in zip(terms.split(","), node.all_data(), strict=True):
        for letter, size in zip(term, fact.known_shape, strict=True):
            by_letter[letter] = sizes.broadcast(by_letter.get(letter, ONE), size)
            if size.has_rows and (letter not in result or term.count(letter) > 1):
                raise RowsMayMix("sums across the batch axis")
    return [Fact(tuple(by_letter[letter] for letter in result))]


def examples_first(node: Node) -> Shape:
    """The shape of the first input, for an operator that treats each index of axis 0 alone."""
    node.require_shared_from(1)
    fact = node.data()
    across(fact, range(1, len(fact.known_shape)), "works")
    return fact.known_shape


@rule("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LRN")
def _example_normalization(node: Node) -> list[Fact]:
    if node.attribute("training_mode") or node.output_count > 1:
        raise RowsMayMix("takes its statistics from all rows")
    return [Fact(examples_first(node))]


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(node: Node) -> list[Fact]:
    shape = examples_first(node)
    return [Fact((*shape[:2], *[ONE] * len(shape[2:])))]


@rule("AveragePool", "MaxPool", "LpPool")
def _pool(node: Node) -> list[Fact]:
    if node.output_count > 1:
        raise RowsMayMix("gives indices that count from the first row")
    shape = examples_first(node)
    return [Fact((*shape[:2], *_window_counts(node, shape[2:], node.attribute("kernel_shape"))))]


@rule("Conv")
@rule("FusedConv", domain="com.microsoft")
def _convolution(node: Node) -> list[Fact]:
    shape, weights = examples_first(node), node.data(1).known_shape
    if node.optional(3):
        raise NotKnown("adds a value that need not follow the rows")
    kernel = [size.number for size in weights[2:]]
    return [Fact((shape[0], weights[0], *_window_counts(node, shape[2:], kernel)))]


@rule("ConvTranspose", "DepthToSpace", "SpaceToDepth", "ConvInteger", "QLinearConv")
def _other_image_layer(node: Node) -> list[Fact]:
    shape = examples_first(node)
    return [Fact((shape[0], *map(node.unknown, range(1, len(shape)))))]


def _window_counts(node: Node, spatial: Shape, kernel: Sequence[int | None]) -> list[Size]:
    rank = len(spatial)
    strides, dilations = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads, auto_pad = node.attribute("pads", [0] * 2 * rank), node.attribute("auto_pad", b"NOTSET")
    counts = []
    for axis, (size, window) in enumerate(zip(spatial, kernel, strict=True)):
        if size.number is None or window is None or node.attribute("ceil_mode"):
            counts.append(node.unknown(axis))
        elif auto_pad.startswith(b"SAME"):
            counts.append(Size(math.ceil(size.factor / strides[axis])))
        else:
            padding = 0 if auto_pad == b"VALID" else pads[axis] + pads[axis + rank]
            span = size.factor + padding - dilations[axis] * (window - 1) - 1
            counts.append(Size(span // strides[axis] + 1) if span >= 0 else node.unknown(axis))
    return counts


@rule("Resize", "Upsample")
def _resize(node: Node) -> list[Fact]:
    shape = node.data().known_shape
    if node.attribute("coordinate_transformation_mode") in _SHIFTING_RESIZE_MODES or (
        node.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch"
    ):
        raise NotKnown("may shift or rescale the batch axis")
    is_image = len(shape) in (4, 5) and node.data().batch_axis == 0
    if node.attribute("mode", b"nearest") != b"nearest" and not (is_image or node.data().is_shared):
        # At other ranks it blends in the next row with weight 0, and 0 times infinity is NaN.
        raise RowsMayMix("interpolates across the batch axis")
    axes = [axis % len(shape) for axis in node.attribute("axes", range(len(shape)))]
    result = list(shape)
    if target := node.optional(3):
        for axis, size in zip(axes, target.known_items, strict=True):
            if size != shape[axis] and (size.has_rows or shape[axis].has_rows):
                raise RowsMayMix("interpolates across the batch axis")
            result[axis] = size
        return [Fact(tuple(result))]
    node.require_shared_from(1)
    scales = node.attribute("scales") or node.data(min(len(node.inputs) - 1, 2)).floats
    if scales is None:
        raise NotKnown("has scales that are not constant")
    for axis, scale in zip(axes, scales, strict=True):
        if scale != 1:
            across(node.data(), [axis], "interpolates")
            result[axis] = node.unknown(axis)
    return [Fact(tuple(result))]


@rule("LSTM", "GRU", "RNN")
def _recurrence(node: Node) -> list[Fact]:
    if node.attribute("layout"):
        raise NotKnown("has a layout that onnxruntime does not run")
    across(node.data(), [0, 2], "recurs")
    steps, rows, _ = node.data().known_shape
    # The lengths and the initial states have a place for each row; weights have none.
    for index, axis in {1: None, 2: None, 3: None, 4: 0, 5: 1, 6: 1, 7: None}.items():
        if node.optional(index) is not None:
            fact = node.data(index)
            if not (
                fact.is_shared
                if axis is None or not rows.has_rows
                else fact.known_shape[axis] == rows
            ):
                raise RowsMayMix("has a state that does not follow the rows")
    directions = Size(2 if node.attribute("direction") == b"bidirectional" else 1)
    state = (directions, rows, Size(node.attribute("hidden_size")))
    return [Fact((steps, *state)), Fact(state), Fact(state)]
