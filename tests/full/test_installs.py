"""Installed outside the checkout, alone and beside the packages that users have with it."""

import sys
from pathlib import Path

import numpy as np
import pytest

from support import zoo
from support.clients import CLIENTS
from support.folders import WITH_ADMIN
from support.programs import environment, install, run
from support.server import ROOT
from support.text_models import TABLE, ids_of, put_text_model, unit

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


def assert_serves_the_demo(start_server, bin_folder):
    server = start_server("--demo", command=[bin_folder / "onnxserve"], cwd=bin_folder)
    inputs = {"measurements": np.array([[7.2, 3, 6, 2.1]], np.float32)}
    for make_client in CLIENTS.values():
        assert make_client(server).infer("iris", inputs)["species"].tolist() == ["virginica"]
    assert server.errors() == ""


def test_with_pip_from_a_git_url(start_server, tmp_path):
    pip = (sys.executable, "-m", "pip", "--python", environment(tmp_path))
    run(*pip, "install", "--quiet", "--no-compile", f"git+{ROOT.as_uri()}")
    run(*pip, "check")
    assert_serves_the_demo(start_server, tmp_path / "bin")


@pytest.mark.parametrize(
    ("peer", "module"), [("tritonclient", "tritonclient.grpc"), ("kserve", "kserve")]
)
def test_from_the_wheel_beside_a_peer(request, start_server, peer, module):
    bin_folder = request.getfixturevalue(f"beside_{peer}")
    assert_serves_the_demo(start_server, bin_folder)
    install(bin_folder.parent, ROOT / "clients/python")
    modules = ["onnxserve_client", "onnxserve.worker", "onnx", module]
    for order in (modules, reversed(modules)):
        run(bin_folder / "python", "-c", f"import {', '.join(order)}", cwd=bin_folder)


def test_text_works_beside_transformers_5(start_server, wheel, tmp_path):
    bin_folder = install(tmp_path / "venv", f"{wheel}[hf,text]", "transformers>=5")
    run(bin_folder / "python", "-c", "import transformers, onnxserve.worker", cwd=bin_folder)
    model = put_text_model(tmp_path / "m", files={"tokenizer_config.json": {"model_max_length": 4}})
    server = start_server(model, command=[bin_folder / "onnxserve"], cwd=bin_folder)
    reply = server.http.post("/v1/embeddings", json={"input": "a b c", "truncate": True}).json()
    expected = unit(TABLE[ids_of("a b")].mean(axis=0))
    np.testing.assert_allclose(reply["data"][0]["embedding"], expected, atol=1e-6)


@pytest.mark.parametrize("peer", ["tritonclient", "kserve"])
def test_the_peers_own_client(request, start_server, tmp_path, peer):
    echoes = [zoo.write(tmp_path, f"echo_{name}") for name in ("string", "float16", "bool")]
    server = start_server("--demo", WITH_ADMIN, *echoes)
    python = request.getfixturevalue(f"beside_{peer}") / "python"
    script = Path(__file__).parent / f"peers/use_{peer}.py"
    assert run(python, script, server.http_address, server.grpc_address) == "done\n"
