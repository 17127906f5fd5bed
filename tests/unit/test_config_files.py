"""What a bad config file is told: the file, the key, the value found and what is allowed."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxserve.config.layers import model_config
from onnxserve.repository.config_files import read_model_config
from support import mutations
from support.folders import write

LAUGHS = "a: &a [1, 1]\n" + "".join(
    f"{'a' * (n + 1)}: &{'a' * (n + 1)} [*{'a' * n}, *{'a' * n}]\n" for n in range(1, 40)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "sesion: {}",
            "unknown key 'sesion' (did you mean 'session'?); the keys there are versions,",
        ),
        (
            "session: {intraOpThreads: 1}",
            "'session.intraOpThreads' (did you mean 'intra_op_num_threads'?)",
        ),
        ("intra_op_num_threads: 1", "belongs under 'session'"),
        (
            "session: {intra_op_num_threads: 1.5}",
            "session.intra_op_num_threads is 1.5; expected a whole",
        ),
        ("session: {inter_op_num_threads: -1}", "is -1; expected a whole number from 0 to 1024"),
        ("session: {inter_op_num_threads: true}", "is true"),
        ("session: {log_severity_level: 5}", "from 0 to 4"),
        (
            "session: {execution_mode: paralel}",
            "one of sequential, parallel (did you mean 'parallel'?)",
        ),
        ("session: {execution_providers: [cdua]}", "(did you mean 'cuda'?)"),
        ("session: {execution_providers: []}", "one or more different providers"),
        ("session: {execution_providers: [{device_id: 0}]}", "execution_providers[0].name is null"),
        ("session: {enable_mem_pattern: maybe}", "expected true or false"),
        ("session: {log_id: a, logId: b}", "given twice"),
        ("session: {intraOpNumThreads: 1.0}", "session.intraOpNumThreads is 1.0"),
        ("session: {execution_providers: [{name: cuda, deviceId: [0]}]}", "[0].deviceId is [0]"),
        ("warmup: 1", "warmup is 1; expected true or false"),
        ("batching: {max_delay_ms: '2'}", "max_delay_ms is '2'; expected a number from 0 to"),
        ("batching: {max_delay_ms: .nan}", "max_delay_ms is NaN"),
        ("queue: {max_bytes: 1kbit}", "expected a size such as"),
        ("versions: [1, two]", "versions[1] is 'two'"),
        ("versions: {specific: [1]}", "unknown key 'versions.specific'"),
        ("max_batch_size: 4", "unknown key 'max_batch_size'"),
        ("labels: {0: a, 2: b}", "labels.1 is null"),
        ("publish: {}", "publish is {}; expected one of samples, categories"),
        ("pool: {sessions: 0}", "pool.sessions is 0"),
        ("versions: newest", "latest, all, {latest: N} or a list"),
        ("batching: sometimes", "one of auto, safe, on, off"),
        ("file: ../other.onnx", "a path inside the model's folder"),
        ("labels: missing.txt", "missing.txt cannot be read"),
        ("features: [a, a]", "different column names"),
        ("- a list", 'the file is ["a list"]; expected a mapping'),
        ("warmup: true\nwarmup: false", "line 2, column 1: found duplicate key"),
        ("session:\n\tlog_id: a", "line 2, column 1"),
        ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("[" * 600, "nested too deeply"),
        ("samples: [{[x]: 1}]", "a key is a list"),
        (LAUGHS, "more than 2000000 values"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_config(tmp_path, text, message):
    problem = read_model_config(write(tmp_path / "config.yaml", text)).problem
    assert problem.startswith("config.yaml: ")
    assert message in problem


def test_values_keep_the_types_that_were_written(tmp_path):
    text = """
        batching: {pad: {a: 0, b: 0.5, c: "0"}}
        labels: [1, "2", 1.10]
        session: {config_entries: {a: 1, b: false}, execution_providers: {name: CUDA, deviceId: 1}}
    """
    config = model_config(read_model_config(write(tmp_path / "config.yaml", text)).layer)
    assert repr(config.batching.pad) == "{'a': 0, 'b': 0.5, 'c': '0'}"
    assert config.labels == {"": (1, "2", "1.10")}
    assert config.session.config_entries == {"a": "1", "b": "0"}
    assert config.session.execution_providers[0].options == {"device_id": "1"}
    assert repr(pickle.loads(pickle.dumps(config))) == repr(config)


def test_tensorrts_options_take_the_providers_own_names(tmp_path):
    text = """optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt"
        parameters { key: "precision_mode" value: "FP16" }
        parameters { key: "max_workspace_size_bytes" value: "1024" } } } }
        instance_group { kind: KIND_GPU }"""
    layer = read_model_config(write(tmp_path / "config.pbtxt", text)).layer
    tensorrt, cuda = model_config(layer).session.execution_providers
    assert tensorrt.options == {"trt_fp16_enable": "True", "trt_max_workspace_size": "1024"}
    assert cuda.name == "CUDAExecutionProvider"


VALID = {
    "versions": {"latest": 2},
    "session": {
        "execution_providers": [{"name": "cuda", "device_id": 0}],
        "config_entries": {"a": 1},
    },
    "queue": {"max_bytes": "1MB"},
    "batching": {"mode": "on"},
    "labels": {"y": ["a", 1]},
    "features": ["a"],
    "aliases": {"a": "b"},
    "file": "a.onnx",
}
VALID_PBTXT = b"""max_batch_size: 4 input [{name: "x" dims: [1, -1] reshape {shape: []}}]
version_policy {latest {num_versions: 1}} instance_group {count: 1 gpus: [0] kind: KIND_GPU}"""


@settings(max_examples=400)
@given(data=st.data(), name=st.sampled_from(["config.yaml", "config.pbtxt"]))
def test_a_damaged_config_is_read_or_explained(tmp_path, data, name):
    damaged = (
        mutations.damaged_json(VALID) if "yaml" in name else mutations.damaged_bytes(VALID_PBTXT)
    )
    found = read_model_config(write(tmp_path / name, data.draw(damaged)))
    if found.problem:
        assert found.problem.startswith(name)
    else:
        model_config(found.layer)
