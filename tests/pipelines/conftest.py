import pytest

from support import zoo
from support.folders import WITH_ADMIN, write
from support.pipelines import ROW, put_chain, put_code, put_config, scaling
from support.server import Server

# What it does depends on a row's first number. It notes each run in a file.
MOODY = """
import ctypes, os, sys, time
import numpy as np
import onnxserve
from helper import OFFSET

def predict(inputs, models):
    x = inputs["x"]
    case = x[0, 0]
    with open(os.environ["RUNS"], "a") as runs:
        print(int(case), file=runs)
    if case == -1: raise onnxserve.InvalidInput("no negative ones")
    if case == -2: raise ValueError("a secret")
    if case == -3: sys.exit(3)
    if case == -4: return {"y": x.astype(np.float64)}
    if case == -5: return {"y": x[:, :2]}
    if case == -6: return {"z": x}
    if case == -7: ctypes.string_at(0)
    while case == -8: pass
    if case == -9: return models["moody"](inputs)
    if case == -10: return models["absent"](inputs)
    if case == -11: return models["double"]({"x": [[1, 2, 3]]})
    if case == -12: return models["around_moody"](inputs)
    if case == -13: return {"y": list(x.astype(np.float64))}
    if case == -14: return models["running_total"](inputs)
    x += OFFSET
    return {"y": x}
"""
GATED = """
import asyncio, os, pathlib

def load(folder):
    global GATE
    GATE = pathlib.Path(os.environ["RUNS"]).parent / (folder / "gate.txt").read_text()

async def predict(inputs, models):
    GATE.with_suffix(".reached").touch()
    try:
        while not GATE.exists():
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        GATE.with_suffix(".cancelled").touch()
        raise
    return await models["changing"](inputs)
"""
TRITON = """
import json
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        output = pb_utils.get_output_config_by_name(json.loads(args["model_config"]), "y")
        self.dtype = pb_utils.triton_string_to_numpy(output["data_type"])

    def execute(self, requests):
        return [self.respond(each) for each in requests]

    def respond(self, request):
        text = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()[0, 0].decode()
        if text == "bad":
            error = pb_utils.TritonError("bad text", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        if text.startswith("code"):
            error = pb_utils.TritonError("as asked", int(text[4:]))
            return pb_utils.InferenceResponse(error=error)
        if text == "metric":
            pb_utils.MetricFamily
        x = pb_utils.Tensor("x", np.full((1, 3), len(text), self.dtype))
        call = pb_utils.InferenceRequest(
            model_name="double", inputs=[x], requested_output_names=["y"])
        y = pb_utils.get_output_tensor_by_name(call.exec(), "y")
        said = np.array([[text.upper() + request.request_id() + request.parameters()]], object)
        return pb_utils.InferenceResponse([y, pb_utils.Tensor("said", said)])
"""
TRITON_TENSORS = """max_batch_size: 8
input { name: "text" data_type: TYPE_STRING dims: [1] }
output { name: "said" data_type: TYPE_STRING dims: [1] }
"""
TRITON_ENSEMBLE = """platform: "ensemble"
output { name: "z" data_type: TYPE_FP32 dims: [3] }
ensemble_scheduling { step [
  { model_name: "triton" model_version: -1 input_map { key: "text" value: "text" }
    output_map { key: "y" value: "y" } output_map { key: "said" value: "said" } },
  { model_name: "triple" model_version: 1 input_map { key: "x" value: "y" }
    output_map { key: "y" value: "z" } } ] }
"""


@pytest.fixture(scope="package")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines") / "models"
    for name, factor in {"double": 2, "triple": 3, "changing": 1, "stray": 5}.items():
        write(root / name / "1/model.onnx", scaling(factor))
    write(root / "stray/1/model.py", "raise SystemExit")
    write(root / "stray/2/model.py", "raise SystemExit")
    zoo.save(zoo.from_text(zoo._TEXTS["arithmetic"]), root / "arithmetic.onnx")
    put_chain(root / "six", "double", "triple", samples=[{"x": [[1, 2, 3]]}])
    put_chain(root / "nested", "six", "six")
    put_chain(root / "following", "changing", "double")
    put_chain(root / "around_moody", "double", "moody", "triple")
    put_chain(root / "around_gated", "gated", "changing")
    put_config(
        root / "diamond",
        inputs={"x": ROW},
        outputs={"sum": ROW, "product": ROW, "a": ROW},
        ensemble=[
            {"model": "arithmetic", "inputs": ["a", "b"], "outputs": ["sum", "product"]},
            {"model": "double", "inputs": "x", "outputs": {"y": "a"}},
            {"model": "triple", "inputs": "x", "outputs": {"y": "b"}},
        ],
    )
    put_code(root / "moody", MOODY, samples=[{"x": [[1, 2, 3]]}])
    graph = """g (float[n, 3] x, float[n, 3] h) => (float[n, 3] y, float[n, 3] next) {
        y = Add(h, x) next = Identity(y) }"""
    zoo.save(zoo.from_text(graph), root / "running_total/model.onnx")
    put_config(root / "running_total", state={"h": "next"})
    write(root / "moody/helper.py", "OFFSET = 10")
    put_code(root / "gated", GATED)
    write(root / "gated/gate.txt", "gate")
    put_code(
        root / "files",
        """
        def predict(inputs, models):
            files = inputs["file"]
            return {"back": [each[::-1] for each in files], "hex": [each.hex() for each in files]}
        """,
        inputs={"file": "bytes[batch]"},
        outputs={"back": "bytes[batch]", "hex": "string[batch]"},
    )
    zoo.save(
        zoo.from_text(
            "g (float[n, 3, 4, 4] x) => (float[n, 3, 1, 1] y) { y = GlobalAveragePool(x) }"
        ),
        root / "colour/model.onnx",
    )
    put_config(root / "colour", image={"scale": 1, "channels": "rgb", "fit": "stretch"})
    signature = {"inputs": {"x": "bytes[batch]"}, "outputs": {"y": "float32[batch, 3, 1, 1]"}}
    put_chain(root / "pictures", "colour", **signature)
    write(root / "triton/1/model.py", TRITON)
    own = (
        'backend: "python" dynamic_batching {} output { name: "y" data_type: TYPE_FP32 dims: [3] }'
    )
    write(root / "triton/config.pbtxt", TRITON_TENSORS + own)
    write(root / "triton_ensemble/config.pbtxt", TRITON_TENSORS + TRITON_ENSEMBLE)
    (root / "triton_ensemble/1").mkdir()
    return root


@pytest.fixture(scope="package")
def pipelines(repository):
    flags = ("--allow-python", "--poll-interval=0.3", WITH_ADMIN, "--stuck-timeout=4")
    flags += ("--max-reply-bytes=1MiB",)
    with Server(repository, *flags, env={"RUNS": str(repository.parent / "runs")}) as server:
        assert "cannot load" not in server.errors()
        yield server
