"""What an engine gives back: outputs, metadata and the public errors."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxserve.core import errors
from onnxserve.core.signature import InputSpec, OutputSpec
from onnxserve.core.value_types import TensorType, present_type
from onnxserve.library.keywords import with_keywords
from onnxserve.models.info import ModelInfo

log = logging.getLogger(__name__)

# The first of an error's classes that is here decides.
_PUBLIC_ERRORS: dict[type, type[errors.ServeError]] = {
    errors.InvalidInput: errors.InvalidInput,
    errors.Conflict: errors.InvalidInput,
    errors.ModelNotFound: errors.ModelNotFound,
    errors.TooLarge: errors.TooLarge,
    errors.Unavailable: errors.Unavailable,
    errors.DeadlineExceeded: errors.DeadlineExceeded,
    errors.ServeError: errors.ModelFailed,
}


class Outputs(dict[str, NDArray[Any]]):
    """By name. The arrays are the caller's own. An ONNX sequence is a list, and a map a dict."""

    version: int  # Of the model that answered.


@dataclass(frozen=True, slots=True)
class ValueMetadata:
    """One input or output of a model."""

    type: str  # Such as `float32[batch, 4]`.
    dtype: np.dtype[Any] | None  # None unless it is a tensor.
    shape: tuple[int | str | None, ...] | None  # A size that varies is a name, or None.
    optional: bool = False
    features: tuple[str, ...] = ()  # The names of an input's columns.
    labels: tuple[str | int, ...] = ()  # The class of each column of an output.


@dataclass(frozen=True, slots=True)
class ModelMetadata:
    name: str
    version: int
    inputs: Mapping[str, ValueMetadata]
    outputs: Mapping[str, ValueMetadata]
    properties: Mapping[str, str]  # The model file's own metadata.
    task: str | None
    has_state: bool
    merges_requests: bool  # Whether calls that wait together share a run.


def metadata_of(info: ModelInfo) -> ModelMetadata:
    return ModelMetadata(
        info.name,
        info.version,
        {name: _value_metadata(spec) for name, spec in info.signature.inputs.items()},
        {name: _value_metadata(spec) for name, spec in info.signature.outputs.items()},
        dict(info.properties),
        info.task.name,
        info.has_state,
        info.batching.active,
    )


def public_error(error: Exception) -> errors.ServeError:
    """A new one, since the callers of a group share theirs, and its frames hold their tensors."""
    for kind in type(error).__mro__:
        if kind in _PUBLIC_ERRORS:
            return _PUBLIC_ERRORS[kind](with_keywords(str(error)))
    log.error("a request failed", exc_info=error)
    return errors.ServeError(f"internal error, which has been logged: {error!r}")


def _value_metadata(spec: InputSpec | OutputSpec) -> ValueMetadata:
    present = present_type(spec.type)
    dtype, shape = None, None
    if isinstance(present, TensorType):
        dtype, shape = present.element.dtype, present.shape
    described = str(spec.type), dtype, shape
    if isinstance(spec, InputSpec):
        return ValueMetadata(*described, spec.optional, spec.features)
    return ValueMetadata(*described, labels=spec.labels)
