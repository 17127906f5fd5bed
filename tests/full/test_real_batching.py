"""Batching of a real transformer and a real image model."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

from support import zoo
from support.crowd import assert_each_gets_its_own_answer
from support.programs import minilm_path
from support.reference import open_session

pytestmark = pytest.mark.full


def verdict(server, name):
    return server.http.get(f"/v1/models/{name}/metadata").json()["batching"]


def test_minilm_is_accepted_and_padded_and_its_quantised_twin_is_refused(start_server):
    quantised = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    server = start_server(f"minilm={minilm_path()}", f"quantised={quantised}")
    assert "DynamicQuantizeLinear" in verdict(server, "quantised")["reason"]
    assert verdict(server, "minilm")["safe"]
    # Whether merging is faster depends on the machine, and this test must not.
    server = start_server(f"minilm={minilm_path()}", "--batching=on")
    assert verdict(server, "minilm")["pads"]

    def make_inputs(random):
        ids = random.integers(1, 1000, (random.integers(1, 3), random.integers(6, 25)))
        mask = np.ones_like(ids) * (random.random() > 0.1)
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    def spoil(inputs):
        return inputs | {"token_type_ids": inputs["token_type_ids"] + 5}

    assert_each_gets_its_own_answer(
        server, "minilm", open_session(minilm_path()), make_inputs, spoil, 320
    )


def test_a_resnet_is_accepted(start_server, tmp_path):
    """ONNX's own ResNet-50 test graph, whose batch size is fixed, with that size made variable."""
    model = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx")
    initializers = {each.name: each for each in model.graph.initializer}
    (image,) = (each for each in model.graph.input if each.name not in initializers)
    for value in (image, model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    (flatten,) = (node for node in model.graph.node if node.op_type == "Reshape")
    initializers[flatten.input[1]].CopyFrom(
        numpy_helper.from_array(np.array([-1, 2048]), flatten.input[1])
    )
    assert verdict(start_server(zoo.save(model, tmp_path / "resnet.onnx")), "resnet")["safe"]
