"""What a folder may hold, and that one bad model does not stop the others."""

import os

import onnx
import pytest

from support import zoo
from support.folders import QUICK_POLL, index, put_model, ready, write
from support.refusals import refused
from support.server import FREE_PORTS, Server, run_cli, wait_until
from support.traffic import fill_of


def with_weights_at(path, location):
    model = onnx.load(put_model(path, 1, external=True), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    write(path, model.SerializeToString())


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    models = root / "models"
    for fill, path in enumerate(
        [
            *("lone.onnx", "named/model.onnx", "only/Any Name.ONNX", "hub/onnx/model.onnx"),
            *("triton/10/model.onnx", "several_files/1/model.onnx/model.onnx", "picked/b.onnx"),
        ],
        start=1,
    ):
        put_model(models / path, fill)
    for path in (
        "hub/onnx/model_fp16.onnx",
        "triton/9/model.onnx",
        "triton/011/model.onnx",
        "picked/a.onnx",
    ):
        put_model(models / path, 0)
    for path in ("ambiguous/a.onnx", "ambiguous/b.onnx", ".hidden/model.onnx", "bad:name.onnx"):
        put_model(models / path, 0)
    write(models / "picked/config.yml", "file: b.onnx")
    for path in ("twice.onnx", "twice/model.onnx"):
        put_model(models / path, 0)
    write(models / "notes/README.md", "not a model")
    write(models / "corrupt.onnx", "<html>")
    for name, policy in {
        "all": "all",
        "two": "{latest: 2}",
        "some": "[1, 3]",
        "none": "[7]",
    }.items():
        write(models / name / "config.yaml", f"versions: {policy}")
        for version in (1, 2, 3):
            put_model(models / f"{name}/{version}/model.onnx", version)
    put_model(models / "newest_fails/1/model.onnx", 1)
    write(models / "newest_fails/2/model.onnx", "<html>")

    put_model(root / "outside/model.onnx", 1, external=True)
    with_weights_at(models / "climbs/model.onnx", "../../outside/weights.bin")
    with_weights_at(models / "absolute/model.onnx", str(root / "outside/weights.bin"))
    with_weights_at(models / "linked/model.onnx", "link.bin")
    (models / "linked/link.bin").symlink_to(root / "outside/weights.bin")
    # Hugging Face's cache: a snapshot of links into one folder of blobs.
    put_model(root / "blobs/model.onnx", 8, external=True)
    (models / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (root / "blobs" / name).rename(root / "blobs" / f"blob-{name[0]}")
        (models / "snapshot" / name).symlink_to(f"../../blobs/blob-{name[0]}")
    with Server(models) as server:
        yield server


def test_every_layout_mixed_in_one_folder(served):
    names = ("lone", "named", "only", "hub", "triton", "several_files", "picked", "snapshot")
    assert [fill_of(served, name) for name in names] == [1, 2, 3, 4, 5, 6, 7, 8]
    assert served.http.get("/v2/health/ready").is_success
    assert not {"notes", ".hidden", "bad:name"} & {name for name, _ in index(served)}
    served.wait_for_log("skipped onnx/model_fp16.onnx")
    served.wait_for_log("bad:name.onnx is skipped")


@pytest.mark.parametrize(
    ("name", "versions"),
    [("all", [1, 2, 3]), ("two", [2, 3]), ("some", [1, 3]), ("newest_fails", [1])],
)
def test_version_policies(served, name, versions):
    assert sorted(version for each, version in ready(served) if each == name) == versions
    assert served.http.get(f"/v2/models/{name}").json()["versions"] == list(map(str, versions))
    assert [fill_of(served, name, version=each) for each in ["", *versions]] == [
        versions[-1],
        *versions,
    ]


def test_a_version_outside_the_policy_is_not_served(served):
    with refused(404, "version 1 is not loaded"):
        fill_of(served, "two", version=1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("corrupt", "not an ONNX model"),
        ("ambiguous", "pick one with `file:`"),
        ("twice", "have the same name"),
        ("none", "asks for versions [7]"),
        *((name, "outside the model's folder") for name in ("climbs", "absolute", "linked")),
    ],
)
def test_a_bad_model_fails_alone_with_its_reason(served, name, message):
    with refused(404, "failed to load", message):
        fill_of(served, name)
    assert message in index(served)[name, 1][1]
    wait_until(lambda: any(name in it and message in it for it in served.errors().splitlines()))


def test_a_source_may_be_one_models_folder(start_server, tmp_path):
    for fill, path in enumerate(
        ("a/model.onnx", "b/onnx/model.onnx", "c/4/model.onnx", "d/x.onnx")
    ):
        put_model(tmp_path / path, fill)
    server = start_server(".", "../b", "../c/", f"renamed={tmp_path / 'd'}", cwd=tmp_path / "a")
    assert ready(server) == {("a", 1), ("b", 1), ("c", 4), ("renamed", 1)}


def test_a_tilde_that_no_shell_has_expanded_means_home(start_server, tmp_path):
    for name in ("one", "two"):
        put_model(tmp_path / name / f"{name}.onnx", 1)
    server = start_server("~/one", "--model-repository=~/two", env={"HOME": str(tmp_path)})
    assert ready(server) == {("one", 1), ("two", 1)}


def test_a_flag_makes_any_failure_fatal(tmp_path):
    put_model(tmp_path / "good.onnx", 1)
    write(tmp_path / "bad.onnx", "")
    result = run_cli(tmp_path, "--exit-on-error", *FREE_PORTS)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "cannot load model 'bad'" in result.stderr


def test_the_cache_is_bounded_and_sheds_what_a_kill_left(start_server, tmp_path):
    cache = tmp_path / "cache"
    os.utime(write(cache / ".onnxserve-tmp-killed/model.onnx", "half").parent, (0, 0))
    bystander = write(cache / ("0123456789" * 4) / "file", "")
    os.utime(bystander.parent, (0, 0))
    path = put_model(tmp_path / "models/m.onnx", 0)
    server = start_server(path, QUICK_POLL, f"--cache-dir={cache}", "--max-cache-bytes=600kB")
    for fill in (1, 2, 3):
        put_model(path, fill)
        wait_until(lambda: fill_of(server) == fill)  # noqa: B023
    wait_until(lambda: len(list(cache.iterdir())) == 3)
    assert bystander.exists()
    assert [each.name for each in path.parent.iterdir()] == ["m.onnx"]


@pytest.mark.full
def test_a_model_over_two_gigabytes(start_server, tmp_path):
    rows = 2**31 // 4 + 1024
    model = zoo.from_text("g (int64[n] i) => (float[n] y) { y = Gather(table, i) }")
    table = model.graph.initializer.add(name="table", dims=[rows], data_type=1, data_location=1)
    table.external_data.add(key="location", value="table.bin")
    write(tmp_path / "big/model.onnx", model.SerializeToString())
    with (tmp_path / "big/table.bin").open("wb") as file:
        file.seek(4 * (rows - 1))
        file.write(b"\0\0\xe0\x40")
    reply = start_server(tmp_path / "big").http.post("/score", json={"instances": [0, rows - 1]})
    assert reply.json() == {"predictions": [0, 7]}


@pytest.mark.full
def test_a_source_on_the_hub(start_server, tmp_path):
    server = start_server("hf://Xenova/all-MiniLM-L6-v2@main", env={"HF_HUB_CACHE": str(tmp_path)})
    assert ready(server) == {("all-MiniLM-L6-v2", 1)}
    assert list(tmp_path.glob("*/snapshots/*/tokenizer.json"))
    result = run_cli("hf://Xenova/all-MiniLM-L6-v2/onnx/nothing.onnx", *FREE_PORTS)
    assert result.returncode == 1
    assert "has no onnx/nothing.onnx; it has 'onnx/model.onnx'" in result.stderr
