"""One server, with two workers, follows a bucket that changes and misbehaves."""

import shutil

import numpy as np
import pytest

from support import zoo
from support.folders import ADMIN, QUICK_POLL, WITH_ADMIN, model_bytes, put_model, ready, reason
from support.metrics import metric
from support.mock_cloud import CUT, DROP, FLIP, KEY_ID, PAGE, SECRET, SHORT, TOKEN
from support.pipelines import answer, put_chain, put_code, scaling
from support.server import Server, wait_until
from support.text_models import mean_of, put_text_model
from support.traffic import fill_of, flawless_traffic

pytestmark = pytest.mark.slow

QUIET = "--bucket-quiet-time=0.2"
CODE = """
    from helper import FACTOR

    def predict(inputs, models):
        return {"y": inputs["x"] * FACTOR}
"""
SUMS = "g (float[1, 1] x, float[1, 1] sum) => (float[1, 1] y, float[1, 1] next)"
TRITON = """
output { name: "y" data_type: TYPE_FP32 dims: [-1, 3] label_filename: "names.txt" }
model_warmup { name: "w" batch_size: 1 inputs {
    key: "x" value { data_type: TYPE_FP32 dims: [1, 3] input_data_file: "row" } } }
"""


@pytest.fixture(scope="module")
def following(shared_cloud, tmp_path_factory):
    folder, put = tmp_path_factory.mktemp("bucket"), shared_cloud.put
    put_text_model(folder / "text")
    put_model(folder / "external/1/model.onnx", 7, external=True)
    put_code(folder / "code", CODE)
    put_chain(folder / "chain", "double", "code")
    zoo.save(
        zoo.from_text(f"{SUMS} {{ y = Add(x, sum) next = Identity(y) }}"), folder / "sums.onnx"
    )
    shared_cloud.put_folder("prod", folder, age_s=60)
    for key, content in {
        "": "",  # A console's markers for folders.
        "m/": "",
        "chain/1/": "",
        "m/1/model.onnx": model_bytes(0),
        "m/2/model.onnx": model_bytes(1),
        "text/pytorch_model.bin": "unused",
        "double.onnx": scaling(2),
        "sums.yaml": "state: {sum: next}",
        "code/helper.py": "FACTOR = 5",
        "triton/1/model.onnx": scaling(3),
        "triton/config.pbtxt": TRITON,
        "triton/names.txt": "a\nb\nc",
        "triton/warmup/row": bytes(12),
        "é 100%#/model.onnx": model_bytes(9),
    }.items():
        put(f"prod/{key}", content, age_s=60)
    put("production/other.onnx", model_bytes(1))
    arguments = (QUICK_POLL, "--bucket-poll-interval=0.1", QUIET, WITH_ADMIN, "--allow-python")
    env = {"AWS_SESSION_TOKEN": f"{TOKEN}\n", "AWS_REGION": ""}
    with Server("s3://models/prod", *arguments, "--workers=2", env=env) as server:
        yield server
        said = server.output() + server.errors()
        assert not any(each in said for each in (KEY_ID, SECRET, TOKEN, "Signature", "Traceback"))
        assert "onnxserve-downloads" not in said


def after_looks(cloud, count=6):
    """More than fit into the quiet time."""
    before = len(cloud.listings)
    wait_until(lambda: len(cloud.listings) >= before + count)


def unusable(server):
    return metric(server.http, "onnxserve_sources_unusable")


def test_every_kind_of_model_is_served(following):
    names = {"text", "external", "code", "chain", "sums", "double", "triton", "é 100%#"}
    assert ready(following) == {("m", 2), *((name, 1) for name in names)}
    assert (fill_of(following), fill_of(following, "external")) == (1, 7)
    assert [answer(following, name) for name in ("code", "chain", "triton")] == [5, 10, 3]
    reply = following.http.post("/v1/embeddings", json={"model": "text", "input": "a b"}).json()
    np.testing.assert_allclose(reply["data"][0]["embedding"], mean_of("a b"), atol=1e-6)
    for start, total in (("true", 2), ("false", 4)):
        headers = {"x-sequence-id": "1", "x-sequence-start": start}
        body = {"inputs": {"x": [[2]]}}
        reply = following.http.post("/v1/models/sums:predict", json=body, headers=headers)
        assert reply.json()["outputs"] == [[total]]


def test_only_what_is_loaded_is_downloaded_and_only_once(following, cloud):
    after_looks(cloud)
    assert len(cloud.downloads) == len(set(cloud.downloads))
    assert not {"prod/m/1/model.onnx", "prod/text/pytorch_model.bin"} & set(cloud.downloads)


def test_updates_and_a_rollback_fail_no_request(following, cloud):
    with flawless_traffic(following, 1, 2, 3) as traffic:
        cloud.put("prod/m/3/model.onnx", model_bytes(2))
        traffic.wait_for(2)
        cloud.put("prod/m/3/model.onnx", model_bytes(3))
        traffic.wait_for(3)
        cloud.delete("prod/m/3/")
        traffic.wait_for(1)
    assert cloud.downloads.count("prod/m/2/model.onnx") == 1


def test_a_model_comes_and_goes(following, cloud):
    cloud.put("prod/guest/1/model.onnx", model_bytes(4))
    wait_until(lambda: ("guest", 1) in ready(following))
    cloud.delete("prod/guest/")
    wait_until(lambda: ("guest", 1) not in ready(following))


def test_code_follows_its_neighbour(following, cloud):
    cloud.put("prod/code/helper.py", "FACTOR = 6")
    wait_until(lambda: answer(following, "chain") == 12)


def test_half_of_an_upload_is_never_served(following, cloud, tmp_path):
    for fill in (8, 9):
        put_model(tmp_path / f"{fill}/model.onnx", fill, external=True)
    graph, weights = (
        (tmp_path / "8" / name).read_bytes() for name in ("model.onnx", "weights.bin")
    )
    with flawless_traffic(following, 7, 8, 9, model="external") as traffic:
        cloud.put("prod/external/2/model.onnx", graph)
        wait_until(lambda: "'weights.bin' is missing" in reason(following, "external", 2))
        cloud.put("prod/external/2/weights.bin", weights)
        traffic.wait_for(8)

        cloud.put("prod/external/2/weights.bin", (tmp_path / "9/weights.bin").read_bytes())
        wait_until(lambda: "waiting for 'model.onnx'" in reason(following, "external", 2))
        assert fill_of(following, "external") == 8
        cloud.put("prod/external/2/model.onnx", graph)
        traffic.wait_for(9)
    assert cloud.downloads.count("prod/external/2/model.onnx") == 1


def test_a_version_waits_for_its_marker_and_for_what_the_last_one_had(following, cloud):
    cloud.put("prod/held/1/config.yaml", "batching: off")  # First, or it may be served without.
    cloud.put("prod/held/1/model.onnx", model_bytes(1))
    wait_until(lambda: ("held", 1) in ready(following))
    cloud.put("prod/held/2/model.onnx", model_bytes(2))
    following.wait_for_log("s3://models/prod/held/2 waits for 'config.yaml'")
    cloud.put("prod/held/2/_UPLOADING", "")
    cloud.put("prod/held/2/config.yaml", "")
    following.wait_for_log("held/2 waits until _UPLOADING is deleted")
    after_looks(cloud)
    assert fill_of(following, "held") == 1
    cloud.delete("prod/held/2/_UPLOADING")
    wait_until(lambda: fill_of(following, "held") == 2)

    cloud.put("prod/held/3/model.onnx", model_bytes(3))
    assert following.http.post("/v2/repository/models/held/load", headers=ADMIN).is_success
    assert fill_of(following, "held") == 3


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (DROP, "the connection was lost"),
        ((503, "SlowDown"), "503 SlowDown"),
        ((400, "ExpiredToken"), "400 ExpiredToken; check the credentials"),
        ((404, "NoSuchBucket"), "404 NoSuchBucket"),
        (SHORT, "the listing is not complete"),
        (PAGE, "the listing is not complete"),
    ],
)
def test_trouble_unloads_nothing(following, cloud, fault, words):
    before = ready(following)
    cloud.faults = {"": fault}
    wait_until(lambda: unusable(following) == 1 and words in following.errors())
    reply = following.http.post("/v2/repository/models/m/load", headers=ADMIN)
    assert reply.status_code == 503 and words in reply.text
    assert ready(following) == before and fill_of(following) == 1
    cloud.faults = {}
    wait_until(lambda: unusable(following) == 0)


@pytest.mark.parametrize(
    ("fault", "words"),
    [(FLIP, "MD5 sum"), (CUT, "the connection was lost"), ((403, "AccessDenied"), "AccessDenied")],
)
def test_a_download_that_goes_wrong_is_not_served_and_is_tried_again(
    following, cloud, fault, words
):
    fill, key = 10 + len(words), "prod/m/2/model.onnx"
    with flawless_traffic(following, 1, fill) as traffic:
        cloud.faults = {key: fault}
        cloud.put(key, model_bytes(fill))
        wait_until(lambda: words in reason(following, "m", 2))
        cloud.faults = {}
        traffic.wait_for(fill)
        cloud.put(key, model_bytes(1))
        traffic.wait_for(1)


def test_a_config_that_cannot_be_read_holds_back_only_its_model(following, cloud):
    cloud.faults = {"prod/closed/config.yaml": (403, "AccessDenied")}
    cloud.put("prod/closed/config.yaml", "batching: off")  # First, or it may be served without.
    for key in ("closed/model.onnx", "open.onnx"):
        cloud.put(f"prod/{key}", model_bytes(1))
    wait_until(lambda: ("open", 1) in ready(following) and unusable(following) == 1)
    assert ("closed", 1) not in ready(following)
    cloud.faults = {}
    wait_until(lambda: ("closed", 1) in ready(following))


@pytest.mark.parametrize(
    "key", ["../../../../../../away.onnx", "m/../../away.onnx", "m//away", "m/a\tb", "o" * 300]
)
def test_a_key_that_is_no_path_leads_nowhere_and_stops_nobody_else(following, cloud, key):
    before, name = ready(following), f"after{len(key)}"
    cloud.put(f"prod/{key}", model_bytes(1))
    cloud.put(f"prod/{name}.onnx", model_bytes(1))
    wait_until(lambda: ready(following) == {*before, (name, 1)})
    wait_until(lambda: repr(f"prod/{key}")[:60] in following.errors().replace("\\\\", "\\"))
    assert not list(following.cache.parent.rglob("away*"))
    cloud.delete(f"prod/{key}")


def test_an_object_and_a_folder_may_have_one_name(following, cloud):
    cloud.put("prod/twin", "a file")
    after_looks(cloud)
    cloud.put("prod/twin/model.onnx", model_bytes(5))
    wait_until(lambda: ("twin", 1) in ready(following))


def test_a_release_in_the_bucket_is_followed(following, cloud):
    with flawless_traffic(following, 1, 0) as traffic:
        cloud.put("prod/m/release.yaml", "traffic: {1: 100}")
        traffic.wait_for(0)
        cloud.delete("prod/m/release.yaml")
        traffic.wait_for(1)


def test_a_breaking_version_is_held_against_one_that_was_never_downloaded(following, cloud):
    cloud.put("prod/strict/_UPLOADING", "")
    cloud.put("prod/strict/config.yaml", "breaking_changes: hold")
    cloud.put("prod/strict/1/model.onnx", model_bytes(1))
    cloud.put("prod/strict/2/model.onnx", scaling(2))
    cloud.delete("prod/strict/_UPLOADING")
    wait_until(lambda: ("strict", 1) in ready(following))
    assert "held back" in reason(following, "strict", 2)


def test_changes_through_the_server_are_refused(following):
    for method, path, body, place in (
        ("PUT", "m/versions/9", model_bytes(1), "m"),
        ("PUT", "new/versions/1", model_bytes(1), "new"),
        ("PUT", "m/release", '{"traffic": {"1": 100}}', "m"),
        ("DELETE", "m/versions/2", None, "m"),
    ):
        reply = following.http.request(method, f"/v1/models/{path}", content=body, headers=ADMIN)
        assert reply.status_code == 409
        assert f"only reads buckets: change s3://models/prod/{place} with" in reply.text


def test_the_cache_may_be_deleted_even_during_an_outage(following, cloud):
    before = ready(following)
    with flawless_traffic(following, 1, 6) as traffic:
        cloud.faults = {"": (403, "AccessDenied")}
        wait_until(lambda: unusable(following))
        for link in list(following.cache.glob("onnxserve-downloads/.*/*/models/prod/*.onnx")):
            link.unlink()
        after = len(cloud.headers) + 10  # Longer than a change to a folder takes to count.
        wait_until(lambda: len(cloud.headers) > after)
        assert ready(following) == before
        shutil.rmtree(following.cache, ignore_errors=True)
        cloud.faults = {}
        cloud.put("prod/m/4/model.onnx", model_bytes(6))
        traffic.wait_for(6)
    wait_until(lambda: not any(reason(following, *each) for each in ready(following)))
    assert ready(following) == before - {("m", 2)} | {("m", 4)}
