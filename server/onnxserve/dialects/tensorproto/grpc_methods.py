"""The gRPC service `onnxruntime.server.PredictionService`."""

from typing import Any

from onnxserve.core.endpoints import GrpcCall, GrpcMethod, UnaryMethod
from onnxserve.core.offload import run_sized
from onnxserve.core.signature import InputSpec, OutputSpec
from onnxserve.dialects.shared.value_info import value_info
from onnxserve.dialects.tensorproto import binary_format
from onnxserve.dialects.tensorproto.predicting import predict
from onnxserve.schemas.generated import prediction_service_pb2 as pb
from onnxserve.schemas.parsing import parse_message
from onnxserve.service import Service

_SERVICE = "/onnxruntime.server.PredictionService"


def grpc_methods(service: Service) -> list[GrpcMethod]:
    async def predict_method(call: GrpcCall, payload: bytes) -> bytes:
        request = await run_sized(
            len(payload), binary_format.read_request, payload, service.max_request_values
        )
        model = _chosen_model(call, request.model_name, request.model_version)
        with service.inference(*model, call.timeout_s) as inference:
            return await predict(inference, request, len(payload), binary_format.write_reply)

    async def metadata_method(call: GrpcCall, payload: bytes) -> bytes:
        request = parse_message(pb.GetModelMetadataRequest, payload)
        info = service.model_info(*_chosen_model(call, request.model_name, request.model_version))
        return pb.GetModelMetadataResponse(
            model_name=info.name,
            model_version=str(info.version),
            inputs=map(_value_info, info.signature.inputs.values()),
            outputs=map(_value_info, info.signature.outputs.values()),
            properties=info.properties,
        ).SerializeToString()

    return [
        UnaryMethod(f"{_SERVICE}/Predict", predict_method, sends_request_id=True),
        UnaryMethod(f"{_SERVICE}/GetModelMetadata", metadata_method, sends_request_id=True),
    ]


def _chosen_model(call: GrpcCall, name: str, version: str) -> tuple[str, str]:
    return (
        name or str(call.metadata.get("x-model-name", "")),
        version or str(call.metadata.get("x-model-version", "")),
    )


def _value_info(spec: InputSpec | OutputSpec) -> dict[str, Any]:
    info = value_info(spec)
    return info | {"labels": [str(label) for label in info.get("labels", ())]}
