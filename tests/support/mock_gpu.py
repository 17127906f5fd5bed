"""Stands in for onnxruntime's CUDA provider and NVIDIA's driver. The work is done on the CPU.

It shows that the server makes its calls in a sound order, and what it does about each error. It
cannot show that a GPU accepts those calls. The errors' texts follow onnxruntime 1.32's.
"""

import ctypes
import functools
import threading

import numpy as np
import onnxruntime

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
FATAL = 666.0  # An input that holds this loses the GPU.

_IN_NODE = "Non-zero status code returned while running Conv node. Name:'c' Status Message: "
_WHERE = " ; GPU=0 ; hostname=private ; file=/onnxruntime_src/conv.cc ; line=455 ; expr=run(); "
_ARENA = (
    "/onnxruntime_src/onnxruntime/core/framework/bfc_arena.cc:359 void* "
    "onnxruntime::BFCArena::AllocateRawInternal(size_t, bool, onnxruntime::Stream*) "
)
TEXTS = {
    name: _IN_NODE + text
    for name, text in {
        "illegal access": "CUDA failure 700: an illegal memory access was encountered" + _WHERE,
        "cublas": "CUBLAS failure 13: CUBLAS_STATUS_EXECUTION_FAILED" + _WHERE,
        "no plan": "Failed to initialize CUDNN Frontend: CUDNN_FE failure 8: HEURISTIC" + _WHERE,
        "tensorrt": "TensorRT EP execution context enqueue failed.",
        "malloc": "CUDA failure 2: out of memory" + _WHERE,
        "cublas memory": "CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED" + _WHERE,
        "arena": _ARENA + "Failed to allocate memory for requested buffer of size 4294967296",
        "limit": _ARENA + "Available memory of 0 is smaller than requested bytes of 4096",
        "no cudnn": "cuDNN is unavailable or disabled for CUDA Execution Provider: dlopen failed "
        "for libcudnn.so: libcudnn.so: cannot open shared object file",
        "no kernel": "CUDA failure 209: no kernel image is available for execution on the device",
    }.items()
}


class Machine:
    """Its methods are the driver's."""

    def __init__(self, gpu_count):
        self.gpu_count = gpu_count
        self.memory, self.pinned = {}, set()  # By address.
        self.sessions, self.sticky_code, self.failure, self.is_full = [], 0, None, False
        self._thread, self._contexts = threading.local(), {}  # The latter by address.

    def _get_device(self, device, ordinal):
        device._obj.value = ordinal
        return 0

    def _retain(self, context, device):
        context._obj.value = 2**40 + device.value
        return 0

    def _set_current(self, context):
        self._thread.context = context.value
        return 0

    def _take_context(self):
        """It must be set anew for each run: the thread may serve another GPU in between."""
        return vars(self._thread).pop("context")

    def _count(self, count):
        count._obj.value = self.gpu_count
        return 0

    def _allocate(self, address, size, flags=None):
        if self.is_full and flags is None:
            return 2
        array = np.full(size.value, 255, np.uint8)
        self._contexts[array.ctypes.data] = self._thread.context
        address._obj.value = array.ctypes.data
        self.memory[array.ctypes.data] = array
        self.pinned |= set() if flags is None else {array.ctypes.data}
        return 0

    def _free(self, address):
        assert self._contexts.pop(address.value) == self._thread.context
        del self.memory[address.value]
        self.pinned.discard(address.value)
        return 0

    def _copy(self, device, host, size):
        assert self._contexts[device.value] == self._take_context()
        assert self.pinned & {device.value, host.value} == {host.value}
        self.memory[device.value][: size.value] = self.memory[host.value][: size.value]
        return self.sticky_code

    def _synchronize(self):
        self._take_context()
        return self.sticky_code

    def _words(self, code, words):
        words._obj.value = {700: b"an illegal memory access was encountered"}.get(code)
        return 0

    cuInit = staticmethod(lambda _flags: 0)
    cuDeviceGet, cuDevicePrimaryCtxRetain, cuCtxSetCurrent = _get_device, _retain, _set_current
    cuDeviceGetCount, cuCtxSynchronize, cuGetErrorString = _count, _synchronize, _words
    cuMemHostAlloc, cuMemAlloc_v2, cuMemcpyHtoD_v2 = _allocate, _allocate, _copy
    cuMemFreeHost, cuMemFree_v2 = _free, _free


def install(replace=setattr, gpu_count=1):
    machine, load_library = Machine(gpu_count), ctypes.CDLL

    class Session(onnxruntime.InferenceSession):
        def __init__(self, source, options, providers, **more):
            self.cuda = next((each[1] for each in providers if each[0] == CUDA), None)
            self.shapes = []  # Of the first input of each run.
            machine.sessions += [] if self.cuda is None else [self]
            super().__init__(source, options, [CPU], **more)

        def get_providers(self):
            return [CPU] if self.cuda is None else [CUDA, CPU]

        def io_binding(self):
            binding = super().io_binding()
            binding.inputs = []
            binding.bind_input = functools.partial(self._bind, binding.inputs, binding.bind_input)
            return binding

        def _bind(self, inputs, bind, name, device, device_id, dtype, shape, address):
            assert (device, str(device_id)) == ("cuda", self.cuda["device_id"])
            start = max(each for each in machine.memory if each <= address)
            assert start not in machine.pinned
            inputs.append(np.ndarray(shape, dtype, machine.memory[start], address - start))
            bind(name, "cpu", 0, dtype, shape, address)

        def run_with_iobinding(self, binding, options):
            if text := self._failure(binding.inputs):
                raise RuntimeError(f"Error in execution: {text}")
            super().run_with_iobinding(binding, options)

        def run(self, names, feed, options=None):
            if self.cuda is not None and (text := self._failure(list(feed.values()))):
                fail = onnxruntime.capi.onnxruntime_pybind11_state.Fail
                raise fail(f"[ONNXRuntimeError] : 1 : FAIL : {text}")
            return super().run(names, feed, options)

        def _failure(self, inputs):
            self.shapes.append(inputs[0].shape)
            if inputs[0].dtype.kind == "f" and (inputs[0] == FATAL).any():
                machine.sticky_code = 700
            return TEXTS["cublas"] if machine.sticky_code else machine.failure

    def load(name, *more, **options):
        return machine if name == "libcuda.so.1" else load_library(name, *more, **options)

    replace(ctypes, "CDLL", load)
    replace(onnxruntime, "InferenceSession", Session)
    replace(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    replace(onnxruntime, "preload_dlls", lambda: None)
    return machine
