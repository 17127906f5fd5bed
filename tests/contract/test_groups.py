"""Requests that arrive together are handled together, and no caller can tell."""

import contextlib
import json

import numpy as np
import pytest

from support import exports, tensorproto, v2, zoo
from support.bodies import FORMATS, INFER, PREDICT, v2_document
from support.folders import write
from support.raw_http import RawConnection, head
from support.reference import assert_same, open_session, run_directly
from support.server import Server, wait_until
from support.stubs import InferenceStub, PredictionStub

# Nothing in it rounds, so merged answers have the same bits as lone ones.
TABLE = zoo.from_text(
    """g (float[n, 2] x, int64[n, 1] k, string[n, 1] s, bool[n] b, float16[n, 1] h)
        => (float[n, 2] y, int64[n, 1] l, string[n, 1] t, bool[n] c, float16[n, 1] g) {
    y = Neg(x)
    l = Neg(k)
    t = Identity(s)
    c = Not(b)
    g = Identity(h)
}"""
)
TRITON_CONFIG = """max_batch_size: 64
input [{name: "x" dims: [1, 3] reshape {shape: [3]}}]
output [{name: "scores" dims: [3]}]"""


def table_inputs(number, rows=1):
    numbers = np.arange(rows)[:, None] + number
    return {
        "x": np.hstack([numbers / 4, -numbers]).astype(np.float32),
        "k": numbers * 10**12,
        "s": np.array([[f'%b é"{"," * (n % 2)}{n}'] for n in numbers.ravel()], object),
        "b": numbers.ravel() % 2 == 0,
        "h": numbers.astype(np.float16),
    }


@pytest.fixture(scope="module")
def grouping(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    for name in ("table", "unmerged", "tight"):
        zoo.save(TABLE, folder / f"{name}.onnx")
    write(folder / "table.yaml", "batching: on")
    write(folder / "unmerged.yaml", "batching: off")
    write(folder / "tight.yaml", "queue: {max_requests: 1}")
    for name in ("to_number", "unique", "sequence", "loop", "arithmetic"):
        zoo.write(folder, name)
    write(folder / "to_number.yaml", "batching: on")
    write(folder / "arithmetic.yaml", "batching: on\ndefaults: {b: [1, 2, 3]}")
    write(folder / "loop.yaml", "pool: {concurrency: 1}\nqueue: {max_requests: 1}")
    zoo.save(zoo.MODELS["zipmap"], folder / "triton/1/model.onnx")
    write(folder / "triton/config.pbtxt", TRITON_CONFIG)
    zoo.save(exports.mixed_columns(), folder / "pipeline.onnx")
    with Server(folder, "--default-model=arithmetic") as server:
        yield server
        assert server.errors() == ""


@contextlib.contextmanager
def held(server):
    """What is sent meanwhile arrives in one turn of the worker's loop."""
    (worker,) = server.workers()
    worker.suspend()
    wait_until(lambda: worker.status() == "stopped")
    try:
        yield
    finally:
        worker.resume()


def send(connection, model, request):
    path, body, headers = request
    lines = [f"{name}: {text}" for name, text in headers.items()]
    connection.send(head(path.format(model), f"Content-Length: {len(body)}", *lines) + body)


def received(connection):
    status, headers, body = connection.reply()
    return status, headers["content-type"], headers[v2.LENGTH_HEADER], body


def together(server, model, requests):
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(RawConnection(server)) for _ in requests]
        for connection in connections:  # So that it has been accepted.
            connection.send(head("/ping", method="GET"))
            connection.reply()
        with held(server):
            for connection, request in zip(connections, requests, strict=True):
                send(connection, model, request)
        return list(map(received, connections))


def alone(server, model, requests):
    with RawConnection(server) as connection:
        return [send(connection, model, each) or received(connection) for each in requests]


def statuses_if_the_same(server, model, requests):
    answers = together(server, model, requests)
    assert answers == alone(server, model, requests)
    return [status for status, *_ in answers]


def counts(server, model):
    (found,) = server.http.get(f"/v2/models/{model}/stats").json()["model_stats"]
    stages = found["inference_stats"]
    numbers = stages["success"]["count"], stages["fail"]["count"], found["inference_count"]
    return np.array([*numbers, found["execution_count"]])


@pytest.mark.parametrize("model", ["table", "unmerged"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_gets_the_bytes_that_it_gets_alone(grouping, name, model):
    requests = [FORMATS[name](table_inputs(n, 1 + n // 8), "i" * n) for n in range(12)]
    assert statuses_if_the_same(grouping, model, requests) == [200] * 12


@pytest.mark.parametrize(("model", "most_runs"), [("table", 2), ("unmerged", 12)])
def test_each_is_counted_once(grouping, model, most_runs):
    requests = [FORMATS["v2-json"](table_inputs(n, 2), "") for n in range(12)]
    alone(grouping, model, requests)  # The first few of a shape are timed one by one.
    wrong = INFER, requests[0][1].replace(b"true", b"7"), {}

    def run_count():
        before = counts(grouping, model)
        together(grouping, model, requests)
        *counted, runs = counts(grouping, model) - before
        assert counted == [12, 0, 24] and 1 <= runs <= 12
        return runs

    wait_until(lambda: run_count() <= most_runs)  # After a run that was held up, timing restarts.
    before = counts(grouping, model)
    together(grouping, model, [*requests, wrong])
    assert (counts(grouping, model) - before)[:3].tolist() == [12, 1, 24]


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.grpc
def test_grpc_calls_and_a_streams_messages_get_their_own_answers(grouping, raw):
    tables = [table_inputs(n) for n in range(12)]
    if not raw:  # V2 has no typed field for float16.
        messages = [
            v2.grpc_request("arithmetic", {"a": t["x"][:, [0, 1, 1]]}, raw=False) for t in tables
        ]
        expected = [{"sum": t["x"][:, [0, 1, 1]] + np.float32([1, 2, 3])} for t in tables]
    else:
        messages = [v2.grpc_request("table", each) for each in tables]
        expected = [run_directly(open_session(TABLE), each) for each in tables]
    for number, message in enumerate(messages):
        message.id = str(number)
        message.outputs.extend(
            type(message).InferRequestedOutputTensor(name=n) for n in expected[0]
        )
    predictions = [tensorproto.to_request(each, raw=raw) for each in tables]
    stub, metadata = InferenceStub(grouping.channel), [("x-model-name", "table")]
    stub.ModelInfer(messages[0])
    with held(grouping):
        calls = [stub.ModelInfer.future(each) for each in messages]
        predict = PredictionStub(grouping.channel).Predict
        predicting = [predict.future(each, metadata=metadata) for each in predictions]
        stream = stub.ModelStreamInfer(iter(messages))
    replies = [call.result() for call in calls]
    assert [each.id for each in replies] == [each.id for each in messages]
    for reply in (*replies, *(each.infer_response for each in stream)):
        assert_same(v2.grpc_outputs(reply), expected[int(reply.id)])
    for call, inputs in zip(predicting, tables, strict=True):
        assert_same(
            tensorproto.from_reply(call.result()), run_directly(open_session(TABLE), inputs)
        )


@pytest.mark.parametrize(
    ("path", "envelope"),
    [
        (INFER, '{"inputs":[{"name":"a","shape":[1,3],"datatype":"FP32","data":%s}]}'),
        (PREDICT, '{"inputs":{"a":{"dims":[1,3],"floatData":%s}}}'),
        (PREDICT, '{"instances":[%s]}'),
        (PREDICT, '{"instances":[{"a":%s}]}'),
        (PREDICT, '{"inputs":{"a":[%s]}}'),
    ],
)
def test_one_odd_request_changes_no_answer(grouping, path, envelope):
    def request(numbers):
        return path, (envelope % numbers).encode(), {"content-type": "application/json"}

    for odd in (
        *("[-0, -0, -0]", "[1, 2]", "[1, 2, 3, 4]", "[[1, 2, 3]]", "[1, 2, [3]]", "[1, 2, null]"),
        *('[1, 2, "3"]', "[1, 2, true]", "[1, 2, NaN]", "[1, 2, 04]", "[1, 2, 1e39]", "1", "[]"),
        *("[1, 2, 1e999]", f"[1, 2, {10**30}]", "[7.038531e-26, 0, 0]", "[3e38, 3e38, 3e38]", ""),
    ):
        requests = [request("[1.5, 2, 3e-1]"), request(odd), request("[4, 5, 6]")]
        assert statuses_if_the_same(grouping, "arithmetic", requests)[::2] == [200, 200], odd


@pytest.mark.parametrize(
    ("members", "headers"),
    [
        ('"modelName": "table"', {}),
        ('"instances": [[9, 9, 9]]', {}),
        ('"note": 1, "note": 2', {}),
        ('"note": "é"', {"content-type": "application/json; charset=latin-1"}),
        ('"note": 1', {"accept": "text/csv"}),
    ],
)
def test_company_spares_no_request_a_check(grouping, members, headers):
    odd = PREDICT, b'{"instances": [[1, 2, 3]], %b}' % members.encode(), headers
    statuses_if_the_same(
        grouping, "arithmetic", [(PREDICT, b'{"instances":[[1,2,3]]}', {}), odd] * 2
    )


def test_tables_in_company_get_their_own_lines_and_errors(grouping):
    headers = {"content-type": "text/csv", "accept": "text/csv; header=present"}
    bodies = [b"%d,2,3\n4,5,%d" % (n, n) for n in range(1, 5)]
    for odd, status in ((b"7,8,9\n1,2,3", 200), (b"1,2,x\n4,5,6", 400), (b"0,1,2\n4,5,6", 400)):
        requests = [(PREDICT, body, headers) for body in (*bodies, odd)]
        assert statuses_if_the_same(grouping, "arithmetic", requests) == [200] * 4 + [status]


def test_a_key_that_comes_twice_is_found_in_any_member(grouping):
    bodies = [
        b'{"instances":[{"a":[1,2,3]%b}],"note":"%b"}' % each
        for each in ((b"", b",,,"), (b',"a":[4,5,6]', b""), (b"", b",,,"))
    ]
    requests = [(PREDICT, body, {}) for body in bodies]
    tensor = b'{"inputs":[{"name":"a","shape":[1,3],"datatype":"FP32",%b"data":[1,2,3]}]}'
    requests += [(INFER, tensor % each, {}) for each in (b"", b'"data":[4,5,6],', b"")]
    assert statuses_if_the_same(grouping, "arithmetic", requests) == [200, 400, 200] * 2


@pytest.mark.parametrize("odd", [b'{"a":[1,2],"a":3}', b'{"a":[1,2,"x"]}'])
def test_the_first_ones_error_is_its_own_where_no_model_is_named(grouping, odd):
    rows = [odd, b'{"a":[1,2,3]}', b'{"a":[4,5,6]}']
    requests = [("/score", b'{"instances":[%b]}' % row, {}) for row in rows]
    for _ in range(4):  # The order in which the worker reads them is not certain.
        assert statuses_if_the_same(grouping, "", requests) == [400, 200, 200]


def test_only_the_request_that_fails_a_merged_run_gets_the_error(grouping):
    texts = ["1", "2", "many", "4"] * 2
    requests = [FORMATS["v2-json"]({"x": np.array([text], object)}, "") for text in texts]
    alone(grouping, "to_number", requests)
    assert statuses_if_the_same(grouping, "to_number", requests) == [200, 200, 400, 200] * 2


@pytest.mark.parametrize(
    ("model", "bodies"),
    [
        ("unique", [{"inputs": [1, n, 2]} for n in range(5)]),
        ("sequence", [{"inputs": {"items": [[n]], "last": [2]}} for n in range(5)]),
        ("triton", [{"instances": [[[n, 2, 3]]]} for n in range(5)]),
        ("triton", [{"inputs": [[[n, 2, 3]], [[1, 2, n]]]} for n in range(5)]),
        ("arithmetic", [{"instances": [{"a": [n, 2, 3]}, {"a": [0, 0, n]}]} for n in range(5)]),
    ],
    ids=["unequal-outputs", "sequences", "reshaped-rows", "reshaped-columns", "defaults"],
)
def test_values_and_configs_of_other_kinds(grouping, model, bodies):
    requests = [(PREDICT, json.dumps(each).encode(), {}) for each in bodies]
    alone(grouping, model, requests)
    assert statuses_if_the_same(grouping, model, requests) == [200] * 5


def test_classes_are_each_requests_own(grouping):
    outputs = [{"name": "sum", "parameters": {"classification": 2}}]
    documents = [
        v2_document({"a": np.float32([[n, 2, -n]])}, outputs=outputs) for n in range(-4, 5)
    ]
    requests = [(INFER, json.dumps(each).encode(), {}) for each in documents]
    assert statuses_if_the_same(grouping, "arithmetic", requests) == [200] * 9


def test_a_scikit_learn_pipeline(grouping):
    rows = [
        {"age": 20 + n, "city": ["Oslo", "Lima"][n % 2], "monthly spend ($)": n} for n in range(9)
    ]
    requests = [(PREDICT, json.dumps({"instances": [row]}).encode(), {}) for row in rows]
    lone = alone(grouping, "pipeline", requests)
    for (*_, body), (*_, own) in zip(together(grouping, "pipeline", requests), lone, strict=True):
        (actual,), (expected,) = (json.loads(each)["predictions"] for each in (body, own))
        assert actual["output_label"] == expected["output_label"]
        assert actual["output_probability"] == pytest.approx(expected["output_probability"])


@pytest.mark.parametrize("has_ids", [False, True])
def test_a_queues_limit_does_not_depend_on_the_form_of_a_request(grouping, has_ids):
    def statuses(model, inputs):
        requests = [FORMATS["v2-json"](inputs, f"{n}" * has_ids) for n in range(16)]
        return sorted(status for status, *_ in together(grouping, model, requests))

    assert statuses("loop", {"steps": np.array([1])}) == [200] * 2 + [503] * 14
    # Once the model is known to be brief, nothing waits, so nothing is refused.
    wait_until(lambda: statuses("tight", table_inputs(1)) == [200] * 16)
