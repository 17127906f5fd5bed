"""A sticky CUDA error in the process that a GPU's models share, against a mock GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import zoo
from support.mock_gpu import FATAL
from support.server import ROOT, wait_until

pytestmark = pytest.mark.slow

NEGATE = zoo.from_text("g (float[n, 1] x) => (float[n, 1] y) { y = Neg(x) }")


def test_the_process_is_replaced_and_the_calls_that_were_running_get_a_500(start_server, tmp_path):
    for name in ("guilty", "other"):
        zoo.save(NEGATE, tmp_path / f"{name}.onnx")
    folders = (Path(__file__).parent / "mocked", ROOT / "tests", ROOT / "server")
    env = {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    server = start_server(tmp_path, "--execution-providers=cuda", env=env)

    def call(model, number):
        return server.http.post(f"/v1/models/{model}:predict", json={"instances": [[number]]})

    def reason(model):
        return server.http.get(f"/v1/models/{model}/metadata").json()["placement"]["reason"]

    (group,) = server.http.get("/v2/models/other/config").json()["instance_group"]
    assert (group["kind"], group["count"], group["gpus"]) == ("KIND_GPU", 2, [0])
    (shared,), workers = server.model_processes(), server.workers()
    assert call("guilty", 1).json() == {"predictions": [[-1]]}

    calls = [(model, number) for number in range(40) for model in ("guilty", "other")]
    calls.insert(30, ("guilty", FATAL))
    with ThreadPoolExecutor(16) as threads:
        replies = dict(zip(calls, threads.map(lambda each: call(*each), calls), strict=True))
    failed = {
        (model, number): (reply.status_code, reply.json())
        for (model, number), reply in replies.items()
        if reply.json() != {"predictions": [[-number]]}
    }
    assert ("guilty", FATAL) in failed
    # What runs alone on another lane is lost with the GPU: three lanes the first time, and one
    # more if the fatal call was merged, and goes again. What waits or is merged is answered.
    assert len(failed) <= 5
    ended = (500, {"error": "the model's process ended (CUDA error)"})
    assert all(each == ended for each in failed.values()), failed
    wait_until(lambda: "(CUDA error)" in reason("guilty"))
    assert call("guilty", 3).json() == {"predictions": [[-3]]}
    assert shared not in server.model_processes()
    assert server.workers() == workers
