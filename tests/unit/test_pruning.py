import numpy as np
import onnx
from onnx import numpy_helper

from onnxserve.analysis.pruning import prune
from support import zoo
from support.reference import assert_same, run_directly

INPUTS = {"x": np.ones((1, 32), np.float32), "flag": np.array(True)}


def two_heads():
    model = zoo.from_text("""g (float[n, 32] x, bool flag)
            => (float[n, 32] left, float[n, 32] right) {
        shared = MatMul(x, w0)
        left = If<
            then_branch = yes () => (float[n, 32] t) { t = MatMul(shared, w1) },
            else_branch = no () => (float[n, 32] e) { e = Neg(shared) }
        >(flag)
        right = MatMul(shared, w2)
    }""")
    for index in range(3):
        weights = np.random.default_rng(index).standard_normal((32, 32), np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, f"w{index}"))
    return model


def test_only_the_needed_nodes_and_weights_stay_and_the_answer_is_the_same():
    whole = two_heads()
    pruned = onnx.load_from_string(prune(whole.SerializeToString(), ["left"], 2**20)[0])
    assert [node.op_type for node in pruned.graph.node] == ["MatMul", "If"]
    assert [tensor.name for tensor in pruned.graph.initializer] == ["w0", "w1"]
    assert [output.name for output in pruned.graph.output] == ["left", "shared"]
    assert_same(run_directly(pruned, INPUTS)["left"], run_directly(whole, INPUTS)["left"])


def test_there_is_no_partial_graph_where_nothing_is_saved_or_it_is_too_large():
    whole = two_heads().SerializeToString()
    assert prune(whole, ["left", "right"], 2**20) is None
    assert prune(whole, ["left"], 8000) is None
