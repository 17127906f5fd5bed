"""What load balancers and hosting services send, and what a wrong path or method gets."""

import os
import sys
import tempfile
import types
from pathlib import Path

import pytest

from onnxserve.cli import container, main
from onnxserve.core.errors import StartupFailed
from support.raw_http import RawConnection, head

PROBES = ["/", "/ping", "/v2/health/live", "/v2/health/ready", "/v2/models/iris/ready"]


@pytest.mark.parametrize("path", [*PROBES, "/v1/models/iris", "/v1/models/absent", "/ui"])
def test_head_is_get_without_the_body(server, path):
    got, headed = server.http.get(path), server.http.head(path)
    assert (headed.status_code, headed.content) == (got.status_code, b"")
    assert int(headed.headers["content-length"]) == len(got.content)
    assert server.http.get(path).content == got.content  # On the same connection.


def test_ping_takes_a_post_and_does_not_wait_for_its_body(server):
    assert server.http.post("/ping").json() == {"ready": True}
    with RawConnection(server) as connection:
        connection.send(head("/ping", f"Content-Length: {2**20}"))
        assert connection.reply()[0] == 200


@pytest.mark.parametrize(
    ("method", "path", "status", "allowed"),
    [
        *((method, "/favicon.ico", 404, None) for method in ("GET", "HEAD", "POST", "DELETE")),
        ("GET", "/v2/nothing", 404, None),
        ("GET", "/invocations", 405, "POST"),
        ("HEAD", "/v2/models/iris/infer", 405, "POST"),
        ("PUT", "/ping", 405, "GET, HEAD, POST"),
    ],
)
def test_an_unknown_path_is_404_and_a_wrong_method_405(server, method, path, status, allowed):
    reply = server.http.request(method, path)
    assert (reply.status_code, reply.headers.get("allow")) == (status, allowed)


def test_on_windows_the_command_says_what_to_do(monkeypatch):
    monkeypatch.setattr(main, "os", types.SimpleNamespace(name="nt"))
    monkeypatch.setattr(sys, "argv", ["onnxserve", "--demo"])
    with pytest.raises(SystemExit, match=r"needs Linux.*WSL.*image"):
        main.main()


@pytest.mark.parametrize("closed", ["ml", "ml/model", "ml/model/model.onnx", None])
def test_a_model_that_only_root_may_read_on_sagemaker(monkeypatch, closed):
    with tempfile.TemporaryDirectory() as top:
        folder, user = Path(top, "ml/model"), os.geteuid()
        folder.mkdir(parents=True)
        (folder / "model.onnx").touch()
        Path(top).chmod(0o755)
        monkeypatch.setattr(container, "_SAGEMAKER_MODEL", folder)
        if closed:
            Path(top, closed).chmod(0)
        os.seteuid(user or 10001)
        try:
            assert container.default_variables({})["ONNXSERVE_HTTP_PORT"] == "8080"
            if closed:
                with pytest.raises(StartupFailed, match=r"may not read .* RUN_AS=0:0"):
                    container.default_source({})
            else:
                assert container.default_source({}) == str(folder)
        finally:
            os.seteuid(user)
