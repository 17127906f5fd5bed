"""Reads the bodies of `packing`, and replies with arrays."""

import copy
import functools
import itertools
import pickle
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxserve.codecs.arrays.packing import tensor, unpack
from onnxserve.core.element_types import BYTES, STRING
from onnxserve.core.errors import InvalidInput, quoted, quoted_list
from onnxserve.core.sequences import ID_HEADER
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import COPY_SPEEDUP, Array, Stack, Value, element_of
from onnxserve.core.value_types import TensorType
from onnxserve.flow.codec import Codec, Decoded
from onnxserve.flow.request import Reply, Request
from onnxserve.models.info import ModelInfo
from onnxserve.tasks.image.work import pictures_among


@dataclass(slots=True)
class ArrayReply(Reply):
    outputs: dict[str, Any] = field(default_factory=dict)


class ArrayCodec(Codec):
    dialect = "python"

    def work_bytes(self, request: Request) -> int:
        return len(request.body) // COPY_SPEEDUP

    def parse(self, request: Request, is_hasty: bool = False) -> None:
        request.message = pickle.loads(request.body)

    def peek(self, request: Request) -> bool:
        return ID_HEADER in request.headers

    def split(self, request: Request) -> Hashable:
        inputs, output_names = request.message
        if {tuple} != set(map(type, inputs.values())):
            return None
        layouts, request.values = zip(*inputs.values(), strict=True)
        return tuple(inputs), layouts, output_names

    def decode(self, request: Request, info: ModelInfo) -> Decoded:
        (given, output_names), signature = request.message, info.signature
        inputs: dict[str, Value] = {}
        for name, packed in given.items():
            if name in signature.features and not signature.find_input(name):
                raise _only_a_column(name, signature)
            spec = signature.input(name)
            if spec.name in inputs:
                raise InvalidInput(f"{spec.label} is given twice")
            is_file = spec.name == signature.picture_input and _holds_strings(packed)
            declared = TensorType(BYTES, None) if is_file else spec.type
            inputs[spec.name] = unpack(packed, declared, spec.label)
        signature.check_inputs(inputs)
        decoded = Decoded(inputs, output_names, _encode, functools.partial(_stack, inputs))
        decoded.decoding = pictures_among(inputs, info)
        return decoded


def _only_a_column(name: str, signature: Signature) -> InvalidInput:
    spec = next(each for each in signature.inputs.values() if name in each.features)
    return InvalidInput(
        f"{quoted(name)} is a column of {spec.label}; give that input whole, with the columns "
        f"{quoted_list(spec.features)}"
    )


def _holds_strings(packed: Any) -> bool:
    return isinstance(packed, tuple) and bool(packed[0][0] == STRING.number)


def _stack(first: Mapping[str, Any], requests: Sequence[Request], form: Any) -> dict[str, Array]:
    stacks = {}
    columns = zip(*(request.values for request in requests), strict=True)
    for (name, own), layout, column in zip(first.items(), form[1], columns, strict=True):
        number, shape, is_plain = layout
        content = [*itertools.chain(*column)] if number == STRING.number else b"".join(column)
        whole = number, (len(column), *shape), is_plain
        stacks[name] = tensor(whole, content, element_of(own), "")
    return stacks


def _encode(requests: Sequence[Request], outputs: Mapping[str, Stack]) -> list[Reply]:
    """Copies, since a view would show other callers' rows, and hold the runtime's arena."""
    return [
        ArrayReply(b"", None, outputs={name: _own(stack, at) for name, stack in outputs.items()})
        for at in range(len(requests))
    ]


def _own(stack: Stack, at: int) -> Value:
    return stack[at, ...].copy() if isinstance(stack, np.ndarray) else copy.deepcopy(stack[at])
