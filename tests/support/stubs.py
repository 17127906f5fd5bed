"""Client code generated from protos/, as a user would generate it."""

import atexit
import importlib
import subprocess
import sys
import tempfile

from support.server import ROOT

_folder = tempfile.TemporaryDirectory()
atexit.register(_folder.cleanup)
subprocess.run(
    [
        *(sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}"),
        *(f"--python_out={_folder.name}", f"--grpc_python_out={_folder.name}"),
        *(proto.name for proto in (ROOT / "protos").glob("*.proto")),
    ],
    check=True,
)
sys.path.append(_folder.name)

pb = importlib.import_module("prediction_service_pb2")
PredictionStub = importlib.import_module("prediction_service_pb2_grpc").PredictionServiceStub
v2_pb = importlib.import_module("open_inference_pb2")
InferenceStub = importlib.import_module("open_inference_pb2_grpc").GRPCInferenceServiceStub
