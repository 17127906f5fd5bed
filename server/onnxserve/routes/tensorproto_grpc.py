"""The gRPC service `onnxruntime.server.PredictionService`."""

from collections.abc import Mapping
from typing import Any

from onnxserve.codecs.tensorproto.codec import BinaryCodec
from onnxserve.core.signature import InputSpec, OutputSpec
from onnxserve.flow.request import Request
from onnxserve.routes.service import Service
from onnxserve.routes.value_info import value_info
from onnxserve.schemas.generated import prediction_service_pb2 as pb
from onnxserve.schemas.parsing import parse_message
from onnxserve.transports.endpoints import GrpcCall, GrpcMethod, UnaryMethod

_SERVICE = "/onnxruntime.server.PredictionService"


class _PredictCodec(BinaryCodec):
    def parse(self, request: Request, is_hasty: bool = False) -> None:
        BinaryCodec.parse(self, request)
        request.model_name, request.model_version = _chosen_model(
            request.headers, request.message[0]
        )


def grpc_methods(service: Service) -> list[GrpcMethod]:
    codec = _PredictCodec(service.max_request_values, b"application/grpc")

    async def metadata_method(call: GrpcCall, payload: bytes) -> bytes:
        request = parse_message(pb.GetModelMetadataRequest, payload)
        info = await service.loaded_info(*_chosen_model(call.headers, request))
        return pb.GetModelMetadataResponse(
            model_name=info.name,
            model_version=str(info.version),
            inputs=map(_value_info, info.signature.inputs.values()),
            outputs=map(_value_info, info.signature.outputs.values()),
            properties=info.properties,
        ).SerializeToString()

    return [
        UnaryMethod(f"{_SERVICE}/Predict", codec, sends_request_id=True),
        UnaryMethod(f"{_SERVICE}/GetModelMetadata", metadata_method, sends_request_id=True),
    ]


def _chosen_model(headers: Mapping[bytes, bytes], message: Any) -> tuple[str, str]:
    return (
        message.model_name or headers.get(b"x-model-name", b"").decode(errors="replace"),
        message.model_version or headers.get(b"x-model-version", b"").decode(errors="replace"),
    )


def _value_info(spec: InputSpec | OutputSpec) -> dict[str, Any]:
    info = value_info(spec)
    return info | {"labels": [str(label) for label in info.get("labels", ())]}
