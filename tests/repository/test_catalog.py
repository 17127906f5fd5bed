"""Which file and which settings each name stands for."""

import shutil
import time

import pytest

from onnxserve.repository.places import RepositoryPlaces
from support.folders import catalog_of, put_model, write


def log_id(name):
    return f"session: {{log_id: {name}}}"


def version_of(catalog, name="m", number=1):
    return catalog.scan()[name].versions[number]


@pytest.mark.parametrize(
    ("source", "model", "config"),
    [
        ("m=d/model.onnx", "d/model.onnx", "d/config.yaml"),
        ("d/m.onnx", "d/m.onnx", "d/config.yml"),
        ("d", "d/m.onnx", "d/config.yaml"),
        ("m=d/2/model.onnx", "d/2/model.onnx", "d/config.yaml"),
        ("m=d/onnx/model.onnx", "d/onnx/model.onnx", "d/config.yaml"),
        ("--model-repository=.", "m/1/model.onnx", "m/1/config.yaml"),
        ("--model-repository=.", "m/onnx/model.onnx", "m/onnx/config.yaml"),
        ("--model-repository=.", "m/model.onnx", "m/model.yaml"),
        ("--model-repository=.", "m/1/model.onnx", "m.yaml"),
    ],
)
def test_a_config_is_read_wherever_it_was_put(tmp_path, monkeypatch, caplog, source, model, config):
    monkeypatch.chdir(tmp_path)
    put_model(tmp_path / model, 1)
    write(tmp_path / config, log_id("found"))
    assert version_of(catalog_of(source)).config.session.log_id == "found"
    assert not caplog.messages


def test_a_named_file_has_its_folders_triton_config_but_not_its_versions(tmp_path):
    write(tmp_path / "config.pbtxt", "max_batch_size: 4 version_policy {specific {versions: 3}}")
    listing = catalog_of(put_model(tmp_path / "3/model.onnx", 1)).scan()["model"]
    assert (listing.versions[1].config.max_batch_size, listing.policy.specific) == (4, ())


def test_a_versions_config_wins_key_by_key_and_fails_alone(tmp_path):
    for path in ("1/model.onnx", "2/model.onnx", "2/other.onnx", "3/model.onnx", "4/model.onnx"):
        put_model(tmp_path / "m" / path, 1)
    write(tmp_path / "m/config.yaml", "labels: [a]\nsession: {log_id: all, log_severity_level: 3}")
    write(tmp_path / "m/2/config.yaml", f"labels: own.txt\nfile: other.onnx\n{log_id('two')}")
    write(tmp_path / "m/2/own.txt", "b")
    write(tmp_path / "m/3/config.yaml", "lables: [c]")
    write(tmp_path / "m/4/config.yaml", "versions: all")
    one, two, three, four = catalog_of(tmp_path).scan()["m"].versions.values()
    assert (one.config.labels, one.config.session.log_id, one.problem) == ({"": ("a",)}, "all", "")
    assert (two.config.labels, two.files.path.name) == ({"": ("b",)}, "other.onnx")
    assert (two.config.session.log_id, two.config.session.log_severity_level) == ("two", 3)
    assert three.problem.startswith("3/config.yaml: unknown key 'lables'")
    assert "belongs in m/config.yaml" in four.problem


@pytest.mark.parametrize(
    ("config", "content", "message"),
    [
        ("config.yaml", "epochs: 3\nnet: !!python/name:a.B\nlabels: [a]", "not model settings"),
        ("config.yaml", f"file: other.onnx\n{log_id('no')}", "is for other.onnx"),
        ("Config.YAML", log_id("no"), "is not read"),
        ("m.onnx.yaml", log_id("no"), "is not read"),
        ("m.yaml.txt", log_id("no"), "is not read"),
    ],
)
def test_a_config_that_is_not_the_models_is_named(tmp_path, caplog, config, content, message):
    write(tmp_path / config, content)
    version = version_of(catalog_of(put_model(tmp_path / "m.onnx", 1)))
    assert (version.problem, version.config_paths) == ("", ())
    (logged,) = caplog.messages
    assert config in logged
    assert message in logged


def test_the_servers_defaults_stay_below_its_flags_when_they_lie_beside_the_model(tmp_path):
    defaults = write(tmp_path / "config.yaml", "session: {execution_mode: parallel}")
    model = put_model(tmp_path / "m.onnx", 1)
    catalog = catalog_of(model, f"--config={defaults}", "--execution-mode=sequential")
    assert version_of(catalog).config.session.execution_mode == "sequential"


@pytest.mark.parametrize(
    ("sources", "other"),
    [(["a"], "a/m/1/model.onnx"), (["a", "b"], "b/m.onnx"), (["b/m.onnx", "a"], "b/m.onnx")],
)
def test_neither_of_two_models_of_one_name_wins(tmp_path, sources, other):
    paths = [put_model(tmp_path / each, 1) for each in ("a/m.onnx", other)]
    listing = catalog_of(*(tmp_path / each for each in sources)).scan()["m"]
    assert not listing.versions
    assert "have the same name" in listing.problem
    assert str(paths[0]) in listing.problem


def test_one_file_named_twice_and_a_folder_without_a_model_are_no_rivals(tmp_path):
    write(tmp_path / "m/config.yaml", "epochs: 3")
    assert not version_of(catalog_of(tmp_path, put_model(tmp_path / "m.onnx", 1))).problem


@pytest.mark.parametrize(
    ("served", "other"),
    [
        ("model.onnx", "last_year.onnx"),
        ("model.onnx", "onnx/model.onnx"),
        ("1/model.onnx", "1/last_year.onnx"),
        ("1/model.onnx", "model.onnx"),
    ],
)
def test_a_skipped_file_takes_over_only_when_it_is_picked(tmp_path, served, other):
    for name in (served, other):
        put_model(tmp_path / "m" / name, 1)
    catalog = catalog_of(tmp_path)
    assert version_of(catalog).files.path == tmp_path / "m" / served
    (tmp_path / "m" / served).unlink()
    for _ in range(2):
        assert f"{served} has gone, and {other} does not" in version_of(catalog).problem
    write(tmp_path / "m/config.yaml", f"file: {other.removeprefix('1/')}")
    assert not version_of(catalog).problem


def test_a_rollback_may_reach_the_unnumbered_version(tmp_path):
    for name in ("model.onnx", "2/model.onnx"):
        put_model(tmp_path / "m" / name, 1)
    catalog = catalog_of(tmp_path)
    assert list(catalog.scan()["m"].versions) == [2]
    shutil.rmtree(tmp_path / "m/2")
    assert not version_of(catalog).problem


@pytest.mark.parametrize("source", ["volume", "volume/m.onnx"])
def test_a_model_keeps_its_settings_while_its_volume_is_away(tmp_path, source):
    put_model(tmp_path / "volume/m.onnx", 1)
    write(tmp_path / "volume/m.yaml", log_id("kept"))
    catalog = catalog_of(tmp_path / source)
    before = catalog.look(is_trusted=bool)["m"].versions[1]
    (tmp_path / "volume").rename(tmp_path / "away")
    (tmp_path / "volume").mkdir()
    assert version_of(catalog).config.session.log_id == "kept"
    assert version_of(catalog).key() == before.key()


@pytest.mark.parametrize("lost", ["repository", "named.onnx", "folder", "defaults.yaml"])
def test_a_source_that_is_away_is_counted_and_logged_once(tmp_path, monkeypatch, caplog, lost):
    monkeypatch.chdir(tmp_path)
    for path in ("repository/a.onnx", "repository/b/model.onnx", "named.onnx", "folder/model.onnx"):
        put_model(tmp_path / path, 1)
    write(tmp_path / "defaults.yaml", "warmup: false")
    catalog = catalog_of("repository", "named.onnx", "folder", "--config=defaults.yaml")
    catalog.look(is_trusted=bool)
    assert catalog.count_unusable() == 0
    (tmp_path / lost).rename("away")
    assert len(catalog.look(is_trusted=bool)) == 4
    assert catalog.count_unusable() == 1
    (message,) = caplog.messages
    assert lost in message
    (tmp_path / "away").rename(lost)
    catalog.look()
    assert catalog.count_unusable() == 0


def test_a_look_that_hangs_is_counted(tmp_path, monkeypatch):
    catalog, counts, start_s = catalog_of(tmp_path), [], time.monotonic()

    def hang(_):
        for waited_s in (30, 90):
            with monkeypatch.context() as later:
                later.setattr(time, "monotonic", lambda waited_s=waited_s: start_s + waited_s)
                counts.append(catalog.count_unusable())

    monkeypatch.setattr(RepositoryPlaces, "refresh", hang)
    catalog.look()
    assert [*counts, catalog.count_unusable()] == [0, 1, 0]
