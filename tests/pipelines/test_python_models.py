import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grpc
import numpy as np
import pytest

from onnxserve.codecs.plain_json.codec import PlainCodec
from onnxserve.config.model_config import ModelConfig
from onnxserve.core.errors import InvalidInput
from support import engines, stubs, v2, zoo
from support.folders import ADMIN, write
from support.metrics import metric
from support.pipelines import answer, in_one_stream, post, put_chain, put_code, scaling
from support.refusals import refused
from support.server import run_cli, wait_until

pytestmark = pytest.mark.slow


def load(server, name):
    return server.http.post(f"/v2/repository/models/{name}/load", headers=ADMIN)


def start(server, model, first, timeout_s=60):
    request = v2.grpc_request(model, {"x": np.float32([[first, 0, 0]])})
    return stubs.InferenceStub(server.channel).ModelInfer.future(request, timeout=timeout_s)


@pytest.mark.parametrize(
    ("case", "status", "message"),
    [
        (-1, 400, "no negative ones"),
        (-2, 500, "the model's code raised ValueError; the log has the traceback"),
        (-3, 500, "the model's code raised SystemExit; the log has the traceback"),
        (-4, 500, "predict's output 'y' has type float64; expected float32"),
        (-5, 500, "predict's output 'y' has shape [1, 2]; expected [batch, 3]"),
        (-6, 500, "predict returned 'z'; its outputs are 'y'"),
        (-9, 500, "the calls form a cycle: 'moody' calls 'moody'"),
        (-10, 500, "unknown model 'absent'"),
        (-13, 500, "predict's output 'y' has type float64; expected float32"),
        (-14, 500, "it keeps state, and calls from Python code carry no sequence"),
        (-12, 500, "step 2 (model 'moody'): the calls form a cycle"),
    ],
)
def test_each_failure_is_one_requests_own(pipelines, case, status, message):
    found_status, found = answer(pipelines, "moody", case)
    assert found_status == status and message in found and "secret" not in found
    assert answer(pipelines, "moody") == 11
    if case == -2:
        pipelines.wait_for_log("ValueError: a secret")


def test_plain_code_calls_a_model_with_plain_numbers(pipelines):
    assert answer(pipelines, "moody", -11) == 2


def test_a_crash_fails_what_had_begun_and_runs_nothing_twice(pipelines, repository):
    error, *others = in_one_stream(pipelines, "moody", [-7, 701, 702])
    assert "the model's process ended (SIGSEGV)" in error and others == [711, 712]
    runs = (repository.parent / "runs").read_text().split()
    assert [runs.count(each) for each in ("-7", "701", "702")] == [1, 1, 1]


@pytest.mark.full
def test_an_endless_loop_ends_with_its_process(pipelines, repository):
    def has_begun():
        """Code does not begin for a request whose time is up."""
        assert start(pipelines, "moody", -8, 0.3).code() == grpc.StatusCode.DEADLINE_EXCEEDED
        return "-8" in (repository.parent / "runs").read_text().split()

    wait_until(has_begun)
    assert answer(pipelines, "six") == 6
    assert answer(pipelines, "moody") == 11
    pipelines.wait_for_log("ended (stuck run)")


def test_outputs_that_are_too_large_together_are_not_made_again(pipelines, repository):
    code = """
        import os, numpy as np
        def predict(inputs, models):
            with open(os.environ["RUNS"], "a") as runs:
                print(f"wide{inputs['x'][0, 0]:.0f}", file=runs)
            return {"y": inputs["x"]}
        """
    put_code(repository / "noting", code)
    graph = """g (float[n, 3] x) => (float[n, 150000] y) <int64[2] times = {1, 50000}> {
        y = Tile(x, times) }"""
    zoo.save(zoo.from_text(graph), repository / "widen/model.onnx")
    put_chain(repository / "wide", "noting", "widen", outputs={"y": "float32[batch, 150000]"})
    load(pipelines, "wide").raise_for_status()
    assert in_one_stream(pipelines, "wide", range(12)) == [*range(12)]
    runs = (repository.parent / "runs").read_text().split()
    assert [runs.count(f"wide{each}") for each in range(12)] == [1] * 12


def test_a_reply_that_cannot_be_written_does_not_run_the_code_again(tmp_path):
    """The flow's part, which is the same for every kind of model."""
    path = zoo.save(zoo.from_text("g (float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path / "m")

    class Picky(PlainCodec):
        def decode(self, request, info):
            decoded = super().decode(request, info)
            encode = decoded.encode

            def picky(requests, outputs):
                if (outputs["y"] == -3).any():
                    raise InvalidInput("no threes")
                return encode(requests, outputs)

            decoded.encode = picky
            return decoded

    async def run():
        async with engines.serving(path, ModelConfig()) as engine:
            model, codec = engine._registry.find("only", ""), Picky(100)
            with mock.patch.object(model, "add", wraps=model.add) as add:
                calls = [engines.Call(engine, codec, {"inputs": [at]}) for at in range(1, 6)]
                found = await asyncio.gather(*(each.ended for each in calls))
            return found, sum(len(each.args[0]) for each in add.call_args_list)

    found, run_count = asyncio.run(run())
    assert str(found.pop(2)) == "no threes" and run_count == 5
    assert found == [{"outputs": [-each]} for each in (1, 2, 4, 5)]


def put_blocking(folder, **config):
    """Its code holds its thread until a file of the request's number is there."""
    code = f"""
        import pathlib, time
        NOTES = pathlib.Path({str(folder.parent.parent)!r})
        async def predict(inputs, models):
            gate = NOTES / f"{folder.name}{{inputs['x'][0, 0]:.0f}}"
            gate.with_suffix(".began").touch()
            while not gate.exists():
                time.sleep(0.01)
            return {{"y": inputs["x"]}}
        """
    put_code(folder, code, **config)
    return lambda number, end="": folder.parent.parent / f"{folder.name}{number}{end}"


def wait_for_depth(server, model, depth):
    wait_until(lambda: metric(server.http, "onnxserve_queue_depth", model=model) == depth)


def test_async_code_does_not_begin_for_a_caller_that_has_gone(pipelines, repository):
    gate = put_blocking(repository / "blocking")
    load(pipelines, "blocking").raise_for_status()
    calls = [start(pipelines, "blocking", 0)]
    wait_until(gate(0, ".began").exists)
    for number in (1, 2):  # These two get their tasks together, once the thread is free.
        calls.append(start(pipelines, "blocking", number))
        wait_for_depth(pipelines, "blocking", number)
    gate(0).touch()
    wait_until(gate(1, ".began").exists)
    calls[2].cancel()
    labels = {"model": "blocking", "outcome": "cancelled"}
    wait_until(lambda: metric(pipelines.http, "onnxserve_requests_total", **labels))
    last = start(pipelines, "blocking", 3)
    wait_for_depth(pipelines, "blocking", 1)
    for number in (1, 2, 3):
        gate(number).touch()
    last.result()
    assert not gate(2, ".began").exists()


def test_a_later_steps_full_queue_refuses_at_the_start(pipelines, repository):
    gate = put_blocking(repository / "narrow", queue={"max_requests": 2}, batching={"max_rows": 1})
    put_chain(repository / "funnel", "double", "narrow")
    load(pipelines, "funnel").raise_for_status()
    calls = [start(pipelines, "funnel", 0) for _ in range(3)]
    wait_until(gate(0, ".began").exists)
    wait_for_depth(pipelines, "narrow", 2)
    status, message = answer(pipelines, "funnel", 0)
    gate(0).touch()
    assert status == 503 and "step 2 (model 'narrow'): the model's queue is full" in message
    assert [each.code() for each in calls] == [grpc.StatusCode.OK] * 3


def test_cancellation_and_versions_reach_through_steps_and_calls(pipelines, repository):
    gate = repository.parent / "gate"
    call = start(pipelines, "around_gated", 1)
    wait_until(gate.with_suffix(".reached").exists)
    call.cancel()
    wait_until(gate.with_suffix(".cancelled").exists)
    gate.with_suffix(".reached").unlink()
    with ThreadPoolExecutor() as threads:
        early = threads.submit(answer, pipelines, "around_gated")
        wait_until(gate.with_suffix(".reached").exists)
        write(repository / "changing/2/model.onnx", scaling(7))
        load(pipelines, "changing").raise_for_status()
        gate.touch()
        assert early.result() == 1
    assert answer(pipelines, "around_gated") == 49


def test_bytes_go_in_and_out(pipelines):
    sent = {"instances": [{"b64": base64.b64encode(b"\xff\x00").decode()}]}
    reply = pipelines.http.post("/v1/models/files:predict", json=sent).json()
    assert reply == {"predictions": [{"back": {"b64": "AP8="}, "hex": "ff00"}]}
    files = [np.array([b"\xff%d" % at], object) for at in range(10, 40)]
    requests = [v2.grpc_request("files", {"file": each}, ["back"], raw=False) for each in files]
    replies = stubs.InferenceStub(pipelines.channel).ModelStreamInfer(iter(requests), timeout=60)
    found = {each.infer_response.raw_output_contents[0][4:] for each in replies}
    assert found == {each[0][::-1] for each in files}


def test_tritons_errors_have_their_status_and_what_is_missing_is_named(pipelines):
    client = v2.V2Grpc(pipelines, raw=True)
    with refused(400, "bad text"):
        client.infer("triton", {"text": np.array([["bad"]], object)})
    with refused(500, "has no MetricFamily"):
        client.infer("triton", {"text": np.array([["metric"]], object)})


def test_a_calling_model_gets_each_of_tritons_error_codes(pipelines, repository):
    code = """
        import numpy as np, triton_python_backend_utils as pb
        def code_of(number):
            text = pb.Tensor("text", np.array([[f"code{number}"]], object))
            return pb.InferenceRequest(model_name="triton", inputs=[text]).exec().error().code()
        class TritonPythonModel:
            def execute(self, requests):
                codes = pb.Tensor("y", np.int64([code_of(each) for each in range(8)]))
                return [pb.InferenceResponse([codes])]
        """
    put_code(repository / "asking", code, outputs={"y": "int64[8]"})
    load(pipelines, "asking").raise_for_status()
    assert post(pipelines, "asking", [[0, 0, 0]]).json() == {"outputs": [*range(8)]}


def test_a_failed_call_leaves_the_traceback_of_the_error_being_handled(pipelines, repository):
    code = """
        import triton_python_backend_utils as pb
        def look_up_in_vain(): raise KeyError
        class TritonPythonModel:
            def execute(self, requests):
                try:
                    look_up_in_vain()
                except KeyError:
                    pb.InferenceRequest(model_name="absent", inputs=requests[0].inputs()).exec()
                    raise
        """
    put_code(repository / "falling_back", code)
    load(pipelines, "falling_back").raise_for_status()
    assert post(pipelines, "falling_back", [[0, 0, 0]]).status_code == 500
    pipelines.wait_for_log("in look_up_in_vain")


def test_tritons_python_models_with_sequences_are_refused(pipelines, repository):
    write(repository / "sequenced/1/model.py", "raise SystemExit")
    write(repository / "sequenced/config.pbtxt", 'backend: "python" sequence_batching {}')
    assert "state is kept only for ONNX models" in load(pipelines, "sequenced").text


def test_a_changed_neighbour_reloads_it_and_a_bad_change_does_not(pipelines, repository):
    code = "from k import K\ndef predict(inputs, models): return {'y': inputs['x'] * K}"
    put_code(repository / "edited", code, pool={"concurrency": 2})
    write(repository / "edited/k.py", "K = 2")
    load(pipelines, "edited").raise_for_status()
    assert pipelines.http.get("/v1/models/edited/metadata").json()["session"]["sessions"] == 2
    write(repository / "edited/k.py", "K = 1 / 0")
    assert "raised ZeroDivisionError in k.py, line 1" in load(pipelines, "edited").text
    assert answer(pipelines, "edited") == 2
    write(repository / "edited/k.py", "K = 3")
    wait_until(lambda: answer(pipelines, "edited") == 3)


def test_a_stray_script_is_not_run_and_no_upload_joins_code(pipelines):
    assert answer(pipelines, "stray") == 5
    reply = pipelines.http.put("/v1/models/triton/versions/2", content=scaling(1), headers=ADMIN)
    assert reply.status_code == 400 and "only graphs are uploaded" in reply.text


def test_nothing_runs_it_without_the_flag(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\ndef predict(i, m): return {{'y': i['x']}}"
    put_code(tmp_path / "m", code)
    result = run_cli("check", tmp_path / "m")
    assert "FAILED  m: it is Python code, which runs only with --allow-python" in result.stdout
    assert not (tmp_path / "ran").exists()
    shown = run_cli("inspect", tmp_path / "m", "--allow-python").stdout
    assert "kind    python" in shown and "this works" in shown
