"""More models than a look reads at once."""

import concurrent.futures
import time

import pytest

from onnxserve.repository import catalog as catalogs
from onnxserve.repository import footprint
from support.folders import NO_POLL, catalog_of, index, model_bytes, put_model, write
from support.metrics import metric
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
        assert server.errors().count("\n") == 1


@pytest.fixture
def only_footprints(monkeypatch):
    """No model is listed in full for safety's sake, and a file's time counts at once."""
    monkeypatch.setattr(catalogs, "_FEW_MODELS", 0)
    monkeypatch.setattr(catalogs, "_LISTED_IN_FULL_PER_LOOK", 0)
    monkeypatch.setattr(footprint, "_COARSEST_TIME_NS", 20_000_000)


CHANGES = {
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
    (root / "linked.onnx").symlink_to(tmp_path / "away.onnx")
    write(root / "m/config.yaml", "labels: labels.txt")
    write(root / "m/labels.txt", "a")
    write(root / "m/release.yaml", "version_labels: {a: 1}")
    arguments = (root, f"--config={write(tmp_path / 'defaults.yaml', 'warmup: true')}")
    catalog, written_ns = catalog_of(*arguments), time.time_ns()
    wait_until(lambda: not footprint.is_recent((written_ns,), time.time_ns()))
    before = catalog.scan()
    with monkeypatch.context() as watching:
        watching.setattr(catalog, "_list", lambda place: pytest.fail(f"{place} was listed"))
        assert catalog.scan() == before
    CHANGES[change](root)
    assert before != catalog.scan() == catalog_of(*arguments).scan()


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
