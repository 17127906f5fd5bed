"""Health, metadata, configuration and statistics, which are the same over REST and gRPC."""

import time

import numpy as np
import pytest
from google.protobuf import json_format

from support.clients import CLIENTS
from support.refusals import checked, refused
from support.stubs import InferenceStub, v2_pb


@pytest.fixture
def stub(server):
    return InferenceStub(server.channel)


def same_over_both(server, path, message):
    body = checked(server.http.get(path)).json()
    assert json_format.ParseDict(body, type(message)()) == message
    return body


@pytest.mark.grpc
def test_health(server, stub):
    assert stub.ServerLive(v2_pb.ServerLiveRequest()).live
    assert stub.ServerReady(v2_pb.ServerReadyRequest()).ready
    assert stub.ModelReady(v2_pb.ModelReadyRequest(name="iris", version="1")).ready
    assert not stub.ModelReady(v2_pb.ModelReadyRequest(name="missing")).ready
    assert server.http.get("/v2/models/iris/ready").json() == {"name": "iris", "ready": True}
    assert server.http.get("/v2/models/iris/versions/2/ready").status_code == 404


def test_server_metadata(server, stub):
    body = same_over_both(server, "/v2", stub.ServerMetadata(v2_pb.ServerMetadataRequest()))
    assert body["name"] == "onnxserve"
    assert {"binary_tensor_data", "classification", "sequence", "statistics"} <= set(
        body["extensions"]
    )
    assert not any("shared_memory" in name for name in body["extensions"])


def test_model_metadata(server, stub):
    message = stub.ModelMetadata(v2_pb.ModelMetadataRequest(name="iris"))
    assert same_over_both(server, "/v2/models/iris", message) == {
        "name": "iris",
        "versions": ["1"],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": "measurements", "datatype": "FP32", "shape": [-1, 4]}],
        "outputs": [
            {"name": "species", "datatype": "BYTES", "shape": [-1]},
            {"name": "probabilities", "datatype": "FP32", "shape": [-1, 3]},
        ],
    }


def test_model_config(server, stub):
    message = stub.ModelConfig(v2_pb.ModelConfigRequest(name="overridable")).config
    body = same_over_both(server, "/v2/models/overridable/versions/1/config", message)
    assert body["max_batch_size"] == 0
    assert [(each["data_type"], each["dims"], each["optional"]) for each in body["input"]] == [
        ("TYPE_FP32", [-1], False),
        ("TYPE_FP32", [1], True),
    ]


def test_statistics_count_every_dialect_and_no_warm_up(start_server):
    server = start_server("--demo")
    began_ms = time.time() * 1000 - 1
    for make_client in CLIENTS.values():
        make_client(server).infer("iris", {"measurements": np.ones((3, 4), np.float32)})
        with refused(400):
            make_client(server).infer("iris", {"measurements": np.ones((3, 5), np.float32)})
    message = InferenceStub(server.channel).ModelStatistics(v2_pb.ModelStatisticsRequest())
    for path in ("stats", "iris/stats", "iris/versions/1/stats"):
        (found,) = same_over_both(server, f"/v2/models/{path}", message)["model_stats"]
    calls, stages = len(CLIENTS), found["inference_stats"]
    assert (found["inference_count"], found["execution_count"]) == (3 * calls, calls)
    assert [stages[name]["count"] for name in ("success", "fail", "queue")] == [calls] * 3
    assert 0 < stages["compute_infer"]["ns"] < stages["success"]["ns"]
    assert [
        (each["batch_size"], each["compute_infer"]["count"]) for each in found["batch_stats"]
    ] == [(3, calls)]
    assert began_ms <= found["last_inference"] <= time.time() * 1000


@pytest.mark.parametrize(
    ("method", "path", "status", "message"),
    [
        ("GET", "/v2/models/missing/stats", 404, "unknown model"),
        ("GET", "/v2/nothing", 404, "Not Found"),
        ("GET", "/v2/models/iris/infer", 405, "takes POST"),
        ("POST", "/v2/systemsharedmemory/region/r/register", 400, "shared memory is not supported"),
        ("GET", "/v2/cudasharedmemory/status", 400, "shared memory is not supported"),
    ],
)
def test_what_is_not_served(server, method, path, status, message):
    with refused(status, message):
        checked(server.http.request(method, path))


def test_shared_memory_over_grpc(server):
    with refused(400, "shared memory is not supported"):
        server.channel.unary_unary("/inference.GRPCInferenceService/SystemSharedMemoryStatus")(b"")
