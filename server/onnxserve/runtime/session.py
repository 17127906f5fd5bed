"""One onnxruntime session, speaking the server's values and errors."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime

from onnxserve.core.element_types import BY_DTYPE
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.signature import OutputSpec, Signature
from onnxserve.core.tensors import Array, Value
from onnxserve.core.value_types import (
    Dimension,
    TensorType,
    UnsupportedType,
    ValueType,
    innermost_type,
    present_type,
)
from onnxserve.runtime.cuda_driver import Gpu
from onnxserve.runtime.failures import run_failure
from onnxserve.runtime.options import FATAL_ONLY
from onnxserve.runtime.ort_values import from_ort_value, tensor_to_ort_value, to_ort_value
from onnxserve.runtime.partial_graphs import PartialGraphs
from onnxserve.runtime.staging import Staging


class RunControl:
    """Lets another thread stop one run, between two nodes. It is of no use after that."""

    __slots__ = ("is_crowded", "options")

    def __init__(self) -> None:
        self.is_crowded = False  # Other runs keep the other cores busy.
        self.options = onnxruntime.RunOptions()
        # A rejected value is the caller's news, and the runtime would log the value with it.
        self.options.log_severity_level = FATAL_ONLY

    def terminate(self) -> None:
        self.options.terminate = True


class Session:
    """Any number of threads may run at once. `close` must come after the last run has returned."""

    def __init__(
        self,
        native: onnxruntime.InferenceSession,
        partial_graphs: PartialGraphs | None,
        one_thread: onnxruntime.InferenceSession | None = None,
    ) -> None:
        """`one_thread` is a twin for crowded runs, since no run can choose its own threads."""
        self._native = native
        self._one_thread = one_thread or native
        self._partial_graphs = partial_graphs
        self.gpu: Gpu | None = None
        self.has_gpu_limit = False

    def inferred_outputs(self) -> dict[str, tuple[str, Sequence[Dimension]]]:
        return {output.name: (output.type, output.shape) for output in self._native.get_outputs()}

    def bind(self, signature: Signature) -> None:
        """Works out, once, which values need more than `run` does. Comes before any run."""
        self._signature = signature
        self._has_exotic_inputs = any(_is_exotic(spec.type) for spec in signature.inputs.values())
        outputs = signature.outputs.values()
        self._exotic_outputs = {spec.name for spec in outputs if _is_exotic(spec.type)}
        self._zipmaps = [spec for spec in outputs if spec.from_zipmap]
        self._unreturnable = [spec for spec in outputs if not _can_return(spec.type)]
        self._bindable_outputs = {
            spec.name for spec in outputs if spec.from_zipmap or _is_bindable(spec.type)
        }

    def can_bind(self, output_names: Sequence[str]) -> bool:
        return self._bindable_outputs.issuperset(output_names)

    def with_native(self, native: onnxruntime.InferenceSession) -> "Session":
        """For another native session of the same model and device."""
        other = copy.copy(self)
        other._native = other._one_thread = native
        return other

    def run(
        self,
        inputs: Mapping[str, Value],
        output_names: Sequence[str],
        control: RunControl,
        staging: Staging | None = None,
    ) -> dict[str, Value]:
        """`inputs` and `output_names` must have passed the signature's checks.

        `staging` holds those inputs already, and is only for outputs that `can_bind` accepts.
        """
        for spec in self._unreturnable:
            if spec.name in output_names:
                raise InvalidInput(
                    f"output {quoted(spec.name)} is a {spec.type}, which cannot be returned; "
                    "ask only for the other outputs"
                )
        native = self._one_thread if control.is_crowded else self._native
        if self._partial_graphs and len(output_names) < len(self._signature.outputs):
            native = self._partial_graphs.session_for(output_names) or native
        results: Sequence[Any]
        try:
            if staging:
                results = staging.run(native, output_names, control.options)
            elif self._exotic_outputs.isdisjoint(output_names):
                feed = _with_ort_values(inputs) if self._has_exotic_inputs else inputs
                results = native.run(output_names, feed, control.options)
            else:
                results = self._run_with_ort_values(native, inputs, output_names, control)
        except Exception as error:
            raise run_failure(error, inputs, self.gpu, self.has_gpu_limit) from None
        outputs: dict[str, Any] = dict(zip(output_names, results, strict=True))
        for spec in self._zipmaps:
            if spec.name in outputs:
                outputs[spec.name] = _score_rows(outputs[spec.name], spec)
        return outputs

    def close(self) -> None:
        """Frees the weights and threads now: nothing else refers to the native sessions."""
        self._native = self._one_thread = self._partial_graphs = None

    def _run_with_ort_values(
        self,
        native: onnxruntime.InferenceSession,
        inputs: Mapping[str, Value],
        output_names: Sequence[str],
        control: RunControl,
    ) -> list[Value]:
        specs = self._signature.inputs
        feed = {
            name: to_ort_value(value, specs[name].type, specs[name].label)
            for name, value in inputs.items()
            if value is not None
        }
        results = native.run_with_ort_values(output_names, feed, control.options)
        # `feed` must outlive this: an output that is also an input points into its memory.
        return [
            from_ort_value(result, self._signature.outputs[name].type)
            for name, result in zip(output_names, results, strict=True)
        ]


def _is_exotic(declared: ValueType) -> bool:
    tensor = innermost_type(declared)
    return isinstance(tensor, TensorType) and not tensor.element.in_numpy


def _is_bindable(declared: ValueType) -> bool:
    return isinstance(declared, TensorType) and declared.element.dtype.kind in "biuf"


def _can_return(declared: ValueType) -> bool:
    if _is_exotic(declared):
        return isinstance(present_type(declared), TensorType)
    return not isinstance(innermost_type(declared), UnsupportedType)


def _with_ort_values(inputs: Mapping[str, Value]) -> dict[str, Any]:
    return {
        name: tensor_to_ort_value(value)
        if isinstance(value, np.ndarray) and not BY_DTYPE[value.dtype].in_numpy
        else value
        for name, value in inputs.items()
    }


def _score_rows(scores: Array, spec: OutputSpec) -> Array:
    """What ZipMap would have checked and done: a vector is one row."""
    if scores.ndim not in (1, 2) or scores.shape[-1] != len(spec.zipmap_keys):
        raise InvalidInput(
            f"output {quoted(spec.name)} has scores of shape {list(scores.shape)} for "
            f"{len(spec.zipmap_keys)} classes"
        )
    return scores if scores.ndim == 2 else scores[None]
