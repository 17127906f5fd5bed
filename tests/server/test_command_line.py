"""Starting the server, and the one plain line that says why it cannot start."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from onnxserve.cli.main import main
from onnxserve.config.model_config import ModelConfig
from onnxserve.core.errors import LoadFailed
from onnxserve.runtime.pool import PoolOpener
from onnxserve.schemas.model_file import read_outline
from support import zoo
from support.clients import TensorProtoBinary
from support.programs import program
from support.reference import assert_same, run_directly
from support.server import FREE_PORTS, run_cli

pytestmark = pytest.mark.slow


def assert_one_line(result, *fragments, has_listened=False):
    """A server that listens prints its addresses if loading takes a while."""
    assert result.returncode == 1
    addresses = r"((GRPC )?Listening at: \S+\n)*" if has_listened else ""
    assert re.fullmatch(addresses, result.stdout), result.stdout
    assert re.fullmatch(r"onnxserve: [^\n]+\n", result.stderr), result.stderr
    assert "::" not in result.stderr and ".cc" not in result.stderr
    for fragment in fragments:
        assert fragment in result.stderr


def paste_curl_line(server):
    program("curl")
    line = re.search(r"^ +(curl .*)$", server.output(), re.MULTILINE)[1]
    return json.loads(subprocess.run(line, shell=True, capture_output=True, check=True).stdout)


def test_the_demo_prints_its_signature_and_a_curl_line_that_works(start_server):
    server = start_server("serve", "--demo")
    assert "input   measurements   float32[batch, 4]" in server.output()
    assert server.http_address.startswith("127.0.0.1:")
    assert paste_curl_line(server)["predictions"][0]["species"] == "setosa"
    assert """-d '{"instances": [[5.1, 3.5, 1.4, 0.2]]}'""" in server.output()


def test_the_curl_line_survives_awkward_names(start_server, tmp_path):
    path = zoo.write(tmp_path, "odd_name")
    assert "error" not in str(paste_curl_line(start_server(f"it's #1 é={path}")))


def test_where_made_up_input_fails_the_curl_line_asks_for_metadata(start_server, tmp_path):
    assert "signature" in paste_curl_line(start_server(zoo.save(zoo.PICKY, tmp_path / "m.onnx")))


def test_external_weights_are_found_beside_the_model(start_server, tmp_path):
    path = zoo.save(zoo.matmul(32), tmp_path / "m.onnx", save_as_external_data=True)
    inputs = {"x": np.ones((1, 32), np.float32)}
    client = TensorProtoBinary(start_server(path), raw=True)
    assert_same(client.infer("m", inputs), run_directly(path, inputs))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Sign in</html>", "not an ONNX model"),
        (b"\x08\x07", "has no graph"),
        (zoo.matmul(32).SerializeToString()[:2000], "cut short"),
        (
            zoo.from_text("g (float x) => (float y) { y = Neg(x) }", 99).SerializeToString(),
            "opset 99",
        ),
        (zoo.from_text("g (float x) => (float y) { y = Nope(x) }").SerializeToString(), "Nope"),
        (zoo.echo(14).SerializeToString(), "complex64"),
        (zoo.echo(1, name="@@").SerializeToString().replace(b"@@", b"\xff\xfe"), "not valid UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_does_not_load(tmp_path, content, message):
    (path := tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(LoadFailed, match=message) as failure:
        PoolOpener(1).open(path, read_outline(path), ModelConfig(), None)
    assert not re.search(r"\n|::|\.cc", str(failure.value))


def test_a_file_that_does_not_load_ends_the_process(tmp_path):
    zoo.save(zoo.from_text("g (float x) => (float y) { y = Nope(x) }"), tmp_path / "m.onnx")
    assert_one_line(run_cli(tmp_path / "m.onnx", *FREE_PORTS), "m.onnx", "Nope", has_listened=True)


@pytest.mark.parametrize("fault", ["truncated", "missing"])
def test_a_damaged_weights_file(tmp_path, fault):
    path = tmp_path / "m.onnx"
    zoo.save(zoo.matmul(32), path, save_as_external_data=True, location="w.bin")
    os.truncate(tmp_path / "w.bin", 100)
    if fault == "missing":
        (tmp_path / "w.bin").unlink()
    assert_one_line(run_cli(path, *FREE_PORTS), "weights file", fault, has_listened=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--demo"),
        (["nowhere.onnx"], "nowhere.onnx"),
        (["--model_path", "nowhere.onnx"], "nowhere.onnx"),
        (["--demo", "--model_name=x"], "--model-path"),
        (["--demo", "--log_level", "loud"], "verbose, info, warning, error, fatal"),
        (["--demo", "--num_http_threads", "0"], "--num-http-threads is '0'; expected a whole"),
        (["--demo", "--http-port", "70000"], "0 to 65535"),
        (["--demo", "--max-request-bytes", "lots"], "1MiB"),
        (["--demo", "--address", "no such address"], "is not an address"),
        (["--demo", "--colour"], "--colour"),
        (["--demo", f"iris={__file__}"], "two models are named 'iris'"),
        ([f"a:b={__file__}"], "colon"),
    ],
)
def test_a_bad_command_line(refusal, arguments, message):
    assert message in refusal(*FREE_PORTS, *arguments)


def test_a_bad_flag_ends_the_process():
    assert_one_line(run_cli("--demo", "--batching=of"), "--batching is 'of'", "did you mean 'off'")


def test_a_bad_config(refusal, tmp_path):
    (tmp_path / "all.yaml").write_text("labels: [a]")
    line = refusal("--demo", *FREE_PORTS, f"--config={tmp_path}/all.yaml")
    assert "all.yaml: unknown key 'labels'" in line


@pytest.mark.parametrize("taken", ["http", "grpc"])
@pytest.mark.grpc
def test_a_port_that_another_onnxserve_has(refusal, server, taken):
    port = getattr(server, f"{taken}_address").split(":")[1]
    line = refusal("--demo", *FREE_PORTS, f"--{taken}-port={port}")
    assert f"port {port} (--{taken}-port)" in line and "in use" in line


def test_a_grpc_port_that_its_owner_would_share(refusal):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        port = other.getsockname()[1]
        assert "in use" in refusal("--demo", "--http-port=0", f"--grpc-port={port}")


def test_a_flag_wins_over_its_variable(start_server):
    env = {"ONNXSERVE_DEMO": "True", "ONNXSERVE_MAX_REQUEST_BYTES": "1KiB", "ONNXSERVE_ADDRESS": ""}
    for arguments, limit in (([], 1024), (["--max_request_bytes=2kB"], 2000)):
        http = start_server(*arguments, env=env).http
        statuses = [
            http.post("/score", content=b" " * size).status_code for size in (limit, limit + 1)
        ]
        assert statuses == [400, 413]


def test_a_bad_variable_is_named(refusal, monkeypatch):
    monkeypatch.setenv("ONNXSERVE_HTTP_PORT", "web")
    assert "ONNXSERVE_HTTP_PORT" in refusal("--demo")


@pytest.mark.parametrize("arguments", [["--help"], ["-h"], ["serve", "--help"]])
def test_help(arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["onnxserve", *arguments])
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    assert "--max-request-bytes" in capsys.readouterr().out


def test_both_onnxruntime_wheels_get_a_warning(start_server, tmp_path):
    record = tmp_path / "onnxruntime_gpu-1.32.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: onnxruntime-gpu\nVersion: 1.32.0\n"
    )
    server = start_server("--demo", env={"PYTHONPATH": str(tmp_path)})
    server.wait_for_log("both onnxruntime and onnxruntime-gpu are installed")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.grpc
def test_a_signal_ends_it_cleanly_and_frees_its_ports(start_server, number):
    server = start_server("--demo")
    (worker,) = server.workers()
    assert worker.environ()["ORT_DISABLE_TELEMETRY"] == "1"
    assert server.http.get("/").text == "Healthy"
    ports = [
        f"--{each}-port={getattr(server, f'{each}_address').split(':')[1]}"
        for each in ("http", "grpc")
    ]
    server.process.send_signal(number)
    assert server.process.wait(timeout=20) == 0
    assert not worker.is_running()
    assert server.errors() == ""
    assert start_server("--demo", ports=ports).http.get("/").text == "Healthy"
