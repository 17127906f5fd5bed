"""What a config and a graph must say for a model to keep state, with no server."""

import pytest

from onnxserve.analysis.signature import read_signature
from onnxserve.config.checks import ConfigError
from onnxserve.config.layers import model_config, model_layer
from onnxserve.config.model_config import Folder
from onnxserve.config.triton_config import read_triton_config
from onnxserve.core.errors import LoadFailed
from onnxserve.models.state import read_state
from support import zoo
from support.layouts import layout_of

CACHE = zoo.from_text("""
g (float[batch, n] x, float[batch, past] kept) => (float[batch, all] now, int64[2] size) {
    now = Concat<axis = 1>(kept, x)
    size = Shape(now)
}""")
# The way in which PyTorch's older exporter gives a Pad its sizes.
PADDED = """
g (float[b, n] x) => (float[b, m] y)
<int64[4] given = {%s}, int64[2] pairs = {-1, 2}, int64[1] back = {-1}, int64[1] far = {-999},
 int64[1] first = {0}> {
    paired = Reshape(given, pairs)
    reversed = Slice(paired, back, far, first, back)
    turned = Transpose<perm = [1, 0]>(reversed)
    pads = Reshape(turned, back)
    y = Pad(x, pads)
}"""


@pytest.mark.parametrize(
    ("state", "problem"),
    [
        ({"kept": "now"}, "does not say how large it is at the start"),
        ({"nothing": "now"}, "names the input 'nothing'"),
        ({"kept": "nothing"}, "names the output 'nothing'"),
        ({"kept": "size"}, "cannot feed the state 'kept'"),
        ({"kept": {"output": "now", "shape": [0]}}, "would begin with the shape"),
        ({"kept": {"output": "now", "shape": ["rows", 0]}}, "a size, or the word batch"),
        ({"kept": {"output": "now", "shap": [1, 0]}}, "did you mean 'shape'"),
        ({"kept": {"shape": [1, 0]}}, "a mapping with `output`"),
    ],
)
def test_a_state_that_does_not_fit(tmp_path, state, problem):
    graph = read_signature(CACHE, {each.name: ("", ()) for each in CACHE.graph.output})
    with pytest.raises((ConfigError, LoadFailed), match=problem):
        read_state(graph, model_config(model_layer({"state": state}, Folder(tmp_path))))


def test_tritons_sequences_expire_after_a_second(tmp_path):
    layer, warnings = read_triton_config("sequence_batching { }", Folder(tmp_path))
    config = model_config(layer)
    assert (config.has_state, config.sequences.idle_timeout_s, warnings) == (True, 1, [])


def test_sizes_of_padding_are_followed_through_a_matrix():
    assert layout_of(zoo.from_text(PADDED % "0, 64, 0, 0")).obstacle == ""
    assert "pads across the batch axis" in layout_of(zoo.from_text(PADDED % "0, 0, 0, 1")).obstacle
