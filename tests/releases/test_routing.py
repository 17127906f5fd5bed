"""Labels, splits and routing keys, and changes to them under traffic."""

import asyncio
import json
from collections import Counter

import numpy as np
import pytest
from onnxserve_client import AsyncClient, Client

from onnxserve.codecs.plain_json.codec import PlainCodec
from onnxserve.config.model_config import ModelConfig
from onnxserve.control.messages import Role
from onnxserve.models.routing import Routing
from support import engines, tensorproto, v2
from support.clients import CLIENTS
from support.folders import ADMIN, NO_POLL, index, put_model, write
from support.metrics import metric
from support.releases import ROW, add_model, answering, compared, load, put_release, status_of
from support.server import run_cli, wait_until
from support.stubs import InferenceStub, PredictionStub
from support.traffic import WIDTH, fill_of, flawless_traffic

X = {"x": np.full((1, WIDTH), 1 / WIDTH, np.float32)}
CANARY = "version_labels: {stable: 1, canary: 2}\ntraffic: {1: 70, 2: 30}\n"


@pytest.fixture(scope="module")
def canary(releasing, repository):
    assert add_model(releasing, repository / "canary", (1, 2, 3), CANARY).status_code == 200
    return releasing


def test_labels_stand_for_versions_on_every_route(canary):
    assert [answering(canary, f"canary/labels/{each}") for each in ("stable", "canary")] == [1, 2]
    assert answering(canary, "canary/versions/3") == 3
    for client in (name for name in CLIENTS if "grpc" in name):
        assert fill_of(canary, "canary", client, "canary") == 2
    paths = canary.http.get("/openapi.json").json()["paths"]
    for path in (each for each in paths if "/versions/" in each and "put" not in paths[each]):
        by_label = path.replace("versions/{version}", "labels/{label}")
        for method in paths[path]:
            one, other = (
                canary.http.request(method, each.format(name="canary", version=2, label="canary"))
                for each in (path, by_label)
            )
            assert one.status_code == other.status_code, path
            assert one.text == other.text or "/stats" in path
    refusal = canary.http.get("/v1/models/canary/labels/beta")
    assert refusal.status_code == 404
    assert "its labels 'canary', 'stable'" in refusal.text


@pytest.mark.grpc
def test_grpc_replies_name_their_version_in_a_trailer(canary):
    legacy = tensorproto.to_request(X, (), raw=True)
    legacy.model_name, legacy.model_version = "canary", "canary"
    request = v2.grpc_request("canary", X)
    request.model_version = "canary"
    infer = InferenceStub(canary.channel).ModelInfer
    calls = [infer.future(request), infer.future(request, compression=2)]
    calls.append(PredictionStub(canary.channel).Predict.future(legacy))
    request.inputs[0].name = "wrong"
    calls.append(infer.future(request))
    assert [call.code().name for call in calls] == ["OK", "OK", "OK", "INVALID_ARGUMENT"]
    assert {dict(call.trailing_metadata())["x-model-version"] for call in calls} == {"2"}
    for key in "abcdef":
        reply = infer(v2.grpc_request("canary", X), metadata=[("x-routing-key", key)])
        assert int(reply.model_version) == answering(canary, "canary", x_routing_key=key)


def test_a_split_follows_shares_and_keys_in_a_crowd(canary):
    keys = [f"user-{number}" for number in range(40)]
    alone = [answering(canary, "canary", x_routing_key=key) for key in keys]
    assert set(alone) == {1, 2}
    infer, request = InferenceStub(canary.channel).ModelInfer, v2.grpc_request("canary", X)
    keyed = [infer.future(request, metadata=[("x-routing-key", key)]) for key in keys * 3]
    unkeyed = [infer.future(request) for _ in range(400)]
    assert [int(call.result().model_version) for call in keyed] == alone * 3
    for reply in (call.result() for call in keyed + unkeyed):
        assert np.frombuffer(reply.raw_output_contents[0], "<f4")[0] == int(reply.model_version)
    counts = Counter(call.result().model_version for call in unkeyed)
    assert counts.keys() == {"1", "2"}
    assert 65 < counts["2"] < 175  # Six standard deviations.


def test_a_split_decodes_one_group_for_each_version(tmp_path):
    decoded = []

    class Counting(PlainCodec):
        def decode(self, request, info):
            decoded.append(request.drawn_version)
            return super().decode(request, info)

    async def send():
        async with engines.serving(put_model(tmp_path / "m.onnx", 1), ModelConfig()) as engine:
            registry, codec = engine._registry, Counting(10**6)
            registry.routings["only"] = Routing("only", {1: Role(50), 2: Role(50)})
            model = registry.find("only", "1")
            registry.find = lambda *_: model  # One build stands for both versions.
            calls = [engines.Call(engine, codec, ROW) for _ in range(64)]
            replies = await asyncio.gather(*(call.ended for call in calls))
            assert replies == [{"predictions": [[1] * WIDTH]}] * 64

    asyncio.run(send())
    assert sorted(decoded) == ["1", "2"]


def test_the_python_client_sends_labels_and_keys(canary):
    for url in (canary.url, f"grpc://{canary.grpc_address}"):
        with Client(url) as client:
            assert client.predict("canary", X, version="canary")["y"][0, 0] == 2
            for key in "abcdefgh":
                expected = answering(canary, "canary", x_routing_key=key)
                assert client.predict("canary", X, routing_key=key)["y"][0, 0] == expected


def test_so_does_the_asyncio_client(canary):
    async def fills():
        async with AsyncClient(canary.url) as client:
            return [(await client.predict("canary", X, routing_key=key))["y"][0, 0] for key in keys]

    keys = "abcdefghijklmnop"
    assert asyncio.run(fills()) == [answering(canary, "canary", x_routing_key=key) for key in keys]


def test_a_fingerprint_picks_its_version(canary):
    main, other = (
        canary.http.get(f"/v1/models/canary{it}/metadata").json() for it in ("", "/versions/2")
    )
    assert main["model_spec"]["version"] == "1"
    sent = {answering(canary, "canary", x_model_fingerprint=other["fingerprint"]) for _ in range(9)}
    assert sent == {2}


def test_another_replica_has_the_same_release_and_keys(canary, repository, start_server):
    other = start_server(repository / "canary", NO_POLL, "--workers=1")
    for key in map(str, range(30)):
        assert len({answering(each, "canary", x_routing_key=key) for each in (canary, other)}) == 1
    assert status_of(other, "canary") == status_of(canary, "canary")


def test_changes_load_first_and_fail_no_request(releasing, repository):
    add_model(releasing, repository / "steps", (1, 2, 4))
    with flawless_traffic(releasing, 4, 1, 2, model="steps") as traffic:
        reply = put_release(releasing, "steps", traffic={"1": 100})
        assert reply.json() == {"version_labels": {}, "traffic": {"1": 100}, "shadow": None}
        assert answering(releasing, "steps") == 1
        assert (repository / "steps/release.yaml").read_text() == "traffic:\n  1: 100\n"
        put_model(repository / "steps/.5/model.onnx", 5)
        (repository / "steps/.5").rename(repository / "steps/5")
        write(repository / "steps/release.yaml", "traffic: {2: 100}\nversion_labels: {next: 5}")
        traffic.wait_for(2)
        assert load(releasing, "steps").is_success  # It returns once both workers follow.
        assert answering(releasing, "steps/labels/next") == 5
    (repository / "steps/release.yaml").unlink()
    wait_until(lambda: answering(releasing, "steps") == 5)
    wait_until(lambda: index(releasing)["steps", 2][0] != "READY")


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("typo", "trafic: {2: 100}", "unknown key 'trafic' (did you mean 'traffic'?)"),
        ("absent", "traffic: {2: 50, 7: 50}", "version 7 does not exist"),
    ],
)
def test_a_broken_file_leaves_the_last_good_one(releasing, repository, name, text, problem):
    add_model(releasing, repository / name, (1, 2), "traffic: {1: 100}")
    write(repository / name / "release.yaml", text)
    assert problem in load(releasing, name).json()["error"]
    assert answering(releasing, name) == 1
    said = releasing.http.get(f"/v1/models/{name}/release").json()["problem"]
    assert problem in said and said.endswith("the last good release stays in force")
    assert problem in releasing.http.get(f"/v1/models/{name}").text
    releasing.wait_for_log(problem)
    assert metric(releasing.http, "onnxserve_model_update", model=name, state="failed")
    assert releasing.http.delete(f"/v1/models/{name}/versions/1", headers=ADMIN).status_code == 409
    assert "problem" not in put_release(releasing, name, traffic={"2": 100}).json()
    assert answering(releasing, name) == 2


def test_at_a_start_no_version_is_guessed(releasing, repository):
    assert add_model(releasing, repository / "unread", (1, 2), "traffic: [").status_code == 400
    refusal = releasing.http.post("/v1/models/unread:predict", json=ROW)
    assert (refusal.status_code, "release.yaml: line 1" in refusal.text) == (404, True)
    assert put_release(releasing, "unread", traffic={"1": 100}).status_code == 200
    assert answering(releasing, "unread") == 1
    add_model(releasing, repository / "partial", (1, 3), "traffic: {1: 10, 2: 90}")
    with flawless_traffic(releasing, 1, 2, model="partial") as traffic:
        put_model(repository / "partial/.2/model.onnx", 2)
        (repository / "partial/.2").rename(repository / "partial/2")
        assert load(releasing, "partial").status_code == 200
        traffic.wait_for(2)


def test_a_release_that_cannot_work_is_not_written(canary, repository):
    write(repository / "canary/4/model.onnx", "not a model")
    for release, words in [
        ({"traffic": {"2": 10}}, "add up to 10"),
        ({"traffic": {"9": 100}}, "version 9 does not exist"),
        ({"traffic": {"1": 50, "4": 50}}, "version 4 cannot be loaded"),
    ]:
        reply = put_release(canary, "canary", **release)
        assert (reply.status_code, words in reply.text) == (400, True), reply.text
    assert put_release(canary, "canary", headers={}).status_code == 401
    assert put_release(canary, "canary", headers=ADMIN | {"if-match": '"old"'}).status_code == 412
    assert "no folder of its own" in put_release(canary, "iris").text
    assert put_release(canary, "nothing").status_code == 404
    assert (repository / "canary/release.yaml").read_text() == CANARY
    deleted = [canary.http.delete(f"/v1/models/canary/versions/{n}", headers=ADMIN) for n in (2, 4)]
    assert [each.status_code for each in deleted] == [409, 200]
    assert "release.yaml names it" in deleted[0].text


def test_an_ensembles_steps_go_to_the_version_with_the_most_traffic(canary, repository):
    config = {
        "inputs": {"x": f"float32[batch, {WIDTH}]"},
        "outputs": {"y": f"float32[batch, {WIDTH}]"},
        "ensemble": [{"model": "canary", "inputs": {"x": "x"}, "outputs": {"y": "y"}}],
    }
    write(repository / "chain/config.yaml", json.dumps(config))
    assert load(canary, "chain").status_code == 200
    assert {fill_of(canary, "chain") for _ in range(9)} == {1}


def test_the_command_changes_and_rolls_back(releasing, repository):
    add_model(releasing, repository / "shell", (1, 2, 3))

    def release(*words):
        env = {"ONNXSERVE_ADMIN_TOKEN": "admin-secret"}
        done = run_cli("release", releasing.url, "shell", *words, env=env)
        return [line.split() for line in (done.stdout + done.stderr).splitlines()]

    assert ["2", "ready", "100%"] in release("--rollback")
    assert ["3", "ready", "10%", "new"] in release("--traffic", "2=90,3=10", "--label", "new=3")
    assert ["2", "ready", "100%", "new"] in release("--rollback")
    assert [answering(releasing, each) for each in ("shell", "shell/labels/new")] == [2, 2]
    assert "add up to 50" in " ".join(release("--traffic", "1=50")[0])
    releasing.wait_for_log("model 'shell' has a new release")
    assert "--admin-token" in run_cli("release", releasing.url, "shell", "--rollback").stderr


def test_an_error_on_a_stream_names_its_version(canary):
    request = v2.grpc_request("canary", {"wrong": X["x"]})
    request.model_version = "canary"
    (reply,) = InferenceStub(canary.channel).ModelStreamInfer(iter([request]))
    assert "unknown input" in reply.error_message
    assert reply.infer_response.model_version == "2"


def test_another_programs_release_file_is_left_alone(releasing, repository):
    notes = "name: noted\nversion: 1.2.0\n"
    assert add_model(releasing, repository / "noted", (1, 2), notes).status_code == 200
    assert answering(releasing, "noted") == 2
    releasing.wait_for_log("model 'noted': release.yaml is not read")
    refusal = put_release(releasing, "noted", traffic={"1": 100})
    assert (refusal.status_code, "rename it" in refusal.text) == (409, True)
    assert (repository / "noted/release.yaml").read_text() == notes


def test_a_model_that_answers_to_any_name_follows_its_release(start_server, tmp_path):
    for version in (1, 2, 3):
        put_model(tmp_path / f"{version}/model.onnx", version)
    write(tmp_path / "config.yaml", "placement: worker")
    write(tmp_path / "release.yaml", CANARY + "shadow: 3")
    server = start_server(f"--model_path={tmp_path}", NO_POLL, "--workers=1")
    assert [answering(server, f"any/{each}") for each in ("labels/canary", "versions/9")] == [2, 1]
    assert {answering(server, "any", x_routing_key=str(key)) for key in range(30)} == {1, 2}
    assert compared(server, "default", lambda: answering(server, "any"))["same"] == 0
