"""A version that cannot take the requests of the one before it."""

from support import zoo
from support.folders import ADMIN, index, put_model, write
from support.releases import add_model, answering, load, put_release, status_of
from support.server import wait_until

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
    wait_until(lambda: f"model 'warned' version 2: {CHANGE}" in releasing.errors())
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


def test_a_start_holds_it_back_too(releasing, repository):
    for name, versions in (("restarted", (1,)), ("mended", (1, 3))):
        for version in versions:
            put_model(repository / f".{name}/{version}/model.onnx", version)
        zoo.save(NARROW, repository / f".{name}/2/model.onnx")
        write(repository / f".{name}/config.yaml", "breaking_changes: hold")
        (repository / f".{name}").rename(repository / name)
        load(releasing, name)
        assert answering(releasing, name) == versions[-1]
