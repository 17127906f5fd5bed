"""The console's own routes, without a browser."""

import re

import pytest

from support.server import ROOT

STATIC = ROOT / "server/onnxserve/console/static"


def test_every_file_is_served_under_the_policy_and_names_no_other_host(server):
    for path in STATIC.iterdir():
        reply = server.http.get("/ui" if path.name == "index.html" else f"/ui/{path.name}")
        assert reply.content == path.read_bytes()
        policy = reply.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy
        assert set(re.findall(r"https?://[\w./]+", reply.text)) <= {"http://www.w3.org/2000/svg"}


@pytest.mark.parametrize("name", ["routes.py", "%2e%2e", "index.html"])
def test_nothing_else_is_served(server, name):
    assert server.http.get(f"/ui/{name}").status_code == 404


def test_the_page_is_told_the_grpc_port(server):
    facts = server.http.get("/ui/api/server").json()
    assert server.grpc_address.endswith(f":{facts['grpc_port']}")
    assert not facts["needs_key"]


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        ("iris", {"sepal_length": 5.1, "sepal_width": 3.5, "petal_length": 1, "petal_width": 0.2}),
        ("echo_float16", {"x": [0.1, "NaN"]}),
        ("echo_uint64", {"x": [2**64 - 1]}),
        ("sequence", {"items": [[1], [2, 3]], "last": [4]}),
        ("vectorizer", {"features": {"b": 2}}),
        ("optional", {"x": None}),
    ],
)
def test_a_converted_request_is_one_that_the_model_takes(server, model, inputs):
    converted = server.http.post(f"/ui/api/models/{model}/grpc-request", json={"inputs": inputs})
    assert converted.json()["modelName"] == model
    assert server.http.post("/score", json=converted.json()).status_code == 200


def test_a_body_that_does_not_fit_is_not_converted(server):
    reply = server.http.post("/ui/api/models/iris/grpc-request", json={"instances": [[1, 2]]})
    assert reply.status_code == 400
    assert "expected [batch, 4]" in reply.json()["error"]
