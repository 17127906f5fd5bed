"""ModelInferRequest and ModelInferResponse."""

import io
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain, islice, repeat
from typing import Any

from google.protobuf.message import DecodeError

from onnxserve.codecs.stacks import require_one_length
from onnxserve.codecs.typed_fields import field_to_array, narrowed
from onnxserve.codecs.v2 import request as rules
from onnxserve.codecs.v2.datatypes import DATATYPES
from onnxserve.codecs.v2.reply import reply_tensors, to_raw
from onnxserve.codecs.v2.request import InferRequest, WantedOutput, WireInput
from onnxserve.core import tensors
from onnxserve.core.element_types import BY_NAME, BYTES, STRING, ElementType
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.sequences import ID_HEADER
from onnxserve.core.tensors import Array, Stack
from onnxserve.flow.codec import Codec, Decoded
from onnxserve.flow.request import Reply, Request
from onnxserve.models.info import ModelInfo
from onnxserve.schemas import raw_fields
from onnxserve.schemas.generated import open_inference_pb2 as pb
from onnxserve.schemas.raw_fields import Resolve
from onnxserve.schemas.wire import field_header, scan_fields

# For each element type, its field of InferTensorContents and the type of that field's entries.
_CONTENTS = {
    BY_NAME[name]: (field, BY_NAME[names[-1]])
    for field, names in {
        "bool_contents": ["bool"],
        "int_contents": ["int8", "int16", "int32"],
        "int64_contents": ["int64"],
        "uint_contents": ["uint8", "uint16", "uint32"],
        "uint64_contents": ["uint64"],
        "fp32_contents": ["float32"],
        "fp64_contents": ["float64"],
        "bytes_contents": ["string"],
    }.items()
    for name in names
}
_CONTENTS[BYTES] = _CONTENTS[STRING]
_RAW_OUTPUT = WantedOutput(is_binary=True)
_PEEKED_NUMBERS = {
    pb.ModelInferRequest.DESCRIPTOR.fields_by_name[name].number
    for name in ("model_name", "model_version", "id", "parameters")
}
_MAX_PEEKED_FIELDS = 256
_ID_FIELD = pb.ModelInferResponse.ID_FIELD_NUMBER
_RAW_OUTPUT_FIELD = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER


class GrpcCodec(Codec):
    dialect = "v2"

    def work_bytes(self, request: Request) -> int:
        return raw_fields.work_bytes(pb.ModelInferRequest, request.body, rules.may_have_strings)

    def parse(self, request: Request, is_hasty: bool = False) -> None:
        request.message = message, _ = raw_fields.parse_around_raw(
            pb.ModelInferRequest, request.body, self.max_values
        )
        request.id = message.id
        request.model_name, request.model_version = message.model_name, message.model_version
        is_read = is_hasty and request.sequence_fields  # A step that has waited in its line.
        if not is_read and "sequence_id" in (parameters := message.parameters):
            request.sequence_fields = rules.read_sequence(_parameters(parameters))

    def peek(self, request: Request) -> bool:
        body = request.body
        fields = islice(scan_fields(io.BytesIO(body), 0, len(body)), _MAX_PEEKED_FIELDS)
        try:
            kept = [each for each in fields if each.number in _PEEKED_NUMBERS]
            if sum(each.end - each.start for each in kept) > tensors.INLINE_BYTES:
                return False
            message = pb.ModelInferRequest.FromString(b"".join(body[f.start : f.end] for f in kept))
            request.sequence_fields = rules.read_sequence(_parameters(message.parameters))
        except (DecodeError, InvalidInput):  # Parsing it says why.
            return False
        request.id = message.id
        request.model_name, request.model_version = message.model_name, message.model_version
        return request.sequence_fields is not None or ID_HEADER in request.headers

    def split(self, request: Request) -> Hashable:
        message, _ = request.message
        if request.sequence_fields:
            parameters = message.parameters
            for key in rules.SEQUENCE_KEYS:
                if key in parameters:
                    del parameters[key]
        message.id, fields = "", []
        request.values = message.raw_input_contents[:]
        del message.raw_input_contents[:]
        for tensor in () if request.values else message.inputs:
            ((field, entries),) = tensor.contents.ListFields()
            fields.append(field.number)
            request.values.append(entries[:])
            del entries[:]
        return message.SerializeToString(deterministic=True), len(request.values), *fields

    def timeout_in_body_s(self, request: Request) -> float | None:
        return rules.timeout_if_valid_s(_parameters(request.message[0].parameters))

    def decode(self, request: Request, info: ModelInfo) -> Decoded:
        request.parameters = _parameters(request.message[0].parameters)
        return rules.decode(read_request(*request.message), info, _write_replies, _stack)


def read_request(message: pb.ModelInferRequest, resolve: Resolve = bytes) -> InferRequest:
    tensors.check_sequence_length(len(message.inputs), "inputs")
    blobs = message.raw_input_contents
    for tensor in message.inputs:
        rules.refuse_shared_memory(tensor.parameters)
    if blobs and len(blobs) != len(message.inputs):
        raise InvalidInput(
            f"raw_input_contents has {len(blobs)} entries for {len(message.inputs)} inputs"
        )
    inputs = []
    for index, tensor in enumerate(message.inputs):
        wire = WireInput(tensor.name, tensor.datatype, list(tensor.shape), None, rules.read_raw)
        if not blobs:
            wire.data, wire.read_data = tensor.contents, _read_contents
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise InvalidInput(
                f"input {quoted(wire.name)} has both contents and raw_input_contents"
            )
        else:
            wire.data = resolve(blobs[index])
        inputs.append(wire)
    names = [output.name for output in message.outputs]
    outputs = {
        output.name: rules.read_wanted_output(_parameters(output.parameters), True)
        for output in message.outputs
    }
    timeout_s = rules.read_timeout_s(_parameters(message.parameters))
    return InferRequest(message.id, inputs, names, outputs, _RAW_OUTPUT, timeout_s)


def _stack(
    inputs: Mapping[str, Array], requests: Sequence[Request], _form: Any
) -> dict[str, Array]:
    columns, stacks = zip(*[each.values for each in requests], strict=True), {}
    for (name, first), column in zip(inputs.items(), columns, strict=True):
        if type(column[0]) is bytes:
            stacks[name] = rules.stack_raw(first, column)
        else:
            require_one_length(column)
            entries, shape = list(chain.from_iterable(column)), (len(column), *first.shape)
            stacks[name] = _read_entries(entries, tensors.element_of(first), shape, "")
    return stacks


def _write_replies(
    wire: InferRequest, info: ModelInfo, requests: Sequence[Request], outputs: Mapping[str, Stack]
) -> list[Reply]:
    """Always raw: tritonclient reads nothing else. Serialised fields may simply be joined."""
    common = pb.ModelInferResponse(model_name=info.name, model_version=str(info.version))
    fields = [(_ID_FIELD, [each.id.encode() for each in requests])]
    for name, datatype, stack, _ in reply_tensors(outputs, wire, info):
        common.outputs.add(name=name, datatype=datatype, shape=stack.shape[1:])
        fields.append((_RAW_OUTPUT_FIELD, to_raw(stack)))
    columns: list[Iterable[bytes]] = [repeat(common.SerializeToString())]
    for number, contents in fields:
        columns += map(field_header, repeat(number), map(len, contents)), contents
    return list(map(Reply, map(b"".join, zip(*columns, strict=False))))


def _parameters(parameters: Mapping[str, pb.InferParameter]) -> dict[str, Any]:
    values = {}
    for key in parameters or ():  # `items` and `ListFields` would take twice as long.
        if field := (parameter := parameters[key]).WhichOneof("parameter_choice"):
            values[key] = getattr(parameter, field)
    return values


def _read_contents(
    contents: pb.InferTensorContents, element: ElementType, shape: Sequence[int], label: str
) -> Array:
    datatype = DATATYPES[element]
    if element not in _CONTENTS:
        raise InvalidInput(f"{label} is {datatype}, which must be sent in raw_input_contents")
    field, _ = _CONTENTS[element]
    for other, _ in contents.ListFields():
        if other.name != field:
            raise InvalidInput(f"{label} has {other.name}; {datatype} values belong in {field}")
    entries = getattr(contents, field)
    rules.require_count(len(entries), shape, label)
    return _read_entries(entries, element, shape, label)


def _read_entries(
    entries: Sequence[Any], element: ElementType, shape: Sequence[int], label: str
) -> Array:
    if element.family == "string":
        return tensors.from_byte_strings(entries, element, label).reshape(shape)
    flat = field_to_array(entries, _CONTENTS[element][1].dtype)
    return narrowed(flat, element.dtype, element.integer_range, label, element.name).reshape(shape)
