"""Inference over REST: JSON, followed by the raw bytes of any binary tensors."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import orjson

from onnxserve.codecs.json_values.elements import read_shape
from onnxserve.codecs.json_values.groups import (
    HOLE,
    filled,
    form_of,
    require_exact_parse,
    stack_like,
)
from onnxserve.codecs.json_values.number_lists import NumberList
from onnxserve.codecs.json_values.parsing import expect, parse_json
from onnxserve.codecs.json_values.tensors import check_nesting, measure, read_leaves
from onnxserve.codecs.json_values.writing import rows_text
from onnxserve.codecs.stray_keys import KnownKeys, spelt
from onnxserve.codecs.v2 import request as rules
from onnxserve.codecs.v2.datatypes import DATATYPES, cannot_carry, carried_type
from onnxserve.codecs.v2.reply import reply_tensors, to_raw
from onnxserve.codecs.v2.request import InferRequest, WantedOutput, WireInput
from onnxserve.core import tensors
from onnxserve.core.element_types import ElementType
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.tensors import COPY_SPEEDUP, INLINE_BYTES, MAX_RANK, Array, Stack
from onnxserve.flow.codec import Codec, Decoded
from onnxserve.flow.request import Reply, Request
from onnxserve.models.info import ModelInfo

JSON_LENGTH_HEADER = b"inference-header-content-length"
_BINARY_TYPE = b"application/octet-stream"
_RAW_REQUEST = object()  # In place of a document, where the body has no JSON.
_MAX_LENGTH_DIGITS = 18
_USUAL_KEYS = ("name", "datatype", "shape", "data")
_INTEGER = {int}
_PLAIN_ROUTE = "plain JSON goes to /v1/models/NAME:predict"
_REQUEST_KEYS = KnownKeys(
    ("id", "inputs", "outputs", "parameters", "model_name", "model_version"),
    spelt("outputs", "output_filter", "output_names")
    | spelt("parameters", "params")
    | rules.MISPLACED_CLASSIFICATION
    | dict.fromkeys(("timeout", "sequence_id"), 'it belongs under "parameters"'),
)
_OUTPUT_KEYS = KnownKeys(
    ("name", "parameters"), spelt("parameters", "params") | rules.MISPLACED_CLASSIFICATION
)


class RestCodec(Codec):
    dialect = "v2"

    def work_bytes(self, request: Request) -> int:
        body, header = request.body, request.headers.get(JSON_LENGTH_HEADER, b"")
        json_bytes = (
            int(header) if header.isdigit() and len(header) <= _MAX_LENGTH_DIGITS else len(body)
        )
        if json_bytes > INLINE_BYTES or rules.may_have_strings(body[:json_bytes]):
            return len(body)
        return json_bytes + (len(body) - json_bytes) // COPY_SPEEDUP

    def parse(self, request: Request, is_hasty: bool = False) -> None:
        body, headers = request.body, request.headers
        if JSON_LENGTH_HEADER in headers and not (body := body[: _json_length(request)]):
            request.message = _RAW_REQUEST
        elif is_hasty:
            request.message = orjson.loads(body)
        else:
            request.message = parse_json(body, headers.get(b"content-type", b""), self.max_values)
        given = type(document := request.message) is dict and document.get("parameters")
        if type(given) is dict and "sequence_id" in given:
            request.sequence_fields = rules.read_sequence(_parameters(document))

    def split(self, request: Request) -> Hashable:
        document, text, binary = request.message, request.body, b""
        if request.sequence_fields:
            parameters = document["parameters"]
            parameters.update(dict.fromkeys(parameters.keys() & rules.SEQUENCE_KEYS, 0))
        request.id = request_id = document.get("id")
        if request_id and type(request_id) is str:
            document["id"] = "x"
        request.values = values = []
        if JSON_LENGTH_HEADER in request.headers:
            json_bytes = _json_length(request)
            text, binary = text[:json_bytes], text[json_bytes:]
        for tensor in document["inputs"]:
            if (data := tensor.get("data")) is not None:
                tensor["data"] = 0
            else:
                size_bytes = tensor["parameters"]["binary_data_size"]
                data, binary = binary[:size_bytes], binary[size_bytes:]
                if type(size_bytes) is not int or len(data) != size_bytes:
                    return None
                tensor["parameters"]["binary_data_size"] = 0  # That of strings varies.
            values.append(data)
        return None if binary else form_of(document, text)

    def timeout_in_body_s(self, request: Request) -> float | None:
        given = type(request.message) is dict and request.message.get("parameters")
        return rules.timeout_if_valid_s(given) if type(given) is dict else None

    def decode(self, request: Request, info: ModelInfo) -> Decoded:
        if request.message is _RAW_REQUEST:
            wire = _read_raw_request(request.body, info)
        else:
            wire = read_request(request.message, memoryview(request.body)[_json_length(request) :])
        request.id = wire.id
        if request.message is not _RAW_REQUEST:
            request.parameters = request.message.get("parameters")
        return rules.decode(wire, info, _write_replies, _stack)


def _json_length(request: Request) -> int:
    header, body = request.headers.get(JSON_LENGTH_HEADER), request.body
    if header is None:
        return len(body)
    if header.isdigit() and len(header) <= _MAX_LENGTH_DIGITS and int(header) <= len(body):
        return int(header)
    raise InvalidInput(
        f"Inference-Header-Content-Length is {quoted(header.decode('latin-1'))}; "
        f"expected a number from 0 to the body's {len(body)} bytes"
    )


def read_request(document: Any, binary: memoryview) -> InferRequest:
    expect(document, dict, "the request")
    inputs = []
    if "inputs" not in document:
        raise InvalidInput(
            'the request has no "inputs", a list of name, shape, datatype and data; ' + _PLAIN_ROUTE
        )
    if type(document["inputs"]) not in (list, NumberList):
        raise InvalidInput(f'"inputs" must be a list of tensors; {_PLAIN_ROUTE}')
    _REQUEST_KEYS.strays(document, "the request")
    tensors.check_sequence_length(len(document["inputs"]), '"inputs"')
    for index, item in enumerate(document["inputs"]):
        wire = _read_input(item, index, binary)
        if wire.read_data is rules.read_raw:
            binary = binary[len(wire.data) :]
        inputs.append(wire)
    if binary:
        raise InvalidInput(f"{len(binary)} bytes are left over after the binary inputs")

    parameters = _parameters(document)
    is_binary = rules.read_switch(parameters, "binary_data_output", False)
    names, outputs = [], {}
    for index, item in enumerate(expect(_member(document, "outputs", []), list, '"outputs"')):
        item = expect(item, dict, f"outputs[{index}]")
        _OUTPUT_KEYS.strays(item, f"outputs[{index}]")
        names.append(expect(item.get("name"), str, f"the name of outputs[{index}]"))
        outputs[names[-1]] = rules.read_wanted_output(_parameters(item), is_binary)
    request_id = expect(_member(document, "id", ""), str, '"id"')
    timeout_s = rules.read_timeout_s(parameters)
    version = str(_member(document, "model_version", ""))
    default_output = WantedOutput(is_binary)
    return InferRequest(request_id, inputs, names, outputs, default_output, timeout_s, version)


def _read_raw_request(body: bytes, info: ModelInfo) -> InferRequest:
    """The body is nothing but the bytes of the model's only input."""
    specs = info.signature.required_inputs
    if len(specs) != 1:
        raise InvalidInput(f"a raw request needs a model with one input; this one has {len(specs)}")
    spec = specs[0]
    tensor = carried_type(spec.type)
    if tensor is None:
        raise cannot_carry(spec.label, spec.type, info.name)
    declared = (None,) if tensor.shape is None else tensor.shape
    shape = [size if isinstance(size, int) else 1 for size in declared]
    variable_axes = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
    if tensor.element.family == "string":
        body = rules.LENGTH_PREFIX.pack(len(body)) + body
    elif len(set(variable_axes) - {0}) > 1:  # Beside another, a variable axis 0 is a batch of 1.
        raise InvalidInput(f"a raw request cannot tell the sizes of {spec.label}, {spec.type}")
    elif variable_axes:
        step_bytes = tensor.element.raw_size_bytes(math.prod(shape))
        shape[variable_axes[-1]] = len(body) // (step_bytes or 1)
    wire = WireInput(spec.name, DATATYPES[tensor.element], shape, body, rules.read_raw)
    return InferRequest("", [wire], [], {}, WantedOutput(is_binary=True), None)


def _stack(inputs: Mapping[str, Array], requests: Sequence[Request], form: Any) -> dict[str, Array]:
    columns = zip(*[each.values for each in requests], strict=True)
    stacks = {
        name: (rules.stack_raw if type(column[0]) is bytes else stack_like)(first, column)
        for (name, first), column in zip(inputs.items(), columns, strict=True)
    }
    texts = [
        each.body[: _json_length(each)] if JSON_LENGTH_HEADER in each.headers else each.body
        for each in requests
    ]
    require_exact_parse(requests, texts, form.count(b":") * len(requests))
    return stacks


def _write_replies(
    wire: InferRequest, info: ModelInfo, requests: Sequence[Request], outputs: Mapping[str, Stack]
) -> list[Reply]:
    described: list[dict[str, Any]] = []
    reply: dict[str, Any] = {
        "model_name": info.name,
        "model_version": str(info.version),
        "outputs": described,
    }
    columns, blobs = [], []
    if wire.id:
        reply = {"id": HOLE, **reply}
        columns.append([orjson.dumps(each.id) for each in requests])
    for name, datatype, stack, is_binary in reply_tensors(outputs, wire, info):
        described.append({"name": name, "datatype": datatype, "shape": stack.shape[1:]})
        if is_binary:
            described[-1]["parameters"] = {"binary_data_size": HOLE}
            blobs.append(to_raw(stack))
            columns.append([b"%d" % len(raw) for raw in blobs[-1]])
        else:
            described[-1]["data"] = HOLE
            columns.append(rows_text(stack.reshape(len(stack), -1)))
    texts = filled(reply, columns, len(requests))
    if not any(column[0] for column in blobs):
        return list(map(Reply, texts))
    return [
        Reply(b"".join(parts), _BINARY_TYPE, 200, [(JSON_LENGTH_HEADER, b"%d" % len(parts[0]))])
        for parts in zip(texts, *blobs, strict=True)
    ]


def _read_input(item: Any, index: int, binary: memoryview) -> WireInput:
    if type(item) is dict and "parameters" not in item:  # It needs no message made ready.
        members: Iterable[Any] = map(item.get, _USUAL_KEYS)
        name, datatype, shape, data = members
        is_usual = type(name) is type(datatype) is str and type(shape) is list and data is not None
        if is_usual and _INTEGER.issuperset(map(type, shape)):
            return WireInput(name, datatype, shape, data, _read_json_data)
    expect(item, dict, f"inputs[{index}]")
    name = expect(item.get("name"), str, f"the name of inputs[{index}]")
    label = f"input {quoted(name)}"
    datatype = expect(item.get("datatype"), str, f"the datatype of {label}")
    shape = read_shape(expect(item.get("shape"), list, f"the shape of {label}"), "shape", label)
    parameters = _parameters(item)
    rules.refuse_shared_memory(parameters)
    if ("binary_data_size" in parameters) == (item.get("data") is not None):
        raise InvalidInput(f'{label} needs one of "data" and the parameter "binary_data_size"')
    if "binary_data_size" not in parameters:
        return WireInput(name, datatype, shape, item["data"], _read_json_data)
    size_bytes = rules.read_count(parameters, "binary_data_size")
    if size_bytes > len(binary):
        raise InvalidInput(f"{label} needs {size_bytes} bytes of binary data; {len(binary)} remain")
    return WireInput(name, datatype, shape, binary[:size_bytes], rules.read_raw)


def _read_json_data(data: Any, element: ElementType, shape: Sequence[int], label: str) -> Array:
    """Flat or nested. Errors give positions as they are in the JSON."""
    nesting, leaves = measure(data, label)
    if not (0 < len(shape) <= MAX_RANK and min(shape) > 0 and len(leaves) == math.prod(shape)):
        rules.require_count(len(leaves), shape, label)
    if len(nesting) > 1:
        check_nesting(nesting, shape, label)
    return read_leaves(leaves, element, nesting, label).reshape(shape)


def _member(item: dict[str, Any], key: str, default: Any) -> Any:
    """Clients that serialise whole objects write null for what they leave out."""
    member = item.get(key)
    return default if member is None else member


def _parameters(item: dict[str, Any]) -> dict[str, Any]:
    parameters = item.get("parameters")
    if parameters is None:
        return {}
    members = expect(parameters, dict, '"parameters"')
    return {key: member for key, member in members.items() if member is not None}
