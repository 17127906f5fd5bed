"""A made-up request of any length, for the page and for `inspect`. Metadata has only short ones."""

import numpy as np
import orjson

from onnxserve.analysis.made_up_inputs import count_elements, made_up_inputs
from onnxserve.codecs.plain_json.writing import value_json
from onnxserve.core.tensors import Value
from onnxserve.models.info import ModelInfo

_MAX_ELEMENTS = 4_000_000


def made_up_request(info: ModelInfo) -> bytes:
    """Blocks. Each input has a line of the body, or dots if it is among the `unfilled`."""
    inputs = made_up_inputs(
        info.signature, info.made_up_shapes, info.published_categories, _MAX_ELEMENTS
    )
    lines, unfilled, room = [], [], _MAX_ELEMENTS
    for name, value in inputs.items():
        if value is None or (count := count_elements([value])) > room:
            unfilled.append(name)
            text = b'"..."'
        else:
            room, text = room - count, orjson.dumps(value_json(_without_fractions(value)))
        lines.append(b"\n    %b: %b" % (orjson.dumps(name), text))
    body = b'{\n  "inputs": {%b\n  }\n}' % b",".join(lines)
    works = info.public_made_up_works and not unfilled
    return orjson.dumps({"body": body.decode(), "unfilled": unfilled, "works": works})


def _without_fractions(value: Value) -> Value:
    """`1` takes half the room of `1.0`."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and (value == 1).all():
        return value.astype(np.int8)
    return value
