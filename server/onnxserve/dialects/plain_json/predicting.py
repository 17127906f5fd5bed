"""Takes a plain JSON request through the service."""

from typing import Any

from onnxserve.core.errors import InvalidInput
from onnxserve.core.offload import run_sized
from onnxserve.dialects.plain_json.reading import PlainRequest, read_request
from onnxserve.dialects.plain_json.suggestions import with_suggestion
from onnxserve.dialects.plain_json.writing import write_reply
from onnxserve.service import Inference


async def decode(inference: Inference, document: Any, request_bytes: int) -> PlainRequest:
    signature = inference.info.signature
    try:
        request = await run_sized(request_bytes, read_request, document, signature)
        inference.check(request.inputs)
    except InvalidInput as error:
        raise await run_sized(
            request_bytes, with_suggestion, error, document, request_bytes, signature
        ) from None
    return request


async def predict(inference: Inference, request: PlainRequest) -> bytes:
    outputs = await inference.run(request.inputs, request.output_filter)
    signature = inference.info.signature
    return await run_sized(
        inference.output_bytes, write_reply, outputs, signature, request.instance_count
    )
