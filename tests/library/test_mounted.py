"""`Engine.asgi_app` in FastAPI, under uvicorn on a real socket."""

import asyncio
import contextlib
import gzip
import json
import re
import socket
import threading

import httpx
import pytest
import uvicorn
from fastapi import FastAPI

import onnxserve
from support import zoo
from support.colour_models import mood_scores, picture, put_task_models
from support.folders import ADMIN, model_bytes, write
from support.server import ROOT, wait_until

KEY = {"authorization": "Bearer key"}
FLOWER = [5.1, 3.5, 1.4, 0.2]
PREDICT = "/ml/v1/models/iris:predict"


@contextlib.contextmanager
def hosted(app, **options):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        # By default it closes an idle connection just when httpx would last use it.
        config = uvicorn.Config(app, log_config=None, timeout_keep_alive=600, **options)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            url = f"http://127.0.0.1:{listening.getsockname()[1]}"
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def mounted(*sources, **settings):
    engine = onnxserve.Engine(
        *sources,
        demo=True,
        api_key="key",
        admin_token="admin-secret",
        poll_interval=0,
        max_request_bytes="1MiB",
        max_buffered_bytes="1MiB",
        max_header_bytes="4KiB",
        cors_origin="https://pages.example",
        **settings,
    )

    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with engine:
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/ml", engine.asgi_app())

    @app.middleware("http")
    async def pass_on(request, call_next):
        return await call_next(request)

    with hosted(app) as client:
        client.headers.update(KEY)
        yield client


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    folder = put_task_models(tmp_path_factory.mktemp("mounted"))
    zoo.write(folder, "loop")
    with mounted(folder) as client:
        yield client


def sent(app, path, length, body=b"", key="key"):
    connection = socket.create_connection((app.base_url.host, app.base_url.port), timeout=30)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\n"
    connection.sendall(f"{head}content-length: {length}\r\n\r\n".encode() + body)
    return connection


def metric(app, pattern):
    found = re.search(rf"^{pattern} (\S+)$", app.get("/ml/metrics").text, re.M)
    return float(found[1]) if found else 0


@pytest.mark.parametrize("rows", [1, 5000, 40_000])
def test_a_body_of_any_size_however_it_is_sent(app, rows):
    body = json.dumps({"instances": [FLOWER] * rows}).encode()
    pieces = (body[at : at + 50_000] for at in range(0, len(body), 50_000))
    for content, headers in [
        (body, {}),
        (pieces, {}),
        (gzip.compress(body), {"content-encoding": "gzip"}),
    ]:
        reply = app.post(PREDICT, content=content, headers=headers | {"x-request-id": "mine"})
        assert [each["species"] for each in reply.json()["predictions"]] == ["setosa"] * rows
        assert (reply.headers["x-model-version"], reply.headers["x-request-id"]) == ("1", "mine")


def test_tasks(app):
    best = app.post("/ml/models/moods", json={"inputs": "a b"}).text
    assert re.search(r'"label":"(\w+)"', best)[1] == next(iter(mood_scores("a b")))
    assert app.post("/ml/models/colours", content=picture("green")).json()[0]["label"] == "green"


def test_keys(app):
    reply = app.post(PREDICT, json={"instances": [FLOWER]}, headers={"authorization": "Bearer no"})
    assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert app.get("/ml/v2/health/ready", headers={"authorization": ""}).status_code == 200
    assert app.post("/ml/v2/repository/models/loop/unload").status_code == 403
    with sent(app, PREDICT, 500_000, key="no") as connection:  # Before any of the body.
        assert connection.recv(12) == b"HTTP/1.1 401"


def wait_until_the_budget_is_free(app):
    body = json.dumps({"instances": [FLOWER]}).encode().ljust(1_000_000)
    wait_until(lambda: app.post(PREDICT, content=body).status_code == 200)


def test_limits(app):
    with sent(app, PREDICT, 2**21) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert app.post(PREDICT, content=(b" " * 2**16 for _ in range(40))).status_code == 413
    assert app.get("/ml/v1/models", headers={"long": "x" * 5000}).status_code == 431
    wait_until_the_budget_is_free(app)


def test_a_body_that_stops_coming():
    with mounted(receive_timeout=1) as app:
        with sent(app, PREDICT, 900_000, b" " * 800_000) as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"
        wait_until_the_budget_is_free(app)


def test_a_caller_who_leaves_has_the_run_stopped(app):
    body = json.dumps({"inputs": {"steps": [2**62]}}).encode()
    cpu = "process_cpu_seconds_total"
    with sent(app, "/ml/v1/models/loop:predict", len(body), body):
        before = metric(app, cpu)
        wait_until(lambda: metric(app, cpu) > before + 0.2, pause_s=0.1)
    wait_until(lambda: metric(app, r'\w+\{(?=.*"loop")(?=.*"cancelled").*\}') == 1)


def test_the_routes_know_where_they_are_mounted(app):
    assert app.get("/ml/openapi.json").json()["servers"] == [{"url": "/ml"}]
    page = app.get("/ml/ui/", follow_redirects=True)
    assert (page.url.path, page.status_code) == ("/ml/ui", 200)
    for address in re.findall(r'(?:src|href)="([^"#]+)"', page.text):
        assert app.get(page.url.join(address)).status_code == 200
    assert app.get("/ml/ui/api/server").json()["grpc_port"] is None
    assert app.head("/ml/v1/models").headers["content-length"] != "0"
    assert app.get("/ml/nothing%20here%3F").status_code == 404
    preflight = app.options(PREDICT, headers={"origin": "https://pages.example"})
    assert preflight.headers["access-control-allow-origin"] == "https://pages.example"


def test_an_upload(app):
    path, content = "/ml/v1/models/new/versions/4", zoo.matmul(400, 1).SerializeToString()
    assert app.put(path, content=content, headers=ADMIN).is_success
    reply = app.post("/ml/v1/models/new:predict", json={"inputs": [[1] * 400]})
    assert reply.json()["outputs"][0][0] == 400


def test_by_itself_it_follows_the_lifespan_and_keeps_other_sites_out(tmp_path):
    engine = onnxserve.Engine(write(tmp_path / "m.onnx", model_bytes(1)))
    with hosted(engine.asgi_app(), root_path="/behind") as client:
        assert client.get("/v1/models").json()["models"] == ["m"]
        assert client.get("/openapi.json").json()["servers"] == [{"url": "/behind"}]
        assert client.get("/v1/models", headers={"host": "evil.example"}).status_code == 403
    with hosted(engine.asgi_app(), lifespan="off") as client:
        reply = client.get("/v1/models")
        assert reply.status_code == 503 and "not running" in reply.text
    with pytest.raises(onnxserve.Unavailable, match="not running"):
        asyncio.run(engine.models())


def test_the_example_in_the_docs():
    page, names = (ROOT / "docs/python.md").read_text(), {}
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[1], names)
    with hosted(names["app"]) as client:
        assert client.post("/species", json=FLOWER).json() == "setosa"
        assert client.get("/ml/ui").status_code == 200


@pytest.mark.full
def test_the_console_in_a_browser(app):
    from playwright.sync_api import expect, sync_playwright

    from support.console import region, send
    from support.programs import program

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(
            executable_path=program("chromium"), args=quiet
        ).new_page()
        page.goto(str(app.base_url.join("/ml/ui#/iris/1")))
        page.get_by_label("API key").fill("key")
        page.get_by_label("API key").press("Enter")
        expect(region(page, "Signature")).to_contain_text("float32[batch, 4]")
        send(page, {"instances": [FLOWER]})
        expect(page.locator("pre", has_text="curl")).to_contain_text("/ml/v1/models/iris")
        expect(page.get_by_role("button", name="grpcurl")).to_have_count(0)
