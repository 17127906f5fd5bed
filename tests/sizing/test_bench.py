"""`onnxserve bench` as a whole. Bounds are so loose or so tight that speed cannot count."""

import json
import os
import re
import shlex
import signal
import subprocess

import psutil
import pytest

from support import zoo
from support.certificates import write_certificates
from support.folders import put_model, write
from support.server import COMMAND, ROOT, run_cli, wait_until

pytestmark = pytest.mark.slow


def start(tmp_path, *arguments):
    """All that it might leave behind is in `tmp_path / "home"`."""
    (home := tmp_path / "home").mkdir()
    own = dict.fromkeys(("TMPDIR", "HOME", "XDG_CACHE_HOME"), str(home))
    own |= {"ONNXSERVE_PAYLOAD_LOG": str(home / "log"), "ONNXSERVE_CACHE_DIR": ""}
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    command = [*COMMAND, "bench", *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | own, text=True, **pipes)


@pytest.mark.full
def test_the_example_in_the_docs(tmp_path):
    page = (ROOT / "docs/sizing.md").read_text()
    arguments = re.search("^onnxserve bench (.*)", page, re.M)[1]
    process = start(tmp_path, *shlex.split(arguments.replace("50ms", "5s")))
    printed, progress = process.communicate(timeout=200)
    assert process.returncode == 0, printed + progress
    assert "as configured: " in progress
    assert "1 sample from the model's config" in printed
    assert re.search(r"Settings +Requests/s +p50 +p99", printed)
    assert re.search(r"^B  ", printed, re.M)
    assert "5 s |-" in printed
    assert re.search(r"iris carries (at least )?[\d,]+ requests a second", printed)
    assert "shared this machine's" in printed
    assert "# Serve it with: onnxserve serve --demo" in printed
    assert not list((tmp_path / "home").iterdir())


def test_a_running_server_with_a_key_and_tls(start_server, tmp_path):
    folder = write_certificates(tmp_path)
    tls = f"--tls-cert={folder / 'server.pem'}", f"--tls-key={folder / 'server.key'}"
    server = start_server("--demo", "--api-key=secret", *tls)
    target = f"https://{server.http_address}", "iris:1", f"--tls-ca={folder / 'ca.pem'}"
    assert "401" in run_cli("bench", *target).stderr
    flags = "--api-key=secret", "--p99=10s", "--time-limit=24", "--connections=8", "--json"
    ended = run_cli("bench", *target, *flags)
    found = json.loads(ended.stdout)
    (tried,) = found["tried"]
    assert (ended.returncode, found["config"], found["bound_s"]) == (0, "", 10)
    assert "secret" not in ended.stdout + ended.stderr
    assert found["rate"] == tried["best"]["rate"] > 0
    assert tried["best"]["p50_s"] <= tried["best"]["p99_s"] <= 10
    assert "made up unless" in found["notes"][-1]


def test_a_bound_that_no_request_meets(server):
    ended = run_cli("bench", server.url, "iris", "--p99=0.001ms", "--time-limit=10")
    assert ended.returncode == 1
    assert ended.stdout.count("No rate can keep the p99 within 0.001 ms") == 1


def test_a_password_in_the_url_is_not_repeated(server):
    message = run_cli("bench", f"http://me:secret@{server.grpc_address}/?key=secret").stderr
    assert f"no answer from http://{server.grpc_address}/" in message
    assert "secret" not in message


def test_a_request_that_is_refused_is_named(server, tmp_path):
    file = write(tmp_path / "a.jsonl", '{"instances": [[1, 2, 3, 4]]}\n{"instances": [[1]]}\n')
    ended = run_cli("bench", server.url, "iris", "--requests", file)
    assert re.fullmatch(r"onnxserve: line 2 of \S+ was refused: .*measurements.*\n", ended.stderr)


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.full)]
)
def test_an_interruption_leaves_nothing(tmp_path, number):
    process = start(tmp_path, put_model(tmp_path / "m.onnx", 1), "--p99=2s")
    watched = psutil.Process(process.pid)
    wait_until(lambda: len(watched.net_connections("tcp")) > 2, timeout_s=100, pause_s=0.1)
    children = watched.children(recursive=True)
    process.send_signal(number)
    assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 130
    assert len(children) >= 2
    assert not any(each.is_running() for each in children)
    assert not list((tmp_path / "home").iterdir())


@pytest.mark.full
def test_a_request_that_never_ends_meets_the_time_limit(tmp_path):
    model = zoo.save(zoo.UNSTOPPABLE, tmp_path / "m.onnx")
    body = write(tmp_path / "body.json", '{"inputs": {"shape": [1, 1, 1500, 1500]}}')
    process = start(tmp_path, model, "--requests", body, "--time-limit=20")
    _, message = process.communicate(timeout=45)
    assert "a single request did not end within the 20 seconds of --time-limit" in message
    assert not list((tmp_path / "home").iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "name one model"),
        (("missing.onnx",), "missing.onnx does not exist"),
        (("--demo", "--p99", "50"), "a time with its unit, such as 50ms"),
        (("--demo", "--requests", "missing.csv"), "missing.csv: No such file"),
        (("127.0.0.1:1", "m", "--workers", "2"), "--workers cannot change a server"),
        (("a.onnx", "b.onnx"), "after its flag: --requests b.onnx"),
        (("--demo", "--column", "x"), "--column is for a table; give one with --requests"),
        (("--demo", "--api-key", "x"), "go with a running server's URL"),
        ((".",), "put one of 'a', 'b' after the folder"),
        ((".", "c"), "there is no model 'c'"),
    ],
)
def test_mistakes_are_named_before_a_server_starts(
    refusal, monkeypatch, tmp_path, arguments, message
):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        put_model(tmp_path / f"{name}.onnx", 1)
    assert message in refusal("bench", *arguments)
