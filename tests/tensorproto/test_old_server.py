"""ONNX Runtime Server's own integration and route cases, on its own test data."""

import base64
import http.client
import json
import uuid

import numpy as np
import pytest

from support.server import ROOT, Server
from support.stubs import PredictionStub, pb

DATA = ROOT.parent / "shared/data/ort-server"
pytestmark = pytest.mark.skipif(
    not DATA.is_dir(), reason="ONNX Runtime Server's test data is not beside the checkout"
)

URL = "/v1/models/default/versions/1:predict"
OUTPUT = "Plus214_Output_0"
JSON = "application/json"
BINARY_TYPES = [
    "application/octet-stream",
    "application/vnd.google.protobuf",
    "application/x-protobuf",
]
CLIENT_ID = {"x-ms-client-request-id": "This~is~my~id"}


def data(name):
    return (DATA / f"mnist_test_data_set_0_{name}").read_bytes()


@pytest.fixture(scope="module")
def mnist():
    arguments = ["--model_path", DATA / "mnist.onnx", "--log_level", "verbose"]
    with Server(*arguments, ports=["--http_port", "0", "--grpc_port=0"]) as server:
        yield server


def call(server, target, body=b"", headers=None, method="POST"):
    """With http.client, which adds no header and sends the target as it is."""
    connection = http.client.HTTPConnection(*server.http_endpoint, timeout=30)
    try:
        connection.request(method, target, body, headers or {})
        reply = connection.getresponse()
        reply.body = reply.read()
    finally:
        connection.close()
    if target != "/" or method != "GET":
        assert uuid.UUID(reply.headers["x-ms-request-id"]).version == 4
    assert reply.headers["x-ms-client-request-id"] == (headers or {}).get("x-ms-client-request-id")
    return reply


def assert_expected_scores(raw):
    expected = pb.PredictResponse.FromString(data("output.pb")).outputs[OUTPUT].raw_data
    np.testing.assert_allclose(
        np.frombuffer(raw, "<f4"), np.frombuffer(expected, "<f4"), 1e-4, 1e-4
    )


def assert_expected_message(reply):
    tensor = reply.outputs[OUTPUT]
    assert (tensor.data_type, list(tensor.dims)) == (1, [1, 10])
    assert_expected_scores(tensor.raw_data)


@pytest.mark.parametrize(
    "target",
    [
        URL,
        "/score",
        "/score?a=1",
        "/v1/models/default:predict",
        "/v1/models/default:classify",
        "/v1/models/default/versions/1:regress",
        "/v1/models/abc/versions/23:predict",
        "/v1/models/abc:predict",
        "/v1/models/models/versions/45:predict",
        "/v1/models/??$$%%@@$^^/versions/45:predict",
        "/v1/models/versions/versions/45:predict",
        "/v1/models/versions:predict",
    ],
)
def test_json_prediction(mnist, target):
    reply = call(
        mnist, target, data("input.json"), {"Content-Type": JSON, "Accept": JSON} | CLIENT_ID
    )
    assert (reply.status, reply.headers["content-type"]) == (200, JSON)
    tensor = json.loads(reply.body)["outputs"][OUTPUT]
    assert list(tensor) == ["dims", "dataType", "rawData", "dataLocation"]
    assert (tensor["dims"], tensor["dataType"]) == (["1", "10"], 1)
    assert_expected_scores(base64.b64decode(tensor["rawData"]))


@pytest.mark.parametrize(
    "target",
    [
        "/",
        "/v1/models/default/versions/-1:predict",
        "/v1/models",
        "/v1/models:predict",
        "/v1/models:bar",
        "/v1/models/abc/versions",
        "/v1/models/abc/versions:predict",
        "/v1/models/a:bc/versions:predict",
        "/v1/models/abc/versions/2.0:predict",
        "/models/abc/versions/2:predict",
        "/v1/models/versions/2:predict",
        "/v1/models/foo/versions/:predict",
        "/v1/models/abc/versions/23:foo",
        "/score/",
    ],
)
def test_an_unknown_post_is_404(mnist, target):
    reply = call(mnist, target, b"foo=bar", {"Content-Type": JSON, "Accept": JSON})
    assert (reply.status, reply.headers["content-type"]) == (404, JSON)
    message = f"Not Found. For HTTP method: POST and request path: {target}"
    assert reply.body.decode() == f'{{"error_code": 404, "error_message": "{message}"}}\n'


@pytest.mark.parametrize(
    ("method", "target"),
    [("GET", URL), ("GET", "/v1/models/default:predict"), ("GET", "/score")]
    + [(method, "/v1/models") for method in ("PUT", "DELETE", "OPTIONS")],
)
def test_another_method_is_405(mnist, method, target):
    reply = call(mnist, target, method=method)
    assert reply.status == 405
    message = f"Method Not Allowed. For HTTP method: {method} and request path: {target}"
    assert json.loads(reply.body) == {"error_code": 405, "error_message": message}


@pytest.mark.parametrize("headers", [{"Content-Type": "application/abc"} | CLIENT_ID, {}])
@pytest.mark.parametrize("body", ["input.json", "input.pb"])
def test_a_missing_or_unknown_content_type(mnist, headers, body):
    reply = call(mnist, URL, data(body), headers | {"Accept": JSON})
    assert (reply.status, reply.headers["content-type"]) == (400, JSON)
    assert reply.body == (
        b'{"error_code": 400, "error_message": '
        b"\"Missing or unknown 'Content-Type' header field in the request\"}\n"
    )


@pytest.mark.parametrize("content_type", BINARY_TYPES)
@pytest.mark.parametrize("accept", [*BINARY_TYPES, "*/*", None])
def test_binary_prediction(mnist, content_type, accept):
    headers = {"Content-Type": content_type} | ({"Accept": accept} if accept else {})
    reply = call(mnist, URL, data("input.pb"), headers)
    expected_type = accept if accept in BINARY_TYPES else "application/octet-stream"
    assert (reply.status, reply.headers["content-type"]) == (200, expected_type)
    assert_expected_message(pb.PredictResponse.FromString(reply.body))


@pytest.mark.parametrize(
    ("content_type", "accept", "expected"),
    [
        (JSON, None, JSON),
        (JSON, "*/*", JSON),
        ("Application/JSON; charset=UTF-8", "application/*", JSON),
        ("application/x-www-form-urlencoded", "text/html, */*;q=0.8", JSON),
        ("text/plain;charset=UTF-8", "application/json, text/plain, */*", JSON),
        (JSON, "application/json;q=0.5, Application/X-Protobuf", "application/x-protobuf"),
        (JSON, "application/json;q=0, */*", "application/octet-stream"),
        ("application/x-protobuf", "application/json, */*", JSON),
    ],
)
def test_media_types_are_understood(mnist, content_type, accept, expected):
    body = data("input.pb" if "protobuf" in content_type else "input.json")
    headers = {"Content-Type": content_type} | ({"Accept": accept} if accept else {})
    reply = call(mnist, URL, body, headers)
    assert (reply.status, reply.headers["content-type"]) == (200, expected)
    assert reply.body.startswith(b"{") == (expected == JSON)


def test_an_accept_that_cannot_be_met(mnist):
    reply = call(mnist, URL, data("input.json"), {"Content-Type": JSON, "Accept": "text/plain"})
    assert reply.status == 400
    assert "Unknown 'Accept' header field" in json.loads(reply.body)["error_message"]


def test_a_bad_binary_body(mnist):
    reply = call(mnist, URL, b"\xff\xff", {"Content-Type": BINARY_TYPES[0]})
    assert reply.status == 400
    assert json.loads(reply.body)["error_message"].startswith("Invalid payload.")


def test_health(mnist):
    reply = call(mnist, "/", method="GET")
    assert (reply.status, reply.body) == (200, b"Healthy")
    assert not {"content-type", "x-ms-request-id"} & set(reply.headers)


@pytest.mark.grpc
def test_grpc_prediction(mnist):
    request = pb.PredictRequest.FromString(data("input.pb"))
    assert_expected_message(PredictionStub(mnist.channel).Predict(request))


def test_the_reply_is_the_old_servers_character_for_character(start_server):
    server = start_server("--model_path", DATA / "mul_1.onnx")
    request = (
        b'{"inputs":{"X":{"dims":[3,2],"dataType":1,"floatData":[1,2,3,4,5,6]}},'
        b'"outputFilter":["Y"],"foo":"bar"}'
    )
    assert call(server, "/score", request, {"Content-Type": JSON}).body == (
        b'{"outputs":{"Y":{"dims":["3","2"],"dataType":1,"floatData":[1,4,9,16,25,36]}}}'
    )
