"""What a Triton model gets for `import triton_python_backend_utils`.

The names, arguments and numbers are those of Triton's module. It has what pre-processing,
post-processing and calls to other models use, and says by name what it lacks.
"""

import asyncio
import contextlib
import enum
import json
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn

import numpy as np

from onnxserve.core import errors
from onnxserve.core.tensors import Array, byte_strings
from onnxserve.models.python.failures import Missing

_log = logging.getLogger("onnxserve.python")

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
# Callers of `PreferredMemory` name these. Tensors are in the CPU's memory whatever they prefer.
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1
# In the order of their numbers, from 1.
TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    "TYPE_BOOL": bool,
    **{f"TYPE_UINT{bits}": np.dtype(f"uint{bits}").type for bits in (8, 16, 32, 64)},
    **{f"TYPE_INT{bits}": np.dtype(f"int{bits}").type for bits in (8, 16, 32, 64)},
    **{f"TYPE_FP{bits}": np.dtype(f"float{bits}").type for bits in (16, 32, 64)},
    "TYPE_STRING": np.object_,
}
_DTYPES = [np.dtype(each) for each in TRITON_STRING_TO_NUMPY.values()]

# The loader sets these.
_start_call: Any = None
_model_dir = ""


def __getattr__(name: str) -> NoReturn:
    raise _missing(name)


def _missing(name: str) -> Missing:
    return Missing(f"triton_python_backend_utils has no {name} on this server")


class _Partial:
    def __getattr__(self, name: str) -> NoReturn:
        raise _missing(f"{type(self).__name__}.{name}")


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError(_Partial):
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE = range(5)
    UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(5, 8)

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        self._message, self._code = str(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


_CODES: dict[type[errors.ServeError], int] = {
    errors.InvalidInput: TritonError.INVALID_ARG,
    errors.NotFound: TritonError.NOT_FOUND,
    errors.Unavailable: TritonError.UNAVAILABLE,
    errors.Conflict: TritonError.ALREADY_EXISTS,
    errors.CodeUnknown: TritonError.UNKNOWN,
    errors.CodeUnsupported: TritonError.UNSUPPORTED,
    errors.CodeCancelled: TritonError.CANCELLED,
}


def _as_served(error: TritonError) -> errors.ServeError:
    kinds = {code: kind for kind, code in _CODES.items()}
    return kinds.get(error.code(), errors.ModelFailed)(error.message())


class Tensor(_Partial):
    def __init__(self, name: str, array: Array) -> None:
        """It takes a copy, as Triton does, with every string as bytes."""
        if not isinstance(array, np.ndarray):
            raise TypeError(f"Tensor takes a numpy array, and got {type(array).__name__}")
        self._name, self._array = str(name), np.array(array, order="C")
        if array.dtype.kind in "OSUT":
            self._array = np.array(_as_bytes(array), object).reshape(array.shape)

    @classmethod
    def _holding(cls, name: str, array: Array) -> "Tensor":
        tensor = object.__new__(cls)
        tensor._name, tensor._array = name, array
        return tensor

    @staticmethod
    def from_dlpack(name: str, source: Any) -> "Tensor":
        """Only from the CPU's memory."""
        exporter: Any = source if hasattr(source, "__dlpack__") else _Capsule(source)
        return Tensor(name, np.from_dlpack(exporter))

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self._array.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


class _Capsule:
    """numpy takes only the newer protocol, and Triton's models pass what `to_dlpack` gave."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


class InferenceResponse(_Partial):
    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | None = None,
        parameters: Any = None,
    ) -> None:
        if parameters:
            raise _missing("parameters in an InferenceResponse")
        if not (error is None or isinstance(error, TritonError)):
            raise TypeError(f"error is {type(error).__name__}; expected a TritonError")
        self._tensors, self._error = list(output_tensors), error

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error


class PreferredMemory:
    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None:
        pass


class InferenceTrace:
    """Spans of calls follow the request by themselves."""

    def get_context(self) -> None:
        return None


class InferenceRequest(_Partial):
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] = (),
        requested_output_names: Sequence[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._id, self._correlation_id, self._flags = request_id, correlation_id, flags
        self._inputs, self._output_names = list(inputs), requested_output_names
        self._model_name, self._model_version = model_name, model_version
        self._timeout_us = timeout
        self._parameters = json.dumps(parameters) if parameters else "{}"
        self._member: Any = None  # Of a caller's request: its work and its place.

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout_us

    def parameters(self) -> str:
        return self._parameters

    def requested_output_names(self) -> set[str]:
        return set(self._output_names)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        return self._member is not None and self._member[1] not in self._member[0].open

    def exec(self, decoupled: bool = False) -> InferenceResponse:
        return _response_of(self._start(decoupled))

    def async_exec(self, decoupled: bool = False) -> "asyncio.Future[InferenceResponse]":
        async def response(call: Future[Any]) -> InferenceResponse:
            with contextlib.suppress(errors.ServeError):
                await asyncio.wrap_future(call)
            return _response_of(call)

        return asyncio.ensure_future(response(self._start(decoupled)))

    def _start(self, decoupled: bool) -> Future[Any]:
        if decoupled:
            raise _missing("decoupled calls")
        call: Future[Any] = _start_call(self)
        return call


def _response_of(call: Future[Any]) -> InferenceResponse:
    try:
        outputs = call.result()
    except errors.ServeError as error:
        # Its frames hold the call in a cycle. Its context is the model's own, and keeps its frames.
        error.__traceback__ = error.__context__ = None
        codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
        return InferenceResponse(error=TritonError(str(error), next(codes, TritonError.INTERNAL)))
    arrays = {name: each for name, each in outputs.items() if isinstance(each, np.ndarray)}
    return InferenceResponse(
        [(Tensor if a.dtype.hasobject else Tensor._holding)(n, a) for n, a in arrays.items()]
    )


class ModelConfig:
    """What `auto_complete_config` adds to."""

    def __init__(self, model_config: str) -> None:
        self._document: dict[str, Any] = json.loads(model_config)

    def as_dict(self) -> dict[str, Any]:
        return self._document

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (written := self._document["max_batch_size"]) > max_batch_size:
            raise ValueError(f"max_batch_size is {written} in config.pbtxt, over {max_batch_size}")
        self._document["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        self._document.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, policy: Mapping[str, Any]) -> None:
        if policy.get("decoupled"):
            raise _missing("decoupled models")

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input)

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output)

    def _add(self, side: str, tensor: Mapping[str, Any]) -> None:
        if (known := _entry(self._document, side, tensor["name"])) is None:
            self._document[side].append(known := {})
        for key in ("data_type", "dims"):
            if known.get(key) not in (None, [], "TYPE_INVALID", tensor[key]):
                raise ValueError(
                    f"config.pbtxt gives {tensor['name']!r} the {key} {known[key]}, "
                    f"and the code {tensor[key]}"
                )
        known.update(tensor)


class Logger:
    class LogLevel(enum.IntEnum):
        VERBOSE, INFO = logging.DEBUG, logging.INFO
        WARNING, ERROR = logging.WARNING, logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: str, level: int = logging.INFO) -> None:
        _log.log(level, "%s", message)

    @staticmethod
    def log_verbose(message: str) -> None:
        _log.debug("%s", message)

    @staticmethod
    def log_info(message: str) -> None:
        _log.info("%s", message)

    @staticmethod
    def log_warn(message: str) -> None:
        _log.warning("%s", message)

    @staticmethod
    def log_error(message: str) -> None:
        _log.error("%s", message)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _tensor_named(inference_request.inputs(), name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _tensor_named(inference_response.output_tensors(), name)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return _entry(model_config, "input", name)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return _entry(model_config, "output", name)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return False


def get_model_dir() -> str:
    return _model_dir


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return _DTYPES[data_type - 1].type if 0 < data_type <= len(_DTYPES) else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(object if np.dtype(data_type).kind == "S" else data_type)
    return _DTYPES.index(dtype) + 1 if dtype in _DTYPES else None


def serialize_byte_tensor(input_tensor: Array) -> bytes:
    return b"".join(len(each).to_bytes(4, "little") + each for each in _as_bytes(input_tensor))


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    items, end = [], 0
    while end < len(encoded_tensor):
        start = end + 4
        end = start + int.from_bytes(encoded_tensor[end:start], "little")
        items.append(bytes(encoded_tensor[start:end]))
    return np.array(items, object)


def _as_bytes(array: Array) -> Sequence[bytes]:
    """Triton takes the text of any object."""
    return byte_strings([it if type(it) is bytes else str(it) for it in array.ravel().tolist()])


def _tensor_named(tensors: Sequence[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor._name == name:
            return tensor
    return None


def _entry(document: Mapping[str, Any], side: str, name: str) -> Any:
    return next((each for each in document.get(side, ()) if each.get("name") == name), None)
