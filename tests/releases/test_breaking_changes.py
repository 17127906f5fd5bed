"""A version that cannot take the requests of the one before it."""

import pytest

from support import zoo
from support.folders import ADMIN, index, put_model, write
from support.releases import add_model, answering, load, put_release, status_of

NARROW = zoo.matmul(3, 2)
CHANGE = "it would break callers of version 1: input 'x' was float32["


def upload(server, name, version):
    path = f"/v1/models/{name}/versions/{version}"
    return server.http.put(path, content=NARROW.SerializeToString(), headers=ADMIN)


def test_the_reply_the_log_and_the_status_say_what_differs(releasing, repository):
    add_model(releasing, repository / "warned", (1,))
    reply = upload(releasing, "warned", 2).json()
    assert reply["state"] == "READY"
    assert reply["warning"].startswith(CHANGE) and "output 'y' was" in reply["warning"]
    releasing.wait_for_log(f"model 'warned' version 2: {CHANGE}")
    assert status_of(releasing, "warned")["versions"][-1]["warning"] == reply["warning"]
    assert "warning" not in upload(releasing, "warned", 3).json()


def test_it_is_held_back_until_a_release_names_it(releasing, repository):
    add_model(releasing, repository / "held", (1,))
    write(repository / "held/config.yaml", "breaking_changes: hold")
    load(releasing, "held")
    refusal = upload(releasing, "held", 2)
    assert (refusal.status_code, CHANGE in refusal.text) == (409, True)
    assert not (repository / "held/2").exists()
    zoo.save(NARROW, repository / "held/2/model.onnx")
    assert CHANGE in load(releasing, "held").text
    assert answering(releasing, "held") == 1
    labelled = put_release(releasing, "held", traffic={"1": 100}, version_labels={"next": 2})
    assert labelled.status_code == 200, labelled.text
    assert index(releasing)["held", 2][0] == "READY"
    assert "held back" in put_release(releasing, "held").text
    assert answering(releasing, "held") == 1


def arrive(server, folder, kinds, config="breaking_changes: hold"):
    """All at once, as at a start. `o` is the old form, `n` a narrow one, and `N` has `warn`."""
    hidden = folder.with_name(f".{folder.name}")
    for version, kind in enumerate(kinds, 1):
        if kind == "o":
            put_model(hidden / f"{version}/model.onnx", version)
        else:
            zoo.save(NARROW, hidden / f"{version}/model.onnx")
        if kind == "N":
            write(hidden / f"{version}/config.yaml", "breaking_changes: warn")
    write(hidden / "config.yaml", config)
    hidden.rename(folder)
    load(server, folder.name)


def serving(server, name):
    versions = status_of(server, name)["versions"]
    return [int(each["version"]) for each in versions if each["state"] == "ready"]


@pytest.mark.parametrize(
    ("kinds", "version"), [("on", 1), ("ono", 3), ("onn", 1), ("oonnn", 2), ("oNn", 3), ("oNno", 3)]
)
def test_a_start_holds_back_the_same_versions(releasing, repository, kinds, version):
    name = f"start-{kinds}-{version}"
    arrive(releasing, repository / name, kinds)
    assert serving(releasing, name) == [version]


def test_a_version_that_the_config_rules_out_holds_none_back(releasing, repository):
    arrive(releasing, repository / "chosen", "on", "breaking_changes: hold\nversions: [2]")
    assert serving(releasing, "chosen") == [2]


def test_it_takes_over_once_the_older_one_is_deleted(releasing, repository):
    arrive(releasing, repository / "cleared", "on")
    assert releasing.http.delete("/v1/models/cleared/versions/1", headers=ADMIN).is_success
    assert serving(releasing, "cleared") == [2]


def test_setting_hold_warns_of_what_a_restart_would_undo(releasing, repository):
    arrive(releasing, repository / "late", "onn", "breaking_changes: warn")
    write(repository / "late/config.yaml", "breaking_changes: hold")
    load(releasing, "late")
    assert serving(releasing, "late") == [3]
    warning = status_of(releasing, "late")["versions"][-1]["warning"]
    assert warning.startswith(f"a restart would hold it back, as {CHANGE}")
