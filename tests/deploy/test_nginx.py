"""The shipped nginx config in front of a real server, on both ports."""

import contextlib
import json
import os
import re
import shlex
import types

import grpc
import httpx
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from support import v2, zoo
from support.clients import CLIENTS
from support.folders import ADMIN, NO_POLL, WITH_ADMIN, put_model, write
from support.programs import program
from support.refusals import refused
from support.server import ROOT, free_ports, wait_until
from support.stubs import InferenceStub
from support.traffic import WIDTH, fill_of

pytestmark = pytest.mark.full

# nginx calls from here, so that its address is not its callers'.
PROXY_ADDRESS = "127.0.0.9"
MAIN = """
daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
    access_log off; proxy_bind {address}; grpc_bind {address};
    {temporary}
    {shipped}
}}"""


@pytest.fixture
def proxy(start_server, start_program, tmp_path):
    """To the clients it is a server. The real one has the flags that the file asks for."""
    shipped = (ROOT / "deploy/nginx/onnxserve.conf").read_text()
    flags = re.search(r"with (--root-path.*)\.\n", shipped)[1].replace("127.0.0.1", PROXY_ADDRESS)
    put_model(tmp_path / "models/m.onnx", 7)
    server = start_server(
        tmp_path / "models",
        *("--demo", NO_POLL, WITH_ADMIN, "--access-log", "--max-request-bytes=8MiB"),
        *shlex.split(flags.replace(" and ", " ")),
    )
    rest, rpc = (f"127.0.0.1:{port}" for port in free_ports(2))
    places = {"8002": rest, "50052": rpc}
    places |= {"127.0.0.1:8001": server.http_address, "127.0.0.1:50051": server.grpc_address}
    shipped = re.sub(
        r"(?m)^( *(?:listen|server) )([^ ;{]+)", lambda it: it[1] + places[it[2]], shipped
    )
    kinds = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
    temporary = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    config = MAIN.format(address=PROXY_ADDRESS, temporary=temporary, shipped=shipped)
    is_running = start_program(
        *("nginx", "-p", tmp_path, "-e", "stderr", "-c", write(tmp_path / "nginx.conf", config)),
        env={"PATH": os.defpath},
    )
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    with (
        httpx.Client(base_url=f"http://{rest}/ml", timeout=60, trust_env=False) as http,
        grpc.insecure_channel(rpc, options) as channel,
    ):

        def is_ready():
            with contextlib.suppress(httpx.ConnectError):
                return is_running() and http.get("/v2/health/ready").is_success

        wait_until(is_ready)
        yield types.SimpleNamespace(http=http, channel=channel, server=server, url=f"http://{rest}")


def access_line(proxy, given_id):
    def find():
        events = map(json.loads, proxy.server.errors().split("\n")[:-1])
        return [each for each in events if each.get("x_request_id") == given_id]

    return wait_until(find)[0]


def test_requests_pass_whole_and_are_logged_as_their_callers(proxy):
    large = np.full((16384, WIDTH), 1 / WIDTH, np.float32)
    for name, client in CLIENTS.items():
        assert fill_of(proxy, client=name) == 7
        with refused(404, "absent"):
            fill_of(proxy, "absent", name)
        if name in ("v2-rest-binary", "v2-grpc-raw", "v2-grpc-stream"):
            assert (client(proxy).infer("m", {"x": large})["y"] == 7).all()
    too_large = proxy.http.post("/v2/models/m/infer", content=bytes(9 * 2**20))
    assert (too_large.status_code, "--max-request-bytes" in too_large.text) == (413, True)
    model = zoo.matmul(600).SerializeToString()
    assert proxy.http.put("/v1/models/a b/versions/1", content=model, headers=ADMIN).is_success

    stub, request = InferenceStub(proxy.channel), v2.grpc_request("m", {"x": large[:1]})
    assert len(list(stub.ModelStreamInfer(iter([request] * 300), timeout=60))) == 300
    strict = [("triton_grpc_error", "true")]
    with pytest.raises(grpc.RpcError, match="absent"):
        list(stub.ModelStreamInfer(iter([v2.grpc_request("absent", {})]), metadata=strict))

    for given in ({}, {"x-request-id": "mine"}):
        sent = given | {"x-forwarded-for": "192.0.2.1"}  # Forged, and so not believed.
        given_id = proxy.http.get("/v2/models/m", headers=sent).headers["x-request-id"]
        line = access_line(proxy, given_id)
        assert (line["peer"], line["path"]) == ("127.0.0.1", "GET /ml/v2/models/m")
        assert given_id == "mine" if given else len(given_id) == 32
    _, call = stub.ModelInfer.with_call(request, metadata=[("x-forwarded-for", "192.0.2.1")])
    line = access_line(proxy, dict(call.initial_metadata())["x-request-id"])
    assert (line["peer"], line["model"]) == ("127.0.0.1", "m")

    document = proxy.http.get("/openapi.json").json()
    assert "/v2/health/live" in document["paths"]
    assert proxy.http.get(f"{proxy.url}{document['servers'][0]['url']}/v2/health/live").is_success
    # The name is passed on, so a server without a key still sees DNS rebinding.
    assert proxy.http.get("/v2/models/m", headers={"host": "other.test"}).status_code == 403


def test_the_console_works_under_the_prefix(proxy):
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=program("chromium"),
            args=["--disable-background-networking", "--disable-gpu", "--no-proxy-server"],
        ).new_page()
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(f"{proxy.url}/ml/ui/#/iris")
        page.get_by_role("button", name="Send", exact=True).click()
        expect(page.get_by_label("Outcome")).to_contain_text("HTTP 200")
        expect(page.get_by_label("Code", exact=True)).to_contain_text(f"{proxy.url}/ml/v1/models")
    assert all(url.startswith(f"{proxy.url}/ml/") for url in asked)
