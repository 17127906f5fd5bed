"""Works out small integer constants that pass through two axes on their way to an argument.

PyTorch's older exporter gives every Pad its sizes that way: it reshapes them to pairs, reverses and
transposes those, and flattens them again.
"""

import dataclasses

import numpy as np

from onnxserve.analysis.rows.facts import Fact, Node
from onnxserve.analysis.rows.sizes import Size
from onnxserve.core.tensors import Array

_FOLDED = ("Reshape", "Transpose", "Slice")


def folded(node: Node, result: Fact) -> Fact:
    """`result` is what the operator's own rule gave. Its elements are added where they follow."""
    if node.domain or node.operator not in _FOLDED or result.items is not None:
        return result
    source, shape = _numbers(node.raw(0)), _fixed_shape(result)
    if source is None or not source.size:
        return result
    if node.operator == "Slice":
        moved = _reversed(node, source)
    elif node.operator == "Transpose":
        moved = source.transpose(node.attribute("perm"))
    else:
        moved = source.reshape(shape) if shape and np.prod(shape) == source.size else None
    if moved is None:
        return result
    elements, sizes = tuple(map(int, moved.flat)), tuple(map(Size, moved.shape))
    if moved.ndim == 1:
        return dataclasses.replace(result, shape=sizes, items=tuple(map(Size, elements)))
    return dataclasses.replace(result, shape=sizes, elements=elements)


def _fixed_shape(fact: Fact) -> list[int] | None:
    if fact.shape is None or any(size.symbols for size in fact.shape):
        return None
    return [size.factor for size in fact.shape]


def _numbers(fact: Fact) -> Array | None:
    elements = fact.elements
    if fact.items is not None and not any(item.symbols for item in fact.items):
        elements = tuple(item.factor for item in fact.items)
    shape = _fixed_shape(fact)
    return None if elements is None or not shape else np.array(elements, object).reshape(shape)


def _reversed(node: Node, source: Array) -> Array | None:
    """Only a whole axis, backwards: at other bounds the runtime and numpy clamp differently."""
    arguments = [node.optional(index) for index in range(1, 5)]
    numbers = [_numbers(fact) if fact else None for fact in arguments]
    single = [each.item() for each in numbers if each is not None and each.size == 1]
    if len(single) < len(arguments):
        return None
    start, end, axis, step = single
    is_whole = (start, step) == (-1, -1) and end < -source.shape[axis]
    return np.flip(source, axis) if is_whole else None
