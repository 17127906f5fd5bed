"""Models with state, through two workers."""

import http.server
import json
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from onnxserve_client import Client, Conflict, SequenceStep, Unavailable

from support import sequences, tensorproto, v2
from support.folders import write
from support.metrics import metric
from support.refusals import refused
from support.sequences import METADATA, headers, message, new_id, step, streamed
from support.server import run_cli, wait_until
from support.stubs import InferenceStub, PredictionStub, v2_pb

NEEDS_START = "must specify the START flag on the first request of the sequence"


def fold(server, value, sequence_id, at=0, model="fold", **flags):
    return step(server, model, {"x": [[value]], "at": [[at]]}, sequence_id, **flags)[0][0]


def arrays(value, width=1, at=0):
    return {"x": np.full((1, width), value, np.float32), "at": np.int64([[at]])}


@pytest.mark.grpc
def test_a_sequence_goes_on_in_every_dialect(stateful):
    own = new_id()
    assert fold(stateful, 1, own, start=True) == 1
    assert streamed(stateful, [message("fold", arrays(1), own)])[0]["y"] == 3
    reply = InferenceStub(stateful.channel).ModelInfer(
        message("fold", arrays(1), str(own)), metadata=METADATA
    )
    assert v2.grpc_outputs(reply) == {"y": 7}
    tensors = [v2.described(name, a) | {"data": a.tolist()} for name, a in arrays(1).items()]
    document = {"inputs": tensors, "parameters": {"sequence_id": own}}
    assert v2.rest_outputs(v2.post_infer(stateful, "fold", document)) == {"y": 15}
    request = tensorproto.to_request(arrays(1), raw=True)
    request.model_name = "fold"
    metadata = [*METADATA, *headers(own, end=True).items()]
    reply = PredictionStub(stateful.channel).Predict(request, metadata=metadata)
    assert tensorproto.from_reply(reply) == {"y": 31}
    with refused(400, NEEDS_START, "it has ended, at step 5"):
        fold(stateful, 1, own)


@pytest.mark.grpc
@pytest.mark.parametrize("widths", [(1,), (1, 2, 5_000, 1, 600_000, 3)])
def test_steps_run_in_order_whatever_their_size_and_a_failed_one_changes_nothing(stateful, widths):
    ids, sent, expected = [new_id() for _ in range(20 if len(widths) == 1 else 2)], [], []
    totals, random = dict.fromkeys(ids, 0), np.random.default_rng(0)
    for number in range(12):
        for own in ids:
            value, fails = int(random.integers(9)), 0 < number < 11 and random.random() < 0.1
            inputs = arrays(value, widths[number % len(widths)], at=10**9 if fails else 0)
            sent.append(message("fold", inputs, own, start=not number, end=number == 11))
            totals[own] = totals[own] if fails else 2 * totals[own] + value
            expected.append(None if fails else totals[own])
    replies = streamed(stateful, sent)
    assert [None if isinstance(each, str) else each["y"].item() for each in replies] == expected


@pytest.mark.grpc
def test_steps_that_a_streams_metadata_names_run_in_order_too(stateful):
    own, widths = new_id(), (600_000, 1, 50_000, 1)
    sent = [message("fold", arrays(0), own, start=True)]
    sent += [v2.grpc_request("fold", arrays(n, width)) for n, width in enumerate(widths, 1)]
    sent += [message("fold", arrays(0), own, end=True)]
    replies = streamed(stateful, sent, headers(own).items())
    assert [each["y"].item() for each in replies] == [0, 1, 4, 11, 26, 52]


def test_sequences_are_merged_along_axis_1(stateful):
    for value in (1, 2):  # Made-up indices fail, so it is probed with these.
        fold(stateful, value, new_id(), start=True, end=True)
    path = "/v1/models/fold/metadata"
    wait_until(lambda: stateful.http.get(path).json()["batching"]["active"], pause_s=0.1)
    rows, runs = (metric(stateful.http, f"onnxserve_batch_rows_{n}") for n in ("sum", "count"))
    streamed(stateful, [message("fold", arrays(1), new_id(), True, True) for _ in range(300)])
    assert metric(stateful.http, "onnxserve_batch_rows_sum") == rows + 300
    assert metric(stateful.http, "onnxserve_batch_rows_count") < runs + 300


def test_a_step_that_fails_after_its_run_does_not_count(stateful):
    own = new_id()
    first = message("triton", {"x": np.int32([[1]])}, own, start=True)
    unwritable = message("triton", {"x": np.int32([[1]])}, own)
    unwritable.outputs.add(name="ready", parameters={"classification": {"int64_param": 1}})
    last = message("triton", {"x": np.int32([[1]])}, own, end=True)
    replies = streamed(stateful, [first, unwritable, last])
    assert isinstance(replies[1], str)
    assert [{name: a.item() for name, a in each.items()} for each in replies[::2]] == [
        {"y": 101, "start": 1.5, "end": 3, "ready": True, "id": own},
        {"y": 102, "start": 0, "end": 4, "ready": True, "id": own},
    ]


def test_a_step_whose_time_runs_out_does_not_count(stateful):
    own = new_id()
    sent = [message("fold", arrays(1), own, not number, number == 2) for number in range(3)]
    sent[1].parameters["timeout"].int64_param = 1
    first, late, last = streamed(stateful, sent)
    assert first["y"] == 1
    assert last["y"] == (3 if isinstance(late, str) else 7)


def test_numbered_steps_never_count_twice(stateful):
    own = new_id()
    fold(stateful, 1, own, start=True, number=1)
    assert fold(stateful, 1, own, number=2) == 3
    with refused(409, "has counted already; the next is step 3"):
        fold(stateful, 1, own, number=2)
    with refused(409, "comes too early"):
        fold(stateful, 1, own, number=4)
    assert fold(stateful, 1, own, number=3, end=True) == 7
    with refused(409, "has counted already, and ended it"):
        fold(stateful, 1, own, number=3, end=True)
    with refused(400, NEEDS_START, "it has ended"):
        fold(stateful, 1, own, number=4, end=True)


def test_refusals(stateful):
    with refused(400, "must specify a non-zero or non-empty correlation ID", "x-sequence-id"):
        fold(stateful, 1, "")
    with refused(400, f"inference request for sequence 5 to model 'fold' {NEEDS_START}"):
        fold(stateful, 1, 5)
    with refused(400, "129 characters"):
        fold(stateful, 1, "a" * 129, start=True)
    with refused(400, "x-sequence-start is 'yes'"):
        fold(stateful, 1, 5, start="yes")
    with refused(400, "unknown input 'h'"):
        step(stateful, "fold", {"x": [[1]], "at": [[0]], "h": [[[0]], [[0]]]}, 5, start=True)
    with refused(400, "must specify batch-size 1"):
        step(stateful, "triton", {"x": [[1], [2]]}, 5, start=True)
    with refused(400, "must be a whole number"):
        step(stateful, "triton", {"x": [[1]]}, "five", start=True)
    two_rows = {"x": [[1], [2]], "at": [[0], [0]]}
    assert step(stateful, "fold", two_rows, 6, start=True) == [[1], [2]]
    with refused(400, "has 1 rows", "began with 2"):
        fold(stateful, 1, 6)
    assert step(stateful, "fold", two_rows, 6, end=True) == [[3], [6]]


def wait_until_no_state_is_held(server, model):
    """A step counts only after its reply, and another worker may be quicker to ask."""
    wait_until(lambda: metric(server.http, "onnxserve_sequence_state_bytes", model=model) == 0)


def test_limits(stateful):
    for own in (1, 2, 3):
        assert step(stateful, "grow", {"x": [own] * 30}, own, start=True) == [own] * 30
    with refused(503, "sequences.max_count"):
        step(stateful, "grow", {"x": [4]}, 4, start=True)
    with refused(503, "sequences.max_bytes"):
        step(stateful, "grow", {"x": [0] * 11}, 1)
    with refused(413, "sequences.max_bytes"):
        step(stateful, "grow", {"x": [0] * 71}, 1)
    assert step(stateful, "grow", {"x": [7]}, 1) == [1] * 30 + [7]
    for own in (1, 2, 3):
        step(stateful, "grow", {"x": [0]}, own, end=True)
    wait_until_no_state_is_held(stateful, "grow")


def test_expiry(stateful):
    for own in (1, 2, 3):
        assert step(stateful, "fleeting", {"x": [own]}, own, start=True) == [own]
    closed = "onnxserve_sequences_closed_total"
    wait_until(
        lambda: metric(stateful.http, closed, model="fleeting", cause="expired") == 3, pause_s=0.3
    )
    assert metric(stateful.http, "onnxserve_sequence_state_bytes", model="fleeting") == 0
    with refused(400, NEEDS_START, "it has expired"):
        step(stateful, "fleeting", {"x": [7]}, 1)


def test_a_sequence_can_end_when_there_is_no_room_for_more_state(stateful):
    step(stateful, "grow", {"x": [1] * 100}, 1, start=True)
    assert step(stateful, "grow", {"x": [2]}, 1, end=True) == [1] * 100 + [2]
    wait_until_no_state_is_held(stateful, "grow")


def test_large_states_take_no_memory_before_the_queue_has_admitted_them(stateful):
    def peak_bytes():
        texts = [Path(f"/proc/{p.pid}/status").read_text() for p in stateful.model_processes()]
        return sum(int(re.search(r"VmHWM:\s*(\d+)", text)[1]) for text in texts) * 1024

    before = peak_bytes()
    sent = [message("wide", {"x": np.float32([n])}, new_id(), True, True) for n in range(100)]
    replies = streamed(stateful, sent)
    answered = {n: each["y"].item() for n, each in enumerate(replies) if not isinstance(each, str)}
    assert answered and list(answered) == list(answered.values())
    assert peak_bytes() - before < 200e6  # All the states would take 800 MB.


def test_a_sequence_belongs_to_its_key_whichever_others_come_and_go(stateful, keys):
    own = new_id()
    fold(stateful, 1, own, start=True)
    with refused(400, NEEDS_START):
        fold(stateful, 1, own, key="other")
    assert fold(stateful, 5, own, key="other", start=True, end=True) == 5
    write(keys, f"newer\n{sequences.KEY}\n")
    newer = {"authorization": "Bearer newer"}
    wait_until(lambda: stateful.http.get("/v1/models", headers=newer).is_success, pause_s=0.1)
    assert fold(stateful, 1, own, end=True) == 3


def test_descriptions(stateful):
    state = stateful.http.get("/v1/models/fold/metadata").json()["state"]
    assert [each["initial_shape"] for each in state["states"]] == [[2, "batch", 1]]
    request = v2_pb.ModelConfigRequest(name="triton")
    config = InferenceStub(stateful.channel).ModelConfig(request, metadata=METADATA).config
    assert [each.name for each in config.input] == ["x"]
    assert config.sequence_batching.control_input[1].control[0].int32_false_true == [3, 4]
    assert config.sequence_batching.state[0].output_name == "totalN"
    assert "h  float32[2, batch, 1] at first, then from hn" in stateful.output()


def test_examples_work_for_a_model_that_takes_the_id_as_a_number(stateful, models):
    example = stateful.http.get("/v1/models/triton/metadata").json()["example"]
    reply = stateful.http.post(example["path"], content=example["body"], headers=example["headers"])
    assert reply.json()["predictions"][0]["y"] == [101]
    (inspected,) = json.loads(run_cli("inspect", "--json", models / "triton").stdout)
    assert inspected["example"]["works"] and inspected["state"]["states"][0]["input"] == "total"
    paths = stateful.http.get("/openapi.json").json()["paths"]
    for path in ("/v1/models/{name}:predict", "/v2/models/{name}/infer"):
        names = {each["name"] for each in paths[path]["post"]["parameters"]}
        assert names == {"name", *headers(1, True, True, 1)}


def test_a_crash_loses_the_sequences_and_says_so(stateful):
    for own in (1, 2):
        step(stateful, "divide", {"a": [4], "b": [2]}, own, start=True)
    with refused(500, "the sequence was lost"):
        step(stateful, "divide", {"a": [-(2**63)], "b": [-1]}, 1)
    with refused(400, NEEDS_START, "was restarted"):
        step(stateful, "divide", {"a": [4], "b": [2]}, 2)
    assert step(stateful, "divide", {"a": [4], "b": [2]}, 2, start=True) == [2]
    restarts = "onnxserve_model_process_restarts_total"
    assert metric(stateful.http, restarts, model="divide") == 1


def test_a_sequence_finishes_on_the_version_that_it_began_on(stateful, update_fold):
    old, named, again, new = (new_id() for _ in range(4))
    for own in (old, named, again):
        fold(stateful, 1, own, start=True)
    processes = stateful.model_processes()
    update_fold(2, 10)

    def has_switched():
        body = {"inputs": {"x": [[0]], "at": [[0]]}}
        sent = headers(new_id(), True, True) | {"connection": "close"}
        reply = stateful.http.post("/v1/models/fold/versions/1:predict", json=body, headers=sent)
        return reply.status_code == 404

    wait_until(has_switched, pause_s=0.1)
    for worker in stateful.workers():  # They hear of it one by one.
        with stateful.only_running(worker):
            wait_until(has_switched, pause_s=0.1)
    stateful.workers()[0].terminate()  # Its successor has never seen version 1 serve.
    assert [fold(stateful, 1, new, start=not n) for n in range(3)] == [1, 11, 111]
    assert [fold(stateful, 1, again, start=not n) for n in range(3)] == [1, 11, 111]
    assert fold(stateful, 1, named, model="fold/versions/1", end=True) == 3
    replies = streamed(stateful, [message("fold", arrays(1), old, end=n == 2) for n in range(3)])
    assert [each["y"] for each in replies] == [3, 7, 15]
    wait_until(lambda: not all(each.is_running() for each in processes), pause_s=0.1)
    assert fold(stateful, 1, new, end=True) == 1111
    closed = "onnxserve_sequences_closed_total"
    assert metric(stateful.http, closed, model="fold", cause="lost") == 0


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_the_python_client(stateful, transport):
    url, own = f"{transport}://{getattr(stateful, f'{transport}_address')}", new_id()
    with Client(url, api_key=sequences.KEY) as client:

        def send(**flags):
            return client.predict(
                "triton", {"x": np.int32([[1]])}, sequence=SequenceStep(own, **flags)
            )

        assert send(start=True, number=1)["y"] == 101
        with pytest.raises(Conflict):
            send(number=3)
        assert send(end=True, number=2)["y"] == 102


@pytest.mark.parametrize(("number", "sent_count"), [(None, 1), (2, 2)])
def test_after_a_proxys_503_the_python_client_repeats_only_a_numbered_step(number, sent_count):
    seen = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_error(503)

    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        client = Client(f"http://127.0.0.1:{proxy.server_port}", retries=1)
        with client, pytest.raises(Unavailable):
            client.predict("fold", arrays(1), sequence=SequenceStep(1, number=number))
        proxy.shutdown()
    assert len(seen) == sent_count
