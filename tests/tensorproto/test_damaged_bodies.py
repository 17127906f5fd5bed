"""Seeded properties: no damaged body is the server's fault."""

import numpy as np
import pytest
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st

from support import mutations, zoo
from support.clients import post_legacy
from support.refusals import assert_not_our_fault
from support.tensorproto import to_request

FLOATS = np.ones(2, np.float32)
VALID = [
    ("arithmetic", {"a": np.ones((2, 3), np.float32), "b": np.ones((2, 3), np.float32)}),
    ("sequence", {"items": [FLOATS], "last": FLOATS}),
    ("optional", {"x": None}),
    ("vectorizer", {"features": {"a": 1.0}}),
    ("mixed", {"text": np.array(["1"], object), "items": [FLOATS]}),
    *(
        (f"echo_{name}", {"x": zoo.sample(zoo.RUNNABLE_TYPES[name], [1, 3])})
        for name in ("string", "int8", "uint32", "int64", "bool", "float16", "int4")
    ),
]
requests = st.builds(
    lambda case, raw: (case[0], to_request(case[1], raw=raw)), st.sampled_from(VALID), st.booleans()
)


@pytest.mark.parametrize("transport", ["http", "grpc"])
@settings(max_examples=200)
@given(request=requests, data=st.data())
def test_damaged_protobuf(server, transport, request, data):
    model, message = request
    body = data.draw(mutations.damaged_bytes(message.SerializeToString(deterministic=True)))
    if transport == "http":
        path = f"/v1/models/{model}:predict"
        assert_not_our_fault(lambda: post_legacy(server, path, body, "application/x-protobuf"))
    else:
        predict = server.channel.unary_unary("/onnxruntime.server.PredictionService/Predict")
        assert_not_our_fault(lambda: predict(body, metadata=[("x-model-name", model)]))


@settings(max_examples=300)
@given(request=requests, data=st.data())
def test_damaged_json(server, request, data):
    model, message = request
    body = data.draw(mutations.damaged_json(json_format.MessageToDict(message)))
    headers = {"content-type": "application/json"}
    reply = server.http.post(f"/v1/models/{model}:predict", content=body, headers=headers)
    assert reply.status_code in (200, 400), reply.text
