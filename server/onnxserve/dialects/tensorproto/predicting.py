"""Takes a PredictRequest through the service, for both transports."""

from collections.abc import Callable, Mapping

from onnxserve.core.offload import run_sized
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Value
from onnxserve.dialects.tensorproto.request import WireRequest, decode_inputs
from onnxserve.service import Inference

ReplyWriter = Callable[[Mapping[str, Value], Signature, bool], bytes]


async def predict(
    inference: Inference, request: WireRequest, request_bytes: int, write_reply: ReplyWriter
) -> bytes:
    signature = inference.info.signature
    inputs = await run_sized(request_bytes, decode_inputs, request, signature)
    is_raw = request.is_raw
    request.inputs.clear()  # Parsed numbers take many times the memory of their arrays.
    outputs = await inference.run(inputs, request.output_filter)
    return await run_sized(inference.output_bytes, write_reply, outputs, signature, is_raw)
