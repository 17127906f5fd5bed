"""Turns onnxruntime's exceptions into errors that name the cause and hold no C++ or path."""

import re
from collections.abc import Mapping
from itertools import islice

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from onnxserve.core.errors import (
    GpuFailed,
    GpuLost,
    InvalidInput,
    LoadFailed,
    OutOfRunMemory,
    printable,
    quoted,
)
from onnxserve.core.tensors import Value
from onnxserve.core.value_types import describe_value
from onnxserve.runtime.cuda_driver import Gpu

_MAX_REASON_CHARACTERS = 400
_MAX_DESCRIBED_INPUTS = 8

# With a loaded model and checked inputs, these mean that the graph rejected a value.
_REJECTIONS = (
    native.InvalidArgument,
    native.Fail,
    native.RuntimeException,
    native.NotImplemented,
    ValueError,
)
_STATUS_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_NODE = re.compile(
    r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: ", re.S
)
_SOURCE_LINE = re.compile(r"(\S*[/\\])?[\w.-]+\.(?:cc|cpp|cu|h|hpp):\d+ ")
_SIGNATURE_SUFFIX = re.compile(r"const |mutable |\[with .*?\] ")
_FAILED_CHECK = re.compile(r"(.*?) was (?:false|true)\. ?(.*)", re.S)
_CPP_OR_PATH = re.compile(r"\S*::\S*|(?<![^\s\"'(=])/[^\s\"']+/(?=[^\s/])")
_OUT_OF_MEMORY = re.compile(r"Failed to allocate memory|bad_alloc|Available memory of")
_NEEDED_BYTES = re.compile(r"requested (?:bytes of|buffer of size) (\d+)")
# IO binding raises RuntimeError, with these words in place of the status.
_BINDING_PREFIX = re.compile(r"Error in execution: |Error when binding input: ")
_DEVICE_FAULT = re.compile(
    r"\bCU(?:DA|BLAS|DNN|DNN_FE|FFT|RAND) (?:failure|[Ee]rror|Frontend)|TensorRT EP"
)
_GPU_OUT_OF_MEMORY = re.compile(
    r"CUDA failure 2:|cudaErrorMemoryAllocation|CU\w+_ALLOC(?:ATION)?_FAILED"
)
_ARENA_AT_LIMIT = "Available memory of"  # An arena does not say which device it is for.
_MISSING_LIBRARY = re.compile(r"(cuDNN|cuFFT) is (?:unavailable|not available)")
_NO_KERNEL = "no kernel image is available"
# Casting text reports only the name of the C++ function that threw.
_NOT_A_NUMBER = re.compile(r"sto(?:d|f|i|l|ll|ul|ull)")
_OPSET_TOO_NEW = re.compile(r"Opset (\d+) is under development.*till opset (\d+)", re.S)
_IR_TOO_NEW = re.compile(r"Unsupported model IR version: (\d+), max supported IR version: (\d+)")
_UNSUPPORTED_TYPE = re.compile(r"MLDataType for: (\S+) is not currently registered")
_UNKNOWN_OPERATOR = re.compile(
    r"Fatal error: ([^\s:]*):(\S+)\(-?\d+\) is not a registered function"
)
_UNKNOWN_STANDARD_OPERATOR = re.compile(r"No Op registered for (\S+) with domain_version of (\d+)")
_CUSTOM_OPERATORS = "`session.custom_op_libraries` in the model's config"
_ADVICE_BY_DOMAIN = {
    "ai.onnx.contrib": "install onnxruntime-extensions, and put the path that its "
    f"`get_library_path()` gives under {_CUSTOM_OPERATORS}",
    "com.microsoft": "upgrade onnxruntime, or export the model for this release",
    "org.pytorch.aten": "only PyTorch can run it, so export the model without ATen fallbacks",
    "trt.plugins": "it is a TensorRT plugin, so it needs `--execution-providers tensorrt`",
}
_WEIGHTS_MISSING = re.compile(r'External data path does not exist: "(?:.*/)?(.*)"')
_WEIGHTS_CUT_SHORT = re.compile(r"External initializer: (.*) offset:.* out of bounds", re.S)


def run_failure(
    error: Exception,
    inputs: Mapping[str, Value],
    gpu: Gpu | None = None,
    has_gpu_limit: bool = False,
) -> Exception:
    """What to raise for a failed run: the caller's error, or `error` itself if it is ours."""
    if gpu and gpu.check_if_lost():
        return GpuLost(f"the GPU failed ({gpu.lost_for}), so its process is being replaced")
    if isinstance(error, UnicodeDecodeError):
        return InvalidInput("the model produced a string that is not valid UTF-8")
    text = str(error)
    if gpu and (lack := gpu_lack(text)):
        return GpuFailed(lack)
    is_gpu_memory = gpu and _is_out_of_gpu_memory(text, has_gpu_limit)
    is_memory = is_gpu_memory or isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text)
    is_rejection = isinstance(error, _REJECTIONS)
    if prefix := _BINDING_PREFIX.match(text):
        is_rejection, text = True, text[prefix.end() :]
    if not is_memory and (not is_rejection or _DEVICE_FAULT.search(text)):
        return error
    where = "the model"
    # A subgraph's failure is wrapped in that of each node around it; the last is the cause.
    if nodes := list(_NODE.finditer(text)):
        operator, name = nodes[-1].groups()
        where = f"node {quoted(name)} ({operator})" if name else f"a {operator} node"
        text = text[nodes[-1].end() :]
    described = ", ".join(
        f"{quoted(name)} {describe_value(value)}"
        for name, value in islice(inputs.items(), _MAX_DESCRIBED_INPUTS)
    )
    context = f"(inputs: {described or 'none'})"
    if is_gpu_memory:
        room = "gpu_mem_limit allows" if _ARENA_AT_LIMIT in text else "the GPU has free"
        return OutOfRunMemory(f"{where} needs more memory than {room} {context}")
    if is_memory:
        exhausted = OutOfRunMemory(
            f"{where} needs more memory than runs may use (--max-run-memory) {context}"
        )
        if needed := _NEEDED_BYTES.search(text):
            exhausted.needed_bytes = int(needed[1])
        return exhausted
    return InvalidInput(f"{where} rejected the request: {plain_reason(text)} {context}")


def gpu_lack(text: str) -> str:
    """What the machine lacks, if that is why a run failed."""
    if missing := _MISSING_LIBRARY.search(text):
        return (
            f"the model needs {missing[1]}, which is missing or disabled; "
            'install it with `pip install "onnxruntime-gpu[cuda,cudnn]"`'
        )
    return "this build of onnxruntime has no kernels for this GPU" if _NO_KERNEL in text else ""


def _is_out_of_gpu_memory(text: str, has_gpu_limit: bool) -> bool:
    if _ARENA_AT_LIMIT in text:  # Without that limit, only the host's arena has one.
        return has_gpu_limit
    return "Failed to allocate memory" in text or bool(_GPU_OUT_OF_MEMORY.search(text))


def load_failure(error: Exception, is_on_gpu: bool = False) -> LoadFailed:
    text = str(error)
    if lack := gpu_lack(text):
        return LoadFailed(lack)
    if is_on_gpu and _is_out_of_gpu_memory(text, has_gpu_limit=True):
        return LoadFailed("there is not enough GPU memory to load it")
    for what, pattern in (("opset", _OPSET_TOO_NEW), ("IR version", _IR_TOO_NEW)):
        if match := pattern.search(text):
            return LoadFailed(
                f"it uses {what} {match[1]}, and onnxruntime {onnxruntime.__version__} runs up to "
                f"{match[2]}; export it for an older opset, or upgrade onnxruntime"
            )
    if _OUT_OF_MEMORY.search(text):
        return LoadFailed("there is not enough memory to load it")
    if match := _UNSUPPORTED_TYPE.search(text):
        return LoadFailed(f"it has a value of type {match[1]}, which onnxruntime does not support")
    if match := _UNKNOWN_OPERATOR.search(text):
        domain, operator = match.groups()
        advice = f"put the library that implements it under {_CUSTOM_OPERATORS}"
        return LoadFailed(
            f"it uses the operator {quoted(operator)} of the domain {quoted(domain)}, which "
            f"onnxruntime {onnxruntime.__version__} lacks; {_ADVICE_BY_DOMAIN.get(domain, advice)}"
        )
    if match := _UNKNOWN_STANDARD_OPERATOR.search(text):
        return LoadFailed(
            f"it uses the operator {quoted(match[1])}, which is not in opset {match[2]}; export it "
            f"for an opset that has it, or put a library for it under {_CUSTOM_OPERATORS}"
        )
    if match := _WEIGHTS_MISSING.search(text):
        return LoadFailed(f"its weights file {quoted(match[1])} is missing")
    if match := _WEIGHTS_CUT_SHORT.search(text):
        return LoadFailed(f"its weights file is truncated: it ends before {quoted(match[1])} does")
    return LoadFailed(plain_reason(text))


def plain_reason(text: str) -> str:
    """The runtime's own words, as one bounded line."""
    text = _STATUS_PREFIX.sub("", text[: 10 * _MAX_REASON_CHARACTERS])
    while source := _SOURCE_LINE.search(text):
        rest = text[source.end() :]
        # A full path comes with the function's whole signature, a bare file with just its name.
        rest = _after_signature(rest) if source[1] else rest.partition(" ")[2]
        if check := _FAILED_CHECK.fullmatch(rest):
            rest = check[2].strip() or f"the check `{check[1]}` failed"
        text = text[: source.start()] + rest
    text = printable(" ".join(_CPP_OR_PATH.sub("", text).split())).rstrip(".")
    if _NOT_A_NUMBER.fullmatch(text):
        return "a string is not a number of the wanted type"
    if len(text) > _MAX_REASON_CHARACTERS:
        return text[:_MAX_REASON_CHARACTERS] + "..."
    return text or "no reason given"


def _after_signature(text: str) -> str:
    """Skips a C++ signature: up to the first space outside brackets after the parameters."""
    depth = 0
    seen_parameters = False
    for index, char in enumerate(text):
        if char in "(<":
            seen_parameters |= char == "(" and depth == 0
            depth += 1
        elif char in ")>":
            depth -= 1
        elif char == " " and depth <= 0 and seen_parameters:
            text = text[index + 1 :]
            break
    while suffix := _SIGNATURE_SUFFIX.match(text):
        text = text[suffix.end() :]
    return text
