"""Reads nested JSON lists as a tensor, for the dialects that write values as themselves."""

from collections.abc import Sequence
from itertools import accumulate, chain
from operator import mul
from typing import Any

import numpy as np

from onnxserve.codecs.json_values.elements import (
    Locate,
    Read,
    read_base64,
    read_floats,
    read_in_pieces,
    read_integers,
    wrong_kind,
)
from onnxserve.codecs.json_values.number_lists import NumberList
from onnxserve.codecs.json_values.parsing import shown
from onnxserve.core import tensors
from onnxserve.core.element_types import BYTES, ElementType
from onnxserve.core.errors import InvalidInput
from onnxserve.core.tensors import MAX_RANK, Array

_LISTS = (list, NumberList)


class Ragged(InvalidInput):
    """Lists that lie side by side differ in length."""

    label = ""  # Of the value that has them.


def read_nested(nested: Any, element: ElementType, label: str) -> Array:
    shape, leaves = measure(nested, label)
    return read_leaves(leaves, element, shape, label)


def measure(nested: Any, label: str) -> tuple[list[int], Sequence[Any]]:
    """The shape of evenly nested lists, and their leaves in order."""
    if type(nested) is NumberList:
        return _measure_long(nested, label)
    if type(nested) is list and nested and type(nested[0]) is not list:
        return [len(nested)], nested
    shape: list[int] = []
    level = [nested]
    while level and type(level[0]) is list:
        if len(shape) == MAX_RANK:
            raise InvalidInput(f"{label} is nested more than {MAX_RANK} deep")
        size = len(level[0])
        if len(level) > 1 and (set(map(type, level)) != {list} or set(map(len, level)) != {size}):
            raise _ragged(level, shape, label)
        shape.append(size)
        level = level[0] if len(level) == 1 else list(chain.from_iterable(level))
    return shape, level


def check_nesting(nesting: Sequence[int], shape: Sequence[int], label: str) -> None:
    """Lists may join or split the axes of the shape that came with them, but not regroup them."""
    if len(nesting) < 2 or 0 in shape:
        return
    ours, theirs = ({1, *accumulate(sizes, mul)} for sizes in (nesting, shape))
    if len(nesting) == len(shape):
        agrees = list(nesting) == list(shape)
    else:
        agrees = ours <= theirs or theirs <= ours
    if not agrees:
        raise InvalidInput(f"{label} is nested as {list(nesting)}, but its shape is {list(shape)}")


def stacked(members: list[Any]) -> Any:
    """Members of objects, as one more level of nesting for `measure`."""
    if type(members) is list and NumberList in set(map(type, members)):
        return NumberList.of([members])
    return members


def read_leaves(
    leaves: Sequence[Any], element: ElementType, shape: Sequence[int], label: str
) -> Array:
    """There must be as many leaves as the shape holds."""
    read = _READERS.get(element.family, read_integers)
    flat = read(
        leaves, element, lambda at: f"{label} at {tensors.position(at, shape)}" if shape else label
    )
    return flat.reshape(shape)


def is_base64_object(item: Any) -> bool:
    """TensorFlow Serving's form for bytes."""
    return type(item) is dict and item.keys() == {"b64"}


def holds_files(item: Any) -> bool:
    """Whether it is one encoded file or a list of them, where numbers might have been."""
    for _ in range(2):
        item = item[0] if type(item) is list and item else item
    return is_base64_object(item)


def _measure_long(nested: NumberList, label: str) -> tuple[list[int], Sequence[Any]]:
    leaves = nested.leaves()
    goes_deeper = not nested.is_numbers and len(leaves) > 0 and type(leaves[0]) in _LISTS
    if len(nested.shape) + goes_deeper > MAX_RANK:
        raise InvalidInput(f"{label} is nested more than {MAX_RANK} deep")
    if goes_deeper:
        raise _ragged(leaves, nested.shape, label)
    return list(nested.shape), leaves


def _ragged(level: Sequence[Any], shape: list[int], label: str) -> Ragged:
    size = len(level[0])
    index, item = next(
        (at, item) for at, item in enumerate(level) if type(item) not in _LISTS or len(item) != size
    )
    found = f"a list of {len(item)}" if type(item) in _LISTS else shown(item)
    error = Ragged(
        f"{label} is ragged: at {tensors.position(index, shape)} it has {found}, "
        f"but at {tensors.position(0, shape)} a list of {size}"
    )
    error.label = label
    return error


def _read_bools(items: Sequence[Any], element: ElementType, locate: Locate) -> Array:
    if type(items) is NumberList:
        return read_in_pieces(_read_bools, items, element, locate)
    if not set(map(type, items)) <= {bool}:
        for index, item in enumerate(items):
            if item not in (0, 1):
                raise wrong_kind(item, locate(index), "true or false")
    return np.fromiter(items, np.bool_, len(items))


def _read_strings(items: Sequence[Any], element: ElementType, locate: Locate) -> Array:
    if type(items) is NumberList:
        return read_in_pieces(_read_strings, items, element, locate)
    if element is BYTES:
        items = [_as_bytes(item, index, locate) for index, item in enumerate(items)]
    elif not set(map(type, items)) <= {str}:
        items = [_as_text(item, index, locate) for index, item in enumerate(items)]
    return np.array(items, element.dtype)


def _as_bytes(item: Any, index: int, locate: Locate) -> bytes:
    if type(item) is str:
        return item.encode()
    if not is_base64_object(item):
        raise wrong_kind(item, locate(index), 'a string, or {"b64": ...}')
    return read_base64(item["b64"], locate(index))


def _as_text(item: Any, index: int, locate: Locate) -> str:
    if type(item) is str:
        return item
    if not is_base64_object(item):
        raise wrong_kind(item, locate(index), "a string")
    try:
        return _as_bytes(item, index, locate).decode()
    except UnicodeDecodeError:
        raise InvalidInput(f"{locate(index)} is not valid UTF-8") from None


_READERS: dict[str, Read] = {"float": read_floats, "string": _read_strings, "bool": _read_bools}
