"""Triton's extensions to inference, and the protocol's own refusals."""

import gzip
import json
import queue
import zlib
from pathlib import Path

import grpc
import numpy as np
import pytest

from support import v2, zoo
from support.reference import assert_same
from support.refusals import checked, refused
from support.server import wait_until
from support.stubs import InferenceStub, v2_pb

ROW = np.array([[1, 3, 2]], np.float32)
X = v2.described("x", ROW) | {"data": [1, 3, 2]}
BINARY_X = v2.described("x", ROW) | {"parameters": {"binary_data_size": 12}}
ONE = {"x": np.array(1, np.float32)}


@pytest.fixture
def stub(server):
    return InferenceStub(server.channel)


def test_the_json_reply(server):
    reply = v2.post_infer(server, "zipmap", {"id": "7", "inputs": [X], "outputs": None})
    assert reply.headers["content-type"] == "application/json"
    assert reply.json() == {
        "id": "7",
        "model_name": "zipmap",
        "model_version": "1",
        "outputs": [{"name": "scores", "datatype": "FP32", "shape": [1, 3], "data": [1, 3, 2]}],
    }


def test_json_and_binary_tensors_mix_and_outputs_come_in_the_order_asked(server):
    document = {
        "inputs": [X | {"name": "a"}, BINARY_X | {"name": "b"}],
        "outputs": [{"name": "product", "parameters": {"binary_data": True}}, {"name": "sum"}],
    }
    reply = v2.post_infer(server, "arithmetic", document, ROW.tobytes())
    assert reply.headers["content-type"] == "application/octet-stream"
    assert reply.content.endswith(b'"data":[2.0,6.0,4.0]}]}' + (ROW * ROW).tobytes())
    assert list(v2.rest_outputs(reply)) == ["product", "sum"]


@pytest.mark.parametrize(
    ("model", "body", "expected"),
    [
        ("zipmap", ROW.tobytes() * 2, {"scores": np.concatenate([ROW, ROW])}),
        ("time_major", ROW.tobytes(), {"y": -ROW}),
        ("image_bytes", "é".encode(), {"y_bytes": np.array(["é"], object)}),
    ],
)
def test_a_raw_request(server, model, body, expected):
    reply = server.http.post(
        f"/v2/models/{model}/infer", content=body, headers={v2.LENGTH_HEADER: "0"}
    )
    assert_same(v2.rest_outputs(checked(reply)), expected)


@pytest.mark.parametrize(
    ("model", "length", "message"),
    [
        ("arithmetic", "0", "one input"),
        ("image", "0", "cannot tell the sizes"),
        ("fixed", "0", "12 bytes of raw data"),
        ("zipmap", "13", "from 0 to the body's 12 bytes"),
        ("zipmap", "-1", "Inference-Header-Content-Length"),
    ],
)
def test_a_bad_length_header(server, model, length, message):
    with refused(400, message):
        path = f"/v2/models/{model}/infer"
        checked(server.http.post(path, content=ROW.tobytes(), headers={v2.LENGTH_HEADER: length}))


@pytest.mark.parametrize(
    ("document", "binary", "message"),
    [
        ({"instances": [[1]]}, b"", 'no "inputs"'),
        ({"inputs": [X, X]}, b"", "given twice"),
        ({"inputs": [X | {"data": [1]}]}, b"", "has 1 values; its shape [1, 3] needs 3"),
        ({"inputs": [X | {"data": [[1], [3], [2]]}]}, b"", "is nested as [3, 1]"),
        ({"inputs": [X | {"shape": [-1, 3]}]}, b"", "negative dimension"),
        ({"inputs": [X | {"datatype": "FP64"}]}, b"", "datatype 'FP64'; expected FP32"),
        ({"inputs": [X | BINARY_X]}, bytes(12), 'one of "data"'),
        ({"inputs": [BINARY_X]}, bytes(11), "needs 12 bytes of binary data; 11 remain"),
        ({"inputs": [BINARY_X]}, bytes(13), "1 bytes are left over"),
        ({"inputs": [X], "parameters": {"sequence_id": 5}}, b"", "keeps no state"),
        ({"inputs": [X], "parameters": {"timeout": "1s"}}, b"", "'timeout'"),
        ({"inputs": [X | {"parameters": {"shared_memory_region": "r"}}]}, b"", "shared memory"),
    ],
)
def test_a_bad_rest_request(server, document, binary, message):
    with refused(400, message):
        v2.post_infer(server, "zipmap", document, binary)


def tensor(datatype, **contents):
    return {"name": "x", "datatype": datatype, "shape": [1], "contents": contents or None}


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        ("echo_int8", {"inputs": [tensor("INT8", int_contents=[200])]}, "outside int8"),
        ("echo_int8", {"inputs": [tensor("INT8", uint_contents=[1])]}, "belong in int_contents"),
        ("echo_float16", {"inputs": [tensor("FP16")]}, "raw_input_contents"),
        ("echo_string", {"inputs": [tensor("BYTES", bytes_contents=[b"\xff"])]}, "invalid UTF-8"),
        (
            "echo_string",
            {"inputs": [tensor("BYTES")], "raw_input_contents": [b"\5\0\0\0a"]},
            "ends in",
        ),
        (
            "echo_string",
            {"inputs": [tensor("BYTES")], "raw_input_contents": [bytes(5)]},
            "left over",
        ),
        (
            "echo_int8",
            {"inputs": [tensor("INT8")], "raw_input_contents": [b"a", b"b"]},
            "2 entries",
        ),
        (
            "echo_int8",
            {"inputs": [tensor("INT8", int_contents=[1])], "raw_input_contents": [b"a"]},
            "both",
        ),
        ("constant", {"parameters": {"sequence_start": {"bool_param": True}}}, "sequence"),
        (
            "constant",
            {
                "outputs": [
                    {"name": "y", "parameters": {"shared_memory_region": {"string_param": "r"}}}
                ]
            },
            "shared memory",
        ),
    ],
)
@pytest.mark.grpc
def test_a_bad_grpc_request(stub, model, fields, message):
    with refused(400, message):
        stub.ModelInfer(v2_pb.ModelInferRequest(model_name=model, **fields))


def test_harmless_parameters_are_accepted(server):
    parameters = {"priority": 1, "sequence_id": 0, "sequence_end": False, "mine": "x"}
    v2.post_infer(server, "zipmap", {"inputs": [X], "parameters": parameters})


@pytest.mark.parametrize("model", ["sequence", "vectorizer", "echo_int4"])
def test_a_value_that_v2_cannot_carry_names_the_route_that_can(server, model):
    assert server.http.get(f"/v2/models/{model}/ready").is_success
    with refused(400, "cannot carry", f"POST /v1/models/{model}:predict"):
        v2.post_infer(server, model, {"inputs": []})


def test_text_cannot_be_classified(server):
    x = {"name": "x", "datatype": "BYTES", "shape": [1], "data": ["a"]}
    with refused(400, "classification needs numbers"):
        wanted = {"name": "x", "parameters": {"classification": 1}}
        v2.post_infer(server, "echo_string", {"inputs": [x], "outputs": [wanted]})


@pytest.mark.grpc
def test_the_timeout_parameter_is_in_microseconds_and_stops_the_run(server, stub):
    steps = v2.described("steps", zoo.ENDLESS["steps"]) | {"data": [2**62]}
    with refused(504, "0.05 seconds"):
        v2.post_infer(server, "loop", {"inputs": [steps], "parameters": {"timeout": 50_000}})
    with refused(504, "0.05 seconds"):
        timeout = {"timeout": {"int64_param": 50_000}}
        stub.ModelInfer(v2.grpc_request("loop", zoo.ENDLESS, parameters=timeout))
    wait_until(server.is_idle)


@pytest.mark.parametrize(
    ("accepted", "expected"),
    [
        ("gzip, deflate", "gzip"),
        ("gzip;q=0.5, deflate", "deflate"),
        ("identity, gzip", None),
        ("br", None),
    ],
)
def test_the_reply_is_compressed_as_asked(server, accepted, expected):
    text = json.dumps({"inputs": [BINARY_X], "parameters": {"binary_data_output": True}}).encode()
    headers = {
        v2.LENGTH_HEADER: str(len(text)),
        "content-encoding": "gzip",
        "accept-encoding": accepted,
    }
    body = gzip.compress(text + ROW.tobytes())
    reply = checked(server.http.post("/v2/models/zipmap/infer", content=body, headers=headers))
    assert reply.headers.get("content-encoding") == expected
    assert_same(v2.rest_outputs(reply), {"scores": ROW})


def peak_memory_bytes(server):
    with Path(f"/proc/{server.workers()[0].pid}/status").open() as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


@pytest.mark.grpc
def test_the_size_limit_applies_while_decompressing(start_server):
    server = start_server("--demo", "--max-request-bytes=1MiB")
    before, inflated = peak_memory_bytes(server), bytes(200 * 2**20)
    with refused(413, "after decompression"):
        bomb, headers = zlib.compress(inflated), {"content-encoding": "deflate"}
        checked(server.http.post("/v2/models/iris/infer", content=bomb, headers=headers))
    with refused(413):
        request = v2_pb.ModelInferRequest(raw_input_contents=[inflated])
        InferenceStub(server.channel).ModelInfer(request, compression=grpc.Compression.Gzip)
    assert peak_memory_bytes(server) - before < 50 * 2**20


@pytest.mark.grpc
def test_a_streams_requests_run_at_once_and_an_error_leaves_it_open(server, stub):
    requests = queue.Queue()
    replies = stub.ModelStreamInfer(iter(requests.get, None), timeout=30)
    requests.put(v2.grpc_request("loop", zoo.ENDLESS, id="endless"))
    requests.put(v2.grpc_request("missing", ONE, id="bad"))
    failure = next(replies)
    assert (failure.infer_response.id, failure.error_message[:13]) == ("bad", "unknown model")
    assert failure.error_message.endswith("[request id: 'bad']")
    requests.put(v2.grpc_request("scalar", ONE, id="good"))
    success = next(replies)
    assert (success.infer_response.id, success.error_message) == ("good", "")
    assert success.infer_response.parameters["triton_final_response"].bool_param
    replies.cancel()
    requests.put(None)
    wait_until(server.is_idle)


@pytest.mark.grpc
def test_a_long_stream_matches_every_reply_by_id(stub):
    requests = (
        v2.grpc_request("scalar", {"x": np.array(n, np.float32)}, id=str(n)) for n in range(1000)
    )
    replies = [reply.infer_response for reply in stub.ModelStreamInfer(requests, timeout=60)]
    assert {int(each.id): -v2.grpc_outputs(each)["y"] for each in replies} == {
        n: n for n in range(1000)
    }


@pytest.mark.grpc
def test_a_stream_cancelled_with_replies_pending_is_no_fault(server, stub):
    request = v2.grpc_request("echo_float", {"x": np.zeros(50_000, np.float32)})
    for _ in range(8):
        replies = stub.ModelStreamInfer(iter([request] * 60))
        next(replies)
        replies.cancel()
    wait_until(server.is_idle)
    assert server.errors() == ""


@pytest.mark.grpc
def test_a_stream_can_ask_to_end_with_a_status(stub):
    with refused(404, "unknown model"):
        request, metadata = v2.grpc_request("missing", ONE), [("triton_grpc_error", "true")]
        list(stub.ModelStreamInfer(iter([request]), metadata=metadata))
