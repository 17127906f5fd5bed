"""The gRPC service `inference.GRPCInferenceService`."""

from onnxserve.codecs.v2.request import NO_SHARED_MEMORY
from onnxserve.core.errors import InvalidInput, ServeError
from onnxserve.routes import v2_descriptions as descriptions
from onnxserve.routes.service import Service
from onnxserve.routes.v2_stream import InferStreams
from onnxserve.schemas.generated import open_inference_pb2 as pb
from onnxserve.schemas.parsing import parse_message
from onnxserve.transports.endpoints import Access, GrpcCall, GrpcMethod, StreamMethod, UnaryMethod

SERVICE = "/inference.GRPCInferenceService"


def grpc_methods(service: Service, streams: InferStreams) -> list[GrpcMethod]:
    async def server_live(_: GrpcCall, _payload: bytes) -> bytes:
        return pb.ServerLiveResponse(live=True).SerializeToString()

    async def server_ready(_: GrpcCall, _payload: bytes) -> bytes:
        return pb.ServerReadyResponse(ready=service.is_ready).SerializeToString()

    async def server_metadata(_: GrpcCall, _payload: bytes) -> bytes:
        return pb.ServerMetadataResponse(**descriptions.server_metadata()).SerializeToString()

    async def model_ready(_: GrpcCall, payload: bytes) -> bytes:
        request = parse_message(pb.ModelReadyRequest, payload)
        try:
            service.require_ready(request.name, request.version)
        except ServeError:  # Clients poll this, and raise on an error.
            return pb.ModelReadyResponse(ready=False).SerializeToString()
        return pb.ModelReadyResponse(ready=not service.is_stopping).SerializeToString()

    async def model_metadata(_: GrpcCall, payload: bytes) -> bytes:
        request = parse_message(pb.ModelMetadataRequest, payload)
        fields = await descriptions.model_metadata(service, request.name, request.version)
        return pb.ModelMetadataResponse(**fields).SerializeToString()

    async def model_config(_: GrpcCall, payload: bytes) -> bytes:
        request = parse_message(pb.ModelConfigRequest, payload)
        config = await descriptions.model_config(service, request.name, request.version)
        return pb.ModelConfigResponse(config=config).SerializeToString()

    async def model_statistics(_: GrpcCall, payload: bytes) -> bytes:
        request = parse_message(pb.ModelStatisticsRequest, payload)
        fields = await descriptions.model_statistics(service, request.name, request.version)
        return pb.ModelStatisticsResponse(**fields).SerializeToString()

    async def shared_memory(_: GrpcCall, _payload: bytes) -> bytes:
        raise InvalidInput(NO_SHARED_MEMORY)

    unary = {
        "ServerMetadata": server_metadata,
        "ModelReady": model_ready,
        "ModelMetadata": model_metadata,
        "ModelConfig": model_config,
        "ModelStatistics": model_statistics,
    } | {
        f"{kind}SharedMemory{action}": shared_memory
        for kind in ("System", "Cuda")
        for action in ("Status", "Register", "Unregister")
    }
    return [
        *(UnaryMethod(f"{SERVICE}/{name}", handler) for name, handler in unary.items()),
        UnaryMethod(f"{SERVICE}/ModelInfer", streams.codec),
        UnaryMethod(f"{SERVICE}/ServerLive", server_live, Access.OPEN),
        UnaryMethod(f"{SERVICE}/ServerReady", server_ready, Access.OPEN),
        StreamMethod(f"{SERVICE}/ModelStreamInfer", streams.serve, is_inference=True),
    ]
