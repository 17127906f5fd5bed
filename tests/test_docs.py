"""The docs' examples run, their links lead somewhere, and their flags are the real ones."""

import dataclasses
import re
import shutil
import sys

import pytest

from onnxserve.config.flags import flags_of
from onnxserve.config.model_config import SessionConfig
from onnxserve.config.settings import Settings
from support.doc_examples import PAGES, check_example, examples, examples_of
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
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_is_current():
    run(sys.executable, ROOT / "scripts/generate_reference.py", "--check")


def test_the_topics_give_each_flag_its_true_default():
    topics = (page for page in PAGES if page.name != "reference.md")
    text = "".join(page.read_text() for page in topics)
    # A table of two columns has no defaults, and may be of another command's flags.
    rows = re.findall(r"^\| `--([\w-]+)` \|([^|\n]*)\|.*\|$", text, re.M)
    flags = {flag.name: flag for flag in flags_of(Settings)}
    assert rows
    for name, default in rows:
        if flags[name].default:
            assert default.strip(" `") == flags[name].default


def test_the_example_config_serves_the_demo_model(start_server, tmp_path):
    page = (ROOT / "docs/configuration.md").read_text()
    (tmp_path / "iris.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    shutil.copy(ROOT / "server/onnxserve/demo/iris.onnx", tmp_path)
    session = (
        start_server(tmp_path / "iris.onnx").http.get("/v1/models/iris/metadata").json()["session"]
    )
    assert (session["intra_op_num_threads"], session["concurrency"]) == (2, 4)
    assert all(f"`{field.name}`" in page for field in dataclasses.fields(SessionConfig))
