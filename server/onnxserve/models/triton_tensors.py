"""Compares config.pbtxt's inputs and outputs with the graph's, and gives what callers see.

A claim fails the load if no request could succeed under it. Otherwise the graph wins, and the
operator is warned.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from onnxserve.config.model_config import ModelConfig, TritonTensor
from onnxserve.core.element_types import BY_DTYPE
from onnxserve.core.errors import LoadFailed, quoted, quoted_list
from onnxserve.core.signature import InputSpec, OutputSpec, Signature
from onnxserve.core.value_types import Dimension, TensorType, ValueType, present_type


def completed(config: ModelConfig, graph: Signature) -> ModelConfig:
    """Where a config lists only one side, Triton adds the batch axis that its dims leave out."""
    specs: list[InputSpec | OutputSpec] = [*graph.required_inputs, *graph.outputs.values()]
    can_batch = all(not isinstance((_shape(spec.type) or (0,))[0], int) for spec in specs)
    if config.max_batch_size or not can_batch or (config.triton_inputs and config.triton_outputs):
        return config

    def with_batch_axes(
        entries: Mapping[str, TritonTensor], known: Mapping[str, InputSpec | OutputSpec]
    ) -> dict[str, TritonTensor]:
        result = dict(entries)
        for name in entries.keys() & known.keys():
            entry, rank = entries[name], len(_shape(known[name].type) or ())
            reshape = None if entry.reshape is None else (-1, *entry.reshape)
            if entry.dims and len(reshape or (-1, *entry.dims)) == rank:
                result[name] = dataclasses.replace(entry, dims=(-1, *entry.dims), reshape=reshape)
        return result

    return dataclasses.replace(
        config,
        triton_inputs=with_batch_axes(config.triton_inputs, graph.inputs),
        triton_outputs=with_batch_axes(config.triton_outputs, graph.outputs),
    )


def lacks_batch_axis(spec: InputSpec, config: ModelConfig) -> bool:
    """The one that a `max_batch_size` above 0 asks for."""
    shape = spec.type.shape if isinstance(spec.type, TensorType) else None
    if not config.max_batch_size or shape is None:
        return False
    return not shape or (isinstance(shape[0], int) and shape[0] != config.max_batch_size)


def require_fit(graph: Signature, config: ModelConfig) -> None:
    """Raises LoadFailed. The config's names must be the graph's."""
    max_rows = config.max_batch_size
    for spec in graph.inputs.values():
        # Some exporters list every weight as an input, which no caller need send.
        if lacks_batch_axis(spec, config) and (
            not spec.optional or spec.name in config.triton_inputs
        ):
            raise LoadFailed(
                f"max_batch_size is {max_rows}, which needs a variable axis 0, and the graph's "
                f"{spec.label} is {spec.type}; set it to 0, and give dims every axis"
            )
    for name, entry in config.triton_inputs.items():
        spec = graph.inputs[name]
        if spec.optional:
            continue
        if entry.reshape is not None and _counts_differ(entry.dims, entry.reshape):
            raise LoadFailed(f"{_claim(spec, entry)}, which hold different numbers of values")
        if _contradicts(spec, entry, config):
            raise LoadFailed(_both_sides(spec, entry, config))
    for name, entry in config.triton_outputs.items():
        output = graph.outputs[name]
        if entry.reshape is None or (shape := _shape(output.type)) is None:
            continue
        if _counts_differ(entry.dims, shape[max_rows > 0 :]) and (
            _contradicts(output, entry, config) or _counts_differ(entry.dims, entry.reshape)
        ):
            raise LoadFailed(_both_sides(output, entry, config))


def mismatches(graph: Signature, public: Signature, config: ModelConfig) -> Iterator[str]:
    """What is untrue in a config that passed `require_fit`."""
    pairs: list[tuple[InputSpec | OutputSpec, TritonTensor]] = [
        *((graph.inputs[name], entry) for name, entry in config.triton_inputs.items()),
        *((graph.outputs[name], entry) for name, entry in config.triton_outputs.items()),
    ]
    for spec, entry in pairs:
        tensor = present_type(spec.type)
        if not isinstance(tensor, TensorType):
            yield f"config.pbtxt lists {_label(spec)} as a tensor, and the graph has {spec.type}"
            continue
        if entry.element_name not in ("", BY_DTYPE[tensor.element.dtype].name):
            yield (
                f"config.pbtxt gives {_label(spec)} the type {entry.element_name}, and the graph "
                f"has {tensor.element.name}, which is what is served"
            )
        if _contradicts(spec, entry, config) or _is_wider(spec, entry, config):
            yield _both_sides(spec, entry, config)
        if isinstance(spec, InputSpec) and entry.is_optional and spec.name in _required(public):
            yield f"config.pbtxt calls {spec.label} optional, and the graph has no default for it"
    unlisted = [name for name in _required(public) if name not in config.triton_inputs]
    if config.triton_inputs and unlisted:
        yield f"config.pbtxt does not list {quoted_list(unlisted)}, which callers must send too"
    if config.max_batch_size and not config.triton_outputs:
        for output in graph.outputs.values():
            if _shape(output.type) == ():
                yield f"max_batch_size is above 0, and the graph's {_label(output)} has no axis"


def public_type(spec: InputSpec | OutputSpec, config: ModelConfig) -> ValueType:
    is_input = isinstance(spec, InputSpec)
    entry = (config.triton_inputs if is_input else config.triton_outputs).get(spec.name)
    declared = spec.type
    if not isinstance(declared, TensorType) or entry is None or not entry.dims:
        return declared
    if entry.reshape is None and _contradicts(spec, entry, config):
        return declared
    shape = declared.shape
    public: list[Dimension] = [None if size < 0 else size for size in entry.dims]
    if config.max_batch_size:
        public.insert(0, shape[0] if shape and isinstance(shape[0], str) else None)
    if entry.reshape is None and shape and len(shape) == len(public):
        # The same axes: keep what the graph knows. A declared 1 is often a batch size, and is
        # enforced only for inputs.
        for axis, size in enumerate(shape):
            if public[axis] is None and (size != 1 or (is_input and axis > 0)):
                public[axis] = size
    return TensorType(declared.element, tuple(public))


def graph_dims(
    entry: TritonTensor, declared: ValueType, config: ModelConfig
) -> Sequence[int] | None:
    """What a row is reshaped to or from. None where the graph has the callers' shape."""
    # Triton has no scalars, so its configs give one the dims [1].
    shape = declared.shape if isinstance(declared, TensorType) else None
    if entry.reshape is None and entry.dims == (1,) and shape is not None:
        return () if len(shape) == (config.max_batch_size > 0) else None
    return entry.reshape


def _claimed(spec: InputSpec | OutputSpec, entry: TritonTensor, config: ModelConfig) -> list[int]:
    """The whole shape that the config takes the graph's to be."""
    dims = graph_dims(entry, spec.type, config)
    return [-1] * (config.max_batch_size > 0) + list(entry.dims if dims is None else dims)


def _contradicts(spec: InputSpec | OutputSpec, entry: TritonTensor, config: ModelConfig) -> bool:
    shape, claimed = _shape(spec.type), _claimed(spec, entry, config)
    if shape is None or (not entry.dims and entry.reshape is None):
        return False
    if isinstance(spec, OutputSpec) and shape[:1] == (1,):  # Exporters leave a batch size there.
        shape = (None, *shape[1:])
    return len(shape) != len(claimed) or any(
        isinstance(size, int) and 0 <= claim != size
        for size, claim in zip(shape, claimed, strict=True)
    )


def _is_wider(spec: InputSpec | OutputSpec, entry: TritonTensor, config: ModelConfig) -> bool:
    """Whether the config offers callers sizes that the graph refuses."""
    if not (isinstance(spec, InputSpec) and entry.dims):
        return False
    pairs = list(zip(_shape(spec.type) or (), _claimed(spec, entry, config), strict=False))
    return any(
        isinstance(size, int) and claim < 0 for size, claim in pairs[config.max_batch_size == 1 :]
    )


def _counts_differ(first: Sequence[Dimension], second: Sequence[Dimension]) -> bool:
    """Only where all their sizes are fixed."""
    fixed = [
        [size for size in each if isinstance(size, int) and size >= 0] for each in (first, second)
    ]
    are_fixed = bool(first) and (len(fixed[0]), len(fixed[1])) == (len(first), len(second))
    return are_fixed and math.prod(fixed[0]) != math.prod(fixed[1])


def _both_sides(spec: InputSpec | OutputSpec, entry: TritonTensor, config: ModelConfig) -> str:
    whole = f", so {_claimed(spec, entry, config)} with the batch axis that max_batch_size adds"
    claim = _claim(spec, entry) + (whole if config.max_batch_size else "")
    return f"{claim}, and the graph has {spec.type}"


def _claim(spec: InputSpec | OutputSpec, entry: TritonTensor) -> str:
    reshape = "" if entry.reshape is None else f" and the reshape {list(entry.reshape)}"
    return f"config.pbtxt gives {_label(spec)} the dims {list(entry.dims)}{reshape}"


def _label(spec: InputSpec | OutputSpec) -> str:
    return spec.label if isinstance(spec, InputSpec) else f"output {quoted(spec.name)}"


def _shape(declared: ValueType) -> tuple[Dimension, ...] | None:
    tensor = present_type(declared)
    return tensor.shape if isinstance(tensor, TensorType) else None


def _required(signature: Signature) -> list[str]:
    return [spec.name for spec in signature.required_inputs]
