import gc
import os
import re
import signal
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
gc.disable()  # Until the tests have been collected: imports make many objects and little garbage.
# A background job, or one under nohup, starts out ignoring these, as would all that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

from onnxserve.cli import serve
from onnxserve.cli.main import main
from support import zoo
from support.clients import CLIENTS
from support.folders import NO_POLL
from support.server import Server

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# An engine passes bytes on, so typed fields would take the same way through it as raw ones.
ON_BOTH_ENGINES = {name for name in CLIENTS if "grpc" in name and "typed" not in name}
# Files are dealt out whole, in order. One of these at the end would leave the other cores idle.
LONGEST_FILES = (
    *("test_installs", "test_backend_cases", "test_balancer", "test_openapi", "test_bench"),
    *("test_layouts", "test_crashes", "test_workers", "test_command_line", "test_updates"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(type(each) is str and each in ON_BOTH_ENGINES for each in parameters):
            item.add_marker("grpc")
        if {"server", "served", "grouping"} & set(item.fixturenames):
            item.add_marker("served")
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server for all tests that only send requests: the demo and the whole zoo."""
    folder = tmp_path_factory.mktemp("zoo")
    with Server("--demo", "--max-request-bytes=4MiB", NO_POLL, *zoo.write_all(folder)) as running:
        yield running
        assert running.errors() == "", "no request may make the server log anything"


@pytest.fixture
def start_server():
    """Starts servers of the test's own, and stops them afterwards."""
    servers = []

    def start(*arguments, wait=True, **options):
        servers.append(Server(*arguments, **options))
        return servers[-1].start() if wait else servers[-1]

    yield start
    for each in servers:
        each.close()


@pytest.fixture(params=CLIENTS)
def client(request, server):
    """Once for each dialect and transport."""
    return CLIENTS[request.param](server)


@pytest.fixture
def refusal(monkeypatch):
    """The line that a command ends with, in this process, before it would start any worker."""
    monkeypatch.setattr(serve, "configure_logging", lambda *_: None)
    monkeypatch.setattr(serve, "Cache", lambda *_: pytest.fail("the server would have started"))

    def line(*arguments):
        monkeypatch.setattr(sys, "argv", ["onnxserve", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        assert re.fullmatch(r"onnxserve: [^\n]+", stop.value.code)
        return stop.value.code

    return line
