"""An inference request, whichever transport brought it, and its decoding against a model."""

import functools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxserve.codecs.json_values.elements import NullElement
from onnxserve.codecs.json_values.null_answers import judged
from onnxserve.codecs.json_values.nulls import Gaps, Nulls
from onnxserve.codecs.json_values.parsing import shown
from onnxserve.codecs.json_values.tensors import measure
from onnxserve.codecs.stacks import require_one_length
from onnxserve.codecs.stray_keys import KnownKeys
from onnxserve.codecs.v2.datatypes import DATATYPES, cannot_carry, carried_type
from onnxserve.core import tensors
from onnxserve.core.element_types import BY_DTYPE, BYTES, ElementType
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.sequences import SequenceFields
from onnxserve.core.tensors import Array, Stack, Value
from onnxserve.flow.codec import Decoded
from onnxserve.flow.request import Reply, Request
from onnxserve.models.info import ModelInfo
from onnxserve.tasks.image.work import pictures_among

NO_SHARED_MEMORY = "shared memory is not supported; send tensors in the request, as binary data"
LENGTH_PREFIX = struct.Struct("<I")
MISPLACED_CLASSIFICATION = dict.fromkeys(
    ("classification", "class_count"),
    'classes are asked for with "classification" among the parameters of an output',
)
SEQUENCE_KEYS = ("sequence_id", "sequence_start", "sequence_end", "sequence_step")
_REQUEST_PARAMETERS = KnownKeys(
    ("binary_data_output", "timeout", *SEQUENCE_KEYS), MISPLACED_CLASSIFICATION
)
_OUTPUT_PARAMETERS = KnownKeys(("binary_data", "classification"), MISPLACED_CLASSIFICATION)

# Turns an input's data into an array, given its element type, its shape and its label.
DataReader = Callable[[Any, ElementType, Sequence[int], str], Array]
# Takes a request, its model, all the requests of its form, and their outputs.
ReplyWriter = Callable[
    ["InferRequest", ModelInfo, Sequence[Request], Mapping[str, Stack]], list[Reply]
]
# Takes the first request's inputs, all the requests of its form, and that form.
Stacker = Callable[[Mapping[str, Any], Sequence[Request], Any], dict[str, Array]]


@dataclass(slots=True)
class WireInput:
    name: str
    datatype: str
    shape: Sequence[int]
    data: Any
    read_data: DataReader


@dataclass(slots=True)
class WantedOutput:
    is_binary: bool
    top_classes: int = 0


@dataclass(slots=True)
class InferRequest:
    id: str
    inputs: list[WireInput]
    output_names: list[str]
    outputs: dict[str, WantedOutput]
    default_output: WantedOutput  # For a request that lists none.
    timeout_s: float | None
    stated_version: str = ""  # In a REST body, where it chooses nothing.
    gaps: Sequence[Gaps] = ()  # The nulls that became NaN, once it is decoded.


def may_have_strings(envelope: bytes) -> bool:
    """Even raw strings are read one by one. JSON could spell the datatype with escapes."""
    return b"BYTES" in envelope.upper() or b"\\u" in envelope


def read_timeout_s(parameters: Mapping[str, Any]) -> float | None:
    """Also refuses the request's parameters that would be wrong to ignore."""
    if not parameters:
        return None
    _REQUEST_PARAMETERS.strays(parameters, '"parameters"')
    if not parameters.get("sequence_id") and any(map(parameters.get, SEQUENCE_KEYS)):
        raise InvalidInput(
            "the request has sequence parameters, so it must specify a non-zero or non-empty "
            "correlation ID, as sequence_id"
        )
    return read_count(parameters, "timeout") / 1e6 or None


def read_sequence(parameters: Mapping[str, Any]) -> SequenceFields | None:
    """An id of 0, or an empty one, stands for no sequence."""
    given = parameters.get("sequence_id", 0)
    if not (type(given) is str or (type(given) is int and given >= 0)):
        raise InvalidInput(
            f"the parameter 'sequence_id' is {shown(given)}; "
            "expected text, or an integer of 0 or more"
        )
    if not given:
        return None
    return SequenceFields.checked(
        str(given),
        read_switch(parameters, "sequence_start", False),
        read_switch(parameters, "sequence_end", False),
        read_count(parameters, "sequence_step"),
    )


def timeout_if_valid_s(parameters: Mapping[str, Any]) -> float | None:
    try:
        return read_count(parameters, "timeout") / 1e6 or None
    except InvalidInput:
        return None


def read_wanted_output(parameters: Mapping[str, Any], is_binary: bool) -> WantedOutput:
    refuse_shared_memory(parameters)
    _OUTPUT_PARAMETERS.strays(parameters, 'the "parameters" of an output')
    top_classes = read_count(parameters, "classification")
    return WantedOutput(read_switch(parameters, "binary_data", is_binary), top_classes)


def refuse_shared_memory(parameters: Mapping[str, Any]) -> None:
    if "shared_memory_region" in parameters:
        raise InvalidInput(NO_SHARED_MEMORY)


def read_count(parameters: Mapping[str, Any], key: str) -> int:
    count = parameters.get(key, 0)
    if type(count) is not int or count < 0:
        raise InvalidInput(
            f"the parameter '{key}' is {shown(count)}; expected an integer, 0 or more"
        )
    return count


def read_switch(parameters: Mapping[str, Any], key: str, default: bool) -> bool:
    switch = parameters.get(key, default)
    if type(switch) is not bool:
        raise InvalidInput(f"the parameter '{key}' is {shown(switch)}; expected true or false")
    return switch


def decode(
    request: InferRequest, info: ModelInfo, write_replies: ReplyWriter, stack: Stacker
) -> Decoded:
    if request.stated_version and request.stated_version != str(info.version):
        raise InvalidInput(
            f"the body has the model_version {quoted(request.stated_version)}, but the path leads "
            f"to version {info.version}; name it there, as /v2/models/NAME/versions/V/infer"
        )
    inputs = decode_inputs(request, info)
    request.inputs.clear()  # Parsed numbers take many times the memory of their arrays.
    encode, stack_alike = (
        functools.partial(write_replies, request, info),
        functools.partial(stack, inputs),
    )
    decoded = Decoded(inputs, request.output_names, encode, stack_alike, request.timeout_s)
    decoded.decoding = pictures_among(inputs, info)
    if request.gaps:
        decoded = judged(decoded, request.gaps, info.signature)
    if request.timeout_s:
        decoded.timeout_advice = (
            f"the request's parameter 'timeout' is {round(request.timeout_s * 1e6)}, in "
            "microseconds. It covers waiting and running here, where Triton heeds it only in a "
            "dynamic batcher's queue"
        )
    return decoded


def decode_inputs(request: InferRequest, info: ModelInfo) -> dict[str, Value]:
    signature = info.signature
    if not signature.can_stack:  # Otherwise all its values are tensors that the protocol has.
        _require_carried(request, info)
    inputs: dict[str, Value] = {}
    for wire in request.inputs:
        spec = signature.inputs.get(wire.name) or signature.input(wire.name)
        tensor: Any = spec.type if signature.can_stack else carried_type(spec.type)
        if tensor is None:
            raise cannot_carry(spec.label, spec.type, info.name)
        if spec.name in inputs:
            raise InvalidInput(f"{spec.label} is given twice")
        element = tensor.element
        if spec.name == signature.picture_input and wire.datatype.upper() == "BYTES":
            element = BYTES
        elif wire.datatype.upper() != DATATYPES[element]:
            raise InvalidInput(
                f"{spec.label} has datatype {quoted(wire.datatype)}; "
                f"expected {DATATYPES[element]} ({element.name})"
            )
        try:
            inputs[spec.name] = wire.read_data(wire.data, element, wire.shape, spec.label)
        except NullElement:
            nulls, (_, leaves) = Nulls(signature, info.categories), measure(wire.data, spec.label)
            leaves = nulls.filled_leaves(leaves, wire.shape, element, spec)
            inputs[spec.name] = wire.read_data(leaves, element, wire.shape, spec.label)
            request.gaps = [*request.gaps, *nulls.gaps]
    signature.check_inputs(inputs)
    return inputs


def _require_carried(request: InferRequest, info: ModelInfo) -> None:
    signature = info.signature
    for spec in signature.required_inputs:
        if carried_type(spec.type) is None:
            raise cannot_carry(spec.label, spec.type, info.name)
    for name in signature.select_outputs(request.output_names):
        if carried_type(declared := signature.outputs[name].type) is None:
            raise cannot_carry(f"output {quoted(name)}", declared, info.name)


def require_count(count: int, shape: Sequence[int], label: str) -> None:
    needed = tensors.element_count(shape, label)
    if count != needed:
        raise InvalidInput(f"{label} has {count} values; its shape {list(shape)} needs {needed}")


def read_raw(
    raw: bytes | memoryview, element: ElementType, shape: Sequence[int], label: str
) -> Array:
    if element.family != "string":
        return tensors.from_raw(raw, element, shape, label)
    strings = _prefixed_strings(bytes(raw), tensors.element_count(shape, label), label)
    return tensors.from_byte_strings(strings, element, label).reshape(shape)


def stack_raw(first: Array, column: Sequence[bytes]) -> Array:
    shape = len(column), *first.shape
    if first.dtype.hasobject:
        strings = (each for raw in column for each in _prefixed_strings(raw, first.size, ""))
        return tensors.from_byte_strings(strings, tensors.element_of(first), "").reshape(shape)
    require_one_length(column)
    return tensors.from_raw(b"".join(column), BY_DTYPE[first.dtype], shape, "")


def _prefixed_strings(raw: bytes, count: int, label: str) -> Iterator[bytes]:
    end = 0
    for index in range(count):
        start = end + LENGTH_PREFIX.size
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise InvalidInput(f"{label} ends in element {index}; its shape needs {count} strings")
        yield raw[start:end]
    if end != len(raw):
        raise InvalidInput(
            f"{label} has {len(raw) - end} bytes left over after its {count} strings"
        )
