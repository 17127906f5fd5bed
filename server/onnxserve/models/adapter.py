"""Takes values between the signature that callers see and the graph's own."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from onnxserve.config.model_config import ModelConfig
from onnxserve.core.errors import InvalidInput, LoadFailed, quoted
from onnxserve.core.signature import InputSpec, Signature
from onnxserve.core.tensors import Array, Value, element_count
from onnxserve.core.value_types import TensorType, check_value, present_type
from onnxserve.models.triton_tensors import graph_dims, lacks_batch_axis

# A caller's empty tensor can claim any number of rows, and a default is repeated for each.
_MAX_DEFAULT_ELEMENTS = 64 * 2**20


class Adapter:
    def __init__(
        self,
        public: Signature,
        graph: Signature,
        config: ModelConfig,
        defaults: Mapping[str, Value],
    ) -> None:
        """Raises LoadFailed if a default does not fit its input."""
        self._public = public
        self._defaults = defaults
        self._max_batch_size = config.max_batch_size
        self._batch_axes = int(config.max_batch_size > 0)
        self._unbatched = {
            name for name, spec in graph.inputs.items() if lacks_batch_axis(spec, config)
        }
        self._input_shapes = {
            name: (entry.dims, shape)
            for name, entry in config.triton_inputs.items()
            if (shape := graph_dims(entry, graph.inputs[name].type, config)) is not None
        }
        self._output_shapes = {
            name: (shape, entry.dims)
            for name, entry in config.triton_outputs.items()
            if (shape := graph_dims(entry, graph.outputs[name].type, config)) is not None
        }
        self.changes_inputs = bool(defaults or self._batch_axes or self._input_shapes)
        self.changes_outputs = bool(self._output_shapes)
        for name in defaults:
            spec = public.inputs[name]
            try:
                check_value(self._default_for(spec, {}), spec.type, "it")
            except InvalidInput as error:
                raise LoadFailed(f"the default of {spec.label} does not fit: {error}") from None

    def to_graph(self, given: Mapping[str, Value]) -> dict[str, Value]:
        """`given` must have passed the public signature's check."""
        inputs = dict(given)
        for name in self._defaults:
            if inputs.get(name) is None:
                inputs[name] = self._default_for(self._public.inputs[name], given)
        if self._batch_axes:
            self._check_batch(inputs)
        return self._reshaped(inputs, self._input_shapes)

    def from_graph(self, outputs: dict[str, Value]) -> dict[str, Value]:
        return self._reshaped(outputs, self._output_shapes)

    def _default_for(self, spec: InputSpec, given: Mapping[str, Value]) -> Value:
        """A value, or one row, is repeated to the sizes that the other inputs have."""
        default, declared = self._defaults[spec.name], present_type(spec.type)
        if not (
            isinstance(default, np.ndarray) and isinstance(declared, TensorType) and declared.shape
        ):
            return default
        sizes = self._named_sizes(given)
        own = [*[1] * (len(declared.shape) - default.ndim), *default.shape]
        variable_axes = [
            axis for axis, size in enumerate(declared.shape) if not isinstance(size, int)
        ]
        shape = [
            size if isinstance(size, int) else own[axis] for axis, size in enumerate(declared.shape)
        ]
        for axis in variable_axes:
            if own[axis] == 1:
                is_rows = variable_axes == [axis] or (
                    axis == 0 and spec.name in self._public.batched_inputs
                )
                fallback = self._public.row_count(given) if is_rows else 1
                shape[axis] = sizes.get(str(declared.shape[axis]), fallback)
        if element_count(shape, spec.label) > _MAX_DEFAULT_ELEMENTS:
            raise InvalidInput(f"the default of {spec.label} would have to fill the shape {shape}")
        try:
            return np.broadcast_to(default, shape).copy()
        except ValueError:
            raise InvalidInput(f"it has shape {list(default.shape)}; expected {declared}") from None

    def _named_sizes(self, given: Mapping[str, Value]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for name, value in given.items():
            declared = present_type(self._public.inputs[name].type)
            if (
                isinstance(value, np.ndarray)
                and isinstance(declared, TensorType)
                and declared.shape
            ):
                pairs = zip(declared.shape, value.shape, strict=True)
                sizes |= {
                    axis: size for axis, size in pairs if isinstance(axis, str) and axis != "?"
                }
        return sizes

    def _check_batch(self, inputs: Mapping[str, Value]) -> None:
        rows = {
            len(value)
            for name, value in inputs.items()
            if isinstance(value, np.ndarray) and value.ndim and name not in self._unbatched
        }
        if len(rows) > 1:
            raise InvalidInput(f"the inputs have different batch sizes: {sorted(rows)}")
        if rows and max(rows) > self._max_batch_size:
            raise InvalidInput(
                f"the request has {max(rows)} rows; max_batch_size is {self._max_batch_size}"
            )

    def _reshaped(
        self, values: dict[str, Value], shapes: Mapping[str, tuple[Sequence[int], Sequence[int]]]
    ) -> dict[str, Value]:
        for name, (old, new) in shapes.items():
            if isinstance(array := values.get(name), np.ndarray):
                values[name] = _reshape(array, self._batch_axes, old, new, name)
        return values


def _reshape(
    array: Array, batch_axes: int, old: Sequence[int], new: Sequence[int], name: str
) -> Array:
    """As in Triton, each -1 of the new shape takes the size of the next -1 of the old one."""
    actual = array.shape[batch_axes:]
    variable = iter([size for size, given in zip(actual, old, strict=False) if given < 0])
    shape = [*array.shape[:batch_axes], *(next(variable, 1) if size < 0 else size for size in new)]
    if math.prod(shape) != array.size:
        raise InvalidInput(
            f"{quoted(name)} has shape {list(array.shape)}, which cannot be reshaped to {shape}"
        )
    return array.reshape(shape)
