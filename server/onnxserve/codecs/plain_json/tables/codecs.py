"""The codecs of tables. Each reads its body as instances, and leaves the rest to plain JSON's."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from onnxserve.codecs.json_values.groups import form_of, require_exact_parse
from onnxserve.codecs.plain_json.codec import PlainCodec, stack_instances
from onnxserve.codecs.plain_json.options import FRAME_KEYS, RECORDS, SPLIT
from onnxserve.codecs.plain_json.tables.csv_rows import count_values, parse_csv
from onnxserve.codecs.plain_json.tables.csv_table import read_csv
from onnxserve.codecs.plain_json.tables.frames import read_records, read_split
from onnxserve.codecs.plain_json.tables.places import Places
from onnxserve.codecs.stacks import NotAlike, require_one_length
from onnxserve.core.errors import InvalidInput
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array, Stack
from onnxserve.flow.codec import Decoded, DecodedWork
from onnxserve.flow.request import Reply, Request
from onnxserve.models.info import ModelInfo

# By the time that it takes to read a cell.
_JSON_BYTES_PER_CSV_VALUE = 32
_MAX_COUNTED_BYTES = 2**20


class _TableCodec(PlainCodec):
    def _read(self, table: Any, body: bytes, signature: Signature) -> tuple[Any, Places]:
        """The instances, and where each came from."""
        raise NotImplementedError

    def _require_exact_parse(self, requests: Sequence[Request]) -> None:
        """Does for a group what a hasty parse left undone."""

    def _decode_table(
        self, table: Any, options: Mapping[str, Any], body: bytes, info: ModelInfo
    ) -> Decoded | DecodedWork:
        signature = info.signature
        instances, places = self._read(table, body, signature)
        document = {**options, "instances": instances}
        try:
            decoded = self._decode(document, len(body), info, places.reworded)
        except InvalidInput as error:
            raise places.reworded(error) from None
        if isinstance(decoded, DecodedWork):
            return decoded
        inputs, write = decoded.inputs, decoded.encode

        def encode(requests: Sequence[Request], outputs: Mapping[str, Stack]) -> list[Reply]:
            try:
                return write(requests, outputs)
            except InvalidInput as error:
                raise places.reworded(error) from None

        def stack(requests: Sequence[Request], _: Hashable) -> dict[str, Array]:
            self._require_exact_parse(requests)
            lists = [self._read(each.values, each.body, signature)[0] for each in requests]
            require_one_length(lists)
            return stack_instances(inputs, signature, list(chain(*lists)), len(requests))

        decoded.encode, decoded.stack = encode, stack if decoded.stack else None
        return decoded


class CsvCodec(_TableCodec):
    def work_bytes(self, request: Request) -> int:
        body = request.body
        value_count = count_values(body) if len(body) <= _MAX_COUNTED_BYTES else len(body)
        return max(len(body), value_count * _JSON_BYTES_PER_CSV_VALUE)

    def parse(self, request: Request, is_hasty: bool = False) -> None:
        request.message = parse_csv(request.body, request.headers[b"content-type"], self.max_values)

    def split(self, request: Request) -> Hashable:
        request.values = request.message
        return request.body.count(b"\n"), request.body.count(b",")

    def decode(self, request: Request, info: ModelInfo) -> Decoded | DecodedWork:
        return self._decode_table(request.message, {}, request.body, info)

    def _read(self, table: Any, body: bytes, signature: Signature) -> tuple[Any, Places]:
        return read_csv(table, signature, self.max_values)


class FrameCodec(_TableCodec):
    def split(self, request: Request) -> Hashable:
        request.values, options = _frame_and_options(request.message)
        form = form_of(options, request.body)
        return form and (form, request.body.count(b","))

    def decode(self, request: Request, info: ModelInfo) -> Decoded | DecodedWork:
        return self._decode_table(*_frame_and_options(request.message), request.body, info)

    def _read(self, table: Any, body: bytes, signature: Signature) -> tuple[Any, Places]:
        if table.key == SPLIT:
            return read_split(table.content, signature, self.max_values)
        return read_records(table.content, signature, b"NaN" in body)

    def _require_exact_parse(self, requests: Sequence[Request]) -> None:
        frames = [each.values for each in requests]
        objects = [own.content if own.key == RECORDS else [own.content] for own in frames]
        if set(map(type, chain(*objects))) != {dict}:
            raise NotAlike
        members = sum(map(len, chain(*objects))) + sum(own.member_count for own in frames)
        require_exact_parse(requests, [each.body for each in requests], members)


def has_frame(document: Mapping[str, Any]) -> bool:
    """With `instances` or `inputs` beside it, it is left for those forms to refuse."""
    has_rival = "instances" in document or "inputs" in document
    return not has_rival and any(document.get(key) is not None for key in FRAME_KEYS)


class _Frame(NamedTuple):
    key: str
    content: Any
    member_count: int  # Of the whole body.


def _frame_and_options(document: Mapping[str, Any]) -> tuple[_Frame, dict[str, Any]]:
    key = RECORDS if document.get(SPLIT) is None else SPLIT
    if key == SPLIT and document.get(RECORDS) is not None:
        raise InvalidInput(f'the body has both "{SPLIT}" and "{RECORDS}"; send one of them')
    if document.get("params") not in (None, {}):
        raise InvalidInput(
            '"params" would have no effect, since an ONNX model has only inputs; send each as a '
            'column, and choose outputs with "output_filter" beside the table'
        )
    options = {name: item for name, item in document.items() if name not in FRAME_KEYS}
    return _Frame(key, document[key], len(document)), options
