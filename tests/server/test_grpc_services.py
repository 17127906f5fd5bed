"""Health, reflection and request ids, through gRPC's own clients."""

import uuid

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from support import v2
from support.refusals import refused
from support.stubs import InferenceStub, PredictionStub, pb

pytestmark = pytest.mark.grpc

PREDICTION = "onnxruntime.server.PredictionService"


@pytest.mark.parametrize("service", ["", PREDICTION])
def test_health_check(server, service):
    reply = HealthStub(server.channel).Check(HealthCheckRequest(service=service))
    assert reply.status == HealthCheckResponse.SERVING


def test_health_of_an_unknown_service(server):
    with refused(404, "unknown service 'nope'"):
        HealthStub(server.channel).Check(HealthCheckRequest(service="nope"))


def test_a_health_watcher_hears_of_the_shutdown_and_does_not_hold_it_up(start_server):
    server = start_server("--demo")
    watch = HealthStub(server.channel).Watch(HealthCheckRequest(), timeout=20)
    assert next(watch).status == HealthCheckResponse.SERVING
    server.process.terminate()
    assert [reply.status for reply in watch] == [HealthCheckResponse.NOT_SERVING]
    assert server.process.wait(timeout=20) == 0


def test_reflection_describes_every_service(server):
    database = ProtoReflectionDescriptorDatabase(server.channel)
    names = set(database.get_services())
    assert {PREDICTION, "grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection"} <= names
    pool = descriptor_pool.DescriptorPool(database)
    assert all(pool.FindServiceByName(name).methods for name in names)
    assert (
        database.FindFileContainingSymbol(f"{PREDICTION}.Predict").package == "onnxruntime.server"
    )
    with pytest.raises(KeyError):
        pool.FindMessageTypeByName("no.Such")


@pytest.mark.parametrize("model", ["constant", "missing"])
def test_request_ids_are_in_initial_metadata_on_success_and_failure(server, model):
    metadata = [("x-ms-client-request-id", "This~is~my~id"), ("x-ms-request-id", "mine")]
    request = pb.PredictRequest(model_name=model)
    call = PredictionStub(server.channel).Predict.future(request, metadata=metadata)
    assert (call.exception() is None) == (model == "constant")
    received = dict(call.initial_metadata())
    assert received["x-ms-client-request-id"] == "This~is~my~id"
    assert uuid.UUID(received["x-ms-request-id"]).version == 4


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_requests_and_their_limit(server, compression):
    infer, x = InferenceStub(server.channel).ModelInfer, np.zeros(50_000, np.float32)
    reply = infer(v2.grpc_request("echo_float", {"x": x}), compression=compression)
    assert reply.raw_output_contents == [x.tobytes()]
    with refused(413):
        infer(v2.grpc_request("echo_float", {"x": np.tile(x, 30)}), compression=compression)


def test_a_message_over_the_limit(server):
    with refused(413):
        server.channel.unary_unary(f"/{PREDICTION}/Predict")(bytes(5 * 2**20))


def test_an_unknown_method(server):
    with refused(grpc.StatusCode.UNIMPLEMENTED):
        server.channel.unary_unary(f"/{PREDICTION}/Nothing")(b"")


def test_a_message_keeps_its_odd_characters(server):
    with refused(404, "'100% é'"):
        PredictionStub(server.channel).Predict(pb.PredictRequest(model_name="100% é"))
