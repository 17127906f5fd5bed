"""The search for sizes that run, and the examples and advice that come of it."""

import asyncio
import json

import numpy as np
import pytest
from onnx import numpy_helper

from onnxserve.analysis.made_up_inputs import search
from onnxserve.analysis.signature import read_signature
from onnxserve.core.errors import DeadlineExceeded, InvalidInput
from onnxserve.runtime.failures import run_failure
from support import zoo
from support.doc_examples import aimed_at
from support.folders import write
from support.programs import run
from support.reference import open_session
from support.server import Server, run_cli


def model(inputs, nodes, output="float[] y", **weights):
    """A weight is given by its shape, or as a list of integers."""
    made = zoo.from_text(f"g ({inputs}) => ({output}) {{ {nodes} }}")
    for name, given in weights.items():
        array = np.ones(given, np.float32) if type(given) is tuple else np.array(given)
        made.graph.initializer.append(numpy_helper.from_array(array, name))
    return made


def sound(kernel):
    return model("float[n, 1, samples] x", "y = Conv(x, w)", "float[n, 2, t] y", w=(2, 1, kernel))


PATCHES = "c = Conv<strides = [16, 16]>({}, w) r = Reshape(c, flat) y = Add(r, places)"
VIT = {"w": (1, 3, 16, 16), "flat": [-1, 196], "places": (196,)}
# Each with the shapes that are found.
NEEDY = {
    "sound": (sound(8), {"x": (1, 1, 8)}),
    "bare_sound": (
        model("float[samples] x", "y = Reshape(x, frames)", frames=[-1, 160]),
        {"x": (160,)},
    ),
    "image": (model("float[n, c, h, w] x", PATCHES.format("x"), **VIT), {"x": (1, 3, 224, 224)}),
    "channels_last": (
        model(
            "float[?, ?, ?, ?] x",
            "t = Transpose<perm = [0, 3, 1, 2]>(x)" + PATCHES.format("t"),
            **VIT,
        ),
        {"x": (1, 224, 224, 3)},
    ),
    "spectrogram": (
        model("float[batch, bands, frames] x", "y = Conv(x, w)", w=(1, 80, 3)),
        {"x": (1, 80, 4)},
    ),
    "odd_width": (model("float[?, ?] x", "y = Gemm(x, w)", w=(37, 2)), {"x": (1, 37)}),
    "no_rank": (model("float[] x", "y = MatMul(x, w)", w=(4, 2)), {"x": (1, 4)}),
    "decoder": (
        model(
            "float[batch, new] ids, float[batch, old] past, float[batch, total] attention_mask",
            "all = Concat<axis = 1>(past, ids) t = Transpose(all) y = MatMul(attention_mask, t)",
        ),
        {"ids": (1, 1), "past": (1, 1), "attention_mask": (1, 2)},
    ),
    "one_segment": (
        model("int64[n, s] token_type_ids", "y = Gather(w, token_type_ids)", w=(1, 2)),
        {"token_type_ids": (1, 1)},
    ),
}
RANKER = model(
    "float[1, 2] user, float[N, 2] items", "y = Mul(user, items)", output="float[N, 2] y"
)


def signature_and_runner(folder, made):
    session = open_session(zoo.save(made, folder / "m.onnx"))
    outputs = {each.name: (each.type, each.shape) for each in session.get_outputs()}

    async def run_it(inputs, _):
        try:
            return dict(zip(outputs, session.run(None, inputs), strict=True))
        except Exception as error:
            raise run_failure(error, inputs) from None

    return read_signature(made, outputs), run_it


@pytest.mark.parametrize("name", NEEDY)
def test_sizes_that_run_are_found(tmp_path, name):
    made, shapes = NEEDY[name]
    signature, run_it = signature_and_runner(tmp_path, made)
    found = asyncio.run(search(signature, {}, run_it, time_s=200))
    assert {name: value.shape for name, value in found.inputs.items()} == shapes


@pytest.mark.parametrize(
    ("later_error", "time_s", "most_runs"),
    [(InvalidInput, 200, 200), (DeadlineExceeded, 200, 2), (InvalidInput, 1e-9, 1)],
)
def test_a_search_in_vain_ends_with_the_first_error(tmp_path, later_error, time_s, most_runs):
    signature, _ = signature_and_runner(tmp_path, NEEDY["image"][0])
    sizes = []

    async def refuse(inputs, _):
        sizes.append(inputs["x"].size)
        hint = f"a node rejected the request: wanted {len(sizes) + 1} (inputs: x)"
        raise later_error(hint) if sizes[1:] else InvalidInput("the first")

    with pytest.raises(InvalidInput, match="the first"):
        asyncio.run(search(signature, {}, refuse, time_s=time_s))
    assert len(sizes) <= most_runs and max(sizes) <= 2 * 2**20


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("needy")
    wide = 'y = ai.onnx.ml.OneHotEncoder<cats_strings = ["private"], zeros = 0>(x)'
    for name, made in {
        "short": sound(8),
        "sampled": sound(8),
        "long": sound(400),
        "ranker": RANKER,
        "single": model("float[1, 2] x", "y = Neg(x)", "float[1, 2] y"),
        "category": model("string[n, 1] x, float[n, 150] rest", wide),
    }.items():
        zoo.save(made, folder / f"{name}.onnx")
    write(folder / "sampled.yaml", f"samples: [{{x: [[{[4711] * 11}]]}}]")
    with Server(folder) as server:
        server.folder = folder
        yield server


def made_up(server, name):
    return server.http.get(f"/ui/api/models/{name}/made-up-request").json()


def predict(server, name, body):
    return server.http.post(f"/v1/models/{name}:predict", json=body)


@pytest.mark.parametrize("name", ["short", "sampled"])
def test_the_example_has_the_size_that_was_found_and_nothing_of_a_sample(served, name):
    example = served.http.get(f"/v1/models/{name}/metadata").json()["example"]
    assert json.loads(example["body"]) == {"instances": [[[1] * 8]]}
    assert json.loads(made_up(served, name)["body"]) == {"inputs": {"x": [[[1] * 8]]}}
    assert example["body"] in predict(served, name, {}).json()["error"]


def test_a_long_request_is_made_for_the_console_and_probed_with(served):
    metadata, request = served.http.get("/v1/models/long/metadata").json(), made_up(served, "long")
    assert metadata["example"] is None and metadata["batching"]["safe"]
    assert request["works"] and predict(served, "long", json.loads(request["body"])).is_success


def test_a_category_that_is_not_published_stays_out_of_it(served):
    request = made_up(served, "category")
    assert "private" not in request["body"] and not request["works"]


def test_inspect_has_a_line_that_works_for_each(served):
    models = json.loads(run_cli("inspect", served.folder, "--json").stdout)
    assert len(models) == 6
    for each in models:
        command = aimed_at(served, each["example"]["command"])
        assert each["example"]["works"] and "error" not in json.loads(run("sh", "-c", command))
        assert len(command) < 300 or each["name"] == "category"


def test_one_user_with_many_items_is_shown_as_columns(served):
    example = served.http.get("/v1/models/ranker/metadata").json()["example"]
    assert json.loads(example["body"]) == {"inputs": {"user": [[1, 1]], "items": [[1, 1]]}}


@pytest.mark.parametrize(
    "instances",
    [
        [{"user": [1, 2], "items": [3, 4]}, {"user": [1, 2], "items": [5, 6]}],
        [{"user": [1, 2], "items": [3, 4]}, {"items": [5, 6]}],
        [{"user": [1, 2], "items": [[3, 4], [5, 6]]}],
    ],
)
def test_its_instances_are_corrected_to_columns(served, instances):
    error = predict(served, "ranker", {"instances": instances}).json()["error"]
    corrected = json.loads(error.partition("Did you mean ")[2])
    assert predict(served, "ranker", corrected).json() == {"outputs": [[3, 8], [5, 12]]}


def test_instances_that_cannot_be_corrected_get_advice(served):
    two_users = [{"user": [1, 2], "items": [3, 4]}, {"user": [0, 0], "items": [5, 6]}]
    error = predict(served, "ranker", {"instances": two_users}).json()["error"]
    assert "One row of 'user'" in error and '{"inputs":' in error and "Did you mean" not in error
    error = predict(served, "single", {"instances": [[1, 2], [3, 4]]}).json()["error"]
    assert "one instance in each request" in error
