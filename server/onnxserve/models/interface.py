"""Describes a loaded version for the supervisor, which knows nothing of tensors."""

from onnxserve.control.interface import Interface, Port
from onnxserve.core.value_types import MapType, SequenceType, TensorType, ValueType, present_type
from onnxserve.models.info import ModelInfo


def interface_of(info: ModelInfo) -> Interface:
    signature = info.signature
    return Interface(
        {
            name: _port(spec.type)._replace(is_optional=spec.optional, features=spec.features)
            for name, spec in signature.inputs.items()
        },
        {name: _port(spec.type) for name, spec in signature.outputs.items()},
        dict(signature.aliases),
        frozenset(signature.defaults),
        info.task.name,
        bool(signature.picture_input),
        info.has_state,
        info.config.max_batch_size,
    )


def _port(declared: ValueType) -> Port:
    present, shape = present_type(declared), None
    if isinstance(present, TensorType) and present.shape is not None:
        shape = tuple(size if isinstance(size, int) else None for size in present.shape)
    return Port(str(declared), _kind(present), shape)


def _kind(declared: ValueType) -> str:
    if isinstance(declared, TensorType):
        return declared.element.name
    if isinstance(declared, SequenceType):
        return f"sequence<{_kind(declared.item)}>"
    return str(declared) if isinstance(declared, MapType) else declared.kind
