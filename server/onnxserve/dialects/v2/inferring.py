"""Takes an inference request through the service, for both transports."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from onnxserve.core.model_info import ModelInfo
from onnxserve.core.offload import run_sized
from onnxserve.core.tensors import Value
from onnxserve.dialects.v2.request import InferRequest, decode_inputs
from onnxserve.service import Inference

Reply = TypeVar("Reply")


async def infer(
    inference: Inference,
    request: InferRequest,
    request_bytes: int,
    write_reply: Callable[[Mapping[str, Value], InferRequest, ModelInfo], Reply],
) -> Reply:
    inputs = await run_sized(request_bytes, decode_inputs, request, inference.info)
    request.inputs.clear()  # Parsed numbers take many times the memory of their arrays.
    outputs = await inference.run(inputs, request.output_names, request.timeout_s)
    return await run_sized(inference.output_bytes, write_reply, outputs, request, inference.info)
