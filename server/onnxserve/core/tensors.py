"""Values as the server holds them, their size checks, and their raw byte form."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxserve.core.element_types import BOOL, BY_DTYPE, BYTES, STRING, ElementType
from onnxserve.core.errors import InvalidInput, TooLarge

Array: TypeAlias = NDArray[Any]
# A tensor, a sequence, a map, or an absent optional. Arrays are always in native byte order.
Value: TypeAlias = "Array | list[Value] | dict[Any, Any] | None"

# One value of each of several requests, along a new axis 0. Only a tensor's is an array.
Stack: TypeAlias = "Array | list[Value]"

# Codecs that look at each element manage some 100 MB/s. Up to this, a thread would cost more.
INLINE_BYTES = 128 * 1024
# Raw data is only copied, which is at least this many times as fast.
COPY_SPEEDUP = 16
MAX_RANK = 32
MAX_SEQUENCE_LENGTH = 10_000
# At eight bytes an element, the byte count still fits a signed 64-bit integer.
_MAX_ELEMENTS = 2**60 - 1

# What `bytes` and numpy's own arrays have. Off it, the runtime sums in another order, and so
# rounds differently than it would for the caller's own array.
_ALIGNMENT_BYTES = 16
_COPIED_UNSEEN_BYTES = 16 * 1024  # Asking for its address would take longer.
_COPIED_AT_ONCE_BYTES = 32 * 2**20

# Read at each call, so that tests can run the other branch.
HOST_IS_BIG_ENDIAN = sys.byteorder == "big"


def element_count(shape: Sequence[int], label: str) -> int:
    """Checks a caller's shape. `label` names the tensor in errors, as in "input 'x'"."""
    if len(shape) > MAX_RANK:
        raise InvalidInput(f"{label} has rank {len(shape)}; the limit is {MAX_RANK}")
    # An empty tensor's other dimensions must not overflow either.
    extent = 1
    for size in shape:
        if size < 0:
            raise InvalidInput(f"{label} has a negative dimension in its shape {list(shape)}")
        extent *= size or 1
    if extent > _MAX_ELEMENTS:
        raise InvalidInput(f"{label} has shape {list(shape)}, whose size overflows")
    return 0 if 0 in shape else extent


def check_sequence_length(length: int, label: str) -> None:
    """Only a sequence lets a request hold more tensors than the model has inputs."""
    if length > MAX_SEQUENCE_LENGTH:
        raise TooLarge(f"{label} has {length} members; the limit is {MAX_SEQUENCE_LENGTH}")


def from_raw(
    raw: bytes | memoryview, element: ElementType, shape: Sequence[int], label: str
) -> Array:
    """Reads little-endian row-major bytes. The result is a view of `raw` where that is safe."""
    count = element_count(shape, label)
    if len(raw) != element.raw_size_bytes(count):
        raise InvalidInput(
            f"{label} has {len(raw)} bytes of raw data; {element.name} of shape {list(shape)} "
            f"needs {element.raw_size_bytes(count)}"
        )
    if element is BOOL:
        # onnxruntime does arithmetic on the byte, so a true that is not 1 gives wrong answers.
        return np.frombuffer(raw, np.uint8).astype(np.bool_).reshape(shape)
    flat = np.frombuffer(raw, element.storage)
    if HOST_IS_BIG_ENDIAN:
        flat = flat.byteswap()
    elif type(raw) is not bytes and flat.__array_interface__["data"][0] % _ALIGNMENT_BYTES:
        flat = flat.copy()
    return (flat if element.in_numpy else unpack(flat, element, count)).reshape(shape)


def to_raw(array: Array) -> bytes:
    """The little-endian row-major bytes of any tensor but a string one."""
    element = BY_DTYPE[array.dtype]
    stored = array if element.in_numpy else pack(array)
    stored = stored.byteswap() if HOST_IS_BIG_ENDIAN else stored
    if stored.nbytes <= _COPIED_AT_ONCE_BYTES:
        return stored.tobytes()
    # One copy would hold the GIL throughout, but a join lets go of it.
    pieces = np.array_split(stored.ravel(), stored.nbytes // _COPIED_AT_ONCE_BYTES + 1)
    return b"".join([piece.tobytes() for piece in pieces])


def pack(array: Array) -> Array:
    """A flat contiguous array of the storage type, with small elements packed as ONNX does."""
    element = BY_DTYPE[array.dtype]
    flat = array.ravel().view(element.storage)
    if element.bits >= 8:
        return flat
    per_byte = 8 // element.bits
    packed = np.zeros(element.raw_size_bytes(flat.size), np.uint8)
    for slot in range(per_byte):
        members = flat[slot::per_byte]
        packed[: members.size] |= members << slot * element.bits
    return packed


def unpack(stored: Array, element: ElementType, count: int) -> Array:
    """Undoes `pack`, dropping the padding bits of the last byte."""
    if element.bits < 8:
        shifts = np.arange(0, 8, element.bits, dtype=np.uint8)
        stored = ((stored[:, None] >> shifts) & (2**element.bits - 1)).ravel()[:count]
    return stored.view(element.dtype)


def from_utf8(items: Iterable[bytes], label: str) -> Array:
    """A flat string tensor. Only object arrays keep NULs, and only `str` reaches the runtime."""
    texts: list[str] = []
    try:
        for item in items:
            texts.append(item.decode())
    except UnicodeDecodeError:
        raise InvalidInput(f"{label} has invalid UTF-8 at element {len(texts)}") from None
    return np.array(texts, STRING.dtype)


def from_byte_strings(items: Iterable[bytes], element: ElementType, label: str) -> Array:
    """A flat tensor of STRING or BYTES."""
    return np.array(list(items), BYTES.dtype) if element is BYTES else from_utf8(items, label)


def element_of(array: Array) -> ElementType:
    """Only their content tells BYTES from STRING."""
    element = BY_DTYPE[array.dtype]
    return BYTES if element is STRING and array.size and type(array.flat[0]) is bytes else element


def byte_strings(items: Sequence[Any]) -> Sequence[bytes]:
    """The elements of a STRING or a BYTES tensor, as they are sent."""
    try:
        return list(map(str.encode, items))
    except TypeError:
        return [each.encode() if isinstance(each, str) else each for each in items]


def as_strings(array: Array, element: ElementType, label: str) -> Array:
    """A tensor of STRING or BYTES as the one of those that `element` is."""
    items = array.ravel().tolist()
    if {bytes if element is BYTES else str}.issuperset(map(type, items)):
        return array
    return from_byte_strings(byte_strings(items), element, label).reshape(array.shape)


def position(flat_index: int, shape: Sequence[int]) -> str:
    """Where an element lies, as a JSON path such as `[1][3]`."""
    steps = []
    for axis in range(len(shape)):
        index, flat_index = divmod(flat_index, math.prod(shape[axis + 1 :]))
        steps.append(f"[{index}]")
    return "".join(steps)


def first_of(stack: Stack) -> Value:
    return stack[0, ...] if isinstance(stack, np.ndarray) else stack[0]


def aligned(value: Value) -> Value:
    """For a run of its own, where it may be a slice of other requests' array."""
    if not isinstance(value, np.ndarray):
        return value
    is_small = value.nbytes <= _COPIED_UNSEEN_BYTES
    if is_small or value.__array_interface__["data"][0] % _ALIGNMENT_BYTES:
        return value.copy()
    return value


def total_bytes(values: Mapping[str, Value]) -> int:
    total = 0
    for value in values.values():
        if type(value) is np.ndarray and not value.dtype.hasobject:
            total += value.nbytes
        else:
            total += size_bytes(value)
    return total


def size_bytes(value: Value) -> int:
    """Roughly the memory that a value takes."""
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(len, value.ravel())) if value.dtype.hasobject else 0)
    if isinstance(value, list):
        return sum(size_bytes(item) + sys.getsizeof(item) for item in value)
    return sys.getsizeof(value)
