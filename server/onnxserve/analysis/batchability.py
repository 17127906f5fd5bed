"""What a model's graph shows about merging requests: whether rows stay apart, and may be padded."""

import dataclasses
import math
from collections.abc import Mapping

from onnxserve.analysis.batch_layout import ORDINARY_LIMIT, BatchLayout, Padding
from onnxserve.analysis.length.verdict import prove_padding
from onnxserve.analysis.rows import bounds, sizes
from onnxserve.analysis.rows.facts import Fact
from onnxserve.analysis.rows.follow import Follower, UnsafeNode
from onnxserve.analysis.rows.unsteady import refuse_unsteady, refuse_unusual_numbers
from onnxserve.config.model_config import BatchingConfig
from onnxserve.core.errors import LoadFailed, quoted
from onnxserve.core.signature import Signature
from onnxserve.core.value_types import TensorType
from onnxserve.schemas.onnx_messages import onnx_pb

_MASK_INPUT = "attention_mask"


def read_layout(
    model: onnx_pb.ModelProto,
    signature: Signature,
    config: BatchingConfig,
    swapped_axes: Mapping[str, int] | None = None,
) -> BatchLayout:
    """Takes the graph's own signature. What it cannot show to be safe is not.

    `swapped_axes` is for a model with state, which is never padded. It has the inputs and outputs
    whose axis 0 has changed places with another in `signature`.

    Raises LoadFailed if the config's padding does not fit the model.
    """
    if config.mode == "off":
        return BatchLayout()
    row_inputs, shared_inputs, given, tensors = {}, [], {}, {}
    for spec in signature.required_inputs:
        if not isinstance(spec.type, TensorType) or spec.type.shape is None:
            return BatchLayout(obstacle=f"{spec.label} is not a tensor of known rank")
        # A request is merged only if its sizes agree wherever these names do.
        names = tuple(
            size if isinstance(size, str) and size != "?" else f"{spec.name}[{axis}]"
            for axis, size in enumerate(spec.type.shape)
        )
        shape = [
            sizes.Size(size) if isinstance(size, int) else sizes.named(name)
            for size, name in zip(spec.type.shape, names, strict=True)
        ]
        if spec.name in signature.batched_inputs and shape[0].symbols:
            shape[0], row_inputs[spec.name] = sizes.ROWS, names[1:]
        else:
            shared_inputs.append(spec.name)
            shape = [
                each if each.number is not None else sizes.unknown(spec.name, at)
                for at, each in enumerate(shape)
            ]
        limit = ORDINARY_LIMIT if spec.type.element.dtype.kind == "f" else math.inf
        given[spec.name] = Fact(tuple(shape), bounds=bounds.of_type(spec.type.element, limit))
        tensors[spec.name] = spec.type
    padding = _wanted_padding(config, row_inputs, tensors) if swapped_axes is None else None
    given = _swapped(given, swapped_axes or {})
    if not row_inputs:
        return BatchLayout(obstacle="no input has a batch axis of variable size")

    layout = BatchLayout(row_inputs, tuple(shared_inputs))
    try:
        outputs = _swapped(Follower(model, refuse_unsteady).outputs(given), swapped_axes or {})
    except UnsafeNode as error:
        return layout._replace(obstacle=str(error))
    for name, fact in outputs.items():
        if (fact.shape or ())[:1] != (sizes.ROWS,) or fact.filler is not None:
            return layout._replace(obstacle=f"output {quoted(name)} does not have one row for each")
    if padding and config.pad and config.mode == "on":  # The operator vouches for it.
        padding = _trimmed_by_name(padding, layout, outputs)
    elif padding:
        padding = prove_padding(model, given, padding)
    floats = tuple(name for name, each in tensors.items() if each.element.dtype.kind == "f")
    is_checked = floats and (
        (padding and not padding.obstacle) or _minds_unusual_numbers(model, given, floats)
    )
    return layout._replace(padding=padding, checked_inputs=floats if is_checked else ())


def _swapped(facts: dict[str, Fact], axes: Mapping[str, int]) -> dict[str, Fact]:
    for name in facts.keys() & axes.keys():
        shape, axis = list(facts[name].shape or ()), axes[name]
        if axis < len(shape):
            shape[0], shape[axis] = shape[axis], shape[0]
            facts[name] = dataclasses.replace(facts[name], shape=tuple(shape))
    return facts


def _minds_unusual_numbers(
    model: onnx_pb.ModelProto, given: Mapping[str, Fact], floats: tuple[str, ...]
) -> bool:
    unbounded = {name: dataclasses.replace(given[name], bounds=bounds.ANYTHING) for name in floats}
    try:
        Follower(model, refuse_unusual_numbers).outputs({**given, **unbounded})
    except UnsafeNode:
        return True
    return False


def _wanted_padding(
    config: BatchingConfig,
    row_inputs: Mapping[str, tuple[str, ...]],
    tensors: Mapping[str, TensorType],
) -> Padding | None:
    first_axes = {name: names[0] for name, names in row_inputs.items() if names}
    mask = _MASK_INPUT if len(row_inputs.get(_MASK_INPUT, ())) == 1 else None
    for name, fill in config.pad.items():
        if name not in first_axes:
            raise LoadFailed(
                f"batching.pad names {quoted(name)}, which is no input of [batch, length]"
            )
        if ((element := tensors[name].element).family == "string") != isinstance(fill, str):
            raise LoadFailed(
                f"batching.pad gives {quoted(name)} a filler that is no {element.name}"
            )
    if config.pad:
        fills = {
            name: fill if isinstance(fill, str) else tensors[name].element.storage.type(fill).item()
            for name, fill in config.pad.items()
        }
        return Padding(fills, mask if mask in fills else None)
    if mask is None or isinstance((tensors[mask].shape or ())[1], int):
        return None
    alike = [name for name, axis in first_axes.items() if axis == first_axes[mask]]
    return Padding({n: "" if tensors[n].element.family == "string" else 0 for n in alike}, mask)


def _trimmed_by_name(padding: Padding, layout: BatchLayout, outputs: Mapping[str, Fact]) -> Padding:
    lengths = {sizes.named(layout.row_inputs[name][0]) for name in padding.fills}
    trimmed_axes = {
        name: tuple(axis for axis, size in enumerate(fact.known_shape) if size in lengths)
        for name, fact in outputs.items()
    }
    return padding._replace(trimmed_axes=trimmed_axes)
