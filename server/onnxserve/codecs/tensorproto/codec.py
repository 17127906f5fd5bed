"""A PredictRequest in either format, with its reply in either."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from onnxserve.codecs.json_values.elements import read_base64
from onnxserve.codecs.json_values.groups import form_of, read_json, require_exact_parse
from onnxserve.codecs.json_values.tensors import measure
from onnxserve.codecs.stacks import require_one_length
from onnxserve.codecs.tensorproto import binary_format, json_reading, json_writing
from onnxserve.codecs.tensorproto.request import WireRequest, decode_inputs
from onnxserve.codecs.tensorproto.tensor import WireTensor, decode_tensor
from onnxserve.core.element_types import BY_NUMBER, ElementType
from onnxserve.core.tensors import Array, Stack, element_of
from onnxserve.core.value_types import TensorType
from onnxserve.flow.codec import Codec, Decoded
from onnxserve.flow.request import JSON_TYPE, Reply, Request
from onnxserve.models.info import ModelInfo
from onnxserve.schemas import raw_fields
from onnxserve.schemas.generated import prediction_service_pb2 as pb
from onnxserve.tasks.image.work import pictures_among

_RAW_KEYS = ("raw_data", "rawData")
_DATA_KEYS = frozenset(json_reading.TYPE_AND_DATA_KEYS) - {"data_type", "dataType"}
_TYPED_FIELDS = {number: element.typed_field for number, element in BY_NUMBER.items()}


@dataclass(eq=False)
class _TensorProtoCodec(Codec):
    """A request's `values` are, by input name, its raw bytes or its typed field's entries."""

    reply_type: bytes

    dialect = "tensorproto"

    def decode(self, request: Request, info: ModelInfo) -> Decoded:
        wire, signature, reply_type = self._read(request), info.signature, self.reply_type
        inputs, is_raw = decode_inputs(wire, signature), wire.is_raw
        write = (json_writing if reply_type == JSON_TYPE else binary_format).write_replies

        def encode(requests: Sequence[Request], outputs: Mapping[str, Stack]) -> list[Reply]:
            bodies = write(outputs, len(requests), signature, is_raw)
            return [Reply(body, reply_type) for body in bodies]

        sent_names = [name for name, _ in wire.inputs]
        stack = functools.partial(self._stack, sent_names, inputs)
        return Decoded(
            inputs, wire.output_filter, encode, stack, decoding=pictures_among(inputs, info)
        )

    def _stack(
        self,
        sent_names: Sequence[str],
        inputs: Mapping[str, Any],
        requests: Sequence[Request],
        form: Any,
    ) -> dict[str, Array]:
        stacks = {}
        for sent_name, (name, first) in zip(sent_names, inputs.items(), strict=True):
            column, element = [each.values[sent_name] for each in requests], element_of(first)
            joined = WireTensor(
                (len(column), *first.shape), 0, None, {}, False, False, self._entries
            )
            if type(column[0]) is bytes:
                require_one_length(column)
                joined.raw = b"".join(column)
            else:
                joined.typed[element.typed_field] = self._joined(column)
            stacks[name] = decode_tensor(joined, TensorType(element, None), "")
        return stacks

    def _read(self, request: Request) -> WireRequest:
        raise NotImplementedError

    def _joined(self, column: list[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def _entries(self, entries: Sequence[Any], element: ElementType, label: str) -> Array:
        raise NotImplementedError


class BinaryCodec(_TensorProtoCodec):
    def work_bytes(self, request: Request) -> int:
        return raw_fields.work_bytes(pb.PredictRequest, request.body)

    def parse(self, request: Request, is_hasty: bool = False) -> None:
        request.message = raw_fields.parse_around_raw(
            pb.PredictRequest, request.body, self.max_values
        )

    def split(self, request: Request) -> Hashable:
        message, _ = request.message
        request.values = values = {}
        for name, tensor in message.inputs.items():
            if raw := tensor.raw_data:
                values[name], tensor.raw_data = raw, b"x"
            else:
                entries = getattr(tensor, _TYPED_FIELDS.get(tensor.data_type, "float_data"))
                values[name] = entries[:]
                del entries[:]
        return bytes(message.SerializeToString(deterministic=True))

    def _read(self, request: Request) -> WireRequest:
        return binary_format.read_request(*request.message)

    def _joined(self, column: list[Any]) -> Sequence[Any]:
        require_one_length(column)
        return list(chain.from_iterable(column))

    def _entries(self, entries: Sequence[Any], element: ElementType, label: str) -> Array:
        return binary_format.read_entries(entries, element, label)


class JsonCodec(_TensorProtoCodec):
    def parse(self, request: Request, is_hasty: bool = False) -> None:
        request.message = read_json(request, is_hasty, self.max_values)

    def split(self, request: Request) -> Hashable:
        request.values = values = {}
        for name, tensor in request.message["inputs"].items():
            for key in tensor:  # A second would stay in the form, for `decode` to judge.
                if key in _DATA_KEYS:
                    break
            else:
                return None
            data = tensor[key]
            values[name], tensor[key] = read_base64(data, "") if key in _RAW_KEYS else data, 0
        return form_of(request.message, request.body)

    def _stack(
        self,
        sent_names: Sequence[str],
        inputs: Mapping[str, Any],
        requests: Sequence[Request],
        form: Any,
    ) -> dict[str, Array]:
        bodies = [each.body for each in requests]
        require_exact_parse(requests, bodies, form.count(b":") * len(requests))
        return super()._stack(sent_names, inputs, requests, form)

    def _read(self, request: Request) -> WireRequest:
        return json_reading.read_request(request.message)

    def _joined(self, column: list[Any]) -> Sequence[Any]:
        return measure(column, "")[1]

    def _entries(self, entries: Sequence[Any], element: ElementType, label: str) -> Array:
        return json_reading.read_entries(entries, element, label)
