"""The OpenAPI document, and whether the server keeps to it."""

import sys
from pathlib import Path

import pytest

from support.programs import run

NEEDING_MORE = (["Management"], ["Text"], ["Tasks"], ["Text Embeddings Inference"])


def operations(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    return [(method, path, each) for path in paths for method, each in paths[path].items()]


def test_every_route_is_described_and_its_examples_work(server):
    sent = 0
    for method, path, operation in operations(server):
        assert operation["summary"].lower() != method, path
        reply = operation["responses"]["200"].get("content", {}).get("application/json")
        assert reply is None or reply.get("examples") or reply.get("example"), path
        if "{label}" in path:
            continue  # tests/releases has a model with labels.
        if path in ("/score", "/invocations") or operation.get("tags") in NEEDING_MORE:
            continue  # They need a default model, an admin token or a model with a task.
        content = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        for name, example in content.get("examples", {None: {"value": None}}).items():
            url = path.format(name="main.js" if path == "/ui/{name}" else "iris", version="1")
            answer = server.http.request(method, url, json=example["value"], follow_redirects=True)
            assert answer.status_code == 200, (path, answer.text)
            if name in (reply or {}).get("examples", {}):
                assert answer.json() == reply["examples"][name]["value"]
            sent += 1
    assert sent > 30


def test_the_examples_in_csv_work(server):
    operation = server.http.get("/openapi.json").json()["paths"]["/invocations"]["post"]
    assert "text/csv" in operation["responses"]["200"]["content"]
    examples = operation["requestBody"]["content"]["text/csv"]["examples"]
    for name in ("with_header", "without_header"):
        headers = {"content-type": "text/csv", "accept": "text/csv"}
        body = examples[name]["value"]
        reply = server.http.post("/v1/models/iris:predict", content=body, headers=headers)
        assert reply.text.startswith("setosa,") and reply.text.count("\n") == 1


@pytest.mark.full
def test_schemathesis_finds_no_fault_and_no_undocumented_reply(start_server, tmp_path):
    server = start_server("--demo")
    conformance = (
        f"{what}_conformance" for what in ("status_code", "content_type", "response_schema")
    )
    checks = ",".join(["not_a_server_error", *conformance])
    report = run(
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
        *(
            f"--checks={checks}",
            "--max-examples=10",
            "--seed=1",
            "--phases=examples,coverage,fuzzing",
        ),
        cwd=tmp_path,
    )
    assert "passed" in report
    assert server.errors() == ""
