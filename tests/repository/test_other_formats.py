"""What is not one ONNX model gets a message that says what it is, and what to do."""

import gzip
import json
import os
import pickle
import re
import shlex
import struct
import zipfile

import huggingface_hub
import joblib
import lightgbm
import numpy as np
import onnxruntime
import pytest
from onnx import helper
from sklearn.linear_model import LinearRegression

from onnxserve.config.model_config import ModelConfig
from onnxserve.core.errors import InvalidInput, LoadFailed, StartupFailed
from onnxserve.repository import hub, layout
from onnxserve.repository.model_files import examine
from onnxserve.repository.other_formats import unconverted_in
from onnxserve.repository.uploads import check_upload
from onnxserve.runtime.pool import PoolOpener
from onnxserve.schemas.model_file import read_outline
from support import zoo
from support.folders import write
from support.server import run_cli

ROWS = np.arange(40.0).reshape(20, 2)
SCALAR = zoo.MODELS["scalar"].SerializeToString()


def save_ort(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(SCALAR, options)


def booster():
    return lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(ROWS, ROWS[:, 0]), 1)


def zipped(member):
    def save(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(member, SCALAR)

    return save


def holding(content):
    return lambda path: path.write_bytes(content)


_TENSORS = json.dumps({"w": {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}}).encode()
FILES = [
    ("model.joblib", lambda path: joblib.dump(LinearRegression(), path), "skl2onnx"),
    ("small.JOBLIB", lambda path: joblib.dump(LinearRegression(), path, compress=3), "skl2onnx"),
    ("renamed.onnx", lambda path: joblib.dump(LinearRegression(), path), "skl2onnx"),
    ("booster.pkl", lambda path: path.write_bytes(pickle.dumps(booster())), "convert_lightgbm"),
    ("model.txt", lambda path: booster().save_model(path), "convert_lightgbm"),
    ("xgb.json", holding(b'{"learner":{"attributes":{}}}'), "convert_xgboost"),
    ("model.ort", save_ort, "the .onnx file that it was converted from"),
    ("pytorch_model.bin", zipped("archive/data.pkl"), "torch.onnx.export"),
    ("weights", holding(struct.pack("<Q", len(_TENSORS)) + _TENSORS), "optimum-cli"),
    ("model.keras", zipped("metadata.json"), "tf2onnx"),
    ("model.zip", zipped("model.onnx"), "unpack it"),
    ("model.tar.gz", holding(gzip.compress(SCALAR)), "unpack it"),
    ("page.onnx", holding(b"\n<!DOCTYPE html>"), "a web page"),
    ("short.onnx", holding(SCALAR[:30]), "cut short"),
    ("other.json", holding(b'{"a": 1}'), "not an ONNX model, or"),
]


@pytest.mark.parametrize(("name", "save", "words"), FILES, ids=[each[0] for each in FILES])
def test_a_file_is_named_for_what_it_is(tmp_path, name, save, words):
    save(tmp_path / name)
    assert words in examine(tmp_path / name).problem
    with pytest.raises(InvalidInput, match=re.escape(words)):
        check_upload(tmp_path / name)


def test_an_onnx_model_loads_under_any_name(tmp_path):
    holding(SCALAR)(tmp_path / "model.pt")
    assert examine(tmp_path / "model.pt").problem == ""


def test_only_models_that_were_not_converted_are_remarked_on(tmp_path):
    for name in ("a.joblib", "a.onnx", "b.ckpt", "notes.txt", "data.zip", "3/model.plan"):
        write(tmp_path / name, "x")
    os.mkfifo(tmp_path / "pipe.pt")
    for name in ("c/model.joblib", "c/scaler.pkl", "d/model.pt", "d/net.onnx"):
        write(tmp_path / name, "x")
    write(tmp_path / "xgboost-model", "binf")
    remarked = {each.split()[0] for each in unconverted_in(tmp_path)}
    assert remarked == {"b.ckpt", "3/model.plan", "c/model.joblib", "xgboost-model"}


def test_the_commands_say_so_for_a_file_and_for_its_folder(tmp_path):
    write(tmp_path / "m/xgb.json", '{"learner": {}}')
    result = run_cli("check", "m/xgb.json", "named=m", "m", cwd=tmp_path)
    assert result.stdout.count("an XGBoost model; convert it with") == 2
    assert "not served from m: xgb.json is an XGBoost model" in result.stderr


def test_an_encoder_and_a_decoder_get_a_command_that_serves_both(tmp_path):
    for name in ("encoder_model", "decoder_model", "decoder_with_past_model"):
        zoo.save(zoo.MODELS["scalar"], tmp_path / f"my t5/onnx/{name}.onnx")
    result = run_cli("serve", tmp_path / "my t5", "--http-port=0", "--grpc-port=0")
    assert result.returncode == 1 and "cannot load model 'my t5'" in result.stderr
    sources = shlex.split(re.search(r"`onnxserve serve (.*?)`", result.stderr)[1])
    assert sources[1].endswith("/decoder_model.onnx")
    assert run_cli("check", *sources).stdout.endswith("2 ready, 0 failed\n")


@pytest.mark.parametrize(
    "beside", ["other.onnx", "other/1/x.onnx", "onnx/config.yaml", "onnx.yaml"]
)
def test_a_repository_may_still_hold_a_model_named_onnx(tmp_path, beside):
    for name in ("onnx/a.onnx", "onnx/b.onnx", "tokenizer/vocab.txt"):
        write(tmp_path / name, "")
    assert layout.is_model_folder(tmp_path)
    write(tmp_path / beside, "")
    assert not layout.is_model_folder(tmp_path)


@pytest.mark.parametrize(
    ("domain", "words"),
    [
        ("com.example", "'Mine' of the domain 'com.example'.*session.custom_op_libraries"),
        ("ai.onnx.contrib", "onnxruntime-extensions.*session.custom_op_libraries"),
        ("com.microsoft", "upgrade onnxruntime"),
        ("", "'Mine', which is not in opset 21"),
    ],
)
def test_an_operator_that_the_runtime_lacks(tmp_path, domain, words):
    model = zoo.from_text("g (float x) => (float y) { y = Mine(x) }")
    model.graph.node[0].domain = domain
    model.opset_import.extend([helper.make_opsetid(domain, 1)] if domain else [])
    path = zoo.save(model, tmp_path / "m.onnx")
    with pytest.raises(LoadFailed, match=words):
        PoolOpener(1).open(path, read_outline(path), ModelConfig(), None)


@pytest.mark.parametrize(
    ("rest", "revision", "file"),
    [
        ("", None, "onnx/model.onnx"),
        ("/a/b.onnx", None, "a/b.onnx"),
        ("@v1", "v1", "onnx/model.onnx"),
        ("@v1/", "v1", "onnx/model.onnx"),
        ("@v1/a/b.ONNX", "v1", "a/b.ONNX"),
        ("/a/b.onnx@v1", "v1", "a/b.onnx"),
        ("@refs/pr/3", "refs/pr/3", "onnx/model.onnx"),
        ("@refs/pr/3/b.onnx", "refs/pr/3", "b.onnx"),
        ("/b.onnx@refs/pr/3", "refs/pr/3", "b.onnx"),
        ("@my/branch", "my/branch", "onnx/model.onnx"),
        ("@my%2Fbranch/b.onnx", "my/branch", "b.onnx"),
    ],
)
def test_the_forms_of_a_hub_address(rest, revision, file):
    for start in ("hf://org/m", "hf://models/org/m"):
        assert hub.parse_address(start + rest) == ("org/m", revision, file)


class Refused(Exception):
    def __init__(self, status):
        self.response = type("Response", (), {"status_code": status})


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        (["model.safetensors"], "hf://org/m@v1 has no .onnx file: export it with `optimum-cli"),
        (["model_fp16.onnx", "model.onnx"], "Name one, as in hf://org/m@v1/model.onnx"),
        (["encoder.onnx", "decoder.onnx"], "serve encoder=hf://org/m@v1/encoder.onnx decoder="),
        (Refused(401), "set HF_TOKEN"),
        (Refused(500), "check your connection"),
        (["onnx/model.onnx"], "check your connection"),
    ],
)
def test_a_hub_repository_without_the_file(monkeypatch, listed, words):
    def download(*_, **__):
        raise OSError("check your connection")

    def list_files(*_, **__):
        if isinstance(listed, Exception):
            raise listed
        return listed

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    with pytest.raises(StartupFailed, match=re.escape(words)):
        hub.download("hf://org/m@v1")


def test_a_url_is_no_source(refusal):
    line = refusal("serve", "ftp://key:secret@bucket/model.onnx")
    assert "ftp:// sources are not read" in line and "secret" not in line
