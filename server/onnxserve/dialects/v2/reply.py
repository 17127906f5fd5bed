"""The outputs of a reply, as both transports send them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from onnxserve.core import tensors
from onnxserve.core.element_types import BY_DTYPE, STRING
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.model_info import ModelInfo
from onnxserve.core.signature import OutputSpec
from onnxserve.core.tensors import Array, Value
from onnxserve.dialects.shared.json_writing import as_ordinary_numbers
from onnxserve.dialects.v2.datatypes import DATATYPES
from onnxserve.dialects.v2.request import LENGTH_PREFIX, InferRequest

_MAX_CLASSIFIED_ELEMENTS = 1_000_000


class ReplyTensor(NamedTuple):
    name: str
    datatype: str
    array: Array
    is_binary: bool


def reply_tensors(
    outputs: Mapping[str, Value], request: InferRequest, info: ModelInfo
) -> Iterator[ReplyTensor]:
    """An absent optional is left out."""
    for name, array in outputs.items():
        if isinstance(array, np.ndarray):
            wanted = request.outputs.get(name, request.default_output)
            if wanted.top_classes:
                spec = info.signature.outputs[name]
                array = _classified(
                    array, wanted.top_classes, spec, bool(info.config.max_batch_size)
                )
            yield ReplyTensor(name, DATATYPES[BY_DTYPE[array.dtype]], array, wanted.is_binary)


def to_raw(array: Array) -> bytes:
    if not array.dtype.hasobject:
        return tensors.to_raw(array)
    encoded = (text.encode() for text in array.ravel())
    return b"".join(LENGTH_PREFIX.pack(len(each)) + each for each in encoded)


def _classified(array: Array, count: int, spec: OutputSpec, by_row: bool) -> Array:
    """`VALUE:INDEX[:LABEL]` for the largest values: of each row, or of the whole tensor."""
    element = BY_DTYPE[array.dtype]
    if element.family in ("bool", "string") or array.size > _MAX_CLASSIFIED_ELEMENTS:
        raise InvalidInput(
            f"output {quoted(spec.name)} is {element.name}{list(array.shape)}; classification "
            f"needs numbers, and at most {_MAX_CLASSIFIED_ELEMENTS} of them"
        )
    by_row = by_row and array.ndim > 0 and array.size > 0
    scores = as_ordinary_numbers(array).reshape(len(array) if by_row else 1, -1)
    # Inverting keeps ties in order, and cannot overflow as negating an integer can.
    order = np.argsort(-scores if element.family == "float" else ~scores, kind="stable")[:, :count]
    value_format = "{:.6f}" if element.family == "float" else "{}"
    # Over a flattened [rows, classes], labels repeat with each row.
    period = len(spec.labels) if array.shape[-1:] == (len(spec.labels),) else scores.shape[1]

    def entry(value: float, index: int) -> str:
        label = [str(each) for each in spec.labels[index % period : index % period + 1]]
        return ":".join([value_format.format(value), str(index), *label])

    values = np.take_along_axis(scores, order, axis=1)
    entries = np.array(
        list(map(entry, values.ravel().tolist(), order.ravel().tolist())), STRING.dtype
    )
    return entries.reshape(order.shape) if by_row else entries
