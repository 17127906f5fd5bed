"""The outputs of replies, as both transports send them."""

from collections.abc import Iterator, Mapping

import numpy as np

from onnxserve.codecs.stacks import raw_members
from onnxserve.codecs.v2.classification import classified
from onnxserve.codecs.v2.datatypes import DATATYPES
from onnxserve.codecs.v2.request import LENGTH_PREFIX, InferRequest
from onnxserve.core.element_types import BY_DTYPE
from onnxserve.core.tensors import Array, Stack, byte_strings
from onnxserve.models.info import ModelInfo


def reply_tensors(
    outputs: Mapping[str, Stack], request: InferRequest, info: ModelInfo
) -> Iterator[tuple[str, str, Array, bool]]:
    """Each one's name, datatype and stack, and whether it is binary. An absent one is left out."""
    for name, stack in outputs.items():
        if isinstance(stack, np.ndarray):
            wanted = request.outputs.get(name, request.default_output)
            if count := wanted.top_classes:
                members, spec = (
                    (stack[at, ...] for at in range(len(stack))),
                    info.signature.outputs[name],
                )
                stack = np.stack([classified(each, count, spec, info) for each in members])
            yield name, DATATYPES[BY_DTYPE[stack.dtype]], stack, wanted.is_binary


def to_raw(stack: Array) -> list[bytes]:
    """For each request."""
    if not stack.dtype.hasobject:
        return raw_members(stack)
    return [
        b"".join([LENGTH_PREFIX.pack(len(each)) + each for each in byte_strings(texts)])
        for texts in stack.reshape(len(stack), -1).tolist()
    ]
