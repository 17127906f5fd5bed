"""The docs' examples run, their links lead somewhere, and their flags are the real ones."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.doc_examples import PAGES, aimed_at, check_example, examples, examples_of
from support.programs import run
from support.server import ROOT


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        *examples_of("curl"),
        *(pytest.param(*each, marks=pytest.mark.full) for each in examples_of("grpcurl")),
    ],
    ids=lambda text: text[:30],
)
def test_a_request_gets_the_reply_shown(server, command, shown):
    check_example(server, command, shown)


def test_the_generated_python_client(server, tmp_path):
    for folder in ("protos", "clients/protoc"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    _install, *steps = examples(ROOT / "protos/README.md")
    assert len(steps) == 2
    for command, shown in steps:
        check_example(server, command, shown, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_is_current():
    run(sys.executable, ROOT / "scripts/generate_reference.py", "--check")


def test_the_site_builds_with_its_links_and_its_search(tmp_path):
    run(sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path, cwd=ROOT)
    index = json.loads((tmp_path / "search/search_index.json").read_text())
    assert "tuning/#batching" in {each["location"] for each in index["docs"]}


def test_the_guides_name_only_flags_that_exist():
    commands = ("serve", "predict", "bench", "release")
    helps = "".join(run(sys.executable, "-m", "onnxserve", name, "--help") for name in commands)
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    ours = re.findall(r"^onnxserve [^#\n]*|`(?:onnxserve |--)[^`]*`", text, re.M)
    named = {flag.replace("_", "-") for flag in re.findall(r"--[\w-]+", " ".join(ours))}
    assert named - set(re.findall(r"--[\w-]+", helps)) == {"--build-arg"}  # Docker's.


def test_the_example_config_serves_the_demo_model(start_server, tmp_path):
    page = (ROOT / "docs/models.md").read_text()
    (tmp_path / "iris.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    shutil.copy(ROOT / "server/onnxserve/demo/iris.onnx", tmp_path)
    session = (
        start_server(tmp_path / "iris.onnx").http.get("/v1/models/iris/metadata").json()["session"]
    )
    assert (session["intra_op_num_threads"], session["concurrency"]) == (2, 4)


@pytest.mark.parametrize(
    "title",
    [
        "A scikit-learn model",
        pytest.param("A PyTorch model", marks=pytest.mark.reference),
        pytest.param("A Hugging Face model", marks=pytest.mark.reference),
    ],
)
def test_from_an_export_to_an_answer(start_server, tmp_path, request, title):
    page = (ROOT / "docs/index.md").read_text()
    section = page.partition(f"## {title}\n")[2].partition("\n## ")[0]
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", section, re.M | re.S))
    tools = Path(sys.executable).parent
    if request.node.get_closest_marker("reference"):
        packages = re.search(r"`pip install ([^`]*)`", section)[1].split()
        tools = tmp_path / "tools/bin"
        run(sys.executable, "-m", "venv", tools.parent)
        run(tools / "pip", "install", "torch==2.13.0", "onnxruntime", *packages)
    *exports, serve, call = blocks["sh"].splitlines()
    if "python" in blocks:
        run(tools / "python", "-c", blocks["python"], cwd=tmp_path)
    for program, *arguments in map(str.split, exports):
        run(tools / program, *arguments, cwd=tmp_path)
    server = start_server(tmp_path / serve.removeprefix("onnxserve serve "))
    printed = run("sh", "-c", aimed_at(server, call))

    def rounded(text):
        return json.loads(text, parse_float=lambda number: round(float(number), 2))

    assert rounded(printed) == rounded(blocks["json"])
