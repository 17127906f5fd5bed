"""Every dialect and transport gives what onnxruntime gives."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from support import zoo
from support.reference import assert_same, run_directly, zipmap_as_tensor
from support.server import ROOT


def floats(*values):
    return np.array(values, np.float32)


def check(client, model, inputs):
    if not all(map(client.carries, inputs.values())):
        pytest.skip("the dialect has no form for this value")
    expected = run_directly(zoo.MODELS[model], inputs)
    assert_same(client.infer(model, inputs), expected, any_nan=client.is_json)


@pytest.mark.parametrize("name", zoo.RUNNABLE_TYPES)
def test_every_element_type_comes_back_unchanged(client, name):
    number = zoo.RUNNABLE_TYPES[name]
    if not client.carries(zoo.sample(number, [1])):
        pytest.skip("the dialect has no form for this type")
    for shape in ([], [0], [2, 0], [1], [3, 1, 5], [1001]):
        x = zoo.sample(number, shape)
        assert_same(client.infer(f"echo_{name}", {"x": x}), {"x": x}, any_nan=client.is_json)


@pytest.mark.parametrize(
    "x",
    [
        np.array([0x15AE43FD, 0x95AE43FD, 0x80000000, 1, 0x7F7FFFFF], np.uint32).view(np.float32),
        floats(np.nan, np.inf, -np.inf, 10, -0.0, 1e20, 16777216),
        np.array([5e-324, -0.0, 1.7976931348623157e308, 0.1, np.nan, 1e22]),
        np.array([-(2**63), 2**63 - 1, 2**53 + 1]),
        np.array([2**64 - 1, 0], np.uint64),
    ],
    ids=["awkward float32", "special float32", "float64", "int64", "uint64"],
)
def test_numbers_at_the_edges_keep_their_bits(client, x):
    name = {"float32": "float", "float64": "double"}.get(x.dtype.name, x.dtype.name)
    assert_same(client.infer(f"echo_{name}", {"x": x}), {"x": x}, any_nan=client.is_json)


def test_inputs_bind_by_name(client):
    check(client, "arithmetic", {"b": floats([1, 2, 3]), "a": floats([0.1, 0.2, 0.3])})


def test_only_the_chosen_outputs_are_computed(client):
    # The other output's node would reject this shape.
    inputs = {"x": floats(1, 2, 3), "shape": np.array([2, 2])}
    assert_same(client.infer("reshape", inputs, ["negated"]), {"negated": floats(-1, -2, -3)})


def test_a_declared_scalar_stays_a_scalar(client):
    check(client, "scalar", {"x": np.array(2, np.float32)})


def test_an_output_of_a_rank_above_the_limit_for_inputs(client):
    inputs = {"x": np.array(["a"], object), "shape": np.ones(40, np.int64)}
    assert client.infer("reshape_text", inputs)["y"].shape == (1,) * 40


def test_a_model_may_have_no_inputs(client):
    check(client, "constant", {})


def test_only_fixed_input_dimensions_bind(client):
    check(client, "loose", {"a": np.ones((2, 5), np.float32), "b": floats(1, 2, 3)})


def test_an_overridable_initializer_is_an_optional_input(client):
    check(client, "overridable", {"x": floats(1, 2)})
    check(client, "overridable", {"x": floats(1, 2), "scale": floats(10)})


def test_a_name_may_hold_any_character(client):
    check(client, "odd_name", {zoo.ODD_NAME: floats(1)})


@pytest.mark.parametrize("items", [[], [floats(1), floats(2, 3)]], ids=["empty", "ragged"])
def test_sequences(client, items):
    check(client, "sequence", {"items": items, "last": floats(4)})


@pytest.mark.parametrize("inputs", [{}, {"x": None}, {"x": floats(1, 2)}], ids=str)
def test_optionals(client, inputs):
    if not client.carries(None):
        pytest.skip("the dialect has no form for an optional")
    x = inputs.get("x")
    assert_same(client.infer("optional", inputs), {"present": np.array(x is not None), "same": x})


def test_maps(client):
    check(client, "vectorizer", {"features": {"c": 0.5, "a": 2.0, "unknown": 1.0}})
    check(client, "int_vectorizer", {"features": {-1: 0.25}})


@pytest.mark.parametrize("items", [[], [floats(7)]], ids=["empty", "one"])
def test_strings_and_sequences_beside_an_output_that_numpy_lacks(client, items):
    if not client.carries(items):
        pytest.skip("the dialect has no form for a sequence")
    text = np.array(["1.5", "-2"], object)
    expected = {
        "half": np.array([1.5, -2], ml_dtypes.bfloat16),
        "same": text,
        "longer": [*items, floats(1.5, -2)],
    }
    assert_same(client.infer("mixed", {"text": text, "items": items}), expected)


def test_zipmap_columns_follow_the_models_order_of_classes(client):
    x = floats([1, 2, 3], [4, 5, 6])
    assert_same(client.infer("zipmap", {"x": x}), {"scores": x})


def test_the_demo_tells_the_species_apart(client):
    inputs = {"measurements": floats([5.1, 3.5, 1.4, 0.2], [6, 2.8, 4.3, 1.3], [7.2, 3, 6, 2.1])}
    species = ["setosa", "versicolor", "virginica"]
    expected = run_directly(ROOT / "server/onnxserve/demo/iris.onnx", inputs)
    expected["probabilities"] = zipmap_as_tensor(expected["probabilities"], species)
    assert expected["species"].tolist() == species
    assert_same(client.infer("iris", inputs, version="1"), expected)


def test_a_large_tensor(client):
    x = np.random.default_rng(0).standard_normal((1, 3, 128, 128), np.float32)
    check(client, "image", {"x": x})


def test_concurrent_callers_each_get_their_own_answer(client):
    def call(number):
        x = np.full((1 + number % 3, 3), number, np.float32)
        assert_same(client.infer("arithmetic", {"a": x, "b": x}), {"sum": x + x, "product": x * x})

    with ThreadPoolExecutor(16) as callers:
        list(callers.map(call, range(160)))
