"""For each operator that may see the length axis, where that axis goes, or why it cannot matter.

A rule takes the results of the operator's rule for rows, and gives them with their padding known.
"""

import dataclasses
from collections.abc import Callable, Iterable

from onnxserve.analysis.length.carrying import (
    LENGTH,
    REAL,
    SETTLED,
    PaddingMayMatter,
    Places,
    bounds_in,
    carried,
    from_the_right,
    has_length,
    length_axes,
    padding_along,
    regions_of,
    require_unfolded,
    with_regions,
)
from onnxserve.analysis.rows import axis_rules, bounds, elementwise_rules, sizes
from onnxserve.analysis.rows.bounds import ANYTHING, FRACTION, UNIT, ZERO, Bounds
from onnxserve.analysis.rows.facts import Fact, Node, axis_of, replaced
from onnxserve.analysis.rows.sizes import ONE, Size

LengthRule = Callable[[Node, Fact], Fact]
LENGTH_RULES: dict[str, LengthRule] = {}

# A score that lies this far below the others has a weight of 0 in a softmax.
_VANISHING_GAP = 1000


def length_rule(*operators: str) -> Callable[[LengthRule], LengthRule]:
    def register(function: LengthRule) -> LengthRule:
        LENGTH_RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def in_place(fact: Fact, but: Iterable[int] = ()) -> Places:
    rank = len(fact.known_shape)
    worked = {axis_of(axis, rank) for axis in but}
    return [None if axis in worked else axis for axis in range(rank)]


@length_rule(*elementwise_rules.ELEMENTWISE, "Cast", "Dropout")
def _elementwise(node: Node, result: Fact) -> Fact:
    count = 1 if node.operator in ("CastLike", "Dropout") else len(node.inputs)
    given = {at: fact for at, fact in enumerate(node.inputs[:count]) if fact}
    return carried(node, result, {at: from_the_right(fact, result) for at, fact in given.items()})


@length_rule("QuantizeLinear", "DequantizeLinear", "BatchNormalization")
def _scaled(node: Node, result: Fact) -> Fact:
    is_uniform = (
        node.operator != "BatchNormalization" and sizes.product(node.raw(1).known_shape) == ONE
    )
    varying = [] if is_uniform else [node.attribute("axis", 1)]
    if node.attribute("block_size"):
        raise PaddingMayMatter("has scales that depend on the place along the length")
    return carried(node, result, {0: in_place(node.raw(0), but=varying)})


@length_rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _regrouping(node: Node, result: Fact) -> Fact:
    """The length stays whole, and fastest on its axis, if as much comes before or after it."""
    fact = node.raw(0)
    old, new = fact.known_shape, result.known_shape
    sources, targets = length_axes(fact), length_axes(result)
    if len(sources) != len(targets) or any(
        sizes.product(old[one + 1 :]) != sizes.product(new[other + 1 :])
        and sizes.product(old[: one + 1]) != sizes.product(new[: other + 1])
        for one, other in zip(sources, targets, strict=True)
    ):
        raise PaddingMayMatter("reshapes across the length")
    moves = dict(zip(sources, targets, strict=True))
    return carried(node, result, {0: [moves.get(axis) for axis in range(len(old))]})


@length_rule("Transpose")
def _transpose(node: Node, result: Fact) -> Fact:
    rank = len(result.known_shape)
    order = list(node.attribute("perm", range(rank)[::-1]))
    return carried(node, result, {0: [order.index(axis) for axis in range(rank)]})


@length_rule("Expand")
def _expand(node: Node, result: Fact) -> Fact:
    wanted = node.raw(1).known_items
    for size, given in zip(reversed(wanted), reversed(result.known_shape), strict=False):
        if size != ONE and has_length(size) != has_length(given):
            raise PaddingMayMatter("lines the length up with another axis")
    return carried(node, result, {0: from_the_right(node.raw(0), result)})


@length_rule("Tile")
def _tile(node: Node, result: Fact) -> Fact:
    return carried(node, result, {0: in_place(node.raw(0))})


@length_rule("ConstantOfShape")
def _constant_of_shape(node: Node, result: Fact) -> Fact:
    return carried(node, result, {})


@length_rule("Range")
def _range(node: Node, result: Fact) -> Fact:
    if result.indices is None or result.shape != (LENGTH,):
        raise PaddingMayMatter("uses the length as data")
    return carried(node, result, {})


@length_rule("Concat", "Split", "TopK", "LpNormalization", "Hardmax")
def _along_one_axis(node: Node, result: Fact) -> Fact:
    axes = [node.attribute("axis", 0 if node.operator == "Split" else -1)]
    if node.operator == "Hardmax":
        axes = axis_rules.normalized_axes(node)
    count = len(node.inputs) if node.operator == "Concat" else 1
    return carried(node, result, {at: in_place(node.raw(at), axes) for at in range(count)})


@length_rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_normalization(node: Node, result: Fact) -> Fact:
    rank = len(node.raw(0).known_shape)
    axes = range(axis_of(node.attribute("axis", -1), rank), rank)
    if any(fact and len(fact.known_shape) > len(axes) for fact in node.inputs[1:]):
        raise PaddingMayMatter("has weights that may vary along the length")
    return carried(node, result, {0: in_place(node.raw(0), axes)})


@length_rule("Pad")
def _pad(node: Node, result: Fact) -> Fact:
    pads = node.numbers("pads", 1) or []
    axes = node.numbers("axes", 3) or range(len(result.known_shape))
    widened = [axis for at, axis in enumerate(axes) if pads[at] or pads[at + len(axes)]]
    return carried(node, result, {0: in_place(node.raw(0), widened)})


@length_rule("Trilu")
def _triangle(node: Node, result: Fact) -> Fact:
    for axis in length_axes(result):
        require_unfolded(result, axis)
    return carried(node, result, {0: in_place(node.raw(0))})


@length_rule("CumSum")
def _cumulative_sum(node: Node, result: Fact) -> Fact:
    fact = node.raw(0)
    axis = axis_of((node.numbers("axis", 1) or [0])[0], len(fact.known_shape))
    if axis not in length_axes(fact):
        return carried(node, result, {0: in_place(fact, [axis])})
    require_unfolded(fact, axis)
    if node.attribute("reverse") and padding_along(fact, [axis]) != ZERO:
        raise PaddingMayMatter("sums from the end, where the padding is")
    return result  # It has no regions, since real values reach into the padding.


@length_rule("Conv", "FusedConv")
def _convolution(node: Node, result: Fact) -> Fact:
    """One that keeps the length, and looks only back, or ahead into zeros."""
    fact, kernel = node.raw(0), node.raw(1).known_shape
    rank, shape = len(kernel) - 2, result.known_shape
    pads = node.attribute("pads", [0] * 2 * rank)
    spatial = [axis for axis in length_axes(fact) if axis >= 2]
    for axis in spatial:
        require_unfolded(fact, axis)
        stride, dilation = (
            node.attribute(name, [1] * rank)[axis - 2] for name in ("strides", "dilations")
        )
        before, after = pads[axis - 2], pads[axis - 2 + rank]
        if (
            node.attribute("auto_pad", b"NOTSET") != b"NOTSET"
            or stride != 1
            or kernel[axis] != Size((before + after) // dilation + 1)
            or (before + after) % dilation
            or (after and padding_along(fact, spatial) != ZERO)
        ):
            raise PaddingMayMatter("has windows that would take in the padding")
        shape = replaced(shape, axis, LENGTH)
    places = [axis if axis == 0 or axis in spatial else None for axis in range(rank + 2)]
    result = dataclasses.replace(result, shape=shape)
    return dataclasses.replace(carried(node, result, {0: places}), bounds=result.bounds, regions={})


def vanishes(real: Bounds, padding: Bounds) -> bool:
    return real.is_finite and real.low - padding.high >= _VANISHING_GAP


@length_rule("Softmax", "LogSoftmax")
def _softmax(node: Node, result: Fact) -> Fact:
    fact, axes = node.raw(0), axis_rules.normalized_axes(node)
    along = [axis for axis in axes if axis in length_axes(fact)]
    if not along:
        return carried(node, result, {0: in_place(fact, axes)})
    for axis in along:
        require_unfolded(fact, axis)
    weights = {}
    for outer in regions_of([axis for axis in length_axes(fact) if axis not in along]):
        real, padding = bounds_in(fact, outer), padding_along(fact, along, outer)
        is_hidden = vanishes(real, padding)
        if outer == REAL and not is_hidden:
            raise PaddingMayMatter("normalises along the length, and no mask hides the padding")
        spread = FRACTION if is_hidden or bounds.either(real, padding).is_finite else ANYTHING
        for inner in regions_of(along):
            weights[outer | inner] = ZERO if inner and is_hidden else spread
    return with_regions(result, weights) if node.operator == "Softmax" else result


_HAS_NO_EFFECT: dict[str, Callable[[Bounds, Bounds], bool]] = {
    **dict.fromkeys(
        ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum"),
        lambda _, padding: padding == ZERO,
    ),
    "ReduceProd": lambda _, padding: padding == UNIT,
    "ReduceLogSumExp": vanishes,
    "ReduceMean": lambda *_: False,
    "ReduceMax": lambda real, padding: real.is_finite and padding.high <= real.low,
    "ReduceMin": lambda real, padding: real.is_finite and padding.low >= real.high,
    "ArgMax": lambda real, padding: real.is_finite and padding.high < real.low,
    "ArgMin": lambda real, padding: real.is_finite and padding.low > real.high,
}


@length_rule(*_HAS_NO_EFFECT)
def _reduction(node: Node, result: Fact) -> Fact:
    fact, reduced = node.raw(0), axis_rules.reduced_axes(node)
    along = [axis for axis in reduced if axis in length_axes(fact)]
    for axis in along:
        require_unfolded(fact, axis)
    if along and not _HAS_NO_EFFECT[node.operator](
        bounds_in(fact, REAL), padding_along(fact, along)
    ):
        raise PaddingMayMatter("reduces along the length, and no mask hides the padding")
    axes = range(len(fact.known_shape))
    kept = [axis for axis in axes if axis not in reduced or node.attribute("keepdims", 1)]
    places = [SETTLED if at in along else None if at in reduced else kept.index(at) for at in axes]
    return carried(node, result, {0: places})


@length_rule("MatMul", "Gemm", "Einsum", "FusedMatMul", "FusedGemm")
def _product(node: Node, result: Fact) -> Fact:
    """A sum along the length needs a factor that is 0 in the padding, and none that is NaN."""
    terms, letters = _equation(node)
    factors = [node.raw(index) for index in range(len(terms))]
    places: dict[int, Places] = {}
    summed = set()
    for index, (term, fact) in enumerate(zip(terms, factors, strict=True)):
        places[index] = [letters.index(each) if each in letters else SETTLED for each in term]
        for axis in length_axes(fact):
            if term.count(term[axis]) > 1:
                raise PaddingMayMatter("takes a diagonal along the length")
            summed.update({term[axis]} - set(letters))
    _require_zero_terms(list(summed), terms, factors)
    if node.operator != "Einsum" and (bias := node.optional(2)):
        places[2] = from_the_right(bias, result)
    return carried(node, result, places)


def _equation(node: Node) -> tuple[list[str], str]:
    if node.operator == "Einsum":
        terms, _, letters = node.attribute("equation").decode().replace(" ", "").partition("->")
        return terms.split(","), letters
    first = "ki" if node.attribute("transA") else "ik"
    second = "jk" if node.attribute("transB") else "kj"
    left, right = (len(node.raw(index).known_shape) for index in (0, 1))
    stacks = "".join(chr(ord("A") + axis) for axis in range(max(left, right) - 2))
    letters = stacks + "i" * (left > 1) + "j" * (right > 1)
    return [(stacks + first)[-left:], (stacks + second)[-right:] if right > 1 else "k"], letters


def _require_zero_terms(summed: list[str], terms: list[str], factors: list[Fact]) -> None:
    for in_padding in regions_of(range(len(summed)))[1:]:
        product = UNIT
        for term, fact in zip(terms, factors, strict=True):
            region = frozenset(term.index(summed[at]) for at in in_padding if summed[at] in term)
            for axis in region:
                require_unfolded(fact, axis)
            product = bounds.multiplied(product, bounds_in(fact, region))
        if product != ZERO:
            raise PaddingMayMatter("sums along the length, and no mask hides the padding")


@length_rule("Gather")
def _gather(node: Node, result: Fact) -> Fact:
    source, indices = node.raw(0), node.raw(1)
    rank, added = len(source.known_shape), len(indices.known_shape)
    axis = axis_of(node.attribute("axis", 0), rank)
    place: int | None = None
    if has_length(source.known_shape[axis]):
        counted = indices.indices
        is_whole = indices.tells_place or source.known_shape[axis] == LENGTH
        if counted and counted.below == LENGTH and is_whole:
            place = axis + added + counted.axis
        elif indices.bounds == ZERO or (counted and indices.tells_place and counted.below == ONE):
            place = SETTLED  # The first token, which every request has.
    places = [*range(axis), place, *range(axis + added, rank + added - 1)]
    return carried(node, result, {0: places, 1: range(axis, axis + added)})


@length_rule("GatherND")
def _gather_by_coordinates(node: Node, result: Fact) -> Fact:
    source, indices = node.raw(0), node.raw(1)
    listed, paired = len(indices.known_shape) - 1, node.attribute("batch_dims", 0)
    count = indices.known_shape[-1].factor
    places: list[int | None] = [
        *range(paired),
        *[None] * count,
        *range(listed, len(result.known_shape)),
    ]
    for axis, counted in enumerate(indices.coordinates):
        if counted and counted.below == source.known_shape[axis] == LENGTH:
            places[axis] = listed + 1 + counted.axis
    return carried(node, result, {0: places, 1: [*range(listed), None]})


@length_rule("GatherElements")
def _gather_elements(node: Node, result: Fact) -> Fact:
    places = in_place(node.raw(0), [node.attribute("axis", 0)])
    return carried(node, result, {0: places, 1: in_place(node.raw(1))})


@length_rule("OneHot")
def _one_hot(node: Node, result: Fact) -> Fact:
    rank = len(result.known_shape)
    added = axis_of(node.attribute("axis", -1), rank)
    return carried(node, result, {0: [axis for axis in range(rank) if axis != added]})
