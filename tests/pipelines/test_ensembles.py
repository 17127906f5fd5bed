import base64
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from support import stubs, v2, zoo
from support.clients import CLIENTS
from support.folders import ADMIN, index, reason, write
from support.metrics import metric
from support.pipelines import ROW, answer, in_one_stream, post, put_chain, put_config, scaling
from support.server import ROOT, run_cli, wait_until

X = np.float32([[1, 2, 3], [4, 5, 6]])


def load(server, name, verb="load"):
    return server.http.post(f"/v2/repository/models/{name}/{verb}", headers=ADMIN)


@pytest.mark.parametrize("dialect", CLIENTS)
def test_steps_feed_each_other_in_every_dialect(pipelines, dialect):
    client = CLIENTS[dialect](pipelines)
    outputs = client.infer("diamond", {"x": X})
    expected = {"sum": 5 * X, "product": 6 * X * X, "a": 2 * X}
    np.testing.assert_equal(outputs, expected)
    np.testing.assert_equal(client.infer("nested", {"x": X}), {"y": 36 * X})


def test_only_the_steps_that_an_output_needs_run_and_each_counts(pipelines):
    def counts():
        labels = ({"model": name, "dialect": "ensemble"} for name in ("double", "triple"))
        return [metric(pipelines.http, "onnxserve_requests_total", **it) or 0 for it in labels]

    before = counts()
    CLIENTS["plain-json"](pipelines).infer("diamond", {"x": X}, ["a"])
    assert counts() == [before[0] + 1, before[1]]


def test_in_a_group_a_failure_names_its_step_and_costs_nobody_else(pipelines, repository):
    assert in_one_stream(pipelines, "nested", range(100)) == [36 * each for each in range(100)]
    firsts = [*range(500, 520), -0.5, *range(520, 540)]
    found = in_one_stream(pipelines, "around_moody", firsts)
    assert found.pop(20).startswith("step 2 (model 'moody'): no negative ones")
    assert found == [(2 * each + 10) * 3 for each in range(500, 540)]
    runs = (repository.parent / "runs").read_text().split()
    assert [runs.count(str(2 * each)) for each in range(500, 540)] == [1] * 40


def test_a_step_hands_on_encoded_pictures(pipelines):
    Image.new("RGB", (8, 8), (10, 20, 30)).save(file := io.BytesIO(), "PNG")
    sent = [{"b64": base64.b64encode(file.getvalue()).decode()}]
    assert post(pipelines, "pictures", sent).json() == {"outputs": [[[[10]], [[20]], [[30]]]]}
    refused = post(pipelines, "pictures", ["no picture"])
    assert refused.status_code == 400 and "step 1 (model 'colour')" in refused.text


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([("absent", "x", "y")], "step 1 (model 'absent') does not exist"),
        ([("double", "typo", "y")], "step 1 (model 'double') needs 'typo'"),
        ([("double", "x", "t")], "no step gives its output 'y'"),
        ([("double", "x", "y"), ("triple", "x", "y")], "step 2 (model 'triple') gives 'y', and so"),
        ([("double", "t", "y"), ("triple", "y", "t")], "its steps form a cycle"),
        ([("colour", "x", "y")], "takes float32[n, 3, 4, 4] for its input 'x'"),
        ([("arithmetic", "x", "y")], "names the output 'y'"),
        ([("running_total", "x", "t"), ("running_total", "t", "y")], "the same model with state"),
        ([("bad", "x", "y")], "ensembles form a cycle: 'bad' runs 'bad'"),
    ],
)
def test_what_does_not_fit_fails_the_load(pipelines, repository, steps, message):
    written = [{"model": m, "inputs": {"x": x}, "outputs": {"y": y}} for m, x, y in steps]
    put_config(repository / "bad", inputs={"x": ROW}, outputs={"y": ROW}, ensemble=written)
    assert message in load(pipelines, "bad").json()["error"]


def test_it_is_ready_only_while_its_members_are(pipelines, repository):
    put_chain(repository / "early", "late", "double")
    put_chain(repository / "outer", "early")
    assert "does not exist" in load(pipelines, "outer").text
    write(repository / "late/1/model.onnx", scaling(4))
    load(pipelines, "late").raise_for_status()
    wait_until(lambda: answer(pipelines, "outer") == 8)
    fingerprint = pipelines.http.get("/v1/models/outer/metadata").json()["fingerprint"]

    write(repository / "late/2/model.onnx", scaling(5))
    load(pipelines, "late").raise_for_status()
    assert answer(pipelines, "outer") == 10
    assert pipelines.http.get("/v1/models/outer/metadata").json()["fingerprint"] != fingerprint

    load(pipelines, "late", "unload").raise_for_status()
    assert reason(pipelines, "early") == "step 1 (model 'late') is not ready"
    assert index(pipelines)["outer", 1][0] == "UNAVAILABLE"
    assert not pipelines.http.get("/v2/models/outer/ready").is_success
    load(pipelines, "outer").raise_for_status()
    assert answer(pipelines, "outer") == 10
    for name in ("outer", "early", "late"):
        shutil.rmtree(repository / name)


def test_tritons_form_is_served_and_described(pipelines):
    text = {"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": ["héllo"]}
    body = {"id": "7", "inputs": [text], "parameters": {"a": 1}}
    said, z = v2.post_infer(pipelines, "triton_ensemble", body).json()["outputs"]
    assert (said["data"], z["data"]) == (['HÉLLO7{"a": 1}'], [30, 30, 30])
    request = stubs.v2_pb.ModelConfigRequest(name="triton_ensemble")
    config = stubs.InferenceStub(pipelines.channel).ModelConfig(request).config
    assert config.platform == "ensemble"
    assert [each.model_name for each in config.ensemble_scheduling.step] == ["triton", "triple"]


def test_tritons_batch_axis_is_added_and_dropped_between_steps(pipelines, repository):
    tensors = "".join(
        f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: [3] }}\n'
        for side, name in (("input", "x"), ("output", "y"))
    )
    write(repository / "rows/1/model.onnx", scaling(2))
    write(repository / "rows/config.pbtxt", f"{tensors} max_batch_size: 4")
    flat = zoo.from_text("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    zoo.save(flat, repository / "flat/1/model.onnx")
    write(repository / "flat/config.pbtxt", tensors)
    steps = ", ".join(
        f'{{ model_name: "{model}" input_map {{ key: "x" value: "{x}" }} '
        f'output_map {{ key: "y" value: "{y}" }} }}'
        for model, x, y in (("rows", "x", "a"), ("flat", "a", "b"), ("rows", "b", "y"))
    )
    config = f'{tensors} platform: "ensemble" ensemble_scheduling {{ step [{steps}] }}'
    write(repository / "unbatched/config.pbtxt", config)
    write(repository / "batched/config.pbtxt", f"{config} max_batch_size: 4")
    for name in ("unbatched", "batched"):
        load(pipelines, name).raise_for_status()
    assert post(pipelines, "unbatched", [1, 2, 3]).json() == {"outputs": [-4, -8, -12]}
    assert in_one_stream(pipelines, "batched", range(20)) == [-4 * each for each in range(20)]
    refused = post(pipelines, "batched", X.tolist())
    assert refused.status_code == 400 and "step 2 (model 'flat')" in refused.text


def test_named_without_its_members_it_says_what_to_name(repository):
    assert "name the folder that holds it and its" in run_cli("inspect", repository / "six").stderr


def test_a_new_worker_has_them_all(pipelines):
    pipelines.replace_worker()
    assert pipelines.on_fresh_connections("/v2/models/nested/ready") == [200] * 16
    assert answer(pipelines, "around_moody") == 36


def test_a_sequence_reaches_a_member_with_state_and_outlasts_its_update(pipelines, repository):
    def put_sum(version, operator):
        graph = f"""g (float[n, 3] x, float[n, 3] h) => (float[n, 3] y, float[n, 3] next) {{
            y = {operator}(h, x) next = Identity(y) }}"""
        zoo.save(zoo.from_text(graph), repository / f"total/{version}/model.onnx")
        load(pipelines, "total").raise_for_status()

    def step(sequence, first, **flags):
        headers = {"x-sequence-id": sequence} | {f"x-sequence-{k}": v for k, v in flags.items()}
        reply = post(pipelines, "summing", [[first, 0, 0]], headers=headers)
        return reply.json()["outputs"][0][0] if reply.is_success else reply.status_code

    put_config(repository / "total", state={"h": "next"})
    put_sum(1, "Add")
    put_chain(repository / "summing", "total", "moody")
    load(pipelines, "summing").raise_for_status()
    assert post(pipelines, "summing", [[1, 0, 0]]).status_code == 400
    assert [step("a", 1, start="1"), step("a", 2), step("a", -4), step("a", 1)] == [11, 13, 400, 14]
    put_sum(2, "Sub")
    assert [step("b", -20, start="1"), step("a", 1, end="1")] == [30, 15]


def test_the_manuals_example(pipelines, repository):
    page = (ROOT / "docs/pipelines.md").read_text()
    for path, text in re.findall(r"^# models/(\S+)\n(.*?)^```", page, re.M | re.S):
        write(repository / path, text)
    for suffix in ("onnx", "yaml"):
        shutil.copy(ROOT / f"server/onnxserve/demo/iris.{suffix}", repository)
    for name in ("iris", "tidy", "flower"):
        load(pipelines, name).raise_for_status()
    body, path = re.search(r"curl -d '(.*)' localhost:8001(\S+)", page).groups()
    assert f"The reply is `{pipelines.http.post(path, content=body).text}`" in page
