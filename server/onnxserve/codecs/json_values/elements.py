"""Reads parsed JSON values as tensor elements: exactly, or not at all.

`np.array` alone would turn null into NaN unseen, "1" into 1.0, 1.9 into 1 and 1e39 into infinity.
"""

import binascii
import io
import math
import re
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from typing import Any

import numpy as np

from onnxserve.codecs.json_values import pieces, small_floats
from onnxserve.codecs.json_values.number_lists import NumberList, Run, unpacked
from onnxserve.codecs.json_values.parsing import HugeNumber, expect, shown
from onnxserve.core.element_types import FLOAT32, FLOAT64, INT64, ElementType
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.tensors import MAX_RANK, Array

# Names the element at a flat index for a message, as in "input 'x' at [0][3]".
Locate = Callable[[int], str]
# Reads ordinary items, or an array that has their values.
Read = Callable[[Any, ElementType, Locate], Array]

# The one float32 whose shortest decimal, read through float64, rounds to its neighbour.
DOUBLE_ROUNDED_DECIMAL = 7.038531e-26
DOUBLE_ROUNDED_FLOAT32 = 7.0385307e-26
_MISROUNDED_FLOAT32 = np.float32(DOUBLE_ROUNDED_DECIMAL)
# Its three bytes that do not hold the sign.
_MISROUNDED_BYTES = _MISROUNDED_FLOAT32.tobytes()[sys.byteorder == "big" :][:3]

NON_FINITE_TEXTS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# From here on, a number written with a fraction or exponent may have been rounded when parsed.
_EXACT_FLOAT_LIMIT = 2**52
_NUMBER_TYPES = {int, float}
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_INTEGER_TEXT = re.compile(r"-?[0-9]{1,20}")
# With no zero in front, which would mark a code and no number.
_QUOTED_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,39}")
_NUMBER_TEXT = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")


class NullElement(InvalidInput):
    """A dialect in which null means a missing value fills it in, and reads again."""


class _OutOfRange(InvalidInput):
    """Reported only if every element is of the right kind."""


def wrong_kind(item: Any, where: str, expected: str) -> InvalidInput:
    kind = NullElement if item is None else InvalidInput
    return kind(f"{where} is {shown(item)}; expected {expected}")


def read_in_pieces(read: Read, items: NumberList, element: ElementType, locate: Locate) -> Array:
    """What `read` would give or raise for an ordinary list."""
    if (
        _takes_array(element, items.is_numbers, items.shape)
        and 0 < len(items) <= pieces.PIECE_BYTES
    ):
        with suppress(InvalidInput):  # One call is quicker, if there are many short runs.
            arrays: list[Any] = [run.numbers for run in items.runs()]
            return read(np.concatenate(arrays) if arrays[1:] else arrays[0], element, locate)
    starts = accumulate((run.shape[0] for run in items.runs()), initial=0)
    runs = zip(items.runs(), starts, strict=False)
    if element.family == "string":  # `np.empty` would hold the GIL to fill an array of objects.
        texts = (_read_run(read, run, element, locate, start) for run, start in runs)
        return np.fromiter(chain.from_iterable(texts), object, len(items))
    flat, refusal = np.empty(len(items), element.dtype), None
    for run, start in runs:
        try:
            flat[start : start + run.shape[0]] = _read_run(read, run, element, locate, start)
        except _OutOfRange as error:
            refusal = refusal or str(error)
    if refusal:
        raise _OutOfRange(refusal)
    return flat


def _takes_array(element: ElementType, is_numbers: bool, shape: list[int]) -> bool:
    return is_numbers and len(shape) == 1 and element.family not in ("bool", "string")


def _read_run(read: Read, run: Run, element: ElementType, locate: Locate, start: int) -> Array:
    if _takes_array(element, run.numbers is not None, run.shape):
        # Only the items show how a number was written, which may decide or explain a refusal.
        with suppress(InvalidInput):
            return read(run.numbers, element, locate)
    return read(run.load(), element, lambda index: locate(start + index))


def flatten(nested: Any, label: str) -> Any:
    """The leaves of lists nested in any way, in order."""
    if type(nested) is NumberList:
        leaves = nested.leaves()
        unknown = (run.load() for run in leaves.runs() if run.numbers is None or run.shape[1:])
        if len(nested.shape) <= MAX_RANK and all(
            {list, NumberList}.isdisjoint(map(type, piece)) for piece in unknown
        ):
            return leaves
        nested = unpacked(nested)
    for _ in range(MAX_RANK + 1):
        types = set(map(type, nested))
        if list not in types:
            return nested
        if len(types) > 1:
            nested = [item if type(item) is list else [item] for item in nested]
        nested = list(chain.from_iterable(nested))
    raise InvalidInput(f"{label} is nested more than {MAX_RANK} deep")


def read_floats(items: Sequence[Any], element: ElementType, locate: Locate) -> Array:
    """Takes numbers, and the quoted forms of NaN and the infinities."""
    if element is FLOAT32 and type(items) is list and _NUMBER_TYPES.issuperset(map(type, items)):
        try:  # One call converts them and checks their range, where numpy needs ten.
            packed = struct.pack(f"={len(items)}f", *items)
        except OverflowError:
            pass
        else:
            if _MISROUNDED_BYTES not in packed:
                return np.frombuffer(packed, np.float32)
    if type(items) is not list and isinstance(items, NumberList | np.ndarray):
        if isinstance(items, NumberList):
            return read_in_pieces(read_floats, items, element, locate)
        wide = items.astype(np.float64, copy=False)
    else:
        if not set(map(type, items)) <= _NUMBER_TYPES:
            items = [_as_float(item, index, element, locate) for index, item in enumerate(items)]
        wide = np.fromiter(items, np.float64, len(items))
    if element is FLOAT64:
        return wide
    if element.in_numpy:
        with np.errstate(over="ignore"):
            narrow = wide.astype(element.dtype)
        unfit = np.isinf(narrow)
        if unfit.any():
            unfit &= np.isfinite(wide)
    else:
        narrow, unfit = small_floats.from_float64(wide, element)
    if unfit.any():
        index = int(unfit.argmax())
        problem = "too large for" if 1 < abs(wide[index]) < math.inf else "not a value of"
        raise _OutOfRange(f"{locate(index)} is {shown(items[index])}, {problem} {element.name}")
    if element is FLOAT32 and (np.abs(narrow) == _MISROUNDED_FLOAT32).any():
        misrounded = np.abs(wide) == DOUBLE_ROUNDED_DECIMAL
        narrow[misrounded] = np.copysign(DOUBLE_ROUNDED_FLOAT32, wide[misrounded])
    return narrow


def read_integers(items: Sequence[Any], element: ElementType, locate: Locate) -> Array:
    """Takes integers, floats that are certainly whole, such as 3.0, and quoted ones of 64 bits."""
    lowest, highest = element.integer_range
    if type(items) is not list and isinstance(items, NumberList | np.ndarray):
        if isinstance(items, NumberList):
            return read_in_pieces(read_integers, items, element, locate)
        is_whole = element.in_numpy and items.dtype.kind == "i"
        if is_whole and lowest <= int(items.min()) <= int(items.max()) <= highest:
            return items.astype(element.dtype)
        items = items.tolist()
    if not set(map(type, items)) <= {int}:
        items = [_as_integer(item, index, element, locate) for index, item in enumerate(items)]
    if items and (min(items) < lowest or max(items) > highest):
        index = next(index for index, item in enumerate(items) if not lowest <= item <= highest)
        raise _OutOfRange(_outside(items[index], index, element, locate))
    if element.in_numpy:
        return np.fromiter(items, element.dtype, len(items))
    codes: Array = np.fromiter(items, np.int8, len(items)) & 2**element.bits - 1
    return codes.view(element.dtype)


def read_shape(sizes: list[Any], key: str, label: str) -> list[int]:
    """Sizes may be quoted, as protobuf writes them."""
    if set(map(type, sizes)) <= {int}:
        return sizes
    numbers = list(map(unquoted, sizes))
    return list(read_integers(numbers, INT64, lambda axis: f"{key}[{axis}] of {label}").tolist())


def unquoted(item: Any) -> Any:
    """The number that a string spells, which protobuf's mapping allows. Others stay as they are."""
    if type(item) is str:
        if _INTEGER_TEXT.fullmatch(item) and item != "-0":
            return int(item)
        if _NUMBER_TEXT.fullmatch(item) and math.isfinite(number := float(item)):
            return number
    return item


def read_base64(item: Any, label: str) -> bytes:
    """Takes either alphabet, padded or not, and the line breaks that `base64` adds."""
    try:
        if len(expect(item, str, label)) > pieces.PIECE_BYTES:
            return _read_long_base64(item)
        text = item.encode("ascii").translate(_URL_SAFE_TO_STANDARD, b"\r\n")
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        raise InvalidInput(f"{label} is not valid base64: {quoted(item)}") from None


def _read_long_base64(item: str) -> bytes:
    raw, text = io.BytesIO(), bytearray()
    for at in pieces.slices(0, len(item)):
        text += item[at].encode("ascii").translate(_URL_SAFE_TO_STANDARD, b"\r\n")
        if b"=" not in text:  # Padding is judged at the end, with the group before it.
            whole = max(len(text) // 4 - 1, 0) * 4
            raw.write(binascii.a2b_base64(text[:whole], strict_mode=True))
            del text[:whole]
    raw.write(binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True))
    return raw.getvalue()


def _as_float(item: Any, index: int, element: ElementType, locate: Locate) -> Any:
    if type(item) in _NUMBER_TYPES:
        return item
    if isinstance(item, str) and item in NON_FINITE_TEXTS:
        return NON_FINITE_TEXTS[item]
    if isinstance(item, HugeNumber):
        raise InvalidInput(f"{locate(index)} is {shown(item)}, too large for {element.name}")
    raise wrong_kind(item, locate(index), f"a number ({element.name})")


def _as_integer(item: Any, index: int, element: ElementType, locate: Locate) -> int:
    if type(item) is int:
        return item
    # JavaScript's numbers hold only 53 bits, so it sends such ids as text.
    if type(item) is str and element.bits == 64 and _QUOTED_INTEGER.fullmatch(item):
        return int(item)
    if type(item) is not float or not item.is_integer():
        raise wrong_kind(item, locate(index), f"an integer ({element.name})")
    if abs(item) < _EXACT_FLOAT_LIMIT:
        return int(item)
    lowest, highest = element.integer_range
    if not lowest < item <= highest:
        raise InvalidInput(_outside(item, index, element, locate))
    raise InvalidInput(
        f"{locate(index)} is {shown(item)}, which may have been rounded; "
        "write an integer this large with no fraction or exponent"
    )


def _outside(item: Any, index: int, element: ElementType, locate: Locate) -> str:
    lowest, highest = element.integer_range
    return f"{locate(index)} is {shown(item)}, outside {element.name} ({lowest} to {highest})"
