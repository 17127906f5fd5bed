"""A plain JSON request against its model, with advice where it does not fit."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

from onnxserve.codecs.error_bodies import plain_error_body
from onnxserve.codecs.json_values.groups import form_of, read_json, require_exact_parse, stack_like
from onnxserve.codecs.json_values.null_answers import judged
from onnxserve.codecs.plain_json.csv_replies import ASK_FOR_JSON, write_csv_replies
from onnxserve.codecs.plain_json.reading import (
    USE_COLUMN_FORM,
    column_items,
    is_keyed_by_input,
    read_request,
)
from onnxserve.codecs.plain_json.suggestions import with_suggestion
from onnxserve.codecs.plain_json.unequal_rows import UnequalRows, may_be_unequal_rows
from onnxserve.codecs.plain_json.writing import write_replies
from onnxserve.codecs.stacks import NotAlike, require_one_length
from onnxserve.core.errors import InvalidInput, ServeError
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array, Stack, Value
from onnxserve.flow.codec import Codec, Decoded, DecodedWork
from onnxserve.flow.request import Reply, Request
from onnxserve.models.info import ModelInfo
from onnxserve.tasks.image.work import pictures_among


@dataclass(eq=False)
class PlainCodec(Codec):
    replies_in_csv: bool = False
    reply_has_header: bool = False

    dialect = "plain_json"

    def error_body(self, status: int, message: str) -> bytes:
        return plain_error_body(status, message)

    def parse(self, request: Request, is_hasty: bool = False) -> None:
        request.message = read_json(request, is_hasty, self.max_values)

    def split(self, request: Request) -> Hashable:
        """Shapes are not stated, but bodies with as many commas nearly always have the same."""
        document, body = request.message, request.body
        key = "instances" if "instances" in document else "inputs"
        request.values = document[key]
        document[key] = len(request.values) if key == "instances" else 0
        form = form_of(document, body)
        return form and (form, body.count(b","))

    def decode(self, request: Request, info: ModelInfo) -> Decoded | DecodedWork:
        return self._decode(request.message, len(request.body), info)

    def _decode(
        self,
        document: Any,
        size_bytes: int,
        info: ModelInfo,
        reword: Callable[[ServeError], ServeError] | None = None,
    ) -> Decoded | DecodedWork:
        """`reword` is for instances that the caller wrote in another form."""
        signature = info.signature
        try:
            plain = read_request(document, signature, info.categories)
            signature.check_inputs(plain.inputs)
        except InvalidInput as error:
            if may_be_unequal_rows(error, document, signature):
                if self.replies_in_csv:
                    raise InvalidInput(
                        f"rows of unequal length have no reply in CSV; {ASK_FOR_JSON}"
                    ) from None
                work = UnequalRows(document, size_bytes, info, reword)
                return DecodedWork(work, work.reply)
            if reword:
                raise
            raise with_suggestion(
                error, document, size_bytes, signature, info.made_up_shapes
            ) from None
        inputs, instance_count = plain.inputs, plain.instance_count
        if self.replies_in_csv and not instance_count:
            raise InvalidInput(
                f'a reply in CSV has a line for each row, so send "instances", or {ASK_FOR_JSON}'
            )
        if instance_count and len(inputs) > 1 and not info.batching.safe:
            _refuse_doubtful_stacks(inputs, signature)

        def encode(requests: Sequence[Request], outputs: Mapping[str, Stack]) -> list[Reply]:
            if self.replies_in_csv and instance_count:
                return write_csv_replies(outputs, signature, instance_count, self.reply_has_header)
            return list(map(Reply, write_replies(outputs, signature, instance_count)))

        stack = functools.partial(
            _stack_rows if instance_count else _stack_columns, inputs, signature
        )
        decoded = Decoded(inputs, plain.output_filter, encode, stack)
        decoded.decoding = pictures_among(inputs, info)
        return judged(decoded, plain.gaps, signature) if plain.gaps else decoded


def _stack_rows(
    inputs: Mapping[str, Any], signature: Signature, requests: Sequence[Request], form: Any
) -> dict[str, Array]:
    """The instances of all the requests are turned into columns at once."""
    if set(map(type, lists := [each.values for each in requests])) != {list}:
        raise NotAlike
    rows: Any = list(chain.from_iterable(lists))
    _require_exact_parse(requests, form, rows)
    return stack_instances(inputs, signature, rows, len(requests))


def stack_instances(
    inputs: Mapping[str, Any], signature: Signature, rows: Any, request_count: int
) -> dict[str, Array]:
    """`inputs` are those of the first request, and each has as many of the rows."""
    if is_keyed_by_input(rows[0], signature):
        require_one_length(rows)
        rows = {key: list(map(itemgetter(key), rows)) for key in rows[0]}
    items = column_items(rows, signature)
    if items.keys() != inputs.keys():
        raise NotAlike
    return {
        name: stack_like(first[0, ...], items[name]).reshape(request_count, *first.shape)
        for name, first in inputs.items()
    }


def _stack_columns(
    inputs: Mapping[str, Any], signature: Signature, requests: Sequence[Request], form: Any
) -> dict[str, Array]:
    _require_exact_parse(requests, form, [each.values for each in requests])
    items = [column_items(each.values, signature) for each in requests]
    require_one_length([inputs, *items])
    return {name: stack_like(first, [own[name] for own in items]) for name, first in inputs.items()}


def _require_exact_parse(requests: Sequence[Request], form: Any, items: Sequence[Any]) -> None:
    members = sum(map(len, items)) if set(map(type, items)) == {dict} else 0
    members += form[0].count(b":") * len(requests)
    require_exact_parse(requests, [each.body for each in requests], members)


def _refuse_doubtful_stacks(inputs: Mapping[str, Value], signature: Signature) -> None:
    """A state of [layers, batch, size] fits the model either way round if the two sizes agree."""
    for name in signature.doubtfully_batched_inputs:
        shape: tuple[int, ...] = getattr(inputs.get(name), "shape", ())
        if shape[1:] and shape[0] == shape[1] > 1:
            spec = signature.inputs[name]
            raise InvalidInput(
                f'"instances" are stacked on axis 0, but {spec.label} is {spec.type}, and axis 1 '
                f"could as well be its batch axis; {USE_COLUMN_FORM}"
            )
