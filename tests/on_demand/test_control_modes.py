"""Triton's --model-control-mode and --load-model."""

import pytest

from support.folders import ADMIN, WITH_ADMIN, ready, write
from support.metrics import metric
from support.pipelines import answer, put_chain, scaling
from support.server import run_cli


def test_explicit_loads_only_what_is_asked_for(tmp_path, start_server):
    for name, factor in {"double": 2, "triple": 3, "other": 4}.items():
        write(tmp_path / f"{name}/1/model.onnx", scaling(factor))
    put_chain(tmp_path / "chain", "double", "triple")
    flags = ("--model-control-mode=explicit", "--load-model=chain")
    server = start_server(f"--model-repository={tmp_path}", *flags, WITH_ADMIN)

    def post(name, action):
        server.http.post(f"/v2/repository/models/{name}/{action}", headers=ADMIN).raise_for_status()

    assert ready(server) == {("chain", 1), ("double", 1), ("triple", 1)}
    assert metric(server.http, "onnxserve_request_duration_seconds_count", model="chain") == 0
    assert metric(server.http, "onnxserve_model_state", model="chain", state="failed") == 0
    assert metric(server.http, "onnxserve_model_state", state="standby") is None
    assert answer(server, "chain") == 6
    assert answer(server, "other") == (404, "model 'other' is not loaded")
    write(tmp_path / "double/2/model.onnx", scaling(20))
    write(tmp_path / "new/1/model.onnx", scaling(5))
    for name, factor in {"other": 4, "new": 5}.items():
        post(name, "load")
        assert answer(server, name) == factor
    assert answer(server, "double") == 2
    for name in ("chain", "double", "triple", "other", "new"):
        post(name, "unload")
    assert server.http.get("/v2/health/ready").is_success


def test_a_model_to_load_must_exist(tmp_path):
    ports = ("--http-port=0", "--grpc-port=0")
    ended = run_cli(tmp_path, "--model-control-mode=explicit", "--load-model=absent", *ports)
    assert (ended.returncode, "--load-model names 'absent'" in ended.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load-model=a", "--load-model needs"),
        ("--max-model-memory=1GB", "--max-model-memory needs"),
        ("--load=on-demand --model-control-mode=explicit", "choose one"),
        ("--model-control-mode=explicit --load-model=* --load-model=a", "give no other"),
    ],
)
def test_flags_that_would_have_no_effect_are_refused(refusal, flags, message):
    assert message in refusal("--demo", *flags.split())
