"""One fuzz target for each parser of ours. A target may raise only the errors that it allows."""

import asyncio
import contextlib
import dataclasses
import functools
import gzip
import io
import json
import tempfile
import time
import types
import zlib
from pathlib import Path
from unittest import mock

import ngh2
import numpy as np

from onnxserve.analysis.batch_layout import BatchingVerdict
from onnxserve.cli.files.job import PredictJob, TableOptions
from onnxserve.cli.files.source import open_source
from onnxserve.cli.files.tables import open_table
from onnxserve.codecs.huggingface.bodies import read_message
from onnxserve.codecs.json_values.number_lists import unpacked
from onnxserve.codecs.json_values.parsing import parse_json
from onnxserve.codecs.plain_json import reading, suggestions
from onnxserve.codecs.plain_json.codec import PlainCodec
from onnxserve.codecs.plain_json.tables import csv_table as csv_body_table
from onnxserve.codecs.plain_json.tables.codecs import CsvCodec, FrameCodec, has_frame
from onnxserve.codecs.tensorproto import binary_format, json_reading
from onnxserve.codecs.tensorproto import request as tensorproto
from onnxserve.codecs.tensorproto.codec import BinaryCodec, JsonCodec
from onnxserve.codecs.v2 import grpc_format, rest_format
from onnxserve.codecs.v2 import request as v2
from onnxserve.config.layers import model_config
from onnxserve.config.model_config import ModelConfig
from onnxserve.control.messages import Placement
from onnxserve.core.element_types import BY_NAME
from onnxserve.core.errors import CommandFailed, LoadFailed, ServeError
from onnxserve.core.signature import InputSpec, OutputSpec, Signature
from onnxserve.core.value_types import MapType, OptionalType, SequenceType, TensorType
from onnxserve.flow.codec import Codec
from onnxserve.flow.permit import Budget
from onnxserve.flow.request import Reply, Request
from onnxserve.models.info import ModelInfo
from onnxserve.repository.config_files import read_model_config
from onnxserve.runtime.failures import plain_reason
from onnxserve.schemas import model_file, parsing, raw_fields
from onnxserve.schemas.generated import open_inference_pb2, prediction_service_pb2
from onnxserve.telemetry.observer import Observer
from onnxserve.transports import compression, media_types, statuses
from onnxserve.transports.access import Gate
from onnxserve.transports.endpoints import (
    Access,
    HttpFallback,
    HttpRoute,
    StreamMethod,
    UnaryMethod,
)
from onnxserve.transports.grpc import framing, http2
from onnxserve.transports.grpc.calls import Calls
from onnxserve.transports.grpc.nghttp2_engine import Nghttp2Server
from onnxserve.transports.http.connection import Connection
from onnxserve.transports.http.exchange import HttpApp
from onnxserve.transports.http.router import Router
from support.bodies import FORMATS
from support.json_pieces import assert_same_in_pieces
from support.v2 import grpc_request

MAX_VALUES = 100_000
FLOATS = TensorType(BY_NAME["float32"], ("n", 2))
TYPES = {
    "f": FLOATS,
    **{
        name[0]: TensorType(BY_NAME[name], None) for name in ("string", "int4", "uint8", "bfloat16")
    },
    "q": SequenceType(FLOATS),
    "o": OptionalType(FLOATS),
    "m": MapType(BY_NAME["int64"], TensorType(BY_NAME["float32"], ())),
}
SIGNATURE = Signature(
    [
        InputSpec(name, kind, True, ("x", "y") if name == "f" else ())
        for name, kind in TYPES.items()
    ],
    [OutputSpec("f", FLOATS)],
    defaults={"s": "none"},
)
INFO = ModelInfo(
    "m", 1, "", SIGNATURE, {}, {}, ModelConfig(), BatchingVerdict("off"), Placement(), None, {}
)
TARGETS = {}


def target(*seeds, allows=ServeError):
    def register(function):
        @functools.wraps(function)
        def run(data):
            with contextlib.suppress(allows):
                function(data)

        TARGETS[function.__name__] = (
            run,
            [each if type(each) is bytes else json.dumps(each).encode() for each in seeds],
        )
        return run

    return register


@target(
    {
        "instances": [
            {"x": 1, "y": None, "s": {"b64": "YQ=="}, "o": [1, 2]},
            {"f": [3, -0.0], "o": [1, 2]},
        ]
    },
    {
        "inputs": {"q": [[[1, 2]]], "m": {"1": 2}, "i": [-8], "b": "NaN", "u": [[1.0]]},
        "output_filter": ["f"],
    },
)
def plain_json(data):
    document = parse_json(data, b"", MAX_VALUES)
    try:
        SIGNATURE.check_inputs(reading.read_request(document, SIGNATURE).inputs)
    except ServeError as error:
        suggestions.with_suggestion(error, document, len(data), SIGNATURE)


PREDICT = {
    "inputs": {
        "f": {"dims": [1, 2], "data_type": 1, "float_data": [1, 2]},
        "i": {"dims": [3], "int32_data": [1, 2]},
    },
    "values": {
        "q": {"sequence": {"values": [{"tensor": {"float_data": [1, 2]}}]}},
        "m": {"map": {"keys": {"int64_data": [1]}, "values": {"float_data": [1]}}},
    },
}


@target(
    PREDICT,
    {"inputs": {"s": {"stringData": ["YQ=="]}, "b": {"dataType": "BFLOAT16", "rawData": "AAA="}}},
)
def tensorproto_json(data):
    request = json_reading.read_request(parse_json(data, b"", MAX_VALUES))
    tensorproto.decode_inputs(request, SIGNATURE)


def _read_protobuf(data):
    return binary_format.read_request(*_lone_request(BinaryCodec(MAX_VALUES, b""), data).message)


@target(prediction_service_pb2.PredictRequest(**PREDICT).SerializeToString())
def tensorproto_binary(data):
    request = _read_protobuf(data)
    tensorproto.decode_inputs(request, SIGNATURE)


@target(prediction_service_pb2.PredictRequest(**PREDICT).SerializeToString())
def protobuf_value_count(data):
    """Padded with an unknown field, since only a large message is counted."""
    padding = b"\xfa\x07\x80\x80\x10" + bytes(2**18)
    parsing.parse_message(prediction_service_pb2.PredictRequest, padding + data, 5000)


STRING_TENSOR = {"name": "s", "datatype": "BYTES", "shape": [1]}


@target(
    json.dumps({"inputs": [STRING_TENSOR | {"parameters": {"binary_data_size": 5}}]}).encode()
    + b"|\1\0\0\0a",
    {
        "id": "1",
        "inputs": [{"name": "f", "datatype": "FP32", "shape": [1, 2], "data": [[1, 2]]}],
        "outputs": [{"name": "f"}],
    },
)
def v2_rest(data):
    text, _, binary = data.partition(b"|")
    request = rest_format.read_request(parse_json(text, b"", MAX_VALUES), memoryview(binary))
    v2.decode_inputs(request, INFO)


@target(
    *(
        open_inference_pb2.ModelInferRequest(**fields).SerializeToString()
        for fields in (
            {"inputs": [STRING_TENSOR], "raw_input_contents": [b"\1\0\0\0a"]},
            {"inputs": [{"name": "u", "datatype": "UINT8", "contents": {"uint_contents": [1]}}]},
        )
    )
)
def v2_grpc(data):
    message = parsing.parse_message(open_inference_pb2.ModelInferRequest, data, MAX_VALUES)
    v2.decode_inputs(grpc_format.read_request(message), INFO)


@target(
    b'{"a": [[1, 2], [3, 4]], "b": {"c": [0.5, -0.0, 1e30]}, "d": "e\\": [1]"}',
    b'{"inputs": {"f": [[1, null], [NaN, -0]], "s": ["a,", "]"], "u": [1, 2.0], "q": [[[1, 2]]]}}',
    b'{"instances": [{"x": 1, "y": null, "s": "a"}, {"f": [3, 4]}, {"f": [5, 6], "s": null}]}',
    b'{"inputs": {"f": {"floatData": [[1, "2"], [3, "NaN"]]}, "s": {"stringData": ["YWJjZA=="]}}}',
)
def json_in_pieces(data):
    """With every list counted as long, the outcome is still that of an ordinary parse."""

    def tensorproto_inputs(document):
        return tensorproto.decode_inputs(json_reading.read_request(document), SIGNATURE)

    for read in (None, lambda each: reading.read_request(each, SIGNATURE), tensorproto_inputs):
        assert_same_in_pieces(data, read, (len(data) // 12 + 1, len(data) // 2 + 1))


_TABLE = Signature(
    [
        InputSpec("f", FLOATS, False, ("x", "y")),
        InputSpec("s", TensorType(BY_NAME["string"], ("n",)), True),
        InputSpec("u", TensorType(BY_NAME["uint8"], ("n",)), True),
    ],
    [OutputSpec("f", FLOATS)],
    defaults={"s": "none", "y": 7},
)
_TABLE_INFO = dataclasses.replace(INFO, signature=_TABLE)
_ROWS = [
    {"f": np.float32([[n, 0.5]]), "s": np.array([text], object), "u": np.uint8([n])}
    for n, text in enumerate("ab")
]


def _lone_request(codec, body, is_hasty=False):
    """The JSON of a binary V2 body ends with its `binary_data_output`."""
    json_bytes = body.find(b"true}}") + 6
    is_binary = isinstance(codec, rest_format.RestCodec) and 6 <= json_bytes < len(body)
    request = Request(
        None, {rest_format.JSON_LENGTH_HEADER: b"%d" % json_bytes} if is_binary else {}
    )
    if isinstance(codec, CsvCodec):
        request.headers = {b"content-type": b"text/csv"}
    request.body = body
    codec.parse(request, is_hasty)
    if isinstance(codec, FrameCodec) and not (
        type(request.message) is dict and has_frame(request.message)
    ):
        raise ServeError("its route would hand it to another codec")
    return request


def stacks_like_lone_requests(codec, bodies):
    """Whether they were stacked. If they were, each has the tensors that it has alone."""
    first = codec.decode(_lone_request(codec, bodies[0]), _TABLE_INFO)
    try:
        requests = [_lone_request(codec, body, is_hasty=True) for body in bodies]
        (form,) = set(map(codec.split, requests))
        stacks = first.stack(requests, form) if form else None
    except Exception:  # The flow then takes them one by one.
        return False
    for index, body in enumerate(bodies) if stacks else ():
        try:
            own = codec.decode(_lone_request(codec, body), _TABLE_INFO)
        except ServeError as error:
            raise AssertionError("a group took what is refused alone") from error
        assert own.stack, "a group took a null"
        assert (own.output_names, own.timeout_s) == (first.output_names, first.timeout_s)
        assert {name: repr(array.tolist()) for name, array in own.inputs.items()} == {
            name: repr(stack[index].tolist()) for name, stack in stacks.items()
        }
    return bool(stacks)


def _rest_bodies(name):
    return [FORMATS[name](row, "id")[1] for row in _ROWS]


# For each format, its codec and two bodies of one form.
GROUPS = {
    **{n: (rest_format.RestCodec(MAX_VALUES), _rest_bodies(n)) for n in ("v2-json", "v2-binary")},
    **{name: (PlainCodec(MAX_VALUES), _rest_bodies(name)) for name in ("rows", "columns")},
    "features": (PlainCodec(MAX_VALUES), [b'{"instances":[{"x":%d},{"x":0}]}' % n for n in (1, 2)]),
    **{n: (FrameCodec(MAX_VALUES), _rest_bodies(n)) for n in FORMATS if "dataframe" in n},
    "csv": (CsvCodec(MAX_VALUES), _rest_bodies("csv")),
    "csv-header": (CsvCodec(MAX_VALUES), [b"u,y,x\n%d,2,3\n4,5,6" % n for n in (1, 2)]),
    "bare-rows": (PlainCodec(MAX_VALUES), [b'{"instances":[[%d,2]]}' % n for n in (1, 2)]),
    **{
        (name := f"tensorproto-{form}-{data}"): (codec(MAX_VALUES, b""), _rest_bodies(name))
        for form, codec in (("json", JsonCodec), ("binary", BinaryCodec))
        for data in ("raw", "typed")
    },
    **{
        f"v2-grpc-{'raw' if raw else 'typed'}": (
            grpc_format.GrpcCodec(MAX_VALUES),
            [grpc_request("m", row, raw=raw, id=row["s"][0]).SerializeToString() for row in _ROWS],
        )
        for raw in (True, False)
    },
}


def _table_outcome(codec, data):
    try:
        return repr(codec.decode(_lone_request(codec, data), _TABLE_INFO).inputs)
    except ServeError:
        return None


@target(b'\xef\xbb\xbf,X,s,u\r\n0,1e3,"a,""b",3.0\r\n\r\n1,NA,,7', b"1,-inf,a,2\n,2,b,3\n", b"1,2")
def csv_body(data):
    """Read a row at a time, it gives the same tensors, or is refused likewise."""
    codec = CsvCodec(MAX_VALUES)
    with mock.patch.object(csv_body_table, "CELLS_AT_ONCE", 1):
        in_pieces = _table_outcome(codec, data)
    assert in_pieces == _table_outcome(codec, data)
    codec.decode(_lone_request(codec, data), _TABLE_INFO)


@target(
    b'{"dataframe_split": {"index": [0, 1], "columns": ["s", "x"], "data": [["a", 1], [NaN, 2]]}}',
    b'{"dataframe_split": {"columns": [0, 1], "data": [[1, 2], [3, null]]}, "params": {}}',
    b'{"dataframe_records": [{"x": 1, "s": NaN}, {"f": [1, 2]}], "output_filter": ["f"]}',
    b'{"dataframe_records": [{"1": 1, "0": 2}, {"0": 3, "1": 4}]}',
)
def frame_body(data):
    """With every list counted as long, the outcome is still that of an ordinary parse."""
    codec = FrameCodec(MAX_VALUES)

    def read(document):
        if type(document) is dict and has_frame(document):
            request = Request(None, {})
            options = {k: unpacked(item) for k, item in document.items() if "dataframe" not in k}
            request.body, request.message = data, document | options
            with contextlib.suppress(ServeError):  # Of two faults, either may be found first.
                return codec.decode(request, _TABLE_INFO).inputs

    assert_same_in_pieces(data, read, (len(data) // 12 + 1, len(data) // 2 + 1))
    codec.decode(_lone_request(codec, data), _TABLE_INFO)


@target(*(bytes([index]) + bodies[1] for index, (_, bodies) in enumerate(GROUPS.values())))
def grouped_requests(data):
    """Its first byte chooses the format."""
    codec, (valid, _) = list(GROUPS.values())[sum(data[:1]) % len(GROUPS)]
    stacks_like_lone_requests(codec, [valid, data[1:]])
    stacks_like_lone_requests(codec, [data[1:], valid])


@target(
    prediction_service_pb2.PredictRequest(
        inputs={"u": {"dims": [20], "raw_data": bytes(range(20))}},
        values={"o": {"tensor": {"raw_data": bytes(16)}}},
    ).SerializeToString()
)
def lifted_raw_fields(data):
    """With every field counted as large, the tensors are still those that protobuf finds."""

    def outcome():
        try:
            request = _read_protobuf(data)
            request.inputs.sort(key=lambda pair: pair[0])
            with np.printoptions(threshold=MAX_VALUES, floatmode="unique"):
                return repr(tensorproto.decode_inputs(request, SIGNATURE))
        except ServeError as error:
            return str(error)

    ordinary = outcome()
    with mock.patch.multiple(raw_fields, INLINE_BYTES=0, _MIN_LIFTED_BYTES=11):
        assert outcome() == ordinary


@target(
    prediction_service_pb2.PredictRequest(**PREDICT).SerializeToString() * 2,
    prediction_service_pb2.PredictRequest(
        inputs={"a": {"int64_data": [-1, 300] * 9, "string_data": [b"abc"] * 9}}
    ).SerializeToString(),
    open_inference_pb2.ModelInferRequest(
        inputs=[{"name": "u", "contents": {"uint_contents": [1, 2**31] * 9}}] * 2,
        parameters={"a": {"string_param": "b" * 30}},
    ).SerializeToString(),
)
def protobuf_in_pieces(data):
    """With tiny pieces, the message is still the one that protobuf makes of the whole."""

    def outcome(message_class, piece_bytes):
        with mock.patch.multiple(parsing, _UNCOUNTED_BYTES=0, _PIECE_BYTES=piece_bytes):
            try:
                message = parsing.parse_message(message_class, data, MAX_VALUES)
            except ServeError as error:
                return str(error)
        return message.SerializeToString(deterministic=True)

    for each in (prediction_service_pb2.PredictRequest, open_inference_pb2.ModelInferRequest):
        assert outcome(each, 11) == outcome(each, 25) == outcome(each, len(data) + 1)


@target(b"\0\0\0|\0\2a|b\0\0\0\0\0|" + b"\1\0\0\0\x09" + zlib.compress(b"a"))
def grpc_framing(data):
    """`|` separates what arrives together, which must make no difference."""

    def messages(pieces):
        reader, found = framing.Messages(100), []
        try:
            for piece in pieces:
                reader.add(piece)
                found += ((b"".join(own), flag) for own, flag in iter(reader.take, None))
            reader.require_end()
        except ServeError as error:
            found.append(str(error))
        return found

    apart, together = data.split(b"|"), [data.replace(b"|", b"")]
    assert messages(apart) == messages(together)


def _column(name, element_type, width):
    shape = [{"size": -1}, {"size": width}]
    own = {"kind": "tensor", "optional": False, "unknown_rank": False}
    return own | {"name": name, "element_type": element_type, "shape": shape}


_TABLE_INPUTS = (
    [_column("a", "float32", 1), _column("b", "int8", 1), _column("c", "string", 1)],
    *([_column("x", "float32", width)] for width in (-1, 1, 3)),
    [_column("x", "string", 1)],
)


@target(
    b'\0Title\r\n\r\nA;b;c\r\n"1.234,5";2;d',
    b"\1,0,1\n0,1.5,NA",
    b"\2sep=|\nx\n1,5",
    b"\3a\tb\tc\n1\t2e3\ttrue",
    b"\4x\ngood\nbad, very",
    allows=CommandFailed,
)
def csv_table(data):
    _read_table(data, "csv")


@target(
    b'\0{"a": 1.5, "B": "2", "c": null}\n\n{"a": NaN, "a": 1}\n{',
    b'\1{"x": [1, 2], "id": 123456789012345678901}\n[3]\n',
    b'\4"good"\r\n"\\ud800"',
    allows=CommandFailed,
)
def json_lines_table(data):
    _read_table(data, "jsonl")


def _read_table(data, input_format):
    """Its first byte chooses the model. Each row that is counted has values, or a fault."""
    inputs = _TABLE_INPUTS[sum(data[:1]) % len(_TABLE_INPUTS)]
    signature = {"inputs": inputs, "aliases": {}, "defaults": [], "categories": []}
    job = PredictJob(None, None, "", signature, None, {}, TableOptions(), takes_rejects=True)
    with tempfile.NamedTemporaryFile() as file, contextlib.redirect_stderr(io.StringIO()):
        Path(file.name).write_bytes(data[1:])
        with open_source(Path(file.name), input_format) as source:
            table, _ = open_table(source, job)
            chunks = list(table.chunks(2))
    assert sum(len(chunk.numbers) for chunk in chunks) == table.count
    assert all(len(values) == len(chunk.rows) for chunk in chunks for values in chunk.values)


@target(
    b'application/json|top_k=1|{"inputs": ["a"], "parameters": {"top_k": 1}, "options": {}}',
    b'text/plain|a=True&parameters={"b":[1]}|a b',
    b'multipart/form-data; boundary=x||--x\r\nContent-Disposition: form-data; name="a"; '
    b'filename="b"\r\n\r\nc\r\n--x\r\nContent-Disposition: form-data; name="d"'
    b"\r\n\r\n1\r\n--x--\r\n",
)
def task_body(data):
    """`|` separates the content type, the query and the body."""
    content_type, query, body = (*data.split(b"|", 2), b"", b"")[:3]
    request = Request(None, {b"content-type": content_type})
    request.query, request.body = query, body
    read_message(request, MAX_VALUES)


@target(gzip.compress(b"abc" * 50, mtime=0) * 2)
def gzip_body(data):
    assert len(compression.decompress(data, b"gzip", 1000)) <= 1000


@target(b"text/html, application/*;q=0.8, gzip;q=0")
def headers(data):
    media_types.preferred_type(data, [b"application/json"])
    compression.reply_encoding(data)


@target(b"[ONNXRuntimeError] : 1 : FAIL : /a/b.cc:1 void a::B(int) const x > 0 was false. Bad")
def runtime_message(data):
    assert plain_reason(data.decode(errors="replace")).isprintable()


@target((Path(model_file.__file__).parents[1] / "demo/iris.onnx").read_bytes(), allows=LoadFailed)
def model_outline(data):
    model_file.weights_files(model_file.read_outline(data))


def _read_config(name, data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(data)
        model_config(read_model_config(Path(folder, name)).layer)


@target(
    b"versions: [1]\nsession: {execution_providers: [{name: cuda, a: 1}]}\n"
    b"labels: [a]\nbatching: off\n"
)
def config_yaml(data):
    _read_config("config.yaml", data)


@target(
    b'input [{name: "x" dims: [1, -1] reshape {shape: []}}]\n'
    b"version_policy {all {}} max_batch_size: 1\n"
    b"parameters {key: 'execution_mode' value <string_value: '1'>}\n"
    b"instance_group {count: 1 gpus: 0}"
)
def config_pbtxt(data):
    _read_config("config.pbtxt", data)


class _Transport(asyncio.Transport):
    is_closed = False

    def close(self):
        self.is_closed = True

    def is_closing(self):
        return self.is_closed

    abort = close
    write = pause_reading = resume_reading = get_extra_info = lambda *_: None
    can_write_eof = get_write_buffer_size = lambda _: 0


@target(
    b"POST /a?b HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n|ab"
    b"GET / HTTP/1.0\r\n\r\n",
    b"POST / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\n"
    b"Transfer-Encoding: chunked\r\n\r\n1\r\na|\r\n0\r\n\r\n",
)
def http_connection(data):
    """`|` separates what arrives together."""
    limits = types.SimpleNamespace(
        max_header_bytes=300,
        max_connections=9,
        max_connection_age_s=0,
        idle_timeout_s=9,
        receive_timeout_s=9,
        max_request_bytes=100,
        cors_origins=(),
    )
    budget, faults = Budget(1000), []

    async def handle(_):
        return Reply(b"")

    route = HttpRoute("POST", "/", handle, lambda *_: b"", access=Access.OPEN)
    router = Router([route], [HttpFallback("", lambda *_: (404, ""), route.error_body)])
    sites = types.SimpleNamespace(is_listed=bool, check=lambda *_: None)
    app = HttpApp(router, None, limits, budget, Gate((), ()), sites, Observer(False, None))

    async def converse():
        asyncio.get_running_loop().set_exception_handler(lambda _, fault: faults.append(fault))
        listener = types.SimpleNamespace(connections=set(), keeps_alive=True, date=b"")
        connection, transport = Connection(app, listener), _Transport()
        connection.connection_made(transport)
        for piece in data.split(b"|"):
            if not transport.is_closed:
                connection.data_received(piece)
                await asyncio.sleep(0)
        connection.connection_lost(None)

    asyncio.run(converse())
    assert not faults and budget.free_bytes == 1000


class _Flow:
    def submit(self, request):
        request.is_over = True
        request.answer(Reply(request.body))


async def _echo_one(_, payload):
    return payload


async def _echo_each(_, payloads):
    async for payload in payloads:
        yield payload


def _grpc_seed(path, **changes):
    client = ngh2.Connection(ngh2.Role.CLIENT)
    client.initiate_connection()
    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "a"}
    fields |= {"content-type": "application/grpc", "grpc-timeout": "9S"} | changes
    stream_id = client.send_request([(k.encode(), v.encode()) for k, v in fields.items()])
    head = client.data_to_send()[len(_PREFACE) :]
    client.send_data(stream_id, b"\0\0\0\0\2ab", end_stream=True)
    return head + b"|" + client.data_to_send()


_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_GRPC_METHODS = (
    UnaryMethod("/i", Codec(9)),
    UnaryMethod("/u", _echo_one, sends_request_id=True),
    StreamMethod("/s", _echo_each),
)


@target(*map(_grpc_seed, ("/i", "/u", "/s")), _grpc_seed("/i", **{"grpc-encoding": "gzip"}))
def grpc_connection(data):
    """`|` separates what arrives together."""
    limits = types.SimpleNamespace(
        **dict.fromkeys(("max_connections", "max_grpc_calls", "max_request_bytes"), 9),
        **dict.fromkeys(("idle_timeout_s", "receive_timeout_s", "max_connection_age_s"), 9),
        max_header_bytes=300,
    )
    budget, faults = Budget(1000), []
    sites = types.SimpleNamespace(check_grpc=lambda _: None)

    async def converse():
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, fault: faults.append(fault))
        calls = Calls(_Flow(), limits, budget, Gate((), ()), sites, Observer(False, None))
        server = Nghttp2Server(_GRPC_METHODS, limits, calls, loop.call_soon)
        connection, transport = http2.Connection(server), _Transport()
        connection.connection_made(transport)
        for piece in (_PREFACE, *data.split(b"|")):
            if not transport.is_closed:
                connection.data_received(piece)
                for _ in range(3):
                    await asyncio.sleep(0)
        connection.close_if_overdue(time.monotonic() + 10 * (len(data) % 2))
        connection.connection_lost(None)
        await asyncio.sleep(0)
        assert not server.listener.connections and not server._arriving

    with (
        mock.patch.object(statuses.log, "error", side_effect=lambda *a, **k: faults.append(k)),
        mock.patch.object(http2.log, "exception", side_effect=faults.append),
    ):
        asyncio.run(converse())
    assert not faults and budget.free_bytes == 1000
