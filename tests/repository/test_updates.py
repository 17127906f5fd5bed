"""The folder changes under live traffic, and no request fails or gets a wrong answer."""

import os
import shutil
import subprocess

import numpy as np
import pytest

from support import zoo
from support.clients import CLIENTS
from support.folders import (
    ADMIN,
    QUICK_POLL,
    WITH_ADMIN,
    model_bytes,
    put_model,
    ready,
    reason,
    write,
)
from support.metrics import metric
from support.server import wait_until
from support.traffic import fill_of, flawless_traffic

pytestmark = pytest.mark.slow


@pytest.fixture
def models(tmp_path):
    return tmp_path / "models"


def pass_looks(server, models):
    """Returns once the server has looked for long enough to take in any change made before."""
    name = f"marker{len(list(models.glob('marker*')))}"
    put_model(models / f"{name}.onnx", 0)
    wait_until(lambda: (name, 1) in ready(server))


def wait_until_served(server, name, version):
    """The index is the supervisor's, and may be ahead of the worker."""
    wait_until(lambda: server.http.get(f"/v2/models/{name}/versions/{version}/ready").is_success)


@pytest.mark.parametrize("workers", [1, 2])
def test_adding_a_version_and_rolling_it_back(start_server, models, workers):
    put_model(models / "m/1/model.onnx", 1)
    server = start_server(models, QUICK_POLL, f"--workers={workers}")
    with flawless_traffic(server, 1, 2) as traffic:
        put_model(models / "m/2/model.onnx", 2)
        traffic.wait_for(2)
        assert ready(server) == {("m", 2)}
        shutil.rmtree(models / "m/2")
        traffic.wait_for(1)
    server.wait_for_log("model 'm' version 2 is unloaded")


def test_a_slow_copy_that_stalls_and_a_corrupt_file(start_server, models):
    put_model(models / "m/1/model.onnx", 1)
    server, content = start_server(models, QUICK_POLL), model_bytes(2)
    with flawless_traffic(server, 1, 2) as traffic:
        write(models / "m/2/model.onnx", content[:9000])
        assert "cut short" in wait_until(lambda: reason(server, version=2))
        wait_until(lambda: "cut short" in server.http.get("/v1/models/m").text)
        status = server.http.get("/v1/models/m").json()["model_version_status"]
        assert [(each["version"], each["state"]) for each in status] == [
            ("2", "END"),
            ("1", "AVAILABLE"),
        ]
        assert "cut short" in status[0]["status"]["error_message"]
        with (models / "m/2/model.onnx").open("ab") as file:
            file.write(content[9000:])
        traffic.wait_for(2)
        write(models / "m/2/model.onnx", b"\xff" * 100)
        assert "an update failed" in wait_until(lambda: reason(server, version=2))
        traffic.wait_for(2)
    server.wait_for_log("version 2: the file is not an ONNX model, or is cut short; what was")


def test_weights_that_are_overwritten_in_place_count_only_once_the_writer_is_done(
    start_server, models
):
    put_model(models / "m/model.onnx", 1, external=True)
    server, half = start_server(models, QUICK_POLL), np.full(64 * 32, 2, np.float32).tobytes()
    with flawless_traffic(server, 1, 2) as traffic:
        with (models / "m/weights.bin").open("r+b", buffering=0) as weights:
            weights.write(half)
            pass_looks(server, models)
            traffic.wait_for(1)
            weights.write(half)
        (models / "m/model.onnx").touch()
        traffic.wait_for(2)


@pytest.mark.parametrize("file", ["model.onnx", "weights.bin"])
def test_cp_over_a_live_file(start_server, models, tmp_path, file):
    for folder, fill in ((models / "m", 1), (tmp_path / "new", 2)):
        put_model(folder / "model.onnx", fill, external=file == "weights.bin")
    server = start_server(models, QUICK_POLL)
    with flawless_traffic(server, 1, 2) as traffic:
        os.truncate(models / "m" / file, 0)  # As `cp` begins.
        traffic.wait_for(1)
        subprocess.run(["cp", tmp_path / "new" / file, models / "m" / file], check=True)
        (models / "m/model.onnx").touch()
        traffic.wait_for(2)


def test_a_graph_and_its_weights_are_switched_together(start_server, models, tmp_path):
    def export(folder, factor, fill):
        graph = f"""g (float[n, 64] x) => (float[n, 64] y) {{
            k = Constant<value_float = {factor}.0>()
            product = MatMul(x, w)
            y = Mul(product, k)
        }}"""
        model = zoo.from_text(graph)
        model.graph.initializer.extend(zoo.matmul(64, fill).graph.initializer)
        zoo.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")

    def wait_for_file(name):
        wait_until(lambda: f"an update is waiting for '{name}'" in reason(server))

    for folder, factor, fill in ((models / "m", 3, 7), (tmp_path / "new", 5, 11)):
        export(folder, factor, fill)
    shutil.copytree(models / "m", tmp_path / "old")
    server = start_server(models, QUICK_POLL, WITH_ADMIN)
    with flawless_traffic(server, 21, 55, 33) as traffic:
        shutil.copy(tmp_path / "new/model.onnx", models / "m")
        wait_for_file("weights.bin")
        shutil.copy(tmp_path / "new/weights.bin", models / "m")
        traffic.wait_for(55)
        shutil.copy(tmp_path / "old/weights.bin", models / "m")
        wait_for_file("model.onnx")
        shutil.copy(tmp_path / "old/model.onnx", models / "m")
        traffic.wait_for(21)
        shutil.copy(tmp_path / "new/weights.bin", models / "m")
        wait_for_file("model.onnx")
        assert 33 not in traffic.answers
        assert server.http.post("/v2/repository/models/m/load", headers=ADMIN).is_success
        traffic.wait_for(33)
    server.wait_for_log("waiting for 'weights.bin' to go with the new 'model.onnx'")

    (models / "m/model.onnx").unlink()
    wait_until(lambda: not ready(server))
    shutil.copy(tmp_path / "new/model.onnx", models / "m")
    wait_until(lambda: "waiting for 'weights.bin'" in reason(server))
    (models / "m/weights.bin").touch()
    wait_until(lambda: ready(server))
    wait_until_served(server, "m", 1)
    assert fill_of(server) == 55


def test_a_kubernetes_volume_swap_with_the_same_size_and_time(start_server, models):
    for fill in (1, 2):
        os.utime(put_model(models / f"..v{fill}/m.onnx", fill), (0, 0))
    (models / "..data").symlink_to("..v1")
    (models / "m.onnx").symlink_to("..data/m.onnx")
    server = start_server(models, QUICK_POLL)
    with flawless_traffic(server, 1, 2) as traffic:
        (models / "..data_tmp").symlink_to("..v2")
        (models / "..data_tmp").replace(models / "..data")
        shutil.rmtree(models / "..v1")
        traffic.wait_for(2)


def test_a_folder_that_cannot_be_read_for_a_while(start_server, models, tmp_path):
    put_model(models / "m/1/model.onnx", 1)
    (other := tmp_path / "other").mkdir()
    server = start_server(models, other, QUICK_POLL)
    with flawless_traffic(server, 1, 2) as traffic:
        # Permissions do not stop root, but a link to itself stops anyone.
        models.rename(tmp_path / "away")
        models.symlink_to(models)
        pass_looks(server, other)
        traffic.wait_for(1)
        assert metric(server.http, "onnxserve_sources_unusable") == 1
        put_model(tmp_path / "away/m/2/model.onnx", 2)
        models.unlink()
        (tmp_path / "away").rename(models)
        traffic.wait_for(2)
    server.wait_for_log("cannot be read")
    assert metric(server.http, "onnxserve_sources_unusable") == 0


def test_a_rollback_is_not_held_up_by_a_version_that_is_unreadable_or_being_written(
    start_server, models
):
    for version in (1, 2):
        put_model(models / f"m/{version}/model.onnx", version)
    (models / "m/3").mkdir()
    (models / "m/3/model.onnx").symlink_to("nowhere")
    (models / "loop").symlink_to("loop")
    server = start_server(models, QUICK_POLL)
    assert "cannot be read" in reason(server, version=3)
    with flawless_traffic(server, 2, 1) as traffic, write(models / "m/4/model.onnx", "").open("wb"):
        shutil.rmtree(models / "m/2")
        traffic.wait_for(1)


def test_a_volume_that_goes_away_keeps_its_models(start_server, models, tmp_path):
    put_model(tmp_path / "store/m/model.onnx", 1)
    (other := tmp_path / "other").mkdir()
    models.mkdir()
    (models / "m").symlink_to(tmp_path / "store/m")
    server = start_server(models, other, QUICK_POLL)
    with flawless_traffic(server, 1) as traffic:
        (tmp_path / "store").rename(tmp_path / "store.away")
        pass_looks(server, other)
        models.rename(tmp_path / "models.away")
        models.mkdir()
        pass_looks(server, other)
        traffic.wait_for(1)


def test_a_changed_config_reloads_and_a_broken_one_does_not(start_server, models):
    for version in (1, 2):
        put_model(models / f"m/{version}/model.onnx", version)
    server = start_server(models, QUICK_POLL)

    def log_id():
        return server.http.get("/v1/models/m/metadata").json()["session"]["log_id"]

    with flawless_traffic(server, 2, 1) as traffic:
        write(models / "m/config.yaml", "session: {log_id: second}")
        wait_until(lambda: log_id() == "second")
        write(models / "m/config.yaml", "session: {log_idd: third}")
        assert "did you mean 'log_id'?" in wait_until(lambda: reason(server, version=2))
        assert log_id() == "second"
        write(models / "m/config.yaml", "versions: [1]")
        traffic.wait_for(1)


def test_the_cache_is_safe_to_delete(start_server, models):
    put_model(models / "m/1/model.onnx", 1, external=True)
    server = start_server(models, QUICK_POLL)
    with flawless_traffic(server, 1, 2) as traffic:
        shutil.rmtree(server.cache, ignore_errors=True)
        traffic.wait_for(1)
        put_model(models / "m/2/model.onnx", 2, external=True)
        traffic.wait_for(2)


def test_a_new_worker_serves_what_the_old_one_did_whatever_became_of_the_files(
    start_server, models
):
    for name in ("m", "gone"):
        put_model(models / f"{name}.onnx", 1)
    server = start_server(models, "--poll-interval=0")
    (models / "gone.onnx").unlink()
    shutil.rmtree(next(server.cache.glob("*/m.onnx")).parent)
    server.replace_worker()
    assert (fill_of(server), fill_of(server, "gone")) == (1, 1)


def test_a_filtered_request_is_answered_by_the_loaded_model_too(start_server, models):
    graph = "g (float x) => (float a, float b) {{ a = {}(x) b = Exp(x) }}"
    zoo.save(zoo.from_text(graph.format("Neg")), models / "m.onnx")
    server = start_server(models, "--poll-interval=0")
    zoo.save(zoo.from_text(graph.format("Abs")), models / "m.onnx")
    assert CLIENTS["plain-json"](server).infer("m", {"x": np.array(2, np.float32)}, ["a"]) == {
        "a": -2
    }


def test_the_old_version_closes_only_after_its_last_request(start_server, models):
    zoo.write(models / "m/1", "loop")
    server = start_server(models, QUICK_POLL)
    with server.calling("m", zoo.ENDLESS) as endless:
        put_model(models / "m/2/model.onnx", 2)
        wait_until(lambda: ready(server) == {("m", 2)})
        wait_until_served(server, "m", 2)
        assert fill_of(server) == 2
        assert not endless.done()


def test_a_removed_model_goes_and_an_empty_folder_is_waited_on(start_server, models):
    models.mkdir()
    server = start_server(models, QUICK_POLL)
    server.wait_for_log("put NAME.onnx")
    assert server.http.get("/v2/health/ready").status_code == 503
    put_model(models / "m.onnx", 1)
    wait_until(lambda: server.http.get("/v2/health/ready").is_success)
    (models / "m.onnx").unlink()
    wait_until(lambda: server.http.get("/v1/models").json()["models"] == [])


def test_a_slow_load_stalls_neither_liveness_nor_another_model(start_server, models):
    put_model(models / "a.onnx", 1)  # Named so that it loads first.
    zoo.write(models, "loop")
    write(models / "loop.yaml", f"samples: [{{steps: [{2**62}]}}]")
    server = start_server(models, wait=False)
    assert server.http.get("/v2/health/live").is_success
    wait_until(lambda: ready(server) == {("a", 1)})
    wait_until_served(server, "a", 1)
    with flawless_traffic(server, 1, model="a"):
        loading = server.http.post("/v1/models/loop:predict", json={"inputs": [1]})
        assert (loading.status_code, loading.headers["retry-after"]) == (503, "1")
        assert server.http.get("/v2/health/ready").status_code == 503
    server.process.terminate()
    assert server.process.wait(timeout=10) == 0
