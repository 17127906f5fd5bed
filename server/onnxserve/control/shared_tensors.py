"""Takes tensors from one process to another: large ones in shared memory, small ones by value.

Each side writes to its own half of a file that has no name, and so ends with the last process
that has it. The reader uses a tensor where it lies, and marks its block free when it lets go.
"""

import contextlib
import mmap
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnxserve.core.element_types import BY_DTYPE, BY_NUMBER, STRING
from onnxserve.core.errors import TooLarge, Unavailable
from onnxserve.core.tensors import Array, Value

# The values by name, and the start and size of their block if they have one.
Packed = tuple[dict[str, Any], int, int]

# Up to this, the message that describes a tensor carries it for less than a block costs.
_BY_VALUE_BYTES = 32 * 1024
# Of each tensor. A block's first such unit is a flag: 1 while the reader may use it.
_ALIGNMENT_BYTES = 64


class SharedTensors:
    """For the event loop only, though any thread may be the last to use a tensor."""

    def __init__(self, fd: int, writes_first_half: bool) -> None:
        self._memory = mmap.mmap(fd, 0)
        self._room_bytes = len(self._memory) // 2
        self._start = 0 if writes_first_half else self._room_bytes
        self._blocks: list[tuple[int, int]] = []  # Their starts and ends, in order.
        self._touched_end = self._recent_end = self._start

    def pack(self, values: Mapping[str, Value]) -> Packed:
        """Raises Unavailable while there is no room, and TooLarge if there never will be."""
        large: list[tuple[int, Array]] = []
        packed = dict(zip(values, _packed(values.values(), large), strict=True))
        if not large:
            return packed, 0, 0
        size_bytes = _end_of(large)
        start = self._allocate(size_bytes)
        for offset, array in large:
            np.ndarray(array.shape, array.dtype, self._memory, start + offset)[...] = array
        return packed, start, size_bytes

    def unpack(self, packed: Packed) -> dict[str, Value]:
        """Call it once for all that was packed, or its block is never freed."""
        values, start, size_bytes = packed
        block = None
        if size_bytes:
            block = np.frombuffer(self._memory, np.uint8, size_bytes, start)
            weakref.finalize(block, self._memory.__setitem__, start, 0)
        return dict(zip(values, _unpacked(values.values(), block), strict=True))

    def give_back(self) -> None:
        """Returns to the system the pages that were not needed since the last call."""
        self._drop_freed_blocks()
        end = _rounded_up(self._recent_end, mmap.PAGESIZE)
        self._recent_end = self._blocks[-1][1] if self._blocks else self._start
        if end < self._touched_end:
            with contextlib.suppress(AttributeError, OSError):  # Only Linux can.
                self._memory.madvise(mmap.MADV_REMOVE, end, self._touched_end - end)
            self._touched_end = end

    def _allocate(self, size_bytes: int) -> int:
        """The lowest gap that fits, so that the same pages are used again and again."""
        if size_bytes > self._room_bytes:
            raise TooLarge(
                f"the tensors take {size_bytes} bytes, over the limits of --max-reply-bytes "
                "and --max-buffered-bytes"
            )
        self._drop_freed_blocks()
        start, place = self._start, 0
        while place < len(self._blocks) and self._blocks[place][0] - start < size_bytes:
            start, place = self._blocks[place][1], place + 1
        end = start + size_bytes
        if end > self._start + self._room_bytes:
            raise Unavailable(
                "the server holds too many large requests and replies (--max-buffered-bytes)"
            )
        self._memory[start] = 1
        self._blocks.insert(place, (start, end))
        self._recent_end = max(self._recent_end, end)
        self._touched_end = max(self._touched_end, _rounded_up(end, mmap.PAGESIZE))
        return start

    def _drop_freed_blocks(self) -> None:
        self._blocks = [block for block in self._blocks if self._memory[block[0]]]


def _packed(values: Iterable[Value], large: list[tuple[int, Array]]) -> list[Any]:
    """A tensor becomes its type, its shape, and its content or its offset in the block."""
    packed: list[Any] = []
    for value in values:
        if not isinstance(value, np.ndarray):
            packed.append(_packed(value, large) if isinstance(value, list) else value)
        elif (element := BY_DTYPE[value.dtype]) is STRING:
            packed.append((element.number, value.shape, value.ravel().tolist()))
        elif value.nbytes <= _BY_VALUE_BYTES:
            packed.append((element.number, value.shape, value.tobytes()))
        else:
            large.append((_end_of(large), value))
            packed.append((element.number, value.shape, large[-1][0]))
    return packed


def _unpacked(packed: Iterable[Any], block: Array | None) -> list[Value]:
    values: list[Value] = []
    for value in packed:
        if type(value) is not tuple:
            values.append(_unpacked(value, block) if type(value) is list else value)
            continue
        number, shape, content = value
        dtype = BY_NUMBER[number].dtype
        if type(content) is bytes:
            values.append(np.ndarray(shape, dtype, content))
        elif type(content) is int:
            values.append(np.ndarray(shape, dtype, block, content))
        else:
            values.append(np.array(content, dtype).reshape(shape))
    return values


def _end_of(large: list[tuple[int, Array]]) -> int:
    if not large:
        return _ALIGNMENT_BYTES
    offset, array = large[-1]
    return _rounded_up(offset + array.nbytes, _ALIGNMENT_BYTES)


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
