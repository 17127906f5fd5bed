"""What a config claims is compared with the graph, and Triton's fields do what they do there."""

import asyncio
import json
import struct
import subprocess
import sys

import numpy as np
import pytest

from onnxserve.config import triton_devices
from onnxserve.config.layers import model_config
from onnxserve.config.task_files import COPIED_TASK_FOLDER
from onnxserve.core.element_types import FLOAT32
from onnxserve.core.errors import LoadFailed
from onnxserve.core.signature import InputSpec, OutputSpec, Signature
from onnxserve.core.value_types import TensorType
from onnxserve.models.model import Model
from onnxserve.models.public_signature import public_signature
from onnxserve.models.triton_tensors import completed, mismatches
from onnxserve.repository.config_files import read_model_config
from onnxserve.schemas.generated import open_inference_pb2 as pb
from support import engines, v2, zoo
from support.clients import CLIENTS
from support.folders import QUICK_POLL, catalog_of, index, write
from support.refusals import refused
from support.server import Server
from support.text_models import POOLED, put_text_model

NEGATE_TEXT = "g (float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"
NEGATE = zoo.from_text(NEGATE_TEXT)
TENSORRT = """optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt"
  parameters { key: "trt_engine_cache_enable" value: "1" }
  parameters { key: "int8_use_native_calibration_table" value: "0" }
  parameters { key: "trt_dla_core" value: "1" } } } }"""


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }} '


def read(tmp_path, text, name="config.pbtxt"):
    file = read_model_config(write(tmp_path / name, text))
    assert not file.problem
    return model_config(file.layer), " | ".join(file.warnings)


def compared(tmp_path, text, x=("n", 4), y=("n", 2)):
    """The shapes that callers see, and the warnings."""
    graph = Signature(
        [InputSpec("x", TensorType(FLOAT32, x))], [OutputSpec("y", TensorType(FLOAT32, y))]
    )
    config = completed(read(tmp_path, text)[0], graph)
    public = public_signature(graph, config)
    shapes = public.inputs["x"].type.shape, public.outputs["y"].type.shape
    return shapes, " | ".join(mismatches(graph, public, config))


@pytest.mark.parametrize(
    ("text", "x", "message"),
    [
        (
            'input {name: "x" dims: [1, 5]}',
            (1, 4),
            "input 'x' the dims [1, 5], and the graph has float32[1, 4]",
        ),
        (
            'input {name: "x" dims: [4]} output {name: "y"}',
            ("n", 4),
            "the dims [4], and the graph has float32[n, 4]",
        ),
        (
            'max_batch_size: 8 input {name: "x" dims: [-1, 4]}',
            ("n", 4),
            "so [-1, -1, 4] with the batch axis that max_batch_size adds, and the graph has",
        ),
        (
            'input {name: "x" dims: [5] reshape {shape: [1, 5]}}',
            (1, 4),
            "the reshape [1, 5], and the graph has float32[1, 4]",
        ),
        (
            'input {name: "x" dims: [5] reshape {shape: [1, 4]}}',
            (1, 4),
            "which hold different numbers of values",
        ),
        (
            'max_batch_size: 8 output {name: "y" dims: [3, 1] reshape {shape: [3]}}',
            ("n", 4),
            "output 'y' the dims [3, 1] and the reshape [3], so [-1, 3] with",
        ),
        ("max_batch_size: 8", (1, 4), "is 8, which needs a variable axis 0, and the graph's input"),
    ],
)
def test_a_claim_that_no_request_can_meet_fails_the_load(tmp_path, text, x, message):
    with pytest.raises(LoadFailed) as raised:
        compared(tmp_path, text, x)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('input {name: "x" data_type: TYPE_FP64}', "the type float64, and the graph has float32"),
        ('output {name: "y" data_type: 9}', "output 'y' the type int64, and the graph has float32"),
        ('output {name: "y" dims: [-1, 7]}', "the dims [-1, 7], and the graph has float32[n, 2]"),
        ('input {name: "x" dims: [-1, -1]}', "the dims [-1, -1], and the graph has float32[n, 4]"),
        ('input {name: "x" optional: true}', "optional, and the graph has no default"),
    ],
)
def test_any_other_false_claim_is_warned_of_and_the_graph_wins(tmp_path, text, message):
    shapes, warnings = compared(tmp_path, text)
    assert shapes == (("n", 4), ("n", 2))
    assert message in warnings


@pytest.mark.parametrize(
    ("text", "graph", "public"),
    [
        ('max_batch_size: 8 input {name: "x" dims: 4}', {}, (("n", 4), ("n", 2))),
        ('input {name: "x" dims: [2, 4]}', {}, ((2, 4), ("n", 2))),
        # Triton completes a config that lists only one side with a batch axis.
        ('input {name: "x" dims: 4}', {}, (("n", 4), ("n", 2))),
        ('output {name: "y" dims: [2, 1] reshape {shape: 2}}', {}, (("n", 4), (None, 2, 1))),
        ('max_batch_size: 1 input {name: "x" dims: 4}', {"x": (1, 4)}, ((None, 4), ("n", 2))),
        ('max_batch_size: 8 output {name: "y" dims: 2}', {"y": (1, 2)}, (("n", 4), (None, 2))),
        ('max_batch_size: 8 output {name: "y" dims: 1}', {"y": ("n",)}, (("n", 4), ("n", 1))),
        ('input {name: "x" dims: [7, 7]}', {"x": None}, ((7, 7), ("n", 2))),
        (
            'input {name: "x" dims: [2, 2] reshape {shape: [1, 4]}}'
            'output {name: "y" dims: 3 reshape {shape: [1, 3, 1, 1]}}',
            {"x": (1, 4), "y": (1, 3, 1, 1)},
            ((2, 2), (3,)),
        ),
    ],
)
def test_a_true_claim_gets_no_warning(tmp_path, text, graph, public):
    assert compared(tmp_path, text, **graph) == (public, "")


def test_a_config_as_triton_prints_it_gets_no_warning(tmp_path):
    text = """runtime: "" batch_input: [] batch_output: [] model_warmup: []
        input [{name: "x" format: FORMAT_NONE is_shape_tensor: false allow_ragged_batch: false}]
        optimization {priority: PRIORITY_DEFAULT eager_batching: false}
        instance_group [{name: "m_0" kind: 2 count: 2 gpus: [] profile: [] passive: false}]"""
    config, warnings = read(tmp_path, text + parameter("metadata", "{}"))
    assert (config.pool.concurrency, warnings) == (2, "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dynamic_batchng {}", "ignored: dynamic_batchng"),
        ("max_batch_size: 4 max_batch_size: 8", "ignored: max_batch_size (all but the last)"),
        ("instance_group {kind: KIND_GUP}", "ignored: instance_group.kind"),
        ("optimization {graph {level: 3}}", "ignored: optimization.graph.level"),
        ('input {name: "x" data_type: FP32}', "ignored: input.data_type"),
        ('input {name: "x"} input {name: "x"}', "input 'x' is listed twice"),
        (parameter("enable_cpu_mem_arena", 0), "change nothing: enable_cpu_mem_arena"),
        (parameter("gpu_mem_limit", 1), "no instance is KIND_GPU: gpu_mem_limit"),
        ("instance_group [{kind: KIND_GPU}, {kind: KIND_CPU}]", "KIND_CPU instances are ignored"),
        ('model_warmup {name: "a"}', "model_warmup 'a' is skipped: it needs a batch_size"),
        ('model_warmup {batch_size: 1 inputs {key: "x" value {dims: 1}}}', "needs zero_data"),
        (
            'model_warmup {batch_size: 1 inputs {key: "x" value {input_data_file: "../a"}}}',
            "a path inside the folder warmup",
        ),
    ],
)
def test_what_has_no_effect_is_warned_of(tmp_path, text, message):
    assert message in read(tmp_path, text)[1]


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("}]", "},]"),
        ("}, {", "} {"),
        ("dims:", "dims"),
        ("TYPE_FP32", '"TYPE_FP32"'),
        ('"onnxruntime"', "onnxruntime"),
        ("8", '"8"'),
    ],
)
def test_a_slip_with_one_meaning_changes_nothing(tmp_path, clean, typed):
    text = """backend: "onnxruntime" max_batch_size: 8
        input [{name: "x" data_type: TYPE_FP32 dims: [4]}, {name: "y"}]"""
    assert read(tmp_path, text.replace(clean, typed)) == read(tmp_path, text)


@pytest.mark.parametrize(("word", "is_on"), [("false", 0), ("OFF", 0), ("0", 0), ("True", 1)])
def test_tritons_words_for_a_switch(tmp_path, word, is_on):
    text = parameter("enable_mem_arena", word) + parameter("enable_mem_pattern", word)
    session = read(tmp_path, text)[0].session
    assert (session.enable_cpu_mem_arena, session.enable_mem_pattern) == (is_on, is_on)


def options_of(config):
    return {each.name[:4]: each.options for each in config.session.execution_providers}


def test_each_provider_gets_options_in_its_own_spelling(tmp_path):
    cuda = parameter("cudnn_conv_algo_search", 1) + parameter("do_copy_in_default_stream", "off")
    config, _ = read(tmp_path, "instance_group {kind: KIND_GPU}" + TENSORRT + cuda)
    assert options_of(config) == {
        "Tens": {
            "trt_engine_cache_enable": "True",
            "trt_int8_use_native_calibration_table": "False",
            "trt_dla_core": "1",
        },
        "CUDA": {"cudnn_conv_algo_search": "HEURISTIC", "do_copy_in_default_stream": "0"},
    }
    text = """session: {execution_providers: [
        {name: TensorrtExecutionProvider, trtFp16Enable: true, trt_dump_subgraphs: 0},
        {name: openvino, disable_dynamic_shapes: true, num_streams: 1},
        {name: cuda, arena_extend_strategy: 1, use_tf32: false, device_id: 1}]}"""
    assert options_of(read(tmp_path, text, "config.yaml")[0]) == {
        "Tens": {"trt_fp16_enable": "True", "trt_dump_subgraphs": "False"},
        "Open": {"disable_dynamic_shapes": "True", "num_streams": "1"},
        "CUDA": {"arena_extend_strategy": "kSameAsRequested", "use_tf32": "0", "device_id": "1"},
    }


@pytest.mark.parametrize(
    ("kind", "has_gpu", "providers"),
    [
        ("KIND_CPU", True, ["CPUE"]),
        ("KIND_AUTO", False, ["CPUE"]),
        ("KIND_AUTO", True, ["Tens", "CUDA"]),
        ("KIND_GPU", False, ["Tens", "CUDA"]),
    ],
)
def test_a_gpu_accelerator_is_for_instances_on_a_gpu(
    tmp_path, monkeypatch, kind, has_gpu, providers
):
    monkeypatch.setattr(triton_devices, "has_gpu", lambda: has_gpu)
    config, warnings = read(tmp_path, f"instance_group {{kind: {kind}}}" + TENSORRT)
    assert list(options_of(config)) == providers
    assert ("gpu_execution_accelerator" in warnings) == (providers == ["CPUE"])


@pytest.mark.parametrize(
    ("groups", "device_ids", "gpu_runs", "concurrency"),
    [
        ("{kind: KIND_GPU}", (), [0, 0, 0], None),
        ("{kind: KIND_GPU count: 1}", (), [1, 1, 1], None),
        ("{kind: KIND_GPU count: 2 gpus: [0, 2]}", (0, 2), [2, 0, 2], None),
        ("{kind: KIND_GPU count: 2 gpus: 1}, {kind: KIND_GPU}", (), [1, 3, 1], None),
        ("{count: 3 gpus: [0, 1]}", (0, 1), [3, 3, 0], 3),
        ("{kind: KIND_CPU count: 3}, {kind: KIND_CPU count: 2}", (), [0, 0, 0], 5),
    ],
)
def test_a_count_is_for_each_gpu(tmp_path, groups, device_ids, gpu_runs, concurrency):
    pool = read(tmp_path, f"instance_group [{groups}]")[0].pool
    assert (pool.device_ids, pool.concurrency) == (device_ids, concurrency)
    assert [pool.runs_on_gpu(device_id) for device_id in range(3)] == gpu_runs


def test_the_cpu_flag_wins_over_config_pbtxt_alone(tmp_path):
    for name in ("triton", "ours"):
        zoo.save(NEGATE, tmp_path / name / "1/model.onnx")
        write(tmp_path / name / "config.pbtxt", "instance_group {kind: KIND_GPU}")
    write(tmp_path / "ours/config.yaml", "session: {execution_providers: cuda}")
    listings = catalog_of(tmp_path, "--execution-providers=cpu").scan()
    on_gpu = {name: each.versions[1].config.is_on_gpu for name, each in listings.items()}
    assert on_gpu == {"triton": False, "ours": True}


def warm(tmp_path, monkeypatch, graph, text, name="config.pbtxt"):
    """The inputs of each run of the load, and the model's warnings."""
    runs, models, run_own = [], [], Model.run_own

    async def spy(model, inputs, timeout_s):
        runs.append(inputs)
        return await run_own(model, inputs, timeout_s)

    async def load():
        path = zoo.save(zoo.from_text(graph), tmp_path / "model.onnx")
        async with engines.serving(path, read(tmp_path, text, name)[0]):
            pass

    begin = Model.__init__
    monkeypatch.setattr(Model, "__init__", lambda *all: (begin(*all), models.append(all[0]))[0])
    monkeypatch.setattr(Model, "run_own", spy)
    asyncio.run(load())
    return runs, " | ".join(models[0].warnings)


def test_model_warmup_runs_what_it_describes(tmp_path, monkeypatch):
    graph = """g (float[n, k] x, int64[n, 2] ids, string[n, 1] word)
        => (float[n, k] y, int64[n, 2] same, string[n, 1] echo)
        { y = Neg(x) same = Identity(ids) echo = Identity(word) }"""
    write(tmp_path / "warmup/ids", np.int64([7, 8, 9]).tobytes())
    write(tmp_path / "warmup/word", struct.pack("<I", 3) + "né".encode())
    text = """max_batch_size: 4 model_warmup [
      { batch_size: 3 count: 2
        inputs { key: "x" value { data_type: TYPE_FP32 dims: 5 random_data: true } }
        inputs { key: "ids" value { data_type: TYPE_INT64 dims: 2 input_data_file: "ids" } }
        inputs { key: "word" value { data_type: TYPE_STRING dims: 1 input_data_file: "word" } } },
      { batch_size: 1
        inputs { key: "x" value { dims: 6 zero_data: true } }
        inputs { key: "ids" value { dims: 2 random_data: true } }
        inputs { key: "word" value { dims: 1 random_data: true } } } ]"""
    (first, again, second, *_), warnings = warm(tmp_path, monkeypatch, graph, text)
    assert (first is again, warnings) == (True, "")
    assert (first["x"].shape, len(set(first["x"].ravel()))) == ((3, 5), 5)
    assert (first["ids"].tolist(), first["word"].tolist()) == ([[7, 8]] * 3, [["né"]] * 3)
    assert (second["x"].tolist(), second["word"].tolist()) == ([[0] * 6], [[""]])
    assert set(second["ids"].ravel()) <= {0, 1}


def test_a_warmup_finds_the_batch_axis_without_max_batch_size(tmp_path, monkeypatch):
    text = 'model_warmup {batch_size: 4 inputs {key: "x" value {dims: 3 zero_data: true}}}'
    runs, warnings = warm(tmp_path, monkeypatch, NEGATE_TEXT, text)
    assert (runs[0]["x"].shape, warnings) == ((4, 3), "")


def test_a_warmup_that_fails_is_warned_of(tmp_path, monkeypatch):
    write(tmp_path / "warmup/short", b"1234")
    failures = {
        "1 inputs {key: 'z' value {zero_data: true}}": "unknown input 'z'",
        "9 inputs {key: 'x' value {dims: 3 zero_data: true}}": "is 9; max_batch_size is 4",
        "1 inputs {key: 'x' value {dims: 4 zero_data: true}}": "[1, 4]; expected [n, 3]",
        "1 inputs {key: 'x' value {data_type: 9 dims: 3 zero_data: true}}": "has type int64",
        "1 inputs {key: 'x' value {dims: 3 input_data_file: 'short'}}": "has 4 bytes",
        "1 inputs {key: 'x' value {dims: 3 input_data_file: 'gone'}}": "not in the folder warmup",
        "1 inputs {key: 'x' value {dims: [99999, 99999] zero_data: true}}": "would take more than",
    }
    text = "max_batch_size: 4" + "".join(f" model_warmup {{batch_size: {it}}}" for it in failures)
    warnings = warm(tmp_path, monkeypatch, NEGATE_TEXT, text)[1].split(" | ")
    for number, (warning, message) in enumerate(zip(warnings, failures.values(), strict=True), 1):
        assert warning.startswith(f"config.pbtxt: model_warmup {number} failed: ")
        assert message in warning


def test_what_config_yaml_says_in_vain(tmp_path, monkeypatch):
    graph = "g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }"
    text = "{warmup: false, samples: [{x: 1}], batching: on}"
    warnings = warm(tmp_path, monkeypatch, graph, text, "config.yaml")[1]
    assert "`samples` is not run, since warmup is off" in warnings
    assert "batching is on, and no requests can be merged: no input has a batch axis" in warnings


def test_the_output_list_does_not_change_what_text_uses(tmp_path):
    folder = put_text_model(tmp_path / COPIED_TASK_FOLDER, POOLED)
    path = (folder / "onnx/model.onnx").rename(tmp_path / "model.onnx")

    async def served_with(text):
        async with engines.serving(path, read(tmp_path, text)[0]) as engine:
            info = engine.service.model_info("only", "")
            return info.task.described()["output"], list(info.signature.outputs)

    assert asyncio.run(served_with('output {name: "token_embeddings"}')) == (
        "sentence_embedding",
        ["token_embeddings", "sentence_embedding"],
    )


STRAYS = {
    "good/v2/model.onnx": "model 'good': v2/model.onnx is not served: 'v2' is no version",
    "good/02/model.onnx": "02/model.onnx is not served: '02' is no version",
    "good/3/export/model.onnx": "3/export/model.onnx is not served: a version's model lies right",
    "good/4/model.plan": "version 4 is not served: it holds 'model.plan', and no .onnx file",
    "good/configs/big.pbtxt": "the folder configs is not read",
    "good/labels.txt": "labels.txt is not read; `labels: labels.txt`",
    "good/settings.yaml": "good/settings.yaml is not read",
    "god.yaml": "god.yaml is not read",
    "lonely/v1/model.onnx": "lonely/v1/model.onnx is not served: a repository holds NAME.onnx",
    "team/deep/1/model.onnx": "team/deep/1/model.onnx is not served",
    "bare/config.pbtxt": "bare is not served: it has a config.pbtxt, and no model file",
    "model.tar.gz": "model.tar.gz is not served: it is an archive",
}


def test_each_stray_file_is_logged_once(tmp_path, caplog):
    zoo.save(NEGATE, tmp_path / "good/1/model.onnx")
    write(tmp_path / "good/config.yaml", "versions: [1, 7]")
    for harmless in ("README.md", "docs/a.md", "good/1_Pooling/config.json", ".old/model.onnx"):
        write(tmp_path / harmless, "")
    write(tmp_path / "compose.yaml", "services: {}")
    for name in STRAYS:
        write(tmp_path / name, "warmup: false" if name.endswith("yaml") else "")
    catalog = catalog_of(tmp_path)
    for _ in range(3):
        assert list(catalog.scan()) == ["good"]
    assert caplog.messages == catalog.warnings
    expected = [*STRAYS.values(), "its config asks for versions [7], which do not exist"]
    assert [sum(part in each for each in caplog.messages) for part in expected] == [1] * 13
    assert len(caplog.messages) == len(expected)


SEVERAL = """g (float[n, 3] x, float[n, 3] z)
    => (float[n, 3] sum, float[n, 3] hidden, float[n, 3, 1, 1] scores) <int64[2] axes = {2, 3}>
    { sum = Add(x, z) hidden = Neg(x) scores = Unsqueeze(x, axes) }"""
SEVERAL_CONFIG = """name: "several" max_batch_size: 8 batch_input: []
input [{name: "z" dims: 3}, {name: "x" dims: 3 data_type: TYPE_FP16}]
output [{name: "scores" dims: [3, 1, 1] label_filename: "labels.txt"}, {name: "sum" dims: 3}]
dynamic_batching { preferred_batch_size: [2, 4] max_queue_delay_microseconds: 50000 }
instance_group { kind: KIND_GPU }
parameters { key: "metadata" value { string_value: "{'names': {0: 'cat'}}" } }"""
WEIGHT_AS_INPUT = "g (float[n, 3] x, float[3] w = {1, 2, 3}) => (float[n, 3] y) { y = Mul(x, w) }"
ROW = {"x": np.float32([[1, 3, 2]]), "z": np.float32([[1, 1, 1]])}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    zoo.save(zoo.from_text(SEVERAL), models / "several/1/model.onnx")
    zoo.save(NEGATE, models / "several/v2/model.onnx")
    write(models / "several/config.pbtxt", SEVERAL_CONFIG)
    zoo.save(zoo.from_text(WEIGHT_AS_INPUT), models / "weighted/1/model.onnx")
    write(models / "weighted/config.pbtxt", 'max_batch_size: 2 input {name: "x" dims: 3}')
    write(models / "several/labels.txt", "a\nb\nc\n")
    return models


@pytest.fixture(scope="module")
def served(models):
    with Server(models, "--execution-providers=cpu", QUICK_POLL) as server:
        yield server


def test_the_config_decides_the_outputs_and_their_order(served):
    metadata = served.http.get("/v2/models/several").json()
    assert [each["name"] for each in metadata["inputs"]] == ["z", "x"]
    assert [each["name"] for each in metadata["outputs"]] == ["scores", "sum"]
    client = CLIENTS["v2-grpc-raw"](served)
    assert list(client.infer("several", ROW)) == ["scores", "sum"]
    with refused(400, "unknown output 'hidden'; the model's outputs are 'scores', 'sum'"):
        client.send(v2.grpc_request("several", ROW, ["hidden"]))
    request = v2.grpc_request("several", ROW, ["scores"])
    request.outputs[0].parameters["classification"].int64_param = 1
    assert v2.grpc_outputs(client.send(request))["scores"].tolist() == [["3.000000:1:b"]]


def test_the_config_is_given_back(served):
    config = served.http.get("/v2/models/several/config").json()
    assert config["parameters"] == {"metadata": {"string_value": "{'names': {0: 'cat'}}"}}
    assert config["dynamic_batching"] == {
        "preferred_batch_size": [2, 4],
        "max_queue_delay_microseconds": 50000,
    }
    assert config["output"][0]["label_filename"] == "labels.txt"
    call = served.channel.unary_unary("/inference.GRPCInferenceService/ModelConfig")
    reply = call(pb.ModelConfigRequest(name="several").SerializeToString())
    assert pb.ModelConfigResponse.FromString(reply).config == pb.ModelConfig(**config)


def test_a_weight_that_is_also_an_input_needs_no_batch_axis(served):
    client, x = CLIENTS["v2-grpc-raw"](served), ROW["x"]
    assert client.infer("weighted", {"x": x})["y"].tolist() == [[1, 6, 6]]
    assert client.infer("weighted", {"x": x, "w": x[0]})["y"].tolist() == [[1, 9, 4]]
    with refused(400, "the request has 3 rows; max_batch_size is 2"):
        client.infer("weighted", {"x": x.repeat(3, axis=0)})
    (described,) = served.http.get("/v2/models/weighted/config").json()["input"]
    assert (described["name"], described["dims"]) == ("x", [3])


def test_a_timeout_that_runs_out_says_its_unit(served):
    tensors = [{"name": name, "datatype": "FP32", "shape": [1, 3], "data": [1] * 3} for name in ROW]
    body = json.dumps({"inputs": tensors, "parameters": {"timeout": 1}})
    reply = served.http.post("/v2/models/several/infer", content=body)
    assert reply.status_code in (503, 504)
    assert "'timeout' is 1, in microseconds" in reply.json()["error"]


WARNINGS = ("the type float16, and the graph has float32", "v2/model.onnx is not", "cpu wins")


def test_warnings_are_logged_once(served):
    for _ in range(3):
        index(served)  # Each is another look at the folder.
    for each in WARNINGS:
        served.wait_for_log(each)
    assert [served.errors().count(each) for each in WARNINGS] == [1, 1, 1]


def test_check_shows_the_warnings(models):
    command = [sys.executable, "-m", "onnxserve", "check", models, "--execution-providers=cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    shown = [line for line in done.stdout.splitlines() if line.startswith("warning ")]
    assert [sum(each in line for line in shown) for each in WARNINGS] == [1, 1, 1]
