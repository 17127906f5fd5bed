"""More models than a look reads at once."""

import concurrent.futures
import errno
import os
import time

import pytest

from onnxserve.repository import catalog as catalogs
from onnxserve.repository import footprint, places
from support.folders import NO_POLL, catalog_of, index, model_bytes, put_model, write
from support.metrics import metric
from support.pipelines import put_code
from support.server import Server, wait_until
from support.traffic import WIDTH

COUNT = 300


def put_many(folder):
    content = model_bytes(1)
    for number in range(COUNT):
        write(folder / (f"m{number}/1/model.onnx" if number % 2 else f"m{number}.onnx"), content)


def test_each_worker_loads_for_itself_and_the_rest_is_read_after_the_start(tmp_path):
    put_many(tmp_path)
    write(tmp_path / "m297/config.yaml", "pinned: true")
    write(tmp_path / "m299/1/model.onnx", "no model")
    flags = ("--load=on-demand", "--max-model-memory=2MiB", "--workers=2", "--load-model=m298")
    with Server(tmp_path, *flags, NO_POLL) as server:
        assert metric(server.http, "onnxserve_models", state="loaded") == 2
        wait_until(lambda: index(server)["m299", 1][0] == "UNAVAILABLE")
        # The index is the supervisor's, and may be ahead of this worker.
        wait_until(lambda: "m299" not in server.http.get("/v1/models").json()["models"])
        assert len(server.http.get("/v1/models").json()["models"]) == COUNT - 1
        assert len(server.http.get("/metrics").text.splitlines()) < 150

        def call(number):
            path, body = f"/v1/models/m{number % 20}:predict", {"instances": [[1] * WIDTH]}
            reply = server.http.post(path, json=body, headers={"connection": "close"})
            return reply.raise_for_status().json()["predictions"][0][0]

        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            assert set(threads.map(call, (7 * each % 53 for each in range(120)))) == {WIDTH}
        wait_until(lambda: metric(server.http, "onnxserve_model_memory_bytes") <= 2 * 2**20)
        assert index(server)["m297", 1] == index(server)["m298", 1] == ("READY", "")
        server.wait_for_log("cannot load model 'm299'")
        assert server.errors().count("\n") == 1


@pytest.fixture
def only_footprints(monkeypatch):
    """No model is listed in full for safety's sake, and a file's time counts at once."""
    monkeypatch.setattr(catalogs, "_FEW_MODELS", 0)
    monkeypatch.setattr(catalogs, "_LISTED_IN_FULL_PER_LOOK", 0)
    monkeypatch.setattr(footprint, "_COARSEST_TIME_NS", 20_000_000)


def overwrite_keeping_times(path):
    before = path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def turn(link, target):
    link.with_name(".new").symlink_to(target)
    link.with_name(".new").replace(link)


def settled_catalog(*arguments):
    catalog, written_ns = catalog_of(*arguments), time.time_ns()
    wait_until(lambda: not footprint.is_recent((written_ns,), time.time_ns()))
    return catalog


CHANGES = {
    "times put back": lambda root: overwrite_keeping_times(root / "m/1/weights.bin"),
    "link turned": lambda root: turn(root.parent / "current", "blue"),
    "tokenizer overwritten": lambda root: overwrite_keeping_times(root / "tokenizer.json"),
    "pooling beside a file": lambda root: write(root / "1_Pooling/config.json", "{}"),
    "new version": lambda root: put_model(root / "m/2/model.onnx", 2),
    "file in an empty version": lambda root: put_model(root / "m/3/model.onnx", 2),
    "overwritten": lambda root: write(root / "m/1/model.onnx", "no model"),
    "weights": lambda root: write(root / "m/1/weights.bin", "other"),
    "config": lambda root: write(root / "m/config.yaml", "warmup: false"),
    "labels": lambda root: write(root / "m/labels.txt", "b"),
    "version's config": lambda root: write(root / "m/1/config.yaml", "warmup: false"),
    "config beside a folder": lambda root: write(root / "m.yaml", "warmup: false"),
    "config beside a file": lambda root: write(root / "lone.yaml", "warmup: false"),
    "config of the repository": lambda root: write(root / "config.yaml", "warmup: false"),
    "tokenizer": lambda root: write(root / "m/tokenizer.json", "{}"),
    "release": lambda root: write(root / "m/release.yaml", "version_labels: {b: 1}"),
    "defaults": lambda root: write(root.parent / "defaults.yaml", "warmup: false"),
    "link's target": lambda root: put_model(root.parent / "away.onnx", 1),
    "rival": lambda root: put_model(root / "m.onnx", 1),
    "removal": lambda root: (root / "lone.onnx").unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_is_listed_again_only_after_a_change(
    tmp_path, monkeypatch, only_footprints, change
):
    root = tmp_path / "models"
    put_model(root / "m/1/model.onnx", 1, external=True)
    put_model(root / "lone.onnx", 1)
    (root / "m/3").mkdir()
    (root / "1_Pooling").mkdir()
    write(root / "tokenizer.json", "{}")
    for colour in ("blue", "green"):
        put_model(tmp_path / colour / "1/model.onnx", 1)
    turn(tmp_path / "current", "green")
    (root / "turned").symlink_to(tmp_path / "current")
    (root / "linked.onnx").symlink_to(tmp_path / "away.onnx")
    write(root / "m/config.yaml", "labels: labels.txt")
    write(root / "m/labels.txt", "a")
    write(root / "m/release.yaml", "version_labels: {a: 1}")
    arguments = (root, f"--config={write(tmp_path / 'defaults.yaml', 'warmup: true')}")
    catalog = settled_catalog(*arguments)
    before = catalog.scan()
    with monkeypatch.context() as watching:
        watching.setattr(catalog.lister, "_list", lambda place: pytest.fail(f"{place} was listed"))
        assert catalog.scan() == before
    CHANGES[change](root)
    assert before != catalog.scan() == catalog_of(*arguments).scan()


def test_each_of_very_many_version_folders_is_watched(tmp_path, monkeypatch, only_footprints):
    monkeypatch.setattr(footprint, "_MAX_ENTRIES", 1)
    for number in range(1, 5):
        (tmp_path / f"m/{number}").mkdir(parents=True)
    for number in range(1, 5):
        catalog = settled_catalog(f"--model-repository={tmp_path}")
        catalog.scan()
        put_model(tmp_path / f"m/{number}/model.onnx", 1)
        assert number in catalog.scan()["m"].versions


def test_a_new_file_deep_in_a_python_model_is_seen(tmp_path, only_footprints):
    put_code(tmp_path / "m", "def predict(inputs): return inputs")
    (tmp_path / "m/a/b/c").mkdir(parents=True)
    catalog = settled_catalog(tmp_path, "--allow-python")
    catalog.scan()
    added = write(tmp_path / "m/a/b/c/helper.py", "")
    assert added in catalog.scan()["m"].versions[1].paths()


def test_a_link_that_is_turned_during_a_listing_is_followed(tmp_path, monkeypatch, only_footprints):
    for colour in ("blue", "green"):
        put_model(tmp_path / colour / "m/1/model.onnx", 1)
    turn(tmp_path / "current", "green")
    catalog = settled_catalog(tmp_path / "current")

    def turn_first(*arguments):
        turn(tmp_path / "current", "blue")
        return footprint.footprint_of(*arguments)

    with monkeypatch.context() as racing:
        racing.setattr(catalogs, "footprint_of", turn_first)
        before = catalog.scan()
    assert before != catalog.scan() == catalog_of(tmp_path / "current").scan()


@pytest.mark.parametrize(
    "reader", ["lister.examine", "release_files.decode_text"], ids=["model", "release"]
)
def test_a_file_that_the_disk_failed_to_give_is_read_again(
    tmp_path, monkeypatch, only_footprints, reader
):
    def fail(*_, **__):
        raise OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))

    put_model(tmp_path / "m/1/model.onnx", 1)
    write(tmp_path / "m/release.yaml", "version_labels: {a: 1}")
    catalog = settled_catalog(tmp_path)
    with monkeypatch.context() as failing:
        failing.setattr(f"onnxserve.repository.{reader}", fail)
        before = catalog.scan()
    assert before != catalog.scan() == catalog_of(tmp_path).scan()


def test_a_mount_whose_folders_keep_their_times_is_read_at_every_look(
    tmp_path, monkeypatch, only_footprints
):
    true_mark_of = footprint.mark_of

    def mark_of(path):
        return (1, 1, 0, 1, 1) if os.path.isdir(path) else true_mark_of(path)  # noqa: PTH112

    for module in (footprint, places):
        monkeypatch.setattr(module, "mark_of", mark_of)
    monkeypatch.setattr(footprint, "file_system_of", lambda _: "fuse.gcsfuse")
    monkeypatch.setattr(footprint, "_is_timeless", footprint._is_timeless.__wrapped__)
    monkeypatch.setattr(places, "_MAX_ENTRIES_READ_EACH_TIME", 0)
    put_model(tmp_path / "m/1/model.onnx", 1)
    catalog = settled_catalog(tmp_path)
    catalog.scan()
    for path in ("m/2/model.onnx", "new/1/model.onnx"):
        put_model(tmp_path / path, 1)
    found = {name: set(each.versions) for name, each in catalog.scan().items()}
    assert found == {"m": {1, 2}, "new": {1}}


def test_looks_come_to_every_unused_model_in_turn(tmp_path, only_footprints):
    put_many(tmp_path)
    catalog = catalog_of(tmp_path)
    assert all(each.unread_versions == (1,) for each in catalog.look(bool, in_use=[]).values())
    while catalog.read_on():
        pass
    assert all(each.versions for each in catalog.take_changes().values())
    for number in range(1, COUNT, 2):
        write(tmp_path / f"m{number}/2/model.onnx", "")
    assert len(catalog.unaccepted(in_use=[])) < COUNT // 2
    catalog.unaccepted(in_use=[])
    assert len(catalog.unaccepted(in_use=[])) == COUNT // 2
