"""A sticky CUDA error in the process that a GPU's models share, against a mock GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import zoo
from support.mock_gpu import FATAL
from support.server import ROOT, wait_until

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

    failed = call("guilty", FATAL)
    assert failed.status_code == 500
    assert "the model's process ended (CUDA error)" in failed.text
    # These wait for the new processes.
    assert call("other", 2).json() == {"predictions": [[-2]]}
    assert call("guilty", 3).json() == {"predictions": [[-3]]}
    wait_until(lambda: reason("guilty") == "it has ended a process (CUDA error)")
    assert reason("other") == "the models of one GPU share a process"
    assert shared not in server.model_processes()
    assert server.workers() == workers

    # In its own process now, with innocent calls waiting and merged beside the fatal one.
    numbers = [*range(6), FATAL, *range(6, 12)]
    with ThreadPoolExecutor(len(numbers)) as threads:
        replies = dict(zip(numbers, threads.map(lambda n: call("guilty", n), numbers), strict=True))
    assert replies.pop(FATAL).status_code == 500
    failures = [n for n, reply in replies.items() if reply.json() != {"predictions": [[-n]]}]
    # The other lane's run is lost with the GPU: once as they come, and once as they go singly.
    assert len(failures) <= 2
    assert all("(CUDA error)" in replies[n].text for n in failures)
