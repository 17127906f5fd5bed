"""Turns what Python code gives into tensors: exactly, or not at all."""

from typing import Any

import numpy as np

from onnxserve.core.element_types import BY_DTYPE, BYTES, STRING, ElementType
from onnxserve.core.errors import ModelFailed
from onnxserve.core.tensors import Array, element_of


def tensor_of(value: Any, label: str) -> tuple[Array, bool]:
    """Also whether it came as Python's own numbers, which have no size. Raises ModelFailed."""
    if type(value) is np.ndarray and value.dtype in BY_DTYPE and not value.dtype.hasobject:
        return value, False
    first = _first_item(value)  # A list of arrays has their type.
    is_plain = isinstance(first, list | tuple | int | float) and not isinstance(first, np.generic)
    if np.ma.is_masked(value):
        raise ModelFailed(f"{label} has masked elements")
    try:
        # An array of fixed width would take the longest element's for each, and drop final NULs.
        array = np.array(value, object) if isinstance(first, str | bytes) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        raise ModelFailed(f"{label} is ragged, or is no array") from None
    if is_plain and array.dtype.kind in "SU":  # numpy has made text of the numbers among it.
        array = np.array(value, object)
    if array.dtype.kind in "OSUT":
        return _strings(array, label), False
    if (native := array.dtype.newbyteorder("=")) not in BY_DTYPE:
        raise ModelFailed(f"{label} has the type {array.dtype}, which cannot be served")
    return array.astype(native, copy=False), is_plain


def with_element(array: Array, is_plain: bool, element: ElementType, label: str) -> Array:
    """Python's own numbers are read as those of JSON are. No array is cast. Raises ModelFailed."""
    if array.dtype == element.dtype:
        return array
    kinds = {"float": "fiu", "int": "iu", "uint": "iu"}.get(element.family, "")
    if is_plain and element.in_numpy and (array.dtype.kind in kinds or not array.size):
        with np.errstate(over="ignore"):
            cast = array.astype(element.dtype)
        if element.family == "float":
            fits = bool((np.isinf(cast) == np.isinf(array)).all())
        else:
            fits = cast.tolist() == array.tolist()
        if fits:
            return cast
        raise ModelFailed(f"{label} has a number that is outside {element.name}")
    raise ModelFailed(f"{label} has type {element_of(array).name}; expected {element.name}")


def _first_item(value: Any) -> Any:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value


def _strings(array: Array, label: str) -> Array:
    """Of exactly `str` or `bytes`, since no class of the model's may reach another process."""
    items = array.ravel().tolist()
    if all(isinstance(each, str) for each in items):
        try:
            items, element = [str.encode(each).decode() for each in items], STRING
        except UnicodeEncodeError:
            raise ModelFailed(f"{label} holds half of a surrogate pair") from None
    elif all(isinstance(each, bytes) for each in items):
        items, element = list(map(bytes, items)), BYTES
    else:
        kinds = " and ".join(sorted({type(each).__name__ for each in items}))
        raise ModelFailed(f"{label} holds {kinds}; expected an array, or all text, or all bytes")
    return np.array(items, element.dtype).reshape(array.shape)
