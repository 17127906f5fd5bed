"""An update of several files counts only once all of them have arrived."""

import itertools
import shutil

import pytest

from onnxserve.repository import arrivals
from onnxserve.repository.cache import Cache
from support.folders import catalog_of, put_model, write

FILES = ("1/model.onnx", "1/weights.bin", "tokenizer.json", "labels.txt")


class Deployment:
    """One model's folder, and what the supervisor would do at each look."""

    def __init__(self, root):
        self.folder, self.new = root / "models/m", root / "new"
        for fill, folder in enumerate((self.folder, self.new)):
            put_model(folder / "1/model.onnx", fill, external=True)
            for name in FILES[2:]:
                write(folder / name, str(fill))
        write(self.folder / "config.yaml", "labels: labels.txt")
        self.catalog, self.cache = catalog_of(root / "models"), Cache(root / "cache", 2**30)
        self.serve(arrivals.as_found(self.listed()))

    def listed(self, number=1):
        return self.catalog.scan()["m"].versions[number]

    def serve(self, matched):
        self.matched = matched.with_copy(self.cache.copy_of(matched.version.files).path)

    def waits_for(self, number=1):
        try:
            self.serve(arrivals.after_update(self.matched, self.listed(number), is_serving=True))
        except arrivals.Waiting as waiting:
            return str(waiting).removeprefix("waiting for ").partition(" to go")[0]
        return ""

    def arrive(self, name):
        # By a rename, since two writes within one tick of the clock have the same time.
        shutil.copy(self.new / name, self.folder / ".part").replace(self.folder / name)


@pytest.fixture
def deployment(tmp_path):
    return Deployment(tmp_path)


@pytest.mark.parametrize("order", list(itertools.permutations(FILES)), ids=" ".join)
def test_in_any_order(deployment, order):
    """The new graph has the bytes of the old one, as after training again."""
    before = deployment.matched.version.config.labels, deployment.matched.copy.read_bytes()
    for name in order[:-1]:
        deployment.arrive(name)
        awaited = deployment.waits_for()
        assert bool(awaited) == (name != order[0] or name != "1/model.onnx")
    assert awaited.endswith(order[-1].removeprefix("1/") + "'")
    assert "," not in awaited
    deployment.arrive(order[-1])
    assert deployment.waits_for() == ""
    assert deployment.matched.version.config.labels != before[0]
    assert deployment.matched.copy.read_bytes() == before[1]


def test_neither_chmod_nor_an_old_touch_is_an_arrival(deployment, monkeypatch):
    deployment.arrive("1/model.onnx")
    assert deployment.waits_for() == ""
    for name in FILES[1:3]:
        deployment.arrive(name)
    (deployment.folder / "labels.txt").chmod(0o600)
    assert deployment.waits_for() == "'../labels.txt'"
    monkeypatch.setattr(arrivals, "_MAX_HEAD_START_NS", -(10**12))
    assert deployment.waits_for() == "'model.onnx', '../labels.txt'"


def test_a_tokenizer_that_has_gone_is_waited_for_and_a_changed_config_is_not(deployment):
    write(deployment.folder / "config.yaml", "labels: [inline]")
    assert deployment.waits_for() == ""
    (deployment.folder / "tokenizer.json").unlink()
    assert deployment.waits_for().startswith("'../tokenizer.json', which it had before")


def test_shared_files_may_follow_a_new_version(deployment):
    shutil.copytree(deployment.new / "1", deployment.folder / "2")
    deployment.serve(arrivals.as_found(deployment.listed(2), [deployment.matched]))
    deployment.arrive("labels.txt")
    assert deployment.waits_for(2) == "'../tokenizer.json'"
    deployment.arrive("tokenizer.json")
    assert deployment.waits_for(2) == ""
