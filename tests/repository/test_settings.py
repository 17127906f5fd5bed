"""Config files in effect: sessions, pools, warm-up, labels, and inputs as people know them."""

import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

from support import zoo
from support.clients import CLIENTS
from support.folders import index, write
from support.programs import uv
from support.refusals import checked, refused
from support.server import Server

SESSION = {
    "execution_providers": ["CPUExecutionProvider"],
    "intra_op_num_threads": 3,
    "inter_op_num_threads": 2,
    "graph_optimization_level": "basic",
    "enable_cpu_mem_arena": False,
    "enable_mem_pattern": False,
    "execution_mode": "parallel",
    "log_id": "mine",
    "log_severity_level": 3,
    "config_entries": {"session.disable_prepacking": "1"},
    "sessions": 2,
    "concurrency": 5,
}
SNAKE_CASE = """
session:
  execution_providers: [cpu]
  intra_op_num_threads: 3
  inter_op_num_threads: 2
  graph_optimization_level: basic
  enable_cpu_mem_arena: off
  enable_mem_pattern: false
  execution_mode: parallel
  log_id: mine
  log_severity_level: 3
  config_entries: {session.disable_prepacking: true}
pool: {sessions: 2, concurrency: 5}
batching: off
"""
CAMEL_CASE = """
session:
  executionProviders: [{name: CPUExecutionProvider}]
  intraOpNumThreads: 3
  interOpNumThreads: "2"
  graphOptimizationLevel: Basic
  enableCpuMemArena: No
  enableMemPattern: false
  executionMode: parallel
  logId: mine
  logSeverityLevel: 3
  configEntries: {session.disable_prepacking: 1}
pool: {sessions: 2, concurrency: 5}
"""
COLUMNS = """g (float[n, 1] spend____, string[n, 1] city, float[n, 1] a_b, float[n, 1] a_b1)
        => (float[n, 1] twice, string[n, 1] where) {
    twice = Add(spend____, spend____)
    where = Identity(city)
}"""
SAMPLED = """g (float[n, 2] x, float[2, n, 2] state, int64 sr) => (float[n, 2] y) {
    rate = Cast<to = 1>(sr)
    axes = Constant<value = int64[1] {0}>()
    total = ReduceSum<keepdims = 0>(state, axes)
    scaled = Mul(x, rate)
    y = Add(scaled, total)
}"""
CONFIGS = {
    "columns": (
        zoo.from_text(COLUMNS),
        "aliases: {town: city}\ndefaults: {town: NO, a_b: 0, a_b1: 0}",
    ),
    "sampled": (zoo.from_text(SAMPLED), "defaults: {sr: 16000, state: 0.5}"),
    "named": (
        zoo.MODELS["zipmap"],
        "features: [b, a, c]\ndefaults: {c: 9}\nlabels: {0: yes, 2: 12:30, 1: no}",
    ),
    "labelled": (zoo.echo(1, ["n", 2]), "labels: labels.txt"),
    "good_sample": (zoo.MODELS["category"], "samples: [{x: [a]}, {instances: [b]}]"),
    "bad_sample": (zoo.MODELS["category"], "samples: [{x: [a]}, {x: [c]}]"),
    "no_sample": (zoo.MODELS["category"], ""),
    "cuda": (
        zoo.MODELS["scalar"],
        "session: {execution_providers: [{name: cuda, deviceId: 0}, cpu]}",
    ),
    "library": (zoo.MODELS["scalar"], "session: {custom_op_libraries: [missing.so]}"),
    "bad_default": (zoo.MODELS["fixed"], "defaults: {x: [1, 2]}"),
    "mistyped_default": (zoo.MODELS["fixed"], "defaults: {x: one}"),
    "unknown_default": (zoo.MODELS["fixed"], "defaults: {z: 1}"),
    "bad_alias": (zoo.MODELS["fixed"], "aliases: {p: q}"),
    "bad_features": (zoo.MODELS["zipmap"], "features: [a, b]"),
    "bad_labels": (zoo.MODELS["zipmap"], "labels: [a, b]"),
    "snake": (zoo.MODELS["scalar"], SNAKE_CASE.replace("\n", "\r\n").encode("utf-8-sig")),
    "camel": (zoo.MODELS["scalar"], CAMEL_CASE.encode("utf-16")),
    "plain": (zoo.MODELS["scalar"], "# nothing yet\nsession:\n"),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    models = tmp_path_factory.mktemp("configured")
    for name, (model, config) in CONFIGS.items():
        zoo.save(model, models / name / "model.onnx")
        write(models / name / "config.yaml", config)
    write(models / "labelled/labels.txt", "cat\r\ndog\r\n\r\n".encode("utf-8-sig"))
    defaults = write(
        models / ".defaults.yaml", "session: {log_id: shared, execution_mode: parallel}"
    )
    with Server(models, "--demo", f"--config={defaults}", "--execution_mode=sequential") as server:
        yield server


def predict(server, model, body):
    (found,) = checked(server.http.post(f"/v1/models/{model}:predict", json=body)).json().values()
    return found


@pytest.mark.parametrize("name", ["snake", "camel"])
def test_each_option_is_read_back_from_the_live_session(served, name):
    session = served.http.get(f"/v1/models/{name}/metadata").json()["session"]
    assert {key: session[key] for key in SESSION} == SESSION
    assert predict(served, name, {"inputs": 2}) == -2


def test_flags_lie_over_the_defaults_file(served):
    session = served.http.get("/v1/models/plain/metadata").json()["session"]
    assert (session["log_id"], session["execution_mode"]) == ("shared", "sequential")
    assert (session["graph_optimization_level"], session["enable_cpu_mem_arena"]) == ("all", True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cuda", "asks for CUDAExecutionProvider, and this onnxruntime has only"),
        ("library", "missing.so"),
        ("bad_sample", "sample 2 failed: node 'encode'"),
        ("bad_default", "the default of input 'x' does not fit"),
        ("mistyped_default", "defaults: input 'x' is not a value that it takes"),
        ("unknown_default", "defaults names 'z'; the model has 'x'"),
        ("bad_alias", "aliases names 'q'"),
        ("bad_features", "features lists 2 columns, and input 'x' is float32[n, 3]"),
        ("bad_labels", "labels lists 2 classes"),
    ],
)
def test_a_setting_that_cannot_take_effect_fails_the_load(served, name, message):
    state, reason = index(served)[name, 1]
    assert state == "UNAVAILABLE"
    assert message in reason


@pytest.mark.parametrize("name", ["good_sample", "no_sample"])
def test_a_model_may_reject_made_up_input(served, name):
    assert predict(served, name, {"instances": ["a"]}) == [[1, 0]]


def test_aliases_mangled_names_and_defaults_row_by_row(served):
    rows = [{"spend ($)": 1, "town": "Oslo"}, {"spend____": 2}, {"spend ($)": 3, "city": None}]
    assert predict(served, "columns", {"instances": rows}) == [
        {"twice": [2], "where": ["Oslo"]},
        {"twice": [4], "where": ["NO"]},
        {"twice": [6], "where": ["NO"]},
    ]


@pytest.mark.parametrize("client_name", CLIENTS)
def test_every_dialect_has_them(served, client_name):
    inputs = {"spend ($)": np.ones((2, 1), np.float32)}
    assert CLIENTS[client_name](served).infer("columns", inputs)["where"].tolist() == [["NO"]] * 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"spend ($)": 1, "a b": 1}, "unknown input 'a b'"),  # It could be a_b or a_b1.
        ({"spend ($)": 1, "spend (€)": 1}, "given twice"),
    ],
)
def test_an_ambiguous_name_is_refused(served, row, message):
    with refused(400, message):
        predict(served, "columns", {"instances": [row]})


def test_defaults_let_the_row_form_reach_a_stateful_model(served):
    assert predict(served, "sampled", {"instances": [[1, 0], [0, 2]]}) == [[16001, 1], [1, 32001]]
    assert predict(served, "sampled", {"inputs": {"x": [[1, 0]], "sr": 2}}) == [[3, 1]]


def test_features_in_any_key_order(served):
    rows = [{"a": 1, "b": 2, "c": 3}, {"b": 5, "a": 4}]
    expected = [{"yes": 2, "no": 1, "12:30": 3}, {"yes": 5, "no": 4, "12:30": 9}]
    assert predict(served, "named", {"instances": rows}) == expected
    assert predict(served, "named", {"inputs": {"a": [1, 4], "b": [2, 5], "c": [3, 9]}}) == expected
    with refused(400, "feature 'a' is missing from instances[0]"):
        predict(served, "named", {"instances": [{"b": 1}]})
    with refused(400, "unknown input 'd'", "its features 'b', 'a', 'c'"):
        predict(served, "named", {"instances": [rows[0] | {"d": 1}]})


def test_labels_from_a_file(served):
    (output,) = served.http.get("/v1/models/labelled/metadata").json()["signature"]["outputs"]
    assert output["labels"] == ["cat", "dog"]


@pytest.mark.full
def test_a_custom_operator_library(start_server, tmp_path, operator_library):
    node = helper.make_node("StringUpper", ["x"], ["y"], domain="ai.onnx.contrib")
    x, y = (helper.make_tensor_value_info(name, TensorProto.STRING, ["n"]) for name in "xy")
    model = zoo.from_parts([node], [x], [y])
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    for name in ("with", "without"):
        zoo.save(model, tmp_path / f"{name}.onnx")
    write(tmp_path / "with.yaml", f"session: {{custom_op_libraries: [{operator_library}]}}")
    server = start_server(tmp_path)
    assert predict(server, "with", {"instances": ["abc"]}) == ["ABC"]
    assert "StringUpper" in index(server)["without", 1][1]


@pytest.fixture
def operator_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extensions")
    options = ("--no-deps", f"--python={sys.executable}", f"--target={folder}")
    uv("pip", "install", *options, "onnxruntime-extensions")
    return next(folder.glob("onnxruntime_extensions/*.so"))
