"""A Triton repository, served as it stands."""

import numpy as np
import pytest

from support import v2, zoo
from support.clients import CLIENTS
from support.folders import QUICK_POLL, index, put_model, ready, write
from support.refusals import refused
from support.server import Server

CLASSIFIER = """
name: "classifier"  # As Triton's own examples write it.
platform: "onnxruntime_onnx"
max_batch_size : 2
default_model_filename: "net.onnx"
version_policy: { specific: { versions: [1, 3] } }
input [
  {
    name: "x"
    data_type: TYPE_FP32
    format: FORMAT_NCHW
    dims: [ 3, 1, 1 ]
    reshape { shape: [ 3 ] }
  }
]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 3, 1 ] reshape: { shape: [ 3 ] }
           label_filename: "labels.txt" } ]
instance_group [ { count: 3, kind: KIND_CPU } ]
optimization { graph { level: 2 } cuda { graphs: true } }
parameters { key: "intra_op_thread_count" value: { string_value: "2" } }
parameters [ { key: "execution_mode" value < string_value: '1' > },
             { key: "mine" value { string_value: "x" } } ]
response_cache { enable: true }
"""
TENSORRT = """optimization { execution_accelerators { gpu_execution_accelerator : [
  { name : "tensorrt" parameters { key: "precision_mode" value: "FP16" } } ] } }"""
FAILING = {
    "torch": ('backend: "pytorch"', "its backend is 'pytorch'"),
    "ensemble": ('platform: "ensemble" ensemble_scheduling { step [] }', "has no step"),
    "plan": ("", "holds no .onnx file"),
    "stateful": ("sequence_batching { iterative_sequence: true }", "iterative_sequence"),
    "gpu": ("instance_group [ { kind: KIND_GPU } ]", "give --execution-providers cpu, which wins"),
    "tensorrt": (
        "instance_group { kind: KIND_GPU }" + TENSORRT,
        "asks for TensorrtExecutionProvider",
    ),
    "unclosed": ('name: "a"\ninput [ { name: "x" ', "config.pbtxt: line 2"),
    "wrong_name": ('input { name: "pixels" dims: 1 }', "names 'pixels'; the model has 'x'"),
}


@pytest.fixture(scope="module", params=["--model-repository", "--model_store"])
def served(request, tmp_path_factory):
    models = tmp_path_factory.mktemp("triton")
    negate = zoo.from_text("g (float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }")
    for version in (1, 2, 3):
        zoo.save(negate, models / f"classifier/{version}/net.onnx")
    write(models / "classifier/config.pbtxt", CLASSIFIER)
    write(models / "classifier/labels.txt", "a\nb\nc\n")
    write(models / "classifier/config.yaml", "session: {log_id: lies over the other file}")
    zoo.save(zoo.MODELS["scalar"], models / "scalar/1/model.onnx")
    write(
        models / "scalar/config.pbtxt", 'input { name: "x" dims: 1 } output { name: "y" dims: 1 }'
    )
    for name, (config, _) in FAILING.items():
        write(models / name / "config.pbtxt", config)
        (models / name / "1").mkdir()
        if name not in ("torch", "ensemble", "plan"):
            put_model(models / name / "1/model.onnx", 1)
    with Server(request.param, models, QUICK_POLL) as server:
        yield server


def test_the_config_is_honoured(served):
    assert ready(served) == {("classifier", 1), ("classifier", 3), ("scalar", 1)}
    session = served.http.get("/v1/models/classifier/metadata").json()["session"]
    keys = ("concurrency", "graph_optimization_level", "intra_op_num_threads", "execution_mode")
    assert [session[key] for key in keys] == [3, "disabled", 2, "parallel"]
    assert session["log_id"] == "lies over the other file"
    config = served.http.get("/v2/models/classifier/config").json()
    assert (config["max_batch_size"], config["input"][0]["format"]) == (2, "FORMAT_NCHW")
    assert (config["input"][0]["dims"], config["output"][0]["dims"]) == ([3, 1, 1], [3, 1])
    assert served.http.get("/v2/models/classifier").json()["inputs"][0]["shape"] == [-1, 3, 1, 1]


def test_reshape_batch_size_and_labels(served):
    x = np.float32([[1, 2, 3], [6, 5, 4]]).reshape(2, 3, 1, 1)
    client = CLIENTS["v2-grpc-raw"](served)
    assert client.infer("classifier", {"x": x})["y"].tolist() == (-x[..., 0]).tolist()
    request = v2.grpc_request("classifier", {"x": x}, ["y"])
    request.outputs[0].parameters["classification"].int64_param = 1
    assert v2.grpc_outputs(client.send(request))["y"].tolist() == [
        ["-1.000000:0:a"],
        ["-4.000000:2:c"],
    ]
    with refused(400, "3 rows; max_batch_size is 2"):
        client.infer("classifier", {"x": np.ones((3, 3, 1, 1), np.float32)})
    assert client.infer("scalar", {"x": np.float32([2])})["y"].tolist() == [-2]


@pytest.mark.parametrize("name", FAILING)
def test_a_model_that_needs_what_we_lack_fails_alone(served, name):
    assert FAILING[name][1] in index(served)[name, 1][1]


def test_ignored_fields_get_one_warning(served):
    for _ in range(3):
        index(served)  # Each is another look at the folder.
    for warning in ("ignored: optimization.cuda, response_cache", "change nothing: mine"):
        served.wait_for_log(warning)
        assert served.errors().count(warning) == 1
