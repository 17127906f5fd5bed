"""Every dialect and transport refuses the same requests, and names the cause."""

import numpy as np
import pytest

from support.refusals import refused

ROW = np.ones((1, 3), np.float32)


def test_unknown_model(client):
    with refused(404, "unknown model 'missing'", "'arithmetic'"):
        client.infer("missing", {"a": ROW})


def test_unknown_version(client):
    with refused(404, "model 'arithmetic' has no version '7'"):
        client.infer("arithmetic", {"a": ROW, "b": ROW}, version="7")


def test_missing_input(client):
    with refused(400, "input 'b' is missing", "float32[n, 3]"):
        client.infer("arithmetic", {"a": ROW})


def test_unknown_input(client):
    with refused(400, "unknown input 'c'", "'a', 'b'"):
        client.infer("arithmetic", {"a": ROW, "b": ROW, "c": ROW})


def test_a_long_or_unruly_name_is_bounded_and_escaped(client):
    with refused(400, r"unknown input '\x1b[2J\nxxx") as caught:
        client.infer("arithmetic", {"\x1b[2J\n" + "x" * 100_000: ROW})
    assert len(caught.value.message) < 200


def test_wrong_type(client):
    with refused(400, "input 'a'", "float32"):
        client.infer("arithmetic", {"a": np.full((1, 3), "1", object), "b": ROW})


def test_wrong_rank(client):
    with refused(400, "input 'x' has shape [1, 3, 2]; expected [n, 3, h, w]"):
        client.infer("image", {"x": np.ones((1, 3, 2), np.float32)})


def test_wrong_fixed_dimension(client):
    with refused(400, "input 'a' has shape [1, 4]; expected [n, 3]"):
        client.infer("arithmetic", {"a": np.ones((1, 4), np.float32), "b": ROW})


def test_a_vector_is_no_scalar(client):
    with refused(400, "input 'x' has shape [2]; expected []"):
        client.infer("scalar", {"x": np.ones(2, np.float32)})


def test_unknown_output(client):
    with refused(400, "unknown output 'z'", "'sum', 'product'"):
        client.infer("arithmetic", {"a": ROW, "b": ROW}, ["z"])


def test_repeated_output(client):
    with refused(400, "output 'sum' is asked for twice"):
        client.infer("arithmetic", {"a": ROW, "b": ROW}, ["sum", "sum"])


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (
            "reshape",
            {"x": np.ones(3, np.float32), "shape": np.array([2, 2])},
            "node 'fold' (Reshape) rejected the request: The input tensor cannot be reshaped to "
            "the requested shape. Input shape:{3}, requested shape:{2,2} (inputs: ",
        ),
        (
            "category",
            {"x": np.array(["c"], object)},
            "node 'encode' (OneHotEncoder) rejected the request: Unknown Category and zeros = 0 "
            "(inputs: 'x' string[1])",
        ),
        ("to_number", {"x": np.array(["abc"], object)}, "a string is not a number"),
        (
            "arithmetic",
            {"a": np.ones((2, 3), np.float32), "b": np.ones((3, 3), np.float32)},
            "Attempting to broadcast",
        ),
        ("filled", {"shape": np.array([2**62])}, "rejected the request"),
        ("filled", {"shape": np.ones(70, np.int64)}, "number of dimensions"),
    ],
    ids=["reshape", "category", "cast", "broadcast", "overflow", "output rank"],
)
def test_a_value_that_the_graph_rejects(client, model, inputs, message):
    with refused(400, message) as caught:
        client.infer(model, inputs)
    assert not any(mark in caught.value.message for mark in ("::", ".cc", ".h:", "/"))


def test_a_run_that_needs_too_much_memory(client):
    with refused(413, "more memory"):
        client.infer("filled", {"shape": np.array([2**45])})


def test_a_request_over_the_size_limit(client):
    with refused(413, str(4 * 2**20)):
        client.infer("echo_string", {"x": np.array(["x" * 4 * 2**20], object)})
