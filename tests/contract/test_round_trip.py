"""A seeded property: any tensor survives any codec, there and back."""

import os

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support import zoo
from support.reference import assert_same


@st.composite
def tensors(draw):
    name = draw(st.sampled_from(list(zoo.RUNNABLE_TYPES)))
    # Nested lists cannot show the sizes that follow an empty axis, so only the last may be 0.
    shape = draw(st.lists(st.integers(1, 4), max_size=3)) + draw(st.sampled_from([[], [0], [5]]))
    if name == "string":
        count = int(np.prod(shape))
        texts = draw(st.lists(st.text(), min_size=count, max_size=count))
        return name, np.array(texts, object).reshape(shape)
    return name, zoo.sample(zoo.RUNNABLE_TYPES[name], shape, draw(st.integers(0, 2**32)))


@settings(max_examples=80)
@given(tensor=tensors())
def test_any_tensor_round_trips(client, tensor):
    name, x = tensor
    assume(client.carries(x))
    assert_same(client.infer(f"echo_{name}", {"x": x}), {"x": x}, any_nan=client.is_json)


def test_the_models_are_placed_as_this_run_asks(server):
    placement = server.http.get("/v1/models/scalar/metadata").json()["placement"]
    assert placement["kind"] == os.environ.get("ONNXSERVE_PLACEMENT", "worker")
