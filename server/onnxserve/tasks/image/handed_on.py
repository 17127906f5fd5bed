"""Decodes the pictures that an ensemble or Python code hands to a model."""

from onnxserve.core.tensors import Value
from onnxserve.flow.decoders import Decoders
from onnxserve.flow.permit import Budget, Permit
from onnxserve.flow.request import Request
from onnxserve.models.model import Model
from onnxserve.scheduling.job import Deadline
from onnxserve.tasks.image.work import pictures_among


async def decode_pictures(
    decoders: Decoders, budget: Budget, model: Model, inputs: dict[str, Value], deadline: Deadline
) -> None:
    """As on the tensor routes, and within the same budget. It changes `inputs`."""
    request, decoding = Request(Permit(budget), {}), pictures_among(inputs, model.info)
    assert decoding
    try:
        await decoders.run(decoding, request, deadline, check_room=lambda _: None)
    finally:
        request.is_over = True
        request.permit.release()
