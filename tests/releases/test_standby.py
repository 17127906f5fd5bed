"""Releases of models that are loaded on demand."""

import pytest

from support.folders import WITH_ADMIN, put_model, write
from support.releases import answering, compared, put_release, status_of
from support.server import Server, run_cli, wait_until

pytestmark = pytest.mark.slow

RELEASES = {
    "split": "traffic: {1: 50, 2: 50}",
    "shaded": "shadow: 2",
    "edited": "traffic: {1: 100}",
    "changed": None,
    "withdrawn": None,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standby")
    for name, release in RELEASES.items():
        for version in (1, 2):
            put_model(folder / f"{name}/{version}/model.onnx", version)
        if release:
            write(folder / name / "release.yaml", release)
    write(folder / "changed/3/model.onnx", "not a model")
    return folder


@pytest.fixture(scope="module")
def cold(folder):
    with Server(
        folder,
        "--load=on-demand",
        "--poll-interval=0.25",
        WITH_ADMIN,
        "--workers=2",
        "--allow-python",
    ) as server:
        yield server


def test_a_split_holds_from_the_first_request(cold):
    first = [answering(cold, "split", x_routing_key=str(key)) for key in range(20)]
    assert set(first) == {1, 2}
    assert [answering(cold, "split", x_routing_key=str(key)) for key in range(20)] == first


def test_a_shadow_is_loaded_with_its_model(cold):
    assert answering(cold, "shaded") == 1
    assert compared(cold, "shaded", lambda: answering(cold, "shaded"))["largest_difference"] == 1


def test_no_caller_waits_for_a_shadow_to_load(cold, folder):
    write(folder / ".slow/config.yaml", "inputs: {x: 'float32[n]'}\noutputs: {y: 'float32[n]'}")
    write(folder / ".slow/release.yaml", "shadow: 2")
    write(folder / ".slow/2/config.yaml", "allow_shadow: true")
    code = "def predict(inputs, models):\n    return {'y': inputs['x']}\n"
    write(folder / ".slow/2/model.py", f"import threading\nthreading.Event().wait()\n{code}")
    write(folder / ".slow/1/model.py", code)
    (folder / ".slow").rename(folder / "slow")
    wait_until(lambda: len(status_of(cold, "slow").get("versions", ())) == 2)
    wait_until(lambda: cold.http.get("/v2/models/slow/ready").is_success)  # In this worker too.
    reply = cold.http.post("/v1/models/slow:predict", json={"instances": [5]})
    assert reply.json() == {"predictions": [5]}
    assert [each["state"] for each in status_of(cold, "slow")["versions"]] == ["ready", "loading"]


def test_a_change_is_tried_before_it_is_written(cold, folder):
    assert "version 3 cannot be loaded" in put_release(cold, "changed", traffic={"3": 100}).text
    assert not (folder / "changed/release.yaml").exists()
    assert put_release(cold, "changed", traffic={"1": 100}).status_code == 200
    assert answering(cold, "changed") == 1


def test_the_last_good_release_stays_although_nothing_is_loaded(cold, folder):
    write(folder / "edited/release.yaml", "traffic: {7: 100}")
    wait_until(lambda: "version 7 does not exist" in status_of(cold, "edited")["problem"])
    assert answering(cold, "edited") == 1


def test_a_rollback_needs_no_request_before_it(cold):
    done = run_cli("release", cold.url, "withdrawn", "--rollback", WITH_ADMIN)
    assert done.returncode == 0, done.stderr
    assert answering(cold, "withdrawn") == 1
