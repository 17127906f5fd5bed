"""The clients as a user installs them, running the examples in their READMEs."""

import re

import pytest

from support.colour_models import picture, put_task_models
from support.doc_examples import aimed_at, check_example, examples, programs
from support.folders import write
from support.programs import install, program, run
from support.server import ROOT, Server

pytestmark = pytest.mark.full

PYTHON, NODE = ROOT / "clients/python", ROOT / "clients/node"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tasks = put_task_models(tmp_path_factory.mktemp("tasks"))
    with Server("--demo", tasks, "hf://Xenova/all-MiniLM-L6-v2") as running:
        yield running


def test_the_python_readme_without_the_server_installed(server, tmp_path):
    python = install(tmp_path, PYTHON) / "python"
    installed = {path.name for path in tmp_path.glob("lib/*/site-packages/*")}
    assert "onnxserve_client" in installed
    assert not installed & {"onnxruntime", "onnx", "onnxserve"}
    shown = programs(PYTHON / "README.md", "python") + programs(ROOT / "docs/calling.md", "python")
    assert len(shown) == 5
    write(tmp_path / "red.png", picture("red"))
    for code, output in shown:
        assert run(python, "-I", "-c", aimed_at(server, code), cwd=tmp_path) == output


def test_the_node_readme(server, node_project):
    _install, example = examples(NODE / "README.md")
    check_example(server, *example, cwd=node_project)
    shown = programs(NODE / "README.md", "js")
    assert len(shown) == 3
    write(node_project / "red.png", picture("red"))
    for code, output in shown:
        command = (program("node"), "--input-type=module", "-e", aimed_at(server, code))
        assert run(*command, cwd=node_project) == output


def test_protoc_generates_each_language_in_the_table(tmp_path):
    page = (ROOT / "protos/README.md").read_text()
    options = re.findall(r"^\| [^|]+ \| `(--\w+_out)=out` \|", page, re.M)
    assert len(options) == 5
    for option in options:
        out = tmp_path / option
        out.mkdir()
        for proto in ("prediction_service.proto", "open_inference.proto"):
            run(program("protoc"), "-I", "protos", f"{option}={out}", proto, cwd=ROOT)
        assert any(b"PredictRequest" in each.read_bytes() for each in out.rglob("*.*"))
