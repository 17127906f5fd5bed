"""Every ONNX backend case that onnxruntime runs gives the same bits through a real server."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from support import zoo
from support.clients import CLIENTS
from support.folders import NO_POLL
from support.reference import assert_same, run_directly
from support.server import Server

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

RANDOM_OPERATORS = {"Bernoulli", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}
# Guards against a change in onnx that would leave this test with little to do.
FEWEST_CASES = 1700


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: dict
    expected: dict
    is_random: bool


def as_value(item):
    if isinstance(item, list):
        return [as_value(each) for each in item]
    if item is None:
        return None
    array = numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)
    if array.dtype.kind in "USO":
        texts = [text.decode() if isinstance(text, bytes) else str(text) for text in array.flat]
        return np.array(texts, object).reshape(array.shape)
    return array.copy(order="C")


def stored_cases():
    for case in load_model_tests(kind="node"):
        yield case.name, case.model, case.data_sets[0][0]
    for case in load_model_tests(kind="simple"):
        folder = Path(case.model_dir)
        tensors = sorted((folder / "test_data_set_0").glob("input_*.pb"))
        yield case.name, onnx.load(folder / "model.onnx"), [onnx.load_tensor(t) for t in tensors]


def is_random(model, inputs):
    operators = {node.op_type for node in model.graph.node}
    in_training = "Dropout" in operators and any(
        value.dtype == bool and value.shape == () and value for value in inputs.values()
    )
    return in_training or bool(operators & RANDOM_OPERATORS)


@pytest.fixture(scope="module")
def cases():
    runnable = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, model, values in stored_cases():
            names = [value.name for value in model.graph.input]
            inputs = dict(zip(names, map(as_value, values), strict=False))
            try:
                expected = run_directly(model, inputs)
            except Exception:  # onnxruntime itself does not run this case.
                continue
            runnable.append(Case(name, model, inputs, expected, is_random(model, inputs)))
    assert len(runnable) >= FEWEST_CASES
    return runnable


@pytest.fixture(scope="module")
def server(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backend")
    paths = [zoo.save(case.model, folder / f"{case.name}.onnx") for case in cases]
    with Server(*paths, NO_POLL) as running:
        yield running


@pytest.mark.parametrize("client_name", CLIENTS)
def test_backend_cases(server, cases, client_name, capsys):
    client = CLIENTS[client_name](server)
    repeatable = [case for case in cases if not case.is_random]
    carried = [
        case
        for case in repeatable
        if all(map(client.carries, [*case.inputs.values(), *case.expected.values()]))
    ]
    failures = []
    for case in carried:
        try:
            assert_same(client.infer(case.name, case.inputs), case.expected, any_nan=client.is_json)
        except Exception as error:
            failures.append(f"{case.name}: {error!r:.300}")
    with capsys.disabled():
        print(
            f"\n{client_name}: {len(carried) - len(failures)} of {len(carried)} cases match "
            f"({len(cases)} run in onnxruntime, {len(cases) - len(repeatable)} of them random, "
            f"{len(repeatable) - len(carried)} with values that the dialect lacks)"
        )
    assert not failures, "\n".join(failures)
    assert len(carried) > 0.85 * len(cases)
