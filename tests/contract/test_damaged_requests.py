"""A seeded property: no damaged plain JSON or V2 body is the server's fault."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import mutations, v2
from support.refusals import assert_not_our_fault

PLAIN = [
    ("iris", {"instances": [[1, 2, 3, 4]], "output_filter": ["species"]}),
    ("arithmetic", {"instances": [{"a": [1, 2, 3], "b": [1, 2, 3]}] * 2}),
    ("sequence", {"inputs": {"items": [[1], [2, 3]], "last": [4]}}),
    ("optional", {"instances": [{"x": 1}, {"x": None}]}),
    ("int_vectorizer", {"instances": [{"7": 1}]}),
    ("iris", {"dataframe_split": {"columns": [0, 1, 2, 3], "index": [7], "data": [[1, 2, 3, 4]]}}),
    ("iris", {"dataframe_records": [{"0": 1, "1": 2, "2": 3, "3": 4}] * 2, "params": {}}),
    ("arithmetic", {"dataframe_split": {"columns": ["a", "b"], "data": [[[1, 2, 3]] * 2] * 2}}),
    ("arithmetic", {"dataframe_records": [{"a": [1, 2, 3], "b": [1, 2, 3]}] * 2}),
    ("echo_string", {"instances": ["a", {"b64": "YQ=="}]}),
    *((f"echo_{name}", {"inputs": [[1, 0]]}) for name in ("bool", "uint64", "int4", "float8e5m2")),
]
ARRAYS = {
    "echo_string": np.array([["ab", ""]], object),
    "echo_int8": np.ones((1, 2), np.int8),
    "zipmap": np.ones((1, 3), np.float32),
}


@settings(max_examples=400)
@given(case=st.sampled_from(PLAIN), data=st.data())
def test_damaged_plain_json(server, case, data):
    body = data.draw(mutations.damaged_json(case[1]))
    reply = server.http.post(f"/v1/models/{case[0]}:predict", content=body)
    assert reply.status_code in (200, 400), reply.text


TABLES = [
    ("iris", b',petal_width,sepal_length,sepal_width,petal_length\r\n0,"1",2e0,3,4\r\n'),
    ("arithmetic", b"1,2,3,4,5,6\n1,2,3,4,5,NA"),
    ("vectorizer", b"a,c\n1,2"),
    *((f"echo_{name}", b"x\n1\n0\n") for name in ("string", "bool", "uint64", "int4")),
]


@settings(max_examples=200)
@given(case=st.sampled_from(TABLES), accept=st.sampled_from(["*/*", "text/csv"]), data=st.data())
def test_damaged_csv(server, case, accept, data):
    reply = server.http.post(
        f"/v1/models/{case[0]}:predict",
        content=data.draw(mutations.damaged_bytes(case[1])),
        headers={"content-type": "text/csv", "accept": accept},
    )
    assert reply.status_code in (200, 400), reply.text


@settings(max_examples=300)
@given(model=st.sampled_from(list(ARRAYS)), is_binary=st.booleans(), data=st.data())
def test_damaged_v2_rest(server, model, is_binary, data):
    array = ARRAYS[model]
    raw = v2.to_raw(array) if is_binary else b""
    content = {"parameters": {"binary_data_size": len(raw)}} if raw else {"data": array.tolist()}
    wanted = {"name": "scores" if model == "zipmap" else "x", "parameters": {"binary_data": True}}
    wanted["parameters"]["classification"] = 2 if model == "zipmap" else 0
    document = {
        "id": "1",
        "parameters": {"timeout": 0, "binary_data_output": False},
        "inputs": [v2.described("x", array) | content],
        "outputs": [wanted],
    }
    if raw and data.draw(st.booleans()):
        text, raw = json.dumps(document).encode(), data.draw(mutations.damaged_bytes(raw))
    else:
        text = data.draw(mutations.damaged_json(document))
    headers = {v2.LENGTH_HEADER: str(len(text))}
    reply = server.http.post(f"/v2/models/{model}/infer", content=text + raw, headers=headers)
    assert reply.status_code in (200, 400, 504), reply.text


@settings(max_examples=250)
@given(model=st.sampled_from(list(ARRAYS)), raw=st.booleans(), data=st.data())
@pytest.mark.grpc
def test_damaged_v2_grpc(server, model, raw, data):
    valid = v2.grpc_request(model, {"x": ARRAYS[model]}, raw=raw).SerializeToString()
    infer = server.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    assert_not_our_fault(lambda: infer(data.draw(mutations.damaged_bytes(valid))))
