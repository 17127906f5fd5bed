"""Bodies to show a person: an example for a model, and the correction of a near miss."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import orjson

from onnxserve.analysis.made_up_inputs import Shapes, count_elements, made_up_inputs
from onnxserve.codecs.json_values.number_lists import NumberList, unpacked
from onnxserve.codecs.plain_json.options import SPLIT
from onnxserve.codecs.plain_json.reading import USE_COLUMN_FORM, UnknownForm, read_request
from onnxserve.codecs.plain_json.writing import has_a_row_each, value_json
from onnxserve.core.errors import InvalidInput, quoted_list
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Value
from onnxserve.core.value_types import TensorType

_MAX_EXAMPLE_ELEMENTS = 100
_MAX_SHOWN_CHARACTERS = 600
# Each guess reads the body again.
_MAX_GUESSED_BYTES = 256 * 1024


def example_body(
    signature: Signature, inputs: Mapping[str, Value], outputs: Mapping[str, Value]
) -> str:
    """The request for these inputs, as rows if the outputs allow and more rows could be added."""
    columns = orjson.loads(orjson.dumps({name: value_json(each) for name, each in inputs.items()}))
    row_count = signature.row_count(inputs)
    if not (
        columns
        and not _has_shared_input(signature)
        and all(has_a_row_each(inputs[n], n in signature.batched_inputs, row_count) for n in inputs)
        and all(
            has_a_row_each(outputs[n], n in signature.batched_outputs, row_count) for n in outputs
        )
    ):
        return _text({"inputs": columns})
    if len(columns) == len(signature.required_inputs) == 1:
        return _text({"instances": columns.popitem()[1]})
    rows = zip(*columns.values(), strict=True)
    return _text({"instances": [dict(zip(columns, row, strict=True)) for row in rows]})


def with_suggestion(
    error: InvalidInput,
    document: Any,
    size_bytes: int,
    signature: Signature,
    shapes: Shapes | None = None,
) -> InvalidInput:
    """The error, with a corrected body if one small change makes the request fit the model.

    `shapes` are those of an example, for a body that is nothing like a request.
    """
    if size_bytes <= _MAX_GUESSED_BYTES:
        if type(document) is dict:
            document = {key: unpacked(item) for key, item in document.items()}
        for guess in _guesses(document, signature):
            try:
                signature.check_inputs(read_request(guess, signature).inputs)
            except InvalidInput:
                continue
            return InvalidInput(f"{error}. Did you mean {_shortened(_text(guess))}")
    if _looks_like_v2(document):
        return InvalidInput("this is an Open Inference body; send it to /v2/models/NAME/infer")
    if isinstance(error, UnknownForm):
        if type(document) is dict and {"columns", "data"} <= document.keys():
            return InvalidInput(f'{error}; a frame from pandas goes in {{"{SPLIT}": ...}}')
        inputs = made_up_inputs(signature, shapes, max_elements=_MAX_EXAMPLE_ELEMENTS)
        is_complete = all(value is not None for value in inputs.values())
        if is_complete and count_elements(inputs.values()) <= _MAX_EXAMPLE_ELEMENTS:
            return InvalidInput(f"{error}, such as {example_body(signature, inputs, {})}")
    elif "instances" in document and USE_COLUMN_FORM not in str(error):
        single, instances = _single_row_inputs(signature), document["instances"]
        if _has_shared_input(signature):
            return InvalidInput(
                f"{error}. One row of {quoted_list(single)} goes with all the rows of the other "
                f"inputs, so {USE_COLUMN_FORM}"
            )
        if single and isinstance(instances, list | NumberList) and len(instances) > 1:
            return InvalidInput(f"{error}. The model takes one instance in each request")
    return error


def _single_row_inputs(signature: Signature) -> list[str]:
    return [
        spec.name
        for spec in signature.required_inputs
        if isinstance(spec.type, TensorType) and (spec.type.shape or ())[:1] == (1,)
    ]


def _has_shared_input(signature: Signature) -> bool:
    """As user[1, 16] is beside items[N, 16]. Such a model takes only one of `instances`."""
    single = set(_single_row_inputs(signature))
    others = (each for each in signature.required_inputs if each.name not in single)
    return bool(single) and any(each.name in signature.batched_inputs for each in others)


def _columns(instances: Any, signature: Signature) -> dict[str, Any]:
    """What these would be as columns, if each shared input has one value among them."""
    if type(instances) is not list or set(map(type, instances)) != {dict}:
        return {}
    columns: dict[str, Any] = {}
    for instance in instances:
        for name, item in instance.items():
            columns.setdefault(name, []).append(unpacked(item))
    for name in columns.keys() & _single_row_inputs(signature):
        with contextlib.suppress(RecursionError):
            if columns[name].count(columns[name][0]) == len(columns[name]):
                del columns[name][1:]
    for name in columns.keys() & signature.inputs.keys():
        declared, item = signature.inputs[name].type, columns[name][0]
        rank = len(declared.shape or ()) if isinstance(declared, TensorType) else 0
        for _ in range(rank - 1):
            item = item[0] if type(item) is list and item else None
        if type(item) is list and len(instances) == 1:  # It has its rows already.
            columns[name] = columns[name][0]
    return columns


def _guesses(document: Any, signature: Signature) -> Iterator[dict[str, Any]]:
    if type(document) is not dict:
        yield from ({"instances": document}, {"instances": [document]})
    elif "instances" in document:
        yield document | {"instances": [document["instances"]]}
        if _has_shared_input(signature) and (columns := _columns(document["instances"], signature)):
            yield {"inputs": columns} | {
                k: item for k, item in document.items() if k != "instances"
            }
    elif "inputs" in document:
        rest = {key: item for key, item in document.items() if key != "inputs"}
        if type(document["inputs"]) is list:
            yield {"inputs": [document["inputs"]]} | rest
        yield from (
            {"instances": [document["inputs"]]} | rest,
            {"instances": document["inputs"]} | rest,
        )
    elif document:
        yield from ({"instances": [document]}, {"inputs": document})
        if len(document) == 1:  # Another server's key, such as "data" or "examples".
            (content,) = document.values()
            yield from ({"instances": content}, {"instances": [content]})


def _looks_like_v2(document: Any) -> bool:
    inputs = document.get("inputs") if type(document) is dict else None
    return type(inputs) is list and any(type(e) is dict and "datatype" in e for e in inputs[:1])


def _text(body: dict[str, Any]) -> str:
    try:
        text = json.dumps(body, ensure_ascii=False, default=unpacked)
    except (RecursionError, ValueError):  # From a member that no reader looked at.
        return "..."
    return text if text.isprintable() else json.dumps(body, default=unpacked)


def _shortened(text: str) -> str:
    half = _MAX_SHOWN_CHARACTERS // 2
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
