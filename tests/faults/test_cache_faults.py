"""A cache that is deleted or unusable, and files that go bad under a model that serves."""

import contextlib
import errno
import os
import re
import resource
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

from onnxserve.core.errors import LoadFailed, MachineFault, is_machine_fault
from onnxserve.repository.cache import Cache
from support import zoo
from support.clients import CLIENTS
from support.folders import (
    ADMIN,
    QUICK_POLL,
    WITH_ADMIN,
    catalog_of,
    model_bytes,
    put_model,
    reason,
    write,
)
from support.metrics import metric
from support.refusals import refused
from support.server import Server, wait_until
from support.traffic import fill_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(models):
    put_model(models / "m/model.onnx", 1, external=True)
    with Server(models, QUICK_POLL, WITH_ADMIN, "--workers=2") as running:
        yield running


@contextlib.contextmanager
def unusable(cache):
    def put_file_in_its_place():  # The server may be quicker to make the folder again.
        shutil.rmtree(cache, ignore_errors=True)
        with contextlib.suppress(IsADirectoryError):
            return write(cache, "")

    wait_until(put_file_in_its_place)
    try:
        yield
    finally:
        cache.unlink()


def wait_for_model(server, name):
    wait_until(lambda: server.http.get(f"/v2/models/{name}/ready").is_success, timeout_s=90)


def test_a_model_that_came_while_the_cache_was_unusable_is_tried_again(server, models):
    def delays_s():
        return re.findall(r"'late'.* into the cache.*trying again in (\S+) s", server.errors())

    with unusable(server.cache):
        put_model(models / "late.onnx", 2)
        write(models / "junk.onnx", "junk")
        wait_until(lambda: len(delays_s()) >= 2)
        assert metric(server.http, "onnxserve_model_state", model="late", state="failed") == 1
        upload = server.http.put("/v1/models/u/versions/1", content=model_bytes(1), headers=ADMIN)
        assert (upload.status_code, "the cache" in upload.text) == (503, True)
    wait_for_model(server, "late")
    assert delays_s()[:2] == ["0.5", "1"]
    assert (fill_of(server, "late"), reason(server, "late")) == (2, "")
    server.wait_for_log("cannot load model 'junk'")
    assert server.errors().count("cannot load model 'junk'") == 1


def test_a_load_that_found_no_free_file_is_tried_again(server, models):
    worker = server.workers()[0]
    limits = worker.rlimit(resource.RLIMIT_NOFILE)
    assert server.http.get("/").is_success  # The connection is there before the files run out.
    worker.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        put_model(models / "starved.onnx", 3)
        wait_until(lambda: re.search("'starved'.*Too many open files.*again", server.errors()))
    finally:
        worker.rlimit(resource.RLIMIT_NOFILE, limits)
    wait_for_model(server, "starved")


def test_some_outputs_alone_get_the_same_answer_without_the_cache(server, models):
    model = zoo.from_text("""g (float[1, 512] x, int64[1] at)
            => (float[1, 512] a, float[1, 1] b) {
        a = Add(x, w)
        b = Gather<axis = 1>(x, at)
    }""")
    weights = np.arange(512, dtype=np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights * 0, "unused"))
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    zoo.save(model, models / ".heads/model.onnx", save_as_external_data=True, location="weights")
    (models / ".heads").rename(models / "heads")
    wait_for_model(server, "heads")
    client = CLIENTS["v2-rest-binary"](server)
    inputs = {"x": np.ones((1, 512), np.float32), "at": np.array([512])}
    with unusable(server.cache):
        with refused(400):  # The whole graph rejects it.
            client.infer("heads", inputs)
        assert (client.infer("heads", inputs, ["a"])["a"] == weights + 1).all()


def test_a_new_worker_takes_no_model_from_the_others_and_gets_it_from_no_source(server, models):
    def update(state):
        return metric(server.http, "onnxserve_model_update", model="m", state=state)

    assert (update("failed"), update("waiting")) == (None, None)
    write(models / "m/weights.bin", (models / "m/weights.bin").read_bytes()[::-1])
    wait_until(lambda: update("waiting"))
    write(models / "m/model.onnx", "junk")
    wait_until(lambda: update("failed"))
    assert update("waiting") is None

    lost, kept = server.workers()
    with unusable(server.cache):
        lost.kill()
        wait_until(lambda: "a new worker cannot load model" in server.errors(), timeout_s=90)
        assert set(server.on_fresh_connections("/v2/models/m/ready")) == {200}
    kept.kill()
    wait_until(lambda: kept not in server.workers())
    wait_until(lambda: set(server.on_fresh_connections("/v2/models/m/ready")) == {200})
    with contextlib.suppress(Exception):  # Its connection may have been to a worker that is gone.
        server.http.get("/")
    assert fill_of(server) == 1


def test_a_model_whose_files_disappear_shows_unless_it_was_deleted_on_request(server, models):
    def removed(name):
        return metric(server.http, "onnxserve_model_removed", model=name)

    for name in ("lost", "retired"):
        put_model(models / f"{name}.onnx", 1)
        wait_for_model(server, name)
    assert removed("lost") is None
    assert server.http.delete("/v1/models/retired/versions/1", headers=ADMIN).is_success
    (models / "lost.onnx").unlink()
    wait_until(lambda: removed("lost"))
    assert removed("retired") is None
    put_model(models / "lost.onnx", 1)
    wait_until(lambda: removed("lost") is None)


def test_a_config_that_the_disk_failed_to_give_is_read_again(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    put_model(tmp_path / "m.onnx", 1)
    write(tmp_path / "m.yaml", "warmup: false")
    catalog = catalog_of(tmp_path)
    with monkeypatch.context() as failing:
        failing.setattr(Path, "read_bytes", fail)
        assert "Input/output error" in catalog.scan()["m"].problem
    assert catalog.scan()["m"].versions[1].config.warmup is False


@pytest.mark.parametrize(
    ("cause", "is_the_machines"),
    [
        *(
            (OSError(number, os.strerror(number)), True)
            for number in (errno.EMFILE, errno.ENFILE, errno.EIO, errno.ENOMEM, errno.ENOSPC)
        ),
        (MemoryError(), True),
        (RuntimeError("can't start new thread"), True),
        (RuntimeError("Load model from m.onnx failed:system error number 24"), True),
        (RuntimeError("Load model from m.onnx failed:Protobuf parsing failed."), False),
        (None, False),
    ],
)
def test_whose_fault_a_failed_load_is(cause, is_the_machines):
    failure = LoadFailed("it does not load")
    failure.__context__ = cause
    assert is_machine_fault(failure) == is_the_machines


def test_an_error_that_is_its_own_cause_is_judged():
    error = ValueError("itself")
    error.__cause__ = error
    assert not is_machine_fault(error)


def test_a_cache_in_the_temporary_folder_is_not_taken_over_by_another_user(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(write(tmp_path / "a file", "")))
    cache, uid = Cache(None, 2**30), os.getuid()
    (listing,) = catalog_of(put_model(tmp_path / "m.onnx", 1)).scan().values()
    assert cache.copy_of(listing.versions[1].files).path.is_relative_to(tmp_path)
    monkeypatch.setattr(Path, "lstat", lambda _: types.SimpleNamespace(st_uid=uid + 1))
    with pytest.raises(MachineFault, match="belongs to another user"):
        cache.copy_of(listing.versions[1].files)
