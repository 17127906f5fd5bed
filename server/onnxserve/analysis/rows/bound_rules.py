"""The bounds of each operator's results, from those of its inputs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from onnxserve.analysis.rows import bounds
from onnxserve.analysis.rows.bounds import (
    ANYTHING,
    FRACTION,
    MODERATE,
    MODERATE_LIMIT,
    UNIT,
    ZERO,
    Bounds,
)
from onnxserve.analysis.rows.constants import tensor_fact
from onnxserve.analysis.rows.facts import Fact, Node
from onnxserve.analysis.rows.fused_rules import attention_form
from onnxserve.analysis.rows.sizes import Size
from onnxserve.core.element_types import BY_NUMBER

# Takes the node and one argument for each of its inputs, which is None where that is left out.
Formula = Callable[..., Bounds]

_FORMULAS: dict[str, Formula] = {}
_FLOAT16_LIMIT = 65504
_LARGEST_SQUARE_ROOT = 1e18  # Of what float32 holds, with room for a sum.
_SMALLEST_EXPONENT = -80  # Below it, float32's exponential may be 0.


def result_bounds(node: Node, given: Sequence[Bounds | None]) -> Bounds:
    """An operator that is not listed here makes neither NaN nor vast numbers of its own."""
    if formula := _FORMULAS.get(node.operator):
        return formula(node, *given)
    return bounds.as_large_as(*filter(None, given))


def with_bounds(node: Node, result: Fact) -> Fact:
    if result.items:
        ends = [end for item in result.items for end in _size_bounds(item)]
        return dataclasses.replace(result, bounds=bounds.spanning(ends))
    if node.operator in ("Constant", "If", "Loop", "Scan"):
        return result
    given = [fact.bounds if fact else None for fact in node.inputs]
    return dataclasses.replace(result, bounds=result_bounds(node, given), made_by=node)


def _size_bounds(size: Size) -> Bounds:
    """A size of 0 would leave no elements to be bounded."""
    if size.number is not None:
        return Bounds(size.factor, size.factor)
    return Bounds(1, MODERATE_LIMIT) if size.is_never_negative else MODERATE


def _formula(operators: str, formula: Formula) -> None:
    _FORMULAS.update(dict.fromkeys(operators.split(), formula))


def _of_all(operation: Callable[[Bounds, Bounds], Bounds]) -> Formula:
    return lambda _, *operands: functools.reduce(operation, operands)


def _extreme(choose: Callable[[float, float], float], first: Bounds, second: Bounds) -> Bounds:
    if ANYTHING in (first, second):
        return ANYTHING
    return Bounds(choose(first.low, second.low), choose(first.high, second.high))


def _squashed(into: Bounds) -> Formula:
    return lambda _, operand, *__: into if operand.magnitude < _LARGEST_SQUARE_ROOT**2 else ANYTHING


def _truth(is_always: bool, is_never: bool) -> Bounds:
    return UNIT if is_always else ZERO if is_never else FRACTION


def _less(first: Bounds, second: Bounds) -> Bounds:
    first, second = bounds.certain(first), bounds.certain(second)
    if ANYTHING in (first, second):
        return FRACTION
    return _truth(first.high < second.low, first.low >= second.high)


def _not(operand: Bounds) -> Bounds:
    return Bounds(1 - operand.high, 1 - operand.low)


def _equal(_: Node, first: Bounds, second: Bounds) -> Bounds:
    are_apart = UNIT in (_less(first, second), _less(second, first))
    return _truth(first.is_exact and first == second, are_apart)


def _where(node: Node, test: Bounds, yes: Bounds, no: Bounds) -> Bounds:
    tester, maker = node.raw(0).made_by, node.raw(2).made_by
    # PyTorch's attention clears the NaN of a row that is masked throughout.
    is_cleared = tester and tester.operator == "IsNaN" and tester.inputs[0] is node.raw(2)
    if no == ANYTHING and is_cleared and maker and maker.operator == "Softmax":
        no = FRACTION
    return yes if test == UNIT else no if test == ZERO else bounds.either(yes, no)


def _product(node: Node, first: Bounds, second: Bounds) -> Bounds:
    if node.inputs[0] is node.inputs[1]:
        first = second = bounds.absolute(first)
    return bounds.multiplied(first, second)


def _quotient(_: Node, whole: Bounds, part: Bounds) -> Bounds:
    quotient = bounds.multiplied(whole, bounds.inverted(part))
    return bounds.either(quotient, bounds.mapped(_truncated, quotient))  # They may be integers.


def _power(_: Node, base: Bounds, exponent: Bounds) -> Bounds:
    if exponent.is_exact and exponent.low in range(1, 9):
        base = base if exponent.low % 2 else bounds.absolute(base)
        return functools.reduce(bounds.multiplied, [base] * int(exponent.low))
    is_root = exponent.is_exact and exponent.magnitude <= 1
    if is_root and (base.low > 0 or (base.low == 0 and exponent.low > 0)):
        return bounds.spanning(end**exponent.low for end in base)
    return ANYTHING


def _exponential(_: Node, operand: Bounds) -> Bounds:
    def exponential(end: float) -> float:
        if end > MODERATE_LIMIT:
            return math.inf
        return 0 if end < _SMALLEST_EXPONENT else math.exp(min(end, math.log(MODERATE_LIMIT)))

    return bounds.mapped(exponential, operand)


def _logarithm(_: Node, operand: Bounds, *__: Bounds) -> Bounds:
    if operand.low < 0:
        return ANYTHING
    return bounds.spanning(math.log(end) if end else -math.inf for end in operand)


def _clip(node: Node, operand: Bounds, *given: Bounds | None) -> Bounds:
    limits = dict(enumerate(given))
    for at, name, choose in ((0, "min", max), (1, "max", min)):
        own = node.attribute(name)
        if limit := limits.get(at) if own is None else Bounds(own, own):
            operand = _extreme(choose, operand, limit)
    return operand


def _cast(node: Node, operand: Bounds) -> Bounds:
    element = BY_NUMBER[node.attribute("to")]
    if element.family == "bool":
        return _truth(not bounds.certain(operand).holds(0), operand == ZERO)
    if element.name == "float16":
        return bounds.mapped(lambda n: n * math.inf if abs(n) > _FLOAT16_LIMIT else n, operand)
    if element.family == "float":
        return operand if element.bits >= 16 else bounds.as_large_as(operand)
    whole = bounds.of_type(element)
    fits = whole.holds(operand.low) and whole.holds(operand.high)
    return bounds.mapped(_truncated, operand) if fits and element.family != "string" else whole


def _truncated(number: float) -> float:
    return math.modf(number)[1]


def _contraction(_: Node, *factors: Bounds) -> Bounds:
    product = functools.reduce(bounds.multiplied, factors)
    return product if product == ZERO else bounds.as_large_as(product)


def _normalized(_: Node, operand: Bounds, *weights: Bounds | None) -> Bounds:
    if operand.magnitude > _LARGEST_SQUARE_ROOT:
        return ANYTHING
    return bounds.as_large_as(*filter(None, weights))


def _skip_normalized(node: Node, operand: Bounds, skip: Bounds, *weights: Bounds | None) -> Bounds:
    total = bounds.added(operand, skip)
    normalized = _normalized(node, total, *weights)
    return bounds.as_large_as(normalized, total) if node.output_count > 1 else normalized


def _embedded(_: Node, *given: Bounds | None) -> Bounds:
    return bounds.as_large_as(*filter(None, given[2:7]))  # Its tables and weights.


def projected(node: Node, tokens: Bounds) -> Bounds:
    """An attention's queries, keys or values, after any weights of its own."""
    weights = [fact.bounds for fact in map(node.optional, attention_form(node).weights) if fact]
    return bounds.as_large_as(
        functools.reduce(bounds.multiplied, weights, tokens), tokens, *weights
    )


def attention_scores(node: Node, query: Bounds, key: Bounds) -> Bounds:
    scale = bounds.spanning([node.attribute("scale") or 1])
    return _contraction(node, projected(node, query), projected(node, key), scale)


def _attention(node: Node, *given: Bounds | None) -> Bounds:
    form, known = attention_form(node), dict(enumerate(given))
    query, key, value, bias = (known.get(at) or ZERO for at in (0, form.key, form.value, form.bias))
    scores = bounds.added(attention_scores(node, query, key), bias)
    # A query that sees no key may give NaN, if that is said with bools or with an infinity.
    may_be_blind = not math.isfinite(node.attribute("mask_filter_value", 0)) or (
        not node.domain and known.get(form.bias) in (ZERO, FRACTION)
    )
    return projected(node, value) if scores.is_finite and not may_be_blind else ANYTHING


def _quantized(_: Node, operand: Bounds, scale: Bounds, zero: Bounds | None = None) -> Bounds:
    """A 0 is kept exactly, and so a softmax's weights for the padding are."""
    if operand == ZERO and not scale.holds(0):
        return zero or ZERO
    return bounds.as_large_as(operand, scale, zero or ZERO)


def _dequantized(_: Node, operand: Bounds, scale: Bounds, zero: Bounds | None = None) -> Bounds:
    if operand.is_exact and operand == (zero or ZERO) and scale.is_finite:
        return ZERO
    return bounds.as_large_as(operand, scale, zero or ZERO)


def _softmax(_: Node, scores: Bounds) -> Bounds:
    return FRACTION if scores.is_finite else ANYTHING


def _filling(node: Node, _: Bounds) -> Bounds:
    return tensor_fact(node.attribute("value")).bounds if "value" in node.attributes else ZERO


_formula(
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Gather "
    "GatherElements GatherND ArrayFeatureExtractor ReduceMax ReduceMin MaxPool GlobalMaxPool",
    lambda _, operand, *__: operand,
)
_formula("Concat", _of_all(bounds.either))
_formula(
    "Dropout",
    lambda node, operand, *_: bounds.either(operand, UNIT) if node.output_count > 1 else operand,
)
_formula("ReduceMean Mean CastLike", lambda node, *operands: _mean(node, operands))
_formula("Trilu", lambda _, operand, *__: bounds.either(operand, ZERO))
_formula("ConstantOfShape", _filling)
_formula("Range", lambda _, start, limit, __: bounds.either(start, limit))
_formula("Cast", _cast)

_formula("Add Sum", _of_all(bounds.added))
_formula("Sub", lambda _, first, second: bounds.added(first, bounds.negated(second)))
_formula("Neg", lambda _, operand: bounds.negated(operand))
_formula("Abs", lambda _, operand: bounds.absolute(operand))
_formula("Mul", _product)
_formula("Div", _quotient)
_formula("Reciprocal", lambda _, operand: bounds.inverted(operand))
_formula(
    "Mod", lambda _, whole, part: ANYTHING if part.holds(0) else bounds.as_large_as(whole, part)
)
_formula("Pow", _power)
_formula("Sqrt", lambda node, operand: _power(node, operand, Bounds(0.5, 0.5)))
_formula("Exp", _exponential)
_formula("Log", _logarithm)
_formula("Acos Acosh Asin Atanh Cosh Sinh ReduceLogSum ReduceProd", lambda *_: ANYTHING)
_formula("Max", _of_all(functools.partial(_extreme, max)))
_formula("Min", _of_all(functools.partial(_extreme, min)))
_formula("Relu", lambda _, operand: _extreme(max, operand, ZERO))
_formula("Clip", _clip)
_formula("Sigmoid HardSigmoid", _squashed(FRACTION))
_formula("Tanh Erf Sin Cos Sign Softsign", _squashed(Bounds(-1, 1)))

_formula("Less", lambda _, first, second: _less(first, second))
_formula("Greater", lambda _, first, second: _less(second, first))
_formula("LessOrEqual", lambda _, first, second: _not(_less(second, first)))
_formula("GreaterOrEqual", lambda _, first, second: _not(_less(first, second)))
_formula("Equal", _equal)
_formula("Not", lambda _, operand: _not(operand))
_formula("And", _of_all(functools.partial(_extreme, min)))
_formula("Or", _of_all(functools.partial(_extreme, max)))
_formula("IsNaN IsInf", lambda _, operand: ZERO if operand.is_finite else FRACTION)
_formula("Xor RegexFullMatch Hardmax Binarizer OneHotEncoder", lambda *_: FRACTION)
_formula("Where", _where)

_formula("ReduceSum", lambda _, operand, *__: bounds.summed(operand))
_formula("CumSum", lambda _, operand, __: bounds.either(bounds.summed(operand), ZERO))
_formula("ReduceL1 ReduceL2", lambda _, operand, *__: bounds.summed(bounds.absolute(operand)))
_formula(
    "ReduceSumSquare", lambda node, operand, *_: bounds.summed(_power(node, operand, Bounds(2, 2)))
)
_formula("MatMul Einsum", _contraction)
_formula(
    "Gemm Conv FusedGemm FusedConv",
    lambda node, left, right, *bias: bounds.as_large_as(
        _contraction(node, left, right), *filter(None, bias)
    ),
)
_formula(
    "FusedMatMul",
    lambda node, *factors: _contraction(
        node, *factors, bounds.spanning([node.attribute("alpha", 1)])
    ),
)
_formula("Softmax", _softmax)
_formula("QuantizeLinear", _quantized)
_formula("DequantizeLinear", _dequantized)
_formula("EmbedLayerNormalization", _embedded)
_formula("GatherBlockQuantized", lambda _, *given: bounds.as_large_as(given[2]))
_formula("Attention MultiHeadAttention", _attention)
_formula("SkipLayerNormalization SkipSimplifiedLayerNormalization", _skip_normalized)
_formula(
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization InstanceNormalization "
    "GroupNormalization LpNormalization",
    _normalized,
)
# They give what their own tables hold, whatever comes in.
_formula(
    "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor TfIdfVectorizer CategoryMapper "
    "ArgMax ArgMin",
    lambda *_: MODERATE,
)


def _mean(node: Node, operands: Sequence[Bounds]) -> Bounds:
    """Of integers, it is cut to a whole number, as is what CastLike may make an integer."""
    mean = bounds.either(*operands) if node.operator == "Mean" else operands[0]
    if node.operator == "CastLike" and not (mean.is_exact and mean.low in (0, 1)):
        return bounds.either(mean, FRACTION)  # Or a bool.
    return bounds.either(mean, bounds.mapped(_truncated, mean))
