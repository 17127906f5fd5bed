"""Default exports from scikit-learn and LightGBM give onnxruntime's answers."""

import json

import numpy as np
import pytest

from support import exports, zoo
from support.clients import CLIENTS
from support.programs import program, run
from support.reference import assert_same, run_directly, zipmap_as_tensor
from support.server import Server

CASES = {
    "classifier": ({"X": exports.IRIS_X[::20]}, [0, 1, 2]),
    "regressor": ({"X": exports.IRIS_X[::20]}, None),
    # Its label is declared as [1], whatever the number of rows.
    "lightgbm": ({"input": exports.IRIS_X[::20]}, [0, 1, 2]),
    "tfidf": ({"text": np.array([["FREE money"], ["CAFÉ at noon"]], object)}, ["ham", "spam"]),
    "mixed_columns": (
        {
            "age": np.array([[31], [np.nan]], np.float32),
            "city": np.array([["Oslo"], ["Pune"]], object),
            "monthly_spend____": np.array([[12.5], [3]], np.float32),
        },
        ["leaves", "stays"],
    ),
    "dict_vectorizer": ({"features": {"a": 0.5, "c": 2.0}}, None),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The server, and each model as onnxruntime is to be asked."""
    folder = tmp_path_factory.mktemp("exports")
    models = {export.__name__: export() for export in exports.EXPORTS}
    with Server(
        *(zoo.save(model, folder / f"{name}.onnx") for name, model in models.items())
    ) as server:
        # Called directly, onnxruntime loads the default export only where en_US.UTF-8 exists.
        yield server, models | {"tfidf": exports.tfidf(locale="C.UTF-8")}
        assert server.errors() == "", "a loosely declared output must not be warned about"


def expected_outputs(models, name):
    inputs, labels = CASES[name]
    return {
        output: zipmap_as_tensor(value, labels) if isinstance(value, list) else value
        for output, value in run_directly(models[name], inputs).items()
    }


@pytest.mark.parametrize("client_name", CLIENTS)
@pytest.mark.parametrize("name", CASES)
def test_an_export(served, client_name, name):
    server, models = served
    client, inputs = CLIENTS[client_name](server), CASES[name][0]
    if not all(map(client.carries, inputs.values())):
        pytest.skip("the dialect has no form for this value")
    expected = expected_outputs(models, name)
    assert_same(client.infer(name, inputs), expected)
    first = next(iter(expected))
    assert_same(client.infer(name, inputs, [first]), {first: expected[first]})


ROWS = exports.IRIS_X[::20].tolist()
TYPED_BY_A_PERSON = {
    "classifier": ROWS,
    "regressor": ROWS,
    "lightgbm": ROWS,
    "tfidf": ["FREE money", "CAFÉ at noon"],
    "mixed_columns": [
        {"age": 31, "city": "Oslo", "monthly_spend____": 12.5},
        {"city": "Pune", "monthly_spend____": 3, "age": None},
    ],
    "dict_vectorizer": [{"a": 0.5, "c": 2}],
}


@pytest.mark.parametrize("name", TYPED_BY_A_PERSON)
def test_a_curl_line_that_a_person_would_type(served, name):
    server, models = served
    body = json.dumps({"instances": TYPED_BY_A_PERSON[name]}, ensure_ascii=False)
    reply = run(program("curl"), "-d", body, f"{server.url}/v1/models/{name}:predict")
    rows, expected = json.loads(reply)["predictions"], expected_outputs(models, name)
    for output, array in expected.items():
        column = [row[output] for row in rows] if len(expected) > 1 else rows
        if isinstance(column[0], dict):
            column = [[scores[str(label)] for label in CASES[name][1]] for scores in column]
        assert_same(np.array(column, array.dtype), array)
