"""Index, load, unload and upload."""

from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
from onnx import helper

from support import zoo
from support.folders import (
    ADMIN,
    QUICK_POLL,
    WITH_ADMIN,
    index,
    model_bytes,
    put_model,
    ready,
    write,
)
from support.raw_http import RawConnection, head
from support.refusals import checked, refused
from support.server import Server, wait_until
from support.stubs import InferenceStub, v2_pb
from support.traffic import WIDTH, fill_of, flawless_traffic

pytestmark = pytest.mark.slow


def over_rest(server, action, name, headers=ADMIN):
    checked(server.http.post(f"/v2/repository/models/{name}/{action}", headers=headers))


def over_grpc(server, action, name, headers=ADMIN):
    method = f"RepositoryModel{action.title()}"
    request = getattr(v2_pb, f"{method}Request")(model_name=name)
    getattr(InferenceStub(server.channel), method)(request, metadata=list(headers.items()))


def upload(server, name, version, content, headers=ADMIN):
    path = f"/v1/models/{name}/versions/{version}"
    return checked(server.http.put(path, content=content, headers=headers)).json()


def delete(server, name, version, headers=ADMIN):
    path = f"/v1/models/{name}/versions/{version}"
    return checked(server.http.delete(path, headers=headers)).json()


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("manage", [over_rest, over_grpc])
def test_an_unloaded_model_stays_unloaded_on_every_worker_until_it_is_loaded(
    start_server, tmp_path, manage
):
    put_model(tmp_path / "m.onnx", 1)
    server = start_server(tmp_path, QUICK_POLL, WITH_ADMIN, "--workers=2")
    manage(server, "unload", "m")
    assert set(server.on_fresh_connections("/v2/models/m/ready")) == {404}
    put_model(tmp_path / "m.onnx", 2)
    put_model(tmp_path / "later.onnx", 3)
    wait_until(lambda: ready(server))
    assert index(server)["m", 1] == ("UNAVAILABLE", "unloaded")
    listed = InferenceStub(server.channel).RepositoryIndex(v2_pb.RepositoryIndexRequest(ready=True))
    assert [(each.name, each.state) for each in listed.models] == [("later", "READY")]
    manage(server, "load", "m")
    assert set(server.on_fresh_connections("/v2/models/m/ready")) == {200}
    assert fill_of(server) == 2


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    models = tmp_path_factory.mktemp("managed")
    put_model(models / "m/1/model.onnx", 1)
    put_model(models / "lone.onnx", 1)
    with Server(
        models,
        WITH_ADMIN,
        "--poll-interval=0",
        "--max-upload-bytes=2MiB",
        "--max-request-bytes=4kB",
    ) as server:
        yield server, models


@pytest.mark.parametrize("manage", [over_rest, over_grpc])
def test_with_polling_off_a_load_takes_in_one_model(managed, manage):
    server, models = managed
    name = manage.__name__
    write(models / f"{name}.onnx", "<html>")
    assert index(server)[name, 1] == ("UNAVAILABLE", "unloaded")
    with refused(400, "not an ONNX model"):
        manage(server, "load", name)
    put_model(models / f"{name}.onnx", 5)
    manage(server, "load", name)
    assert fill_of(server, name) == 5
    with refused(404, "'nowhere'"):
        manage(server, "load", "nowhere")


@pytest.mark.parametrize(
    "name", ["../m", "/etc/passwd", "hf://a/b", ".hidden", "a\nb", "", "x" * 300]
)
def test_a_name_is_never_a_path(managed, name):
    with refused(400, "the model name"):
        over_grpc(managed[0], "load", name)


def test_a_load_does_not_take_a_config_that_is_being_saved(start_server, tmp_path):
    for version in (1, 2):
        put_model(tmp_path / f"m/{version}/model.onnx", version)
    config = write(tmp_path / "m/config.yaml", "versions: [1]")
    server = start_server(tmp_path, WITH_ADMIN)
    with config.open("w"), refused(503, "still changing"):
        try:
            over_rest(server, "load", "m")
        finally:
            assert fill_of(server) == 1


def test_a_load_takes_no_config(managed):
    body = {"parameters": {"config": '{"model_operations": {}}'}}
    with refused(400, "no config or files"):
        checked(managed[0].http.post("/v2/repository/models/m/load", json=body, headers=ADMIN))


@pytest.mark.parametrize(
    "manage",
    [
        over_rest,
        over_grpc,
        lambda s, _, n, h: upload(s, n, 1, b"", h),
        lambda s, _, n, h: delete(s, n, 1, h),
    ],
)
@pytest.mark.grpc
def test_management_needs_the_admin_token(server, managed, manage):
    with refused(403, "management is off"):
        manage(server, "unload", "iris", ADMIN)
    with refused(401, "a key is needed"):
        manage(managed[0], "unload", "m", {})
    with refused(403, "needs the admin token"):
        manage(managed[0], "unload", "m", {"authorization": "Bearer guess"})


def test_uploads_under_load(managed):
    server, models = managed
    with flawless_traffic(server, 1, 2, 3) as traffic:
        assert upload(server, "m", 2, model_bytes(2)) == {
            "name": "m",
            "version": "2",
            "state": "READY",
        }
        assert fill_of(server) == 2
        traffic.wait_for(2)
        assert upload(server, "m", 2, model_bytes(2))["state"] == "READY"
        upload(server, "m", 3, iter([model_bytes(3)[:100], model_bytes(3)[100:]]))
        traffic.wait_for(3)
        assert delete(server, "m", 3)["reason"] == "deleted"
        assert fill_of(server) == 2
    assert files_in(models / "m") == ["1/model.onnx", "2/model.onnx"]
    large = zoo.matmul(600).SerializeToString()
    upload(server, "new", 7, large)
    assert (models / "new/7/model.onnx").read_bytes() == large


def test_of_uploads_at_once_to_one_version_only_one_is_taken(managed):
    server, models = managed

    def status_of(fill):
        path = "/v1/models/raced/versions/1"
        return server.http.put(path, content=model_bytes(fill), headers=ADMIN).status_code

    with ThreadPoolExecutor(4) as callers:
        statuses = list(callers.map(status_of, range(4)))
    assert sorted(statuses) == [200, 409, 409, 409]
    assert (models / "raced/1/model.onnx").read_bytes() == model_bytes(statuses.index(200))
    assert fill_of(server, "raced") == statuses.index(200)


@pytest.mark.parametrize(
    ("name", "path", "config"),
    [("file", "file.onnx", "file.yaml"), ("pinned", "pinned/1/model.onnx", "pinned/config.yaml")],
)
def test_the_only_version_is_deleted_and_uploaded_again_with_its_settings(
    managed, name, path, config
):
    server, models = managed
    put_model(models / path, 1)
    write(models / config, "versions: [1]\nsession: {log_id: kept}")
    if name == "pinned":
        put_model(models / "pinned/2/model.onnx", 0)
    over_rest(server, "load", name)
    delete(server, name, 1)
    for gone in (lambda: fill_of(server, name), lambda: delete(server, name, 1)):
        with refused(404):
            gone()
    upload(server, name, 1, model_bytes(4))
    assert fill_of(server, name) == 4
    assert server.http.get(f"/v1/models/{name}/metadata").json()["session"]["log_id"] == "kept"


def with_external_weights():
    model = zoo.matmul(WIDTH)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "model.onnx")
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


def with_engine():
    model = zoo.matmul(WIDTH)
    model.graph.node.append(helper.make_node("EPContext", [], ["z"], domain="com.microsoft"))
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("name", "version", "content", "status", "message"),
    [
        ("m", 9, b"<html>", 400, "not an ONNX model"),
        (
            "m",
            9,
            zoo.from_text("g (float x) => (float y) { y = Nope(x) }").SerializeToString(),
            400,
            "Nope",
        ),
        ("m", 9, with_external_weights(), 400, "cannot name external"),
        ("m", 9, with_engine(), 400, "cannot name external"),
        ("m", 9, bytes(3 * 2**20), 413, "--max-upload-bytes"),
        ("m", 1, model_bytes(9), 409, "exists with other content"),
        ("lone", 1, model_bytes(9), 409, "DELETE it first"),
        ("m", 0, model_bytes(9), 400, "1 or more"),
        ("lone.yaml", 1, model_bytes(9), 400, "mistaken"),
        (".m", 1, model_bytes(9), 400, "starts with a dot"),
        ("lone", 2, model_bytes(9), 400, "its only version is 1"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_refused_upload_leaves_nothing(managed, name, version, content, status, message):
    server, models = managed
    before = files_in(models)
    with refused(status, message):
        upload(server, name, version, content)
    assert files_in(models) == before
    assert not list(server.cache.glob(".*"))


def test_an_abandoned_upload_leaves_nothing(managed):
    server, _ = managed
    with RawConnection(server) as connection:
        lines = ("Content-Length: 999999", f"Authorization: {ADMIN['authorization']}")
        connection.send(head("/v1/models/m/versions/9", *lines, method="PUT") + bytes(500_000))
        wait_until(lambda: list(server.cache.glob(".*/model.onnx")))
    wait_until(lambda: not list(server.cache.glob(".*")))


def test_a_kill_while_publishing_leaves_the_old_state_or_the_new(start_server, tmp_path):
    put_model(tmp_path / "m/1/model.onnx", 1)
    model = zoo.matmul(WIDTH, 2)
    model.doc_string = "x" * 50_000_000  # So that writing it takes long enough to be caught.
    server = start_server(tmp_path, WITH_ADMIN)
    with ThreadPoolExecutor() as callers:
        callers.submit(upload, server, "m", 2, model.SerializeToString())
        wait_until(lambda: len(list((tmp_path / "m").iterdir())) > 1, pause_s=0)
        server.process.kill()
    after = start_server(tmp_path, "--exit-on-error")
    assert fill_of(after) == (2 if (tmp_path / "m/2").exists() else 1)
