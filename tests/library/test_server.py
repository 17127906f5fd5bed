"""`onnxserve.Server`."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import psutil
import pytest

from onnxserve import Engine, Server, StartupFailed
from support import stubs, v2
from support.doc_examples import programs
from support.folders import put_model, write
from support.programs import run
from support.server import ROOT, wait_until

FREE_PORTS = {"http_port": 0, "grpc_port": 0}
# Its fork keeps the socket to the server open. The signal may come while `print` is still flushing,
# when a second `print` would raise.
PARENT = """
import os, signal, sys, onnxserve
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
server = onnxserve.Server(demo=True, http_port=0, grpc_port=0).start()
if not os.fork():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.read(0, 1)
    os._exit(0)
print(server.pid, server.url, flush=True)
del server
os.read(0, 1)
"""


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_is_ready_at_once_and_outlives_the_thread_that_started_it(tmp_path):
    path = put_model(tmp_path / "m.onnx", 1)
    server = Server(path, **FREE_PORTS, api_key=["a-secret", "other"], batching=False, demo=None)
    with ThreadPoolExecutor() as thread:
        thread.submit(server.start).result()
    try:
        url, key = f"{server.url}/v1/models/m/metadata", {"authorization": "Bearer a-secret"}
        assert not httpx.get(url, headers=key, trust_env=False).json()["batching"]["active"]
        assert httpx.get(url, trust_env=False).status_code == 401
        channel = grpc.insecure_channel(server.grpc_target, [("grpc.enable_http_proxy", 0)])
        with channel, pytest.raises(grpc.RpcError, match="is missing"):
            stubs.InferenceStub(channel).ModelInfer(
                v2.grpc_request("m", {}), metadata=list(key.items())
            )
        processes = family(server.pid)
        assert not any("a-secret" in f"{it.cmdline()} {it.environ()}" for it in processes)
        with pytest.raises(RuntimeError, match="started already"):
            server.start()
    finally:
        server.stop()
    assert len(processes) == 2 and not any(each.is_running() for each in processes)
    server.stop()
    with pytest.raises(RuntimeError, match="not running"):
        server.url  # noqa: B018


def test_a_failed_start_has_the_servers_reason(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(StartupFailed, match="cannot load model 'bad'"):
        Server(write(tmp_path / "bad.onnx", "no model"), **FREE_PORTS).start()
    with pytest.raises(StartupFailed, match="http_port is '70000'; expected a whole number"):
        Server(demo=True, http_port=70000).start()
    assert psutil.Process().children() == before


@pytest.mark.parametrize("kind", [Server, Engine])
@pytest.mark.parametrize(
    ("sources", "settings", "words"),
    [
        ((), {"apikey": "a"}, "did you mean 'api_key'"),
        ((), {"api_key": b"a"}, "not bytes"),
        ((), {"api_key": True}, "takes a value"),
        ((), {"load": ["all"]}, "one value"),
        ((["a.onnx"],), {}, "not list"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(kind, sources, settings, words):
    with pytest.raises(TypeError, match=words):
        kind(*sources, **settings)


def test_it_outlives_an_interrupt_but_not_its_parent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], start_new_session=True, **pipes
    ) as parent:
        pid, url = parent.stdout.readline().split()
        processes = family(int(pid))
        assert os.getpgid(int(pid)) != parent.pid
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.stdout.readline() == "interrupted\n"
        assert httpx.get(f"{url}/v2/health/ready", trust_env=False).status_code == 200
        parent.kill()
        wait_until(lambda: all(map(has_ended, processes)))


def test_the_example_in_the_docs():
    ((code, shown),) = programs(ROOT / "docs/python.md", "python")
    assert run(sys.executable, "-c", code, env=os.environ | {"NO_PROXY": "127.0.0.1"}) == shown
