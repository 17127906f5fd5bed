"""What the server does for a proxy in front of it. tests/deploy has a real one."""

import json

import numpy as np
import pytest

from onnxserve.config.flags import read_flags
from onnxserve.config.settings import Settings
from onnxserve.telemetry.forwarding import Proxies
from support import tensorproto
from support.folders import NO_POLL
from support.server import Server, wait_until
from support.stubs import PredictionStub

ROWS = {"instances": [[1, 2, 3, 4]]}


@pytest.fixture(scope="module")
def proxied():
    flags = ("--root-path=/v1/", "--forwarded-allow-ips=10.0.0.0/8, 127.0.0.1", "--access-log")
    with Server("--demo", NO_POLL, *flags) as server:
        yield server


def access_line(server, given_id):
    def find():
        events = map(json.loads, server.errors().split("\n")[:-1])
        return [each for each in events if each.get("x_request_id") == given_id]

    (line,) = wait_until(find)
    return line


@pytest.mark.parametrize(
    ("trusted", "peer", "header", "caller"),
    [
        ("10.0.0.1", "10.0.0.2", "1.1.1.1", "10.0.0.2"),
        ("10.0.0.1", "10.0.0.1", "1.1.1.1", "1.1.1.1"),
        ("10.0.0.1", "10.0.0.1", "", "10.0.0.1"),
        ("10.0.0.1", "::ffff:10.0.0.1", "1.1.1.1:4711", "1.1.1.1"),
        ("10.0.0.0/8", "10.0.0.1", "6.6.6.6, 1.1.1.1,10.2.3.4", "1.1.1.1"),
        ("10.0.0.0/8", "10.0.0.1", "10.5.5.5, 10.2.3.4", "10.5.5.5"),
        ("10.0.0.0/8", "10.0.0.1", '1.1.1.1, "}forged, 10.2.3.4', "10.2.3.4"),
        ("10.0.0.0/8", "10.0.0.1", "1.1.1.1" + ", 10.2.3.4" * 5000, "10.2.3.4"),
        ("::1,fd00::/8", "::1", "[2001:DB8::1]:443, fd00::2", "2001:db8::1"),
        ("::1", "::1", "fe80::1%any text", "fe80::1"),
        ("*", "192.0.2.1", "6.6.6.6, 2001:db8::1", "6.6.6.6"),
    ],
    ids=lambda text: text[:30],
)
def test_the_caller_is_the_last_address_that_is_not_trusted(trusted, peer, header, caller):
    (networks,) = read_flags(Settings, {"forwarded_allow_ips": [trusted]})["trusted_proxies"]
    headers = {b"x-forwarded-for": header.encode()}
    assert Proxies(networks).caller(peer, headers) == caller
    assert Proxies(Settings().trusted_proxies).caller(peer, headers) == peer


@pytest.mark.grpc
def test_both_ports_log_the_caller_and_give_its_id_back(proxied):
    def headers(given_id):
        return {"x-forwarded-for": "192.0.2.7, 10.1.1.1", "x-request-id": given_id}

    reply = proxied.http.post("/score", json=ROWS, headers=headers("by rest"))
    line = access_line(proxied, "by rest")
    assert (line["peer"], line["path"]) == ("192.0.2.7", "POST /v1/score")
    assert reply.headers["x-request-id"] == "by rest"
    assert reply.headers["x-ms-request-id"] == line["request_id"]

    request = tensorproto.to_request({"measurements": np.ones((1, 4), np.float32)}, (), raw=True)
    predict = PredictionStub(proxied.channel).Predict
    _, call = predict.with_call(request, metadata=list(headers("by grpc").items()))
    assert access_line(proxied, "by grpc")["peer"] == "192.0.2.7"
    assert dict(call.initial_metadata())["x-request-id"] == "by grpc"


def test_a_request_without_an_id_gets_the_servers(server):
    headers = server.http.post("/v1/models/absent:predict").headers
    assert headers["x-request-id"] == headers["x-ms-request-id"]


@pytest.mark.parametrize("kept", ["", "/v1"])
def test_the_prefix_may_be_taken_off_or_left_on(proxied, kept):
    http = proxied.http
    assert http.post(f"{kept}/v1/models/iris:predict?a=b", json=ROWS).is_success
    assert http.get(f"{kept}/openapi.json").json()["servers"] == [{"url": "/v1"}]
    assert http.get(kept or "/").text == "Healthy"
    assert http.get(f"{kept}/ui/", follow_redirects=True).url.path == f"{kept}/ui"
    assert http.get(f"{kept}/v2/models/iris/infer").status_code == 405
    assert http.get("/v1ui").status_code == http.get("/v1/v1/ui").status_code == 404


def test_without_a_prefix_the_document_names_no_server(server):
    assert "servers" not in server.http.get("/openapi.json").json()


@pytest.mark.parametrize(
    ("flag", "values", "expected"),
    [
        ("root-path", ["ml", "//evil.test", "/a/../b", "/a b", "http://a/ml"], "a path such as"),
        ("forwarded-allow-ips", ["proxy.test", "10.0.0.1/8", "1.1.1.1,", ""], "networks such as"),
    ],
)
def test_bad_flags_are_refused(refusal, flag, values, expected):
    for value in values:
        assert expected in refusal("serve", "--demo", f"--{flag}={value}")
