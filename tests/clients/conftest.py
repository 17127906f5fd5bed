"""Servers that the tests of both clients share."""

import asyncio
import contextlib
import fcntl
import shutil

import onnxserve_client as api
import pytest

from support import zoo
from support.certificates import write_certificates
from support.colour_models import put_task_models
from support.folders import NO_POLL, write
from support.programs import program, run
from support.server import ROOT, Server, wait_until
from support.text_models import put_text_model


class Awaited:
    """An AsyncClient behind Client's methods."""

    def __init__(self, *arguments, **options):
        self._client, self._runner = api.AsyncClient(*arguments, **options), asyncio.Runner()

    def __getattr__(self, name):
        return lambda *a, **k: self._runner.run(getattr(self._client, name)(*a, **k))

    def close(self):
        self._runner.run(self._client.close())
        self._runner.close()


@pytest.fixture(params=["http", "grpc"])
def scheme(request):
    return request.param


@pytest.fixture(params=[api.Client, Awaited], ids=["sync", "asyncio"])
def open_url(request):
    with contextlib.ExitStack() as stack:
        yield lambda *a, **k: stack.enter_context(contextlib.closing(request.param(*a, **k)))


@pytest.fixture
def connect(open_url, scheme):
    def connect(server, **options):
        secure = "s" if "tls" in options else ""
        return open_url(f"{scheme}{secure}://{getattr(server, f'{scheme}_address')}", **options)

    return connect


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    with Server(put_task_models(tmp_path_factory.mktemp("tasks")), NO_POLL) as running:
        yield running


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def guarded(certificates):
    """Wants TLS, a client certificate and the key `secret`."""
    flags = ("--tls-cert=server.pem", "--tls-key=server.key", "--tls-client-ca=ca.pem")
    models = (zoo.write(certificates, "scalar"), put_text_model(certificates / "words"))
    with Server(*models, "--api-key=secret", *flags, cwd=certificates) as running:
        yield running


@pytest.fixture(scope="session")
def fragile(tmp_path_factory):
    """`loop` has room for one request, and `divide` can crash the worker, again and again.

    `raw` echoes every numeric type. `typed` echoes text too, so its replies use typed fields.
    """
    folder = tmp_path_factory.mktemp("fragile")
    write(folder / "loop.yaml", "pool: {concurrency: 1}\nqueue: {max_bytes: 8}")
    divide = zoo.from_text("g (int32[n] a, int32[n] b) => (int32[n] y) { y = Div(a, b) }")
    zoo.save(divide, folder / "divide.onnx")
    zoo.write(folder, "loop")
    typed = [zoo.echo(n, name=name).graph.input[0] for name, n in zoo.RUNNABLE_TYPES.items()]
    raw = [value for value in typed if value.name != "string"]
    for name, values in (("raw", raw), ("typed", typed)):
        zoo.save(zoo.from_parts([], values, values), folder / f"{name}.onnx")
    with Server(folder, "--placement=worker") as running:
        yield running


@pytest.fixture
def refusals(fragile, overload):
    """Counts the requests refused for load since the test began."""

    def total():
        lines = fragile.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if '"overloaded"' in line)

    before = total()
    return lambda: total() - before


@pytest.fixture
def overload(fragile):
    """Fills `loop`, and returns the function that frees it."""

    def status():
        return fragile.http.post("/v1/models/loop:predict", json={"inputs": [1]}).status_code

    wait_until(lambda: status() == 200)
    with fragile.calling("loop", zoo.ENDLESS) as call:
        assert status() == 503
        yield call.cancel
    wait_until(lambda: status() == 200)


@pytest.fixture(scope="session")
def node_project(tmp_path_factory, worker_id):
    """A user's project with the client installed, by the README's commands, from a clean copy."""
    base = tmp_path_factory.getbasetemp()
    root = (base if worker_id == "master" else base.parent) / "node"  # xdist's workers share it.
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "node_modules").exists():
            install_node_client(root)
    return root


def install_node_client(root):
    built = shutil.ignore_patterns("node_modules", "dist", "generated")
    for folder in ("protos", "clients/node"):
        shutil.copytree(ROOT / folder, root / folder, ignore=built)
    quick = ("--no-audit", "--no-fund", "--prefer-offline")
    run(program("npm"), "ci", "--prefix", "clients/node", *quick, cwd=root)
    write(root / "package.json", '{"type": "module"}')
    run(program("npm"), "install", "./clients/node", "--ignore-scripts", *quick, cwd=root)
