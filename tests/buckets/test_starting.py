"""Each form of source, each cloud, and what a start does when a bucket is slow or wrong."""

import json
import threading

import onnx
import pytest

from support import zoo
from support.folders import (
    ADMIN,
    NO_POLL,
    QUICK_POLL,
    WITH_ADMIN,
    index,
    model_bytes,
    put_model,
    ready,
    reason,
)
from support.mock_cloud import DROP, SECRET
from support.pipelines import answer, put_chain, put_code, scaling
from support.refusals import refused
from support.server import FREE_PORTS, run_cli, wait_until
from support.traffic import WIDTH, fill_of

pytestmark = pytest.mark.slow

OLD = {"age_s": 60}


def test_check_reads_every_form_of_source_in_every_cloud(cloud, tmp_path):
    put_model(tmp_path / "repository/a/1/model.onnx", 1, external=True)
    put_code(tmp_path / "repository/code", "raise SystemExit")
    put_model(tmp_path / "day=1/b/2/model.onnx", 1)
    put_model(tmp_path / "flagged/c.onnx", 1)
    put_model(tmp_path / "ort.onnx", 1)
    cloud.put_folder("forms", tmp_path, **OLD)
    cloud.put("forms/flagged/late/config.yaml", "no: such key", **OLD)
    cloud.put("forms/flagged/late/model.onnx", model_bytes(1), **OLD)
    cloud.put("forms/flagged/stray.onnx.gz", "x", **OLD)
    result = run_cli(
        *("check", "az://models/forms/repository/", "gs://models/forms/day=1/b"),
        *("named=s3://models/forms/day=1/b", "--model-repository=s3://models/forms/flagged"),
        *("--model-path=gs://models/forms/ort.onnx", "--model-name=old", "--model-version=3"),
    )
    lines = result.stdout.splitlines()
    assert {line[8:] for line in lines if line.startswith("ok")} == {
        *("a, version 1", "b, version 2", "named, version 2", "c, version 1", "old, version 3")
    }, result.stderr
    assert "FAILED  code: it is Python code, which runs only with --allow-python" in lines
    assert "warning s3://models/forms/flagged/stray.onnx.gz is not served" in result.stdout
    assert (result.returncode, lines[-1]) == (1, "5 ready, 2 failed")


def test_a_lone_file_brings_what_is_its_own_and_nothing_else(cloud, tmp_path):
    (tmp_path / "data").mkdir()
    options = {"save_as_external_data": True, "location": "data/w"}
    onnx.save(zoo.matmul(WIDTH, 1), tmp_path / "lone.onnx", **options)
    cloud.put_folder("shelf", tmp_path, **OLD)
    own = {"lone.yaml": "labels: names/all.txt", "names/all.txt": "\n".join(map(str, range(WIDTH)))}
    for key, content in (own | {"other.yaml": "x", "other.onnx": "x", "vast/x": "x"}).items():
        cloud.put(f"shelf/{key}", content, **OLD)
    result = run_cli("inspect", "s3://models/shelf/lone.onnx", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)[0]["file"] == "s3://models/shelf/lone.onnx"
    fetched = [key.removeprefix("shelf/") for key in cloud.downloads if key.startswith("shelf/")]
    assert sorted(fetched) == sorted([*own, "lone.onnx", "data/w"])
    assert "shelf/vast/" not in cloud.listings


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("s3://no-such-bucket/x", "cannot list s3://no-such-bucket/x: the server answers 404"),
        ("s3://models/typo.onnx", "there is nothing at s3://models/typo.onnx"),
    ],
)
def test_what_waiting_cannot_cure_ends_the_start(source, words):
    result = run_cli(source, *FREE_PORTS)
    assert result.returncode == 1 and words in result.stderr


@pytest.mark.parametrize(
    "source",
    [f"s3://id:{SECRET}@b/m", f"s3://id:a/{SECRET}@b", f"az://c/m?sig={SECRET}", "gs://b/../m"],
)
def test_an_address_is_checked_and_never_repeated(refusal, source):
    for arguments in ([source], [f"m={source}"], [f"--model-repository={source}"]):
        line = refusal("serve", *arguments)
        assert "is not of the form" in line and SECRET not in line


def assert_live_but_not_ready(server):
    assert server.http.get("/v2/health/live").status_code == 200
    for path in ("/v2/health/ready", "/v1/models/m"):
        assert server.http.get(path).status_code == 503
    assert server.http.post("/v2/repository/index").status_code == 503
    assert server.http.get("/metrics").status_code == 200


def test_a_start_waits_out_an_outage_and_an_upload_and_a_restart_downloads_nothing(
    cloud, start_server, tmp_path
):
    cloud.put("slow/m/1/model.onnx", model_bytes(1), **OLD)
    cloud.put("slow/m/2/model.onnx", model_bytes(2), **OLD)
    cloud.put("slow/m/2/_UPLOADING", "", **OLD)
    cloud.faults, cloud.gates = {"": DROP}, {"slow/m/1/model.onnx": threading.Event()}
    arguments = ("s3://models/slow/m", f"--cache-dir={tmp_path}", "--bucket-quiet-time=0")
    server = start_server(*arguments, wait=False)
    assert_live_but_not_ready(server)
    server.wait_for_log("the connection was lost; trying again")
    cloud.faults = {}
    wait_until(lambda: "still loading" in server.http.get("/v2/models/m").text)
    assert server.http.get("/v2/health/live").status_code == 200
    cloud.gates["slow/m/1/model.onnx"].set()
    assert fill_of(server.start()) == 1
    server.close()

    server = start_server(*arguments, QUICK_POLL, "--max-cache-bytes=1")
    assert fill_of(server) == 1 and cloud.downloads.count("slow/m/1/model.onnx") == 1
    cloud.delete("slow/m/2/_UPLOADING")
    wait_until(lambda: ready(server) == {("m", 2)})
    wait_until(lambda: len(list(tmp_path.glob("onnxserve-downloads/[0-9a-f]*"))) == 1)
    cloud.delete("slow/m/2")
    wait_until(lambda: fill_of(server) == 1)
    cloud.delete("slow/")
    wait_until(lambda: "holds no .onnx file" in reason(server))
    assert fill_of(server) == 1


def test_without_polling_only_a_load_takes_a_change_in(cloud, start_server, tmp_path):
    put_chain(tmp_path / "chain", "member", "member")
    for name in ("m", "other"):
        cloud.put(f"still/{name}.onnx", model_bytes(1), **OLD)
    server = start_server("s3://models/still", NO_POLL, WITH_ADMIN, "--bucket-quiet-time=0")
    for name in ("m", "other"):
        cloud.put(f"still/{name}.onnx", model_bytes(2))
    cloud.put("still/member.onnx", scaling(3))
    cloud.put_folder("still", tmp_path)
    for name in ("m", "chain"):
        assert server.http.post(f"/v2/repository/models/{name}/load", headers=ADMIN).is_success
    assert (fill_of(server), fill_of(server, "other"), answer(server, "chain")) == (2, 1, 9)


def test_on_demand_a_model_is_downloaded_for_its_first_request(cloud, start_server, tmp_path):
    put_model(tmp_path / "external/1/model.onnx", 7, external=True)
    put_chain(tmp_path / "chain", "member", "member")
    cloud.put_folder("tenants", tmp_path, **OLD)
    cloud.put("tenants/member.onnx", scaling(3), **OLD)
    for number in range(300):  # More than the catalog reads at once.
        cloud.put(f"tenants/t{number}/1/model.onnx", model_bytes(number), **OLD)
    flags = ("--load=on-demand", "--workers=2", "--bucket-poll-interval=1", "--bucket-quiet-time=0")
    server = start_server("s3://models/tenants", *flags)

    def downloads():
        return [key for key in cloud.downloads if key.startswith("tenants/")]

    assert len(index(server)) == 303 and downloads() == ["tenants/chain/config.yaml"]
    assert "FAILED" not in str(index(server)) and "empty" not in str(index(server))
    assert (fill_of(server, "t299"), fill_of(server, "external")) == (299, 7)
    assert answer(server, "chain") == 9 and len(downloads()) == 5

    cloud.faults = {"tenants/t1/1/model.onnx": (403, "ExpiredToken")}
    with refused(503, "cannot download s3://models/tenants/t1/1/model.onnx", "ExpiredToken"):
        fill_of(server, "t1")
    cloud.faults = {}
    cloud.put("tenants/t299/2/model.onnx", model_bytes(5))
    wait_until(lambda: fill_of(server, "t299") == 5)
    wait_until(lambda: server.http.get("/v2/models/t1").is_success)
    assert fill_of(server, "t1") == 1


def test_the_ports_answer_and_a_signal_is_obeyed_while_the_hub_is_slow(cloud, start_server):
    cloud.gates = {"m/resolve/main/onnx/model.onnx": threading.Event()}
    env = {
        "HF_ENDPOINT": cloud.url,
        "HF_HOME": "~/hf",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_ETAG_TIMEOUT": "300",
    }
    server = start_server("hf://models/models/m", wait=False, env=env)
    assert_live_but_not_ready(server)
    server.process.terminate()
    assert server.process.wait(timeout=30) == 0
