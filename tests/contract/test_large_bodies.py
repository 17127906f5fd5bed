"""Large bodies are read and written in pieces, to the same effect as in one go."""

import base64
import json
from unittest import mock

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxserve.codecs.json_values import pieces, writing
from onnxserve.codecs.json_values.elements import read_base64
from onnxserve.codecs.json_values.number_lists import NumberList
from onnxserve.codecs.json_values.parsing import parse_json
from onnxserve.codecs.json_values.tensors import read_nested
from onnxserve.codecs.plain_json import writing as plain_writing
from onnxserve.codecs.plain_json.reading import read_request
from onnxserve.codecs.tensorproto import json_reading, json_writing
from onnxserve.codecs.tensorproto.request import decode_inputs
from onnxserve.core.element_types import BY_NAME
from onnxserve.core.errors import InvalidInput
from onnxserve.core.signature import InputSpec, OutputSpec, Signature
from onnxserve.core.value_types import OptionalType, SequenceType, TensorType
from support.json_pieces import assert_same_in_pieces, outcome
from support.reference import assert_same
from support.refusals import checked, refused

LONG = [0.25] * 3000


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8", "float16"])
def test_a_large_tensor_comes_back_whole(client, dtype):
    x = np.random.default_rng(0).exponential(10, (3, 50, 250)).astype(dtype)
    model = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    assert_same(client.infer(f"echo_{model}", {"x": x}), {"x": x})


def read(body, element):
    try:
        return read_nested(parse_json(body, b"", 10**7)["x"], BY_NAME[element], "x")
    except InvalidInput as error:
        return str(error)


@settings(max_examples=150)
@given(
    st.sampled_from(["float32", "float64", "float16", "int64", "uint64", "int8", "bool", "string"]),
    st.sampled_from(["1", "0", "1.0", "0.5"]),
    st.sampled_from(
        """1 -0 -0.0 2.5 300 -1 1e39 1e999 7.038531e-26 9007199254740993 9223372036854775808
        18446744073709551616 null true "1" NaN [1] [] {} 1,1 01 1e-0""".split()
    ),
    st.sampled_from([(5000,), (2, 2500), (2500, 2), (1, 5, 1000)]),
    st.sampled_from([0, 2501, 4999]),
)
def test_a_long_list_reads_as_an_ordinary_parse_would(element, filler, odd, shape, at):
    tokens = np.full(5000, filler, object)
    tokens[at] = odd
    numbers = json.dumps(tokens.reshape(shape).tolist()).replace('\\"', "'").replace('"', "")
    body = ('{"x": ' + numbers.replace("'", '"')).encode()
    # So much else in a body makes it one for the ordinary parse.
    actual, expected = (
        read(body + end, element) for end in (b"}", b', "y": "%b"}' % (b" " * 9999))
    )
    if isinstance(expected, str):
        assert actual == expected
    else:
        assert_same(actual, expected, any_nan=True)


def test_only_a_true_list_is_packed():
    text = f": {json.dumps(LONG)}"
    document = parse_json(json.dumps({"x": LONG, "y": 1}).encode(), b"", 10**7)
    assert (type(document["x"]), document["x"].shape, document["y"]) == (NumberList, [3000], 1)
    for sent in ({"x": text}, {"x": f'"{text}', "y": float("inf")}, {"x": [text, LONG]}):
        assert parse_json(json.dumps(sent).encode(), b"", 10**7) == sent


def test_long_lists_in_rows_and_sequences(server):
    def post(model, body):
        return checked(server.http.post(f"/v1/models/{model}:predict", json=body)).json()

    rows = [{"x": [[LONG]] * 3}, {"x": [[[1] * 3000]] * 3}]
    assert post("image", {"instances": rows})["predictions"][1][2][0][-1] == -1
    reply = post("image", {"instances": [rows[0], {"x": [[LONG * 2]] * 3}]})
    assert [each[2][0] for each in reply["predictions"]] == [[-x for x in LONG * n] for n in (1, 2)]
    with refused(400, "instances[1]", "ragged"):
        post("image", {"instances": [rows[0], {"x": [[LONG], [LONG], [LONG * 2]]}]})
    reply = post("sequence", {"inputs": {"items": [LONG, LONG], "last": LONG}})
    assert reply["outputs"] == {"longer": [LONG] * 3, "length": 2}
    with refused(400, "Did you mean"):
        post("image", {"instances": [[LONG]] * 3})


TOKENS = [
    *"1 0 -0 2.5 300 -1 1e39 1e999 7.038531e-26 9007199254740993 18446744073709551616".split(),
    *'null null true "1" "NaN" NaN -Infinity [] [1] [[1]] {} {"b64":"YQ=="}'.split(),
    *map(json.dumps, ["\\", '"[,', "a:{", "😀\\/," * 9, ("a" * 50 + '"') * 3]),
    '"%s"' % ("é,]" * 30),
]
SIZES = st.lists(st.integers(1, 80), min_size=2, max_size=2)
ELEMENTS = st.sampled_from(["float32", "float16", "bfloat16", "int64", "int4", "bool", "string"])


def joined(items, brackets="[]"):
    return brackets[0] + ", ".join(items) + brackets[1]


def object_text(members):
    return joined((f'"{key}":\n{item}' for key, item in members.items()), "{}")


@st.composite
def tensor_texts(draw, shape=None):
    """Mostly even and of one kind, as a body with one fault is."""
    shape = shape or draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    items = [draw(st.sampled_from(["1", "1", "0.5", "true", '"a"']))] * int(np.prod(shape))
    for size in reversed(shape):
        for _ in range(draw(st.sampled_from([0, 0, 1, 2]))):
            items[draw(st.integers(0, len(items) - 1))] = draw(st.sampled_from(TOKENS))
        items = [joined(items[at : at + size]) for at in range(0, len(items), size)]
    return items[0]


DOCUMENTS = st.recursive(
    st.sampled_from(TOKENS) | tensor_texts(),
    lambda inner: (
        st.lists(inner, max_size=4).map(joined)
        | st.dictionaries(st.sampled_from(["", "a", "b,", "instances"]), inner).map(object_text)
    ),
    max_leaves=8,
)


@settings(max_examples=150, deadline=None)
@given(DOCUMENTS, st.data(), SIZES)
def test_pieces_parse_and_fail_as_the_whole_does(text, data, sizes):
    body = text.encode()
    assert_same_in_pieces(body, None, sizes)
    at = data.draw(st.integers(0, len(body)))
    added = data.draw(st.sampled_from([b"", *map(str.encode, '[]{},:"\\ 1\v'), b"\xff"]))
    rest = data.draw(st.sampled_from([body[at:], body[at + 1 :], b""]))
    assert_same_in_pieces(body[:at] + added + rest, None, sizes)


@pytest.mark.parametrize(
    "body",
    [
        b'{"a": [1, 2], "b": 1, "c": [3, 4], "b": 2, "d": 0}',
        b'{"a": [{"b": 1}, {"b": 1, "b": 2}, 3]}',
        b'{"a": {"b": 1, "b": 2}, "c": [1, 2 3]}',
        b'{"a": [1, 2, "\\ud800", 3]}',
        b'{"a": [NaN, 2, "\\ud800", 3]}',
        b'{"a": [NaN, 2, 3, 4,]}',
        b'{"a": [1 2, 3, 4, "\xed\xa0\x80"]}',
    ],
)
def test_a_fault_is_named_wherever_the_cuts_fall(body):
    expected = outcome(body, None)
    assert expected.startswith("InvalidInput")
    assert {outcome(body, None, size) for size in range(1, len(body))} == {expected}


@settings(max_examples=150, deadline=None)
@given(tensor_texts(), ELEMENTS, st.sampled_from([{}, {"x": 1}, {"x": [1, 0]}]), SIZES)
def test_a_tensor_in_pieces_reads_as_a_whole_one(text, element, defaults, sizes):
    tensor = TensorType(BY_NAME[element], None)
    for declared in (tensor, OptionalType(tensor), SequenceType(tensor)):
        signature = Signature([InputSpec("x", declared)], [], defaults=defaults)
        for form in ("inputs", "instances"):
            body = object_text({form: text}).encode()
            assert_same_in_pieces(body, lambda each, s=signature: read_request(each, s), sizes)
    signature = Signature([InputSpec("x", tensor)], [])
    fields = object_text({tensor.element.typed_field: text})
    assert_same_in_pieces(
        b'{"inputs": {"x": %b}}' % fields.encode(),
        lambda each: decode_inputs(json_reading.read_request(each), signature),
        sizes,
    )


ROWS = st.fixed_dictionaries(
    {"a": st.sampled_from(["1", "2.5", "3", "null"]), "b": st.just("1")},
    optional={
        "v": st.sampled_from(["[1, 2]", "[0.5, null]", "null"]) | tensor_texts([2]),
        "s": st.sampled_from(['"a"', '"b"', "null"]),
    },
).map(object_text)


@settings(max_examples=100, deadline=None)
@given(
    st.lists(st.one_of(*[ROWS] * 9, st.just("{}")), min_size=1, max_size=6),
    st.sampled_from([{}, {"v": 7, "s": "none"}, {"v": [7, 8], "s": "none", "a": 5}]),
    st.integers(1, 200),
    st.booleans(),
)
def test_keyed_rows_in_pieces_read_as_whole_ones(rows, defaults, size, is_optional):
    pairs = TensorType(BY_NAME["float32"], ("n", 2))
    specs = [
        InputSpec("x", pairs, False, ("a", "b")),
        InputSpec("v", OptionalType(pairs) if is_optional else pairs, True),
        InputSpec("s", TensorType(BY_NAME["string"], ("n",)), True),
    ]
    signature = Signature(specs, [], defaults=defaults)
    body = object_text({"instances": joined(rows)}).encode()
    assert_same_in_pieces(body, lambda each: read_request(each, signature), [size])


@settings(deadline=None)
@given(st.binary(max_size=30), st.text("=\n-é!A", max_size=2), st.integers(0, 40), SIZES)
def test_base64_in_pieces(raw, added, at, sizes):
    text = base64.b64encode(raw).decode()

    def decoded(size):
        with mock.patch.object(pieces, "PIECE_BYTES", size):
            try:
                return read_base64(text[:at] + added + text[at:], "x")
            except InvalidInput as error:
                return str(error)

    assert decoded(sizes[0] % 9 + 1) == decoded(1000)


@pytest.mark.parametrize("shape", [(24,), (12, 2), (2, 12), (1, 2, 3, 4)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "bool", "object"])
def test_a_reply_in_pieces_is_the_same_text(shape, dtype):
    numbers = np.resize([0.5, np.nan, -np.inf, 7.0385307e-26, 0], shape)
    source = numbers.astype(str) if dtype == "object" else numbers
    array = (source if dtype[0] in "fo" else np.arange(24).reshape(shape) % 3).astype(dtype)
    declared = TensorType(BY_NAME["string" if dtype == "object" else dtype], ("n", *shape[1:]))
    signature = Signature([], [OutputSpec(name, declared) for name in ("y", "y_bytes")])

    def texts():
        outputs = {"y": array[None], "y_bytes": array[None]}
        keyed = plain_writing.write_replies(outputs, signature, len(array))
        typed = json_writing.write_replies(outputs, 1, signature, False)
        return orjson.dumps(writing.tensor_json(array)), keyed, typed

    expected = texts()
    with (
        mock.patch.object(writing, "PIECE_VALUES", 5),
        mock.patch.object(json_writing, "PIECE_VALUES", 5),
    ):
        assert texts() == expected


def test_bodies_of_many_pieces_through_the_server(server):
    def post(path, body):
        return checked(server.http.post(path, json=body)).json()

    texts, numbers = ["a,]"] * 100_000, [0.25] * 150_000
    tensor = {"name": "x", "datatype": "BYTES", "shape": [len(texts)], "data": texts}
    assert post("/v2/models/echo_string/infer", {"inputs": [tensor]})["outputs"][0]["data"] == texts
    with refused(413, "has 20000 members"):
        post("/v2/models/echo_string/infer", {"inputs": [tensor | {"data": []}] * 20_000})
    path = "/v1/models/echo_float:predict"
    assert post(path, {"inputs": [*numbers, "NaN"]})["outputs"] == [*numbers, "NaN"]
    with refused(400, "at [150000] is true"):
        post(path, {"inputs": [*numbers, True]})
    tensor = {"dims": [len(numbers)], "floatData": list(map(str, numbers))}
    assert post(path, {"inputs": {"x": tensor}})["outputs"]["x"]["floatData"] == numbers
