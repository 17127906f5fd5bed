"""What a lane needs of NVIDIA's driver, and onnxruntime's Python binding has no call for."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

# After these, every call in the process fails. They are those that CUDA's headers say need a
# new process, and the two uncorrectable faults of the hardware.
_STICKY_CODES = frozenset({214, 220, 226, 700, 702, 710, *range(714, 720), 721, 810, 911})


class DriverError(Exception):
    def __init__(self, code: int, words: str) -> None:
        super().__init__(f"CUDA failure {code}: {words}")
        self.code = code


class Block(NamedTuple):
    """Pinned memory of the host, and as much of the GPU's."""

    host_address: int
    device_address: int
    size_bytes: int


class Gpu:
    """For any thread. ctypes lets go of the GIL during each call. Methods raise DriverError."""

    def __init__(self, device_id: int) -> None:
        self.device_id = device_id
        self.lost_for = ""  # Once this process can no longer use it: the driver's reason.
        self._driver = ctypes.CDLL("libcuda.so.1")
        device, self._context = c_int(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), device_id)
        # The primary context is the one that onnxruntime uses.
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)

    def allocate(self, size_bytes: int) -> Block:
        host, device = c_void_p(), c_uint64()
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuMemHostAlloc", byref(host), c_size_t(size_bytes), 0)
        try:
            self._call("cuMemAlloc_v2", byref(device), c_size_t(size_bytes))
        except DriverError:
            self._driver.cuMemFreeHost(host)
            raise
        return Block(host.value or 0, device.value, size_bytes)

    def free(self, block: Block) -> None:
        """It fails only on a lost GPU, whose memory goes with the process."""
        self._driver.cuCtxSetCurrent(self._context)
        self._driver.cuMemFree_v2(c_uint64(block.device_address))
        self._driver.cuMemFreeHost(c_void_p(block.host_address))

    def upload(self, block: Block, size_bytes: int) -> None:
        """Returns once the GPU has the bytes, as a copy from pinned memory does.

        It uses the default stream, which does not wait for onnxruntime's non-blocking ones.
        """
        addresses = c_uint64(block.device_address), c_void_p(block.host_address)
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuMemcpyHtoD_v2", *addresses, c_size_t(size_bytes))

    def check_if_lost(self) -> bool:
        """For after a failed run, whose text cannot tell: cuBLAS and cuDNN only say that they
        failed, and a caller's own words may be in it. It waits for the GPU's other work.
        """
        code = self._driver.cuCtxSetCurrent(self._context) or self._driver.cuCtxSynchronize()
        if code in _STICKY_CODES:
            self.lost_for = self._words(code)
        return bool(self.lost_for)

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._driver, name)(*arguments):
            raise DriverError(code, self._words(code))

    def _words(self, code: int) -> str:
        words = c_char_p()
        self._driver.cuGetErrorString(code, byref(words))
        return (words.value or b"unknown error").decode()


@functools.cache
def open_gpu(device_id: int) -> Gpu:
    """All the models of a process share it, as they share its context."""
    return Gpu(device_id)
