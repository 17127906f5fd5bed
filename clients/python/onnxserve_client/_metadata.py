"""What a model takes and gives."""

import json
from dataclasses import dataclass

from google.protobuf import json_format

from onnxserve_client._generated import prediction_service_pb2 as pb


@dataclass(frozen=True, slots=True)
class ValueInfo:
    """An input or output. `element_type` and `shape` are those of the tensors that it holds."""

    type: str  # For people, as in `float32[batch, 4]`.
    kind: str  # `tensor`, `sequence`, `map`, `optional` or `unsupported`.
    element_type: str
    shape: tuple[int | None, ...] | None  # None for any size, or for any rank.
    optional: bool
    features: tuple[str, ...]
    labels: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ModelMetadata:
    name: str
    version: int
    inputs: dict[str, ValueInfo]
    outputs: dict[str, ValueInfo]
    properties: dict[str, str]


def from_protobuf(body: bytes) -> ModelMetadata:
    return _from_message(pb.GetModelMetadataResponse.FromString(body))


def from_json(body: bytes) -> ModelMetadata:
    document = json.loads(body)
    for output in document["signature"]["outputs"]:
        output["labels"] = [str(label) for label in output.get("labels", ())]
    message = pb.GetModelMetadataResponse(
        model_name=document["model_spec"]["name"],
        model_version=document["model_spec"]["version"],
        properties=document["properties"],
    )
    json_format.ParseDict(document["signature"], message, ignore_unknown_fields=True)
    return _from_message(message)


def _from_message(message: pb.GetModelMetadataResponse) -> ModelMetadata:
    return ModelMetadata(
        message.model_name,
        int(message.model_version),
        {info.name: _value_info(info) for info in message.inputs},
        {info.name: _value_info(info) for info in message.outputs},
        dict(message.properties),
    )


def _value_info(info: pb.ValueInfo) -> ValueInfo:
    sizes = tuple(None if axis.size < 0 else axis.size for axis in info.shape)
    return ValueInfo(
        info.type,
        info.kind,
        info.element_type,
        None if info.unknown_rank else sizes,
        info.optional,
        tuple(info.features),
        tuple(info.labels),
    )
