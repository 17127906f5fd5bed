"""The analysis of the length axis: what it must refuse, and what it must accept."""

import numpy as np
import pytest

from onnxserve.scheduling.merging import Merger
from support.layouts import layout_of
from support.random_graphs import masked_model, model_of
from support.reference import open_session

CHANNELS = "t = Transpose<perm = [0, 2, 1]>({}) "
SCORES = "h = Tanh(x) t = Transpose<perm = [0, 2, 1]>(h) s = MatMul(h, t) "
ADDED = "i = Sub(one, {mask}) b = Mul(i, {low}) z = Add(s, b) p = Softmax(z) y = MatMul(p, x)"
INTEGERS = "h = Tanh(x) seen = Cast<to = 6>(flat) ends = ReduceSum<keepdims = 0>(seen, a1) "
FUSED = "y = com.microsoft.Attention<num_heads = 2{}>({}, qkv, qkv_bias{})"
EMBEDDED = (
    "at = ArgMax<axis = 2, keepdims = 0>(x) ids = Cast<to = 6>(at) seen = Cast<to = 6>(flat) "
    "h, ends = com.microsoft.EmbedLayerNormalization(ids, , w, positions, , v, v{}) "
) + FUSED.format("", "h", ", ends")
STANDARD = (
    "h = Tanh(x) e = Expand({}, square_sizes) u = Unsqueeze(e, a1) k = Cast<to = 9>(u) "
    "y = Attention<q_num_heads = 2, kv_num_heads = 2{}>(h, h, x, k)"
)
QUANTIZED = SCORES + (
    "i = Sub(one, along) b = Mul(i, low) z = Add(s, b) p = Softmax(z) "
    "q = QuantizeLinear(p, half, u0) d = DequantizeLinear(q, half, {}) "
    "biased = Add(x, v) y = MatMul(d, biased)"
)
SCAN = """last, y = Scan<num_scan_inputs = 1, scan_input_axes = [{0}], scan_output_axes = [{0}],
    scan_input_directions = [1], body = b (float[] t, float[] e) => (float[] u, float[] o) {{
        u = Add(t, e) o = {1} }}>(z, x)"""
# As PyTorch's default exporter reads the mask, for each query and each key.
LOOKED_UP = (
    SCORES
    + (
        "n = Gather(sizes, i0) r = Range(i0, n, i1) c = Range(i0, count, i1) "
        "last = Concat<axis = 0>(a1, a2) row = Unsqueeze(r, last) key = Unsqueeze(c, {}) "
        "e = Expand(row, square_sizes) f = Expand(key, square_sizes) g = Unsqueeze(e, am1) "
        "k = Unsqueeze(f, am1) at = Concat<axis = -1>(g, k) found = GatherND(flat, at) "
    )
    + ADDED.format(mask="found", low="lowest")
)
MATTERS = {
    "a mask that is looked up by query": (LOOKED_UP.format("a1"), "no mask hides"),
    "fused attention with no mask": (INTEGERS + FUSED.format("", "h", ""), "no mask hides"),
    "fused attention with too weak a mask": (
        INTEGERS + FUSED.format(", mask_filter_value = -5.0", "h", ", seen"),
        "no mask hides",
    ),
    "fused attention whose scores a caller can raise": (
        INTEGERS + FUSED.format("", "x", ", seen"),
        "no mask hides",
    ),
    "fused attention whose scale outweighs the mask": (
        INTEGERS + FUSED.format(", scale = 1000.0", "h", ", seen"),
        "no mask hides",
    ),
    "lengths that reach into the padding": (
        INTEGERS + "more = Add(ends, ends) " + FUSED.format("", "h", ", more"),
        "no mask hides",
    ),
    "lengths that are counted from no mask": (EMBEDDED.format(""), "no mask hides"),
    "lengths that are counted from the tokens": (EMBEDDED.format(", ids"), "no mask hides"),
    "standard attention that masks only queries": (STANDARD.format("down", ""), "no mask hides"),
    "scores that are capped": (STANDARD.format("along", ", softcap = 5.0"), "caps its scores"),
    "a skip that is normalised along the length": (
        CHANNELS.format("x") + "y = com.microsoft.SkipLayerNormalization(t, t, v)",
        "along the length",
    ),
    "quantised weights whose 0 is lost": (QUANTIZED.format("u1"), "no mask hides"),
    "a scan from the last token": (
        "z = Gather<axis = 1>(x, i0) " + SCAN.format(1, "Neg(u)"),
        "steps along the length",
    ),
    "a sum of tokens in a scan": (
        "z = Identity(flat) " + SCAN.format(2, "ReduceSum(u, a1)"),
        "no mask hides",
    ),
    "a plain sum": ("h = Add(x, v) y = ReduceSum(h, a1)", "no mask hides"),
    "a mean of masked tokens": ("h = Mul(x, down) y = ReduceMean(h, a1)", "no mask hides"),
    "a maximum beside zeros": ("h = Mul(x, down) y = ReduceMax(h, a1)", "no mask hides"),
    "a NaN under the mask": ("l = Log(x) h = Mul(l, down) y = ReduceSum(h, a1)", "no mask hides"),
    "a sum that overflows under the mask": (
        "k = Cast<to = 9>(down) h = Where(k, x, lowest) s = ReduceSum(h, a2) m = Mul(s, down) "
        "y = ReduceSum(m, a1)",
        "no mask hides",
    ),
    "pooling windows": (CHANNELS.format("x") + "y = AveragePool<kernel_shape = [2]>(t)", "no rule"),
    "a convolution over a bias": (
        "h = Add(x, v) " + CHANNELS.format("h") + "y = Conv<pads = [1, 1]>(t, k3)",
        "take in the padding",
    ),
    "the last token": ("y = Gather<axis = 1>(x, im1)", "along the length"),
    "the second token, which may be absent": ("y = Gather<axis = 1>(x, i1)", "along the length"),
    "division by the length": ("f = Cast<to = 1>(count) y = Div(x, f)", "length as data"),
    "half of the length": ("k = Div(length, a2) y = Slice(x, a0, k, a1)", "computes with"),
    "a reversal": ("y = Slice(x, am1, am2, a1, am1)", "slices along"),
    "flattened tokens": ("y = Flatten(x)", "reshapes across"),
    "attention with no mask": (SCORES + "p = Softmax(s) y = MatMul(p, x)", "no mask hides"),
    "a mask on the queries": (SCORES + ADDED.format(mask="down", low="low"), "no mask hides"),
    "too weak a mask": (SCORES + ADDED.format(mask="along", low="half"), "no mask hides"),
    "a mask that a caller's scores can outweigh": (
        CHANNELS.format("x") + "s = MatMul(x, t) " + ADDED.format(mask="along", low="low"),
        "no mask hides",
    ),
    "a mask that hides everything": (
        SCORES + "n = Mul(along, zero) " + ADDED.format(mask="n", low="lowest"),
        "no mask hides",
    ),
}
HARMLESS = {
    "a mask that is looked up by key": LOOKED_UP.format("a0"),
    "fused attention with a mask": INTEGERS + FUSED.format("", "h", ", seen"),
    "fused causal attention with lengths": INTEGERS
    + FUSED.format(", unidirectional = 1", "h", ", ends"),
    "fused embeddings and attention": EMBEDDED.format(", seen"),
    "multi-head attention": INTEGERS
    + "y = com.microsoft.MultiHeadAttention<num_heads = 2>(h, h, x, qkv_bias, seen)",
    "standard attention": STANDARD.format("along", ""),
    "a skip from a table of positions": "p = Slice(table, a0, length, a0) "
    "y = com.microsoft.SkipLayerNormalization(x, p, v)",
    "four bits": "y = com.microsoft.MatMulNBits<K = 4, N = 4, block_size = 16>"
    "(x, nibbles, byte_scales)",
    "quantised weights of attention": QUANTIZED.format("u0"),
    "a scan over each token's features": "z = Identity(flat) " + SCAN.format(2, "Neg(u)"),
    "token by token": "h = MatMul(x, w) y = LayerNormalization(h, v)",
    "tokens folded into rows": "f = Concat<axis = 0>(am1, a4) r = Reshape(x, f) g = Gemm(r, w, v) "
    "y = Reshape(g, sizes)",
    "a table of positions": "p = Slice(table, a0, length, a0) y = Add(x, p)",
    "the first token": "h = Add(x, v) y = Gather<axis = 1>(h, i0)",
    "a running sum": "h = Add(x, v) y = CumSum(h, i1)",
    "a masked mean": "h = Add(x, v) m = Mul(h, down) s = ReduceSum(m, a1) n = ReduceSum(down, a1) "
    "y = Div(s, n)",
    "a masked maximum": "k = Cast<to = 9>(down) h = Where(k, x, lowest) y = ReduceMax(h, a1)",
    "a masked convolution": "h = Add(x, v) m = Mul(h, down) "
    + CHANNELS.format("m")
    + "y = Conv<pads = [1, 1]>(t, k3)",
    "masked attention": SCORES + ADDED.format(mask="along", low="low"),
    "attention that masks queries too": SCORES + ADDED.format(mask="square", low="lowest"),
}


@pytest.mark.parametrize("name", MATTERS)
def test_a_graph_in_which_padding_may_matter_is_merged_but_not_padded(name):
    body, reason = MATTERS[name]
    model = masked_model(body)
    open_session(model)  # It is a valid graph, so the refusal is for what it does.
    layout = layout_of(model)
    assert layout.obstacle == ""
    assert reason in layout.padding.obstacle


@pytest.mark.parametrize("name", HARMLESS)
def test_a_graph_that_accounts_for_padding_is_padded_and_gives_lone_answers(name):
    model, random = masked_model(HARMLESS[name]), np.random.default_rng(0)
    layout, session = layout_of(model), open_session(model)
    assert (layout.obstacle, layout.padding.obstacle) == ("", "")
    merger = Merger(layout, layout.padding)
    requests = [
        {"x": random.standard_normal((2, n, 4), np.float32), "attention_mask": np.ones((2, n), int)}
        for n in (1, 6, 3)
    ]
    extents = [merger.extent(request, ()) for request in requests]
    (merged,) = session.run(None, merger.merge(requests, extents))
    for request, share in zip(requests, merger.split({"y": merged}, extents), strict=True):
        np.testing.assert_allclose(share["y"], session.run(None, request)[0], atol=1e-5)


def test_a_table_of_positions_bounds_the_lengths_that_are_padded():
    assert layout_of(masked_model(HARMLESS["a table of positions"])).padding.max_length == 6


def test_a_filler_from_the_config_needs_the_same_proof_unless_merging_is_forced():
    model = model_of("y = ReduceSum(x, a1)", "float[n, length] x")
    assert layout_of(model, pad={"x": 0}).padding.obstacle == ""
    assert "no mask hides" in layout_of(model, pad={"x": 1}).padding.obstacle
    assert layout_of(model, pad={"x": 1}, mode="on").padding.obstacle == ""
