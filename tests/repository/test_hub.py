"""`hf://` against a hub on loopback, with an export and the model that it was made from."""

import hashlib
import http.server
import json
import os
import shutil
import threading

import numpy as np
import onnx
import pytest

from onnxserve.repository.hub_origin import named_origin
from support import zoo
from support.folders import write
from support.server import run_cli
from support.text_models import (
    BARE_EXPORT,
    TABLE,
    ids_of,
    modules,
    put_dense_layers,
    put_text_model,
    unit,
)

pytestmark = pytest.mark.slow

ARCHITECTURE = {"model_type": "bert", "hidden_size": 6}
POOLING = "1_Pooling/config.json"
DROPPED = 0


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.partition("?")[0]
        status = next((code for end, code in self.server.faults.items() if end in path), None)
        if status == DROPPED:
            return b""
        parts = path.removeprefix("/api/models").strip("/").split("/")
        folder, content = self.server.folder.joinpath(*parts[:2]), b""
        if parts[2:3] == ["tree"]:
            files = [str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()]
            listing = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
            content = json.dumps(listing).encode()
        elif (file := folder.joinpath(*parts[4:])).is_file():
            content = file.read_bytes()
        self.send_response(status or (200 if content else 404))
        self.send_header("x-repo-commit", "a" * 40)
        self.send_header("etag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("content-length", len(content))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path):
    config = ARCHITECTURE | {"_name_or_path": "maker/m"}
    export = put_text_model(tmp_path / "org/m", files=BARE_EXPORT | {"config.json": config})
    model = export / "onnx/model.onnx"
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="w", size_threshold=0)
    for name, content in {
        "config.json": ARCHITECTURE,
        "modules.json": modules("Pooling"),
        POOLING: {"pooling_mode": "cls"},
        "sentence_bert_config.json": {"max_seq_length": 5},
    }.items():
        write(tmp_path / "maker/m" / name, json.dumps(content))
    # The library would try a dropped connection again for over twenty seconds.
    write(
        tmp_path / "site/sitecustomize.py",
        "import time, types, huggingface_hub.utils._http as http\n"
        "http.time = types.SimpleNamespace(**vars(time) | {'sleep': lambda seconds: None})",
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.faults = tmp_path, {}
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def check(hub):
    paths = os.pathsep.join([str(hub.folder / "site"), os.environ.get("PYTHONPATH", "")])
    return run_cli("inspect", "hf://org/m", env=hub.env | {"PYTHONPATH": paths})


def test_an_export_follows_its_origin_even_once_the_hub_is_down(hub, start_server, tmp_path):
    hub.faults = {POOLING: DROPPED}
    result = check(hub)
    assert result.returncode == 1
    assert f"cannot download {POOLING} of hf://maker/m" in result.stderr

    hub.faults = {}
    assert "max_length 5 (sentence_bert_config.json)" in check(hub).stdout
    snapshot = tmp_path / "hf/hub/models--org--m/snapshots" / ("a" * 40)
    assert snapshot.is_dir() and not (snapshot / "modules.json").exists()

    hub.faults = {"/": DROPPED}
    shutil.rmtree(tmp_path / "hf/hub/models--maker--m")
    moved = (tmp_path / "hf").rename(tmp_path / "moved")
    server = start_server("hf://org/m", env=hub.env | {"HF_HOME": str(moved)})
    reply = server.http.post("/v1/embeddings", json={"input": "a b"}).json()
    np.testing.assert_allclose(reply["data"][0]["embedding"], TABLE[2], atol=1e-6)


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ({"tokenizer_config.json": 403}, "cannot download tokenizer_config.json of hf://org/m"),
        ({"maker/m/tree": 400}, "cannot list the files of hf://maker/m"),
    ],
)
def test_trouble_is_not_taken_for_absence(hub, faults, words):
    hub.faults = faults
    result = check(hub)
    assert result.returncode == 1 and words in result.stderr


def test_no_code_from_the_hub_is_run(hub, tmp_path):
    write(tmp_path / "org/code/model.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    write(tmp_path / "org/code/config.pbtxt", 'backend: "python"')
    result = run_cli("check", "hf://org/code/model.py", "--allow-python", env=hub.env)
    assert "FAILED  code" in result.stdout and not (tmp_path / "ran").exists()


def test_an_origin_that_is_closed_leaves_text_off_until_it_opens(hub):
    hub.faults = {"maker/m": 401}
    assert "text: {pooling: mean" in check(hub).stdout
    hub.faults = {}
    assert 'pooling "first"' in check(hub).stdout


def test_an_export_takes_the_dense_layers_of_its_origin(hub, start_server):
    put_dense_layers(hub.folder / "maker/m", (TABLE, None, "Tanh"))
    server = start_server("hf://org/m", env=hub.env)
    (vector,) = server.http.post("/embed", json={"inputs": "a"}).json()
    np.testing.assert_allclose(vector, unit(np.tanh(TABLE @ TABLE[ids_of("a")[0]])), atol=1e-6)


def test_an_origin_of_another_architecture_is_not_followed(hub):
    write(hub.folder / "maker/m/config.json", json.dumps(ARCHITECTURE | {"hidden_size": 8}))
    assert "text: {pooling: mean" in check(hub).stdout


def test_a_model_that_takes_no_text_needs_only_itself(hub):
    zoo.write(hub.folder, "scalar").replace(hub.folder / "org/m/onnx/model.onnx")
    hub.faults = {"/api/": 400, ".json": 400}
    assert check(hub).returncode == 0


@pytest.mark.parametrize(
    ("export", "named", "is_followed"),
    [
        ("org/Mini-L6", "maker/mini-l6", True),
        ("org/mini-ONNX-int8", "maker/mini", True),
        ("org/maker_mini", "maker/mini", True),
        ("org/mini-legal", "maker/mini", False),
        ("org/mini", "org/mini", False),
        ("org/mini", "mini", False),
        ("org/mini", "./mini", False),
        ("org/mini", "../mini", False),
        ("org/mini", "/models/mini", False),
        ("org/mini", "a--b/mini", False),
        ("org/mini", ["maker/mini"], False),
    ],
)
def test_which_names_are_taken_for_an_origin(tmp_path, export, named, is_followed):
    write(tmp_path / "config.json", json.dumps({"_name_or_path": named}))
    assert named_origin(export, tmp_path / "config.json") == (named if is_followed else None)
