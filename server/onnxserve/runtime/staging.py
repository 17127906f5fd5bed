"""The buffer that one lane's inputs are put into, run after run, and binding them from there."""

import ctypes
import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from onnxserve.core.tensors import Array
from onnxserve.runtime.cuda_driver import Block, DriverError, Gpu

log = logging.getLogger(__name__)

# What CUDA's own allocations have, and its kernels count on.
_ALIGNMENT_BYTES = 256
_MIN_BYTES = 64 * 1024
# Pinning is slow, and freeing may wait for all the GPU's work, so not every run may try.
_RETRY_AFTER_S = 60.0


class Room(NamedTuple):
    """What one input takes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Staging:
    """For one thread at a time. On a GPU the buffer is pinned, and has a copy on the device."""

    def __init__(self, gpu: Gpu | None, max_bytes: int) -> None:
        self.arrays: dict[str, Array] = {}  # The last that `lay_out` gave.
        self._gpu = gpu
        self._max_bytes = max_bytes
        self._buffer: Array = np.empty(0, np.uint8)
        self._block: Block | None = None
        self._offsets: list[int] = []
        self._next_try_at = 0.0  # On the monotonic clock.

    def lay_out(self, rooms: Mapping[str, Room]) -> dict[str, Array] | None:
        """Arrays to fill, good until the next call. None for inputs that cannot be bound."""
        self.arrays, self._offsets = {}, [0]
        sizes_bytes = [math.prod(shape) * dtype.itemsize for shape, dtype in rooms.values()]
        are_numbers = all(room.dtype.kind in "biuf" for room in rooms.values())
        if not (are_numbers and all(sizes_bytes) and 0 < sum(sizes_bytes) <= self._max_bytes):
            return None
        for size_bytes in sizes_bytes:
            self._offsets.append(self._offsets[-1] + size_bytes + -size_bytes % _ALIGNMENT_BYTES)
        if (needed_bytes := self._offsets[-1]) > len(self._buffer):
            self._try_to_grow(max(needed_bytes, min(2 * len(self._buffer), self._max_bytes)))
            if needed_bytes > len(self._buffer):  # The run may yet fit, or will say why not.
                return None
        self.arrays = {
            name: np.ndarray(*room, self._buffer, offset)
            for (name, room), offset in zip(rooms.items(), self._offsets, strict=False)
        }
        return self.arrays

    def run(
        self,
        native: onnxruntime.InferenceSession,
        output_names: Sequence[str],
        options: onnxruntime.RunOptions,
    ) -> list[Array]:
        """With the arrays that were laid out last. The outputs have memory of their own."""
        device, address = ("cpu", 0), self._buffer.ctypes.data
        if self._gpu and self._block:
            # Given the host's memory, the binding would copy input by input, holding the GIL.
            self._gpu.upload(self._block, self._offsets[-1])
            device, address = ("cuda", self._gpu.device_id), self._block.device_address
        # One that is used again would write into the outputs of its last run.
        binding = native.io_binding()
        for (name, array), offset in zip(self.arrays.items(), self._offsets, strict=False):
            binding.bind_input(name, *device, array.dtype, array.shape, address + offset)
        for name in output_names:
            binding.bind_output(name, "cpu")  # The run copies it, on its own stream.
        native.run_with_iobinding(binding, options)
        outputs = [value.numpy() for value in binding.get_outputs()]
        # A graph may give an input back as it is.
        return [own.copy() if np.may_share_memory(own, self._buffer) else own for own in outputs]

    def close(self) -> None:
        self.arrays, self._buffer = {}, np.empty(0, np.uint8)
        if self._gpu and self._block:
            self._gpu.free(self._block)
        self._block = None

    def _try_to_grow(self, size_bytes: int) -> None:
        """If the driver refuses, the old buffer stays for the inputs that fit it."""
        size_bytes = max(size_bytes, _MIN_BYTES)
        if not self._gpu:
            roomy = np.empty(size_bytes + _ALIGNMENT_BYTES, np.uint8)
            self._buffer = roomy[-roomy.ctypes.data % _ALIGNMENT_BYTES :][:size_bytes]
            return
        if time.monotonic() < self._next_try_at:
            return
        try:
            block = self._gpu.allocate(size_bytes)
        except DriverError as error:
            self._next_try_at = time.monotonic() + _RETRY_AFTER_S
            log.warning("no pinned buffer of %d bytes, so runs do without: %s", size_bytes, error)
            return
        self.close()
        pinned = (ctypes.c_uint8 * size_bytes).from_address(block.host_address)
        self._block, self._buffer = block, np.ctypeslib.as_array(pinned)
