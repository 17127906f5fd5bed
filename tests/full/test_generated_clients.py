"""Clients that know nothing of this project's Python: protoc's, the old schema's, and grpcurl."""

import json
import sys
from pathlib import Path

import onnx
import pytest

from support.programs import program, run
from support.server import ROOT

pytestmark = pytest.mark.full

OLD_SCHEMA = """
syntax = "proto3";
import "onnx-ml.proto";
package onnxruntime.server;
message PredictRequest {
  reserved 1;
  map<string, onnx.TensorProto> inputs = 2;
  repeated string output_filter = 3;
}
message PredictResponse { map<string, onnx.TensorProto> outputs = 1; }
"""

# Calls over gRPC and then over JSON, parsing the reply strictly, as KServe's old sample did.
CLIENT = """
import sys, urllib.request, grpc, {module} as pb
from google.protobuf import json_format
request = pb.PredictRequest()
tensor = request.inputs["measurements"]
tensor.dims.extend([1, 4])
tensor.data_type = 1
tensor.raw_data = bytes.fromhex("3333a340000060403333b33fcdcc4c3e")
channel = grpc.insecure_channel(sys.argv[1])
call = channel.unary_unary("/onnxruntime.server.PredictionService/Predict")
reply = pb.PredictResponse.FromString(call(request.SerializeToString()))
body = json_format.MessageToJson(request).encode()
text = urllib.request.urlopen(sys.argv[2], body).read()
assert json_format.Parse(text, pb.PredictResponse()) == reply
outputs = reply.outputs
print(outputs["species"].string_data[0].decode(), len(outputs["probabilities"].raw_data))
"""


def run_client(start_server, folder, module):
    server = start_server("--demo")
    script = CLIENT.format(module=module)
    return run(sys.executable, "-c", script, server.grpc_address, f"{server.url}/score", cwd=folder)


def test_a_client_from_plain_protoc_also_beside_onnx(start_server, tmp_path):
    protos = sorted((ROOT / "protos").glob("*.proto"))
    run(program("protoc"), f"-I{ROOT / 'protos'}", f"--python_out={tmp_path}", *protos)
    assert run_client(start_server, tmp_path, "onnx, prediction_service_pb2") == "setosa 12\n"


def test_a_client_from_the_old_schema(start_server, tmp_path):
    onnx_schema = Path(onnx.__file__).with_name("onnx-ml.proto").read_text()
    (tmp_path / "onnx-ml.proto").write_text(onnx_schema.replace("= LITE_RUNTIME", "= SPEED"))
    (tmp_path / "predict.proto").write_text(OLD_SCHEMA)
    run(program("protoc"), "--python_out=.", "onnx-ml.proto", "predict.proto", cwd=tmp_path)
    assert run_client(start_server, tmp_path, "predict_pb2") == "setosa 12\n"


def test_grpcurl_needs_no_proto_file(server):
    def grpcurl(body, method):
        return json.loads(
            run(program("grpcurl"), "-plaintext", "-d", body, server.grpc_address, method)
        )

    request = '{"modelName": "scalar", "inputs": {"x": {"floatData": [2]}}}'
    reply = grpcurl(request, "onnxruntime.server.PredictionService/Predict")
    assert reply["outputs"]["y"]["floatData"] == [-2]
    assert grpcurl("{}", "grpc.health.v1.Health/Check") == {"status": "SERVING"}
