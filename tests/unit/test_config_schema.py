"""The published JSON Schema and the server agree on what a config is."""

import json
import re

import jsonschema_rs
import pytest

from onnxserve.config.yaml_config import parse_yaml
from onnxserve.repository.config_files import read_model_config
from support.folders import write
from support.server import ROOT

SCHEMA = json.loads((ROOT / "docs/config.schema.json").read_text())
PAGES = [ROOT / "docs" / f"{name}.md" for name in ("models", "pipelines", "tasks", "tuning")]
EXAMPLES = [each for page in PAGES for each in re.findall(r"```yaml\n([^`]*)```", page.read_text())]
RELEASED = [each.read_text() for each in sorted(ROOT.glob("tests/repository/released/**/*.y*ml"))]


def verdicts(folder, text):
    """Whether the schema takes it, and whether the server does."""
    write(folder / "labels.txt", "cat\ndog\n")
    document = json.loads(json.dumps(parse_yaml(text)))  # In an editor, all keys are text.
    problem = read_model_config(write(folder / "config.yaml", text)).problem
    return jsonschema_rs.is_valid(SCHEMA, document), not problem


def test_it_is_a_json_schema():
    jsonschema_rs.meta.validate(SCHEMA)
    assert EXAMPLES and RELEASED


@pytest.mark.parametrize(
    "text",
    [
        *EXAMPLES,
        *(text for text in RELEASED if "epochs" not in text),  # That one is another program's.
        *("# nothing yet", "session:", "batching: off", "batching: false", "warmup: no"),
        *("versions: all", "versions: [1, 3]", "queue: {max_bytes: 1.5 GiB, maxRequests: 2}"),
        *("labels: [cat, 1]", "labels: {0: cat, 1: dog}", "labels: {scores: labels.txt}"),
        *("features: {x: [a, b]}", "aliases: {town: city}", "batching: {pad: {tokens: 0}}"),
        "session: {executionProviders: [{name: cuda, device_id: 0}, CPUExecutionProvider]}",
    ],
    ids=lambda text: text[:30],
)
def test_a_good_config(tmp_path, text):
    assert verdicts(tmp_path, text) == (True, True)


@pytest.mark.parametrize(
    "text",
    [
        *("sesion: {}", "session: {intraOpThreads: 1}", "intra_op_num_threads: 1", "- a"),
        *("max_batch_size: 4", "pool: {device_ids: [0]}", "versions: {specific: [1]}"),
        *("pool: {sessions: 0}", "session: {logSeverityLevel: 5}", "queue: {max_bytes: lots}"),
        *("batching: sometimes", "batching: {max_delay_ms: -1}", "warmup: 1", "versions: newest"),
        *("text: {pooling: average}", "publish: [labels]", "features: []", "aliases: {a: [b]}"),
        *("session: {execution_providers: [cdua]}", "session: {execution_providers: [{a: 0}]}"),
    ],
)
def test_a_bad_config(tmp_path, text):
    assert verdicts(tmp_path, text) == (False, False)
