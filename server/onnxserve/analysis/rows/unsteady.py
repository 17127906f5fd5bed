"""Operators that keep rows apart, and yet answer for a NaN by where its row lies in the batch.

They compare numbers in an order that follows the tensor's size and alignment.
"""

from onnxserve.analysis.rows import bounds
from onnxserve.analysis.rows.facts import Fact, Node
from onnxserve.analysis.rows.sizes import RowsMayMix
from onnxserve.core.element_types import BY_NAME

# Seen to differ on x86-64. tests/batching/test_unusual_numbers.py looks for more.
UNSTEADY_FOR_NAN = ("ReduceMax", "ReduceMin", "Hardmax", "LogSoftmax")
# They compare numbers too, so another CPU's kernels might.
_ALSO_COMPARE = (
    *("ArgMax", "ArgMin", "TopK", "MaxPool", "GlobalMaxPool", "Softmax", "ReduceLogSumExp"),
    *("Max", "Min", "Clip", "Relu", "QuantizeLinear"),
)
# One row and several go through different kernels, which overflow into infinity or into NaN.
_MULTIPLY = (
    *("MatMul", "Gemm", "Einsum", "Conv", "FusedMatMul", "FusedGemm", "FusedConv"),
    *("MatMulNBits", "Attention", "MultiHeadAttention"),
)
_UINT32 = BY_NAME["uint32"]


def refuse_unsteady(node: Node, results: list[Fact]) -> list[Fact]:
    """For a graph that is given only ordinary numbers."""
    if node.operator in UNSTEADY_FOR_NAN and _may_take_nan(node):
        raise RowsMayMix("may meet a NaN, for which its answer depends on the other rows")
    if node.operator == "Cast" and node.attribute("to") == _UINT32.number:
        operand, whole = node.raw(0), bounds.of_type(_UINT32)
        if not (operand.is_shared or all(map(whole.holds, bounds.certain(operand.bounds)))):
            raise RowsMayMix(
                "may meet a number outside uint32, for which its answer depends on the other rows"
            )
    return results


def refuse_unusual_numbers(node: Node, results: list[Fact]) -> list[Fact]:
    """For a graph that is given any numbers at all."""
    if node.operator in (*_ALSO_COMPARE, *_MULTIPLY) and _may_take_nan(node):
        raise RowsMayMix("may meet a NaN")
    return refuse_unsteady(node, results)


def _may_take_nan(node: Node) -> bool:
    return any(
        fact and not fact.is_shared and fact.bounds == bounds.ANYTHING for fact in node.inputs
    )
