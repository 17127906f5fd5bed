"""The analysis of rows: what it must refuse, and what it must accept."""

import numpy as np
import pytest

from support import exports
from support.layouts import layout_of
from support.random_graphs import model_of
from support.reference import open_session


def obstacle(model):
    return layout_of(model).obstacle


def branches(test, yes, no):
    return f"""y = If<then_branch = t () => (float[] p) {{ p = {yes} }},
                      else_branch = e () => (float[] q) {{ q = {no} }}>({test})"""


def looped(count, step):
    return f"""go = Constant<value = bool {{1}}>()
        y = Loop<body = b (int64 i, bool c, float[] t) => (bool d, float[] u) {{
            d = Identity(c) u = {step} }}>({count}, go, x)"""


def function(body):
    return f'<domain: "local", opset_import: ["": 21]> F <along> (p) => (q) {{ {body} }}'


COUNT = "s = Shape(x) n = Gather(s, i0) "
ALONG = function("q = Softmax<axis: int = @along>(p)")
PLACES = COUNT + "r = Range(i0, n, i1) "
# As transformers reads its attention mask.
LOOK_UP = PLACES + (
    "u = Unsqueeze(r, a1) m = Mul(u, {step}) c = Range(i0, {limit}, i1) p = Add(c, m) "
    "f = Reshape(x, am1) y = Gather(f, p)"
)
# As PyTorch's default exporter writes that. `larger` is there only for its shape.
COORDINATES = PLACES + (
    "u = Unsqueeze(r, a1) c = Range(i0, i4, i1) larger = Max(u, c) both = Shape(larger) "
    "e = Expand(u, both) f = Expand(c, both) row = Unsqueeze(e, am1) column = Unsqueeze(f, am1) "
    "mixed = Unsqueeze(larger, am1) p = Concat<axis = -1>({}) y = GatherND(x, p)"
)
# `t` has two tokens for each row, and `across` has the rows for its tokens.
TOKENS = (
    "across = Unsqueeze(x, a0) o = Unsqueeze(x, a1) n = Neg(o) t = Concat<axis = 1>(o, n) "
    "g = Greater(t, zero) h = Cast<to = 6>(g) seen = ReduceMax<keepdims = 0>(h, a2) "
    "ends = ReduceSum<keepdims = 0>(seen, a1) tt = Transpose<perm = [0, 2, 1]>(t) "
    "scores = MatMul(t, tt) bias = Unsqueeze(scores, a1) "
)
STANDARD = TOKENS + "y = Attention<q_num_heads = 2, kv_num_heads = 2>({})"
SKIP = TOKENS + "y = com.microsoft.SkipLayerNormalization({}, v)"
# At this level the kernel quantises the rows too.
FOUR_BITS = (
    "com.microsoft.MatMulNBits<K = 4, N = 4, block_size = 16, accuracy_level = 4>"
    "({}, nibbles, byte_scales)"
)


def fused(inputs, first=""):
    return f"{TOKENS} {first} y = com.microsoft.Attention<num_heads = 2>({inputs})"


def multi_head(inputs, first=""):
    return f"{TOKENS} {first} y = com.microsoft.MultiHeadAttention<num_heads = 2>({inputs})"


def embedded(ids, last="", first=""):
    inputs = f"{ids}, , w, table, , v, v{last}"
    return f"{TOKENS} {first} y, m = com.microsoft.EmbedLayerNormalization({inputs})"


def scan(given, step, axis=0):
    return f"""last, all = Scan<num_scan_inputs = 1, scan_input_axes = [{axis}],
        scan_output_axes = [1], body = b (float[] t, float[] e) => (float[] u, float[] o) {{
            {step} o = Identity(u) }}>({given}) y = Identity(all)"""


MIXING = {
    "coordinates swapped": (COORDINATES.format("column, row"), "place in the batch"),
    "the place as a column": (COORDINATES.format("row, row"), "place in the batch"),
    "the larger coordinate as a row": (COORDINATES.format("mixed, column"), "place in the batch"),
    "the larger coordinate as a column": (COORDINATES.format("row, mixed"), "place in the batch"),
    "the larger place as data": (PLACES + "m = Max(r, i1) y = Cast<to = 1>(m)", "in the batch"),
    "coordinates from the data": ("at = ArgMax<axis = 1>(x) y = GatherND(x, at)", "gathers across"),
    "fused attention over rows": (fused("across, qkv, qkv_bias"), "attends across"),
    "ends, and then starts": (
        fused(
            "t, qkv, qkv_bias, m",
            first="p = Unsqueeze(ends, a1) q = Concat<axis = 1>(p, p) m = Reshape(q, am1)",
        ),
        "does not follow the rows",
    ),
    "a mask with the rows for its keys": (
        fused("t, qkv, qkv_bias, m", first="m = Transpose(seen)"),
        "does not follow the rows",
    ),
    "a bias with the rows for its heads": (
        multi_head("t, t, t, , , b", first="b = Unsqueeze(scores, a0)"),
        "does not follow the rows",
    ),
    "a short mask with the rows for its heads": (
        STANDARD.format("t, t, t, scores"),
        "does not follow the rows",
    ),
    "the rows as keys": (multi_head("t, across, across"), "does not follow the rows"),
    "weights from the rows": (
        fused("t, k, qkv_bias", first="k = Concat<axis = 1>(x, x, x)"),
        "parameters from the rows",
    ),
    "past state": (
        multi_head("t, t, t, , , , p, p", first="p = Unsqueeze(t, a1)"),
        "past state",
    ),
    "packed keys and values": (
        multi_head("t, k, k", first="k = Unsqueeze(t, a1)"),
        "packed inputs",
    ),
    "the rows as a skip for every row": (SKIP.format("t, x"), "does not follow the rows"),
    "a skip by place": (SKIP.format("across, w2"), "does not follow the rows"),
    "statistics that may be left unset": (
        TOKENS + "l, y = com.microsoft.SkipLayerNormalization(t, t, v)",
        "gives statistics",
    ),
    "positions that count the rows": (
        embedded("i", first="i = Transpose(seen)"),
        "numbers the tokens across",
    ),
    "positions from other rows": (
        embedded("seen", ", , i", first="i = Transpose(seen)"),
        "does not follow the rows",
    ),
    "four bits over the rows": ("t = Transpose(x) y = " + FOUR_BITS.format("t"), "sums across"),
    "a transposing product": ("y = com.microsoft.FusedMatMul<transA = 1>(x, x)", "sums across"),
    "a sum fused into a convolution": (
        "u = Unsqueeze(x, a2) z = Unsqueeze(w2, a2) y = com.microsoft.FusedConv(u, k1, v, z)",
        "need not follow the rows",
    ),
    "a scan over the rows": (scan("v, x", "u = Add(t, e)"), "steps across"),
    "a scan that would crash on two empty rows": (
        "e0 = Slice(x, a0, a0, a1) " + scan("e0, w", "u = Neg(t)"),
        "may be empty",
    ),
    "in a scan": (scan("x, w", "u = CumSum(t, i0)"), "accumulates across"),
    "a scan that stacks the count": (
        "s = Shape(x) " + scan("s, a4", "u = Identity(t)").replace("float[]", "int64[]"),
        "number of rows as data",
    ),
    "a scan whose body gives the count": (
        "s = Shape(x) " + scan("a0, a4", "u = Gather(s, a0)").replace("float[]", "int64[]"),
        "sizes of the whole batch",
    ),
    "mean": ("m = ReduceMean(x, a0) y = Sub(x, m)", "reduces across"),
    "maximum of all": ("m = ReduceMax(x) y = Div(x, m)", "reduces across"),
    "softmax": ("y = Softmax<axis = 0>(x)", "normalises across"),
    "layer norm": ("y = LayerNormalization<axis = 0>(x, half)", "normalises across"),
    "sort": ("y, at = TopK<axis = 0>(x, a1)", "sorts across"),
    "cumulative sum": ("y = CumSum(x, i0)", "accumulates across"),
    "first row": ("f = Gather(x, a0) y = Add(x, f)", "gathers across"),
    "rows by index": ("at = ArgMax<axis = 1, keepdims = 0>(x) y = Gather(x, at)", "gathers across"),
    "gram matrix": ("t = Transpose(x) g = MatMul(t, x) y = MatMul(x, g)", "sums across"),
    "attention over rows": (
        "t = Transpose(x) g = MatMul(x, t) y = MatMul(g, x)",
        "pairs every row",
    ),
    "einsum": ('m = Einsum<equation = "bf->f">(x) y = Add(x, m)', "sums across"),
    "reversal": ("y = Slice(x, am1, am1, a0, am1)", "slices across"),
    "shift": ("p = Constant<value_ints = [1, 0, -1, 0]>() y = Pad(x, p)", "pads across"),
    "transpose as reshape": ("s = Shape(x) t = Transpose(x) y = Reshape(t, s)", "reshapes across"),
    "reshape by thirds": ("s = Concat<axis = 0>(am1, a3) y = Reshape(x, s)", "reshapes across"),
    "interpolation, for infinities": (
        's = Constant<value_floats = [1.0, 2.0]>() y = Resize<mode = "linear">(x, , s)',
        "interpolates across",
    ),
    "tile": ("r = Concat<axis = 0>(a2, a1) y = Tile(x, r)", "repeats along"),
    "stack": ("y = Concat<axis = 0>(x, x)", "joins across"),
    "triangle": ("y = Trilu(x)", "masks across"),
    "constant by place": ("y = Add(x, w2)", "lines the rows up"),
    "outer sum": ("c = ReduceSum(x, a1) r = Transpose(c) y = Add(c, r)", "pairs every row"),
    "count as data": (COUNT + "f = Cast<to = 1>(n) y = Div(x, f)", "number of rows as data"),
    "place as data": (COUNT + "r = Range(i0, n, i1) y = Cast<to = 1>(r)", "place in the batch"),
    "place as an output": (COUNT + "y = Range(i0, n, i1)", "place in the batch"),
    "the row before": (PLACES + "p = Add(r, am1) y = Gather(x, p)", "place in the batch"),
    "too short a step": (LOOK_UP.format(step="a2", limit="i2"), "place in the batch"),
    "past the row's end": (LOOK_UP.format(step="a4", limit="i5"), "place in the batch"),
    "count as a bound": (
        COUNT + "k = Unsqueeze(n, a0) y = Slice(x, a0, k, a1)",
        "from their number",
    ),
    "squeeze": ("c = ReduceSum(x, a1) y = Squeeze(c)", "drops the batch axis"),
    "quantisation": (
        "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
        "one scale",
    ),
    "noise": ("r = RandomNormalLike(x) y = Add(x, r)", "is random"),
    "dropout": ("t = Constant<value = bool {1}>() y = Dropout(x, half, t)", "is random"),
    "batch norm in training": (
        "y, m, s = BatchNormalization<training_mode = 1>(x, v, v, v, ones)",
        "all rows",
    ),
    "vector as features": (
        "c = ReduceSum<keepdims = 0>(x, a1) y = ai.onnx.ml.Normalizer(c)",
        "features of one",
    ),
    "no rule": ("y = MeanVarianceNormalization<axes = [0]>(x)", "no rule"),
    "in a branch": (
        "k = Greater(half, big) " + branches("k", "Softmax<axis = 0>(x)", "Neg(x)"),
        "normalises",
    ),
    "in a loop": (looped("i2", "CumSum(t, i0)"), "accumulates across"),
    "looped by count": (COUNT + looped("n", "Neg(t)"), "control flow"),
    "in a function": ("y = local.F<along = 0>(x)", "normalises across"),
    "a NaN of its own making": ("l = Log(x) y = ReduceMax(l, a1)", "may meet a NaN"),
    "zero by zero": ("s = ReduceSum(x, a1) q = Div(x, s) y = Hardmax(q)", "may meet a NaN"),
    "a cast out of range": ("y = Cast<to = 12>(x)", "outside uint32"),
    # These three agree with a probe, and mix rows only for values above 1000.
    "rarely, a filter": (
        "m = ReduceMax<keepdims = 0>(x, a1) k = Less(m, big) y = Compress<axis = 0>(x, k)",
        "depends on the data",
    ),
    "rarely, a rescale": ("m = ReduceMax(x) d = Max(m, big) y = Div(x, d)", "reduces across"),
    "rarely, an index": ("k = Greater(x, big) y = NonZero(k)", "depends on the data"),
}
APART = {
    "rows looked up by coordinates": COORDINATES.format("row, column"),
    "coordinates within each row": "at = ArgMax<axis = 1>(x) y = GatherND<batch_dims = 1>(x, at)",
    "fused attention with a mask": fused("t, qkv, qkv_bias, seen"),
    "fused attention with lengths": fused("t, qkv, qkv_bias, ends"),
    "multi-head attention with a bias": multi_head("t, t, t, qkv_bias, seen, bias"),
    "standard attention": STANDARD.format("t, t, t, bias"),
    "a skip": SKIP.format("t, t"),
    "one skip for all rows": SKIP.format("t, w2"),
    "fused embeddings": embedded("seen", ", seen, seen"),
    "four bits": "y = " + FOUR_BITS.format("x"),
    "a scan over weights": scan("x, w", "u = Sub(t, e)"),
    "a scan over each row's features": "z = ReduceMin<keepdims = 0>(x, a1) "
    + scan("z, x", "u = Add(t, e)", axis=1),
    "rows looked up by their place": LOOK_UP.format(step="a4", limit="i4"),
    "mlp": "h = Gemm(x, w, v) r = Relu(h) y = Softmax(r)",
    "dynamic reshape": COUNT
    + "k = Unsqueeze(n, a0) t = Concat<axis = 0>(k, a2, am1) y = Reshape(x, t)",
    "rows folded and unfolded": "f = Concat<axis = 0>(am1, a2) h = Reshape(x, f) m = MatMul(h, w2) "
    "b = Concat<axis = 0>(am1, a4, a2) y = Reshape(m, b)",
    "the largest of a normalised row": "s = Mul(x, x) m = ReduceMean(s, a1) p = Add(m, half) "
    "r = Sqrt(p) q = Div(x, r) y = ReduceMax(q, a1)",
    "time-major": "t = Transpose(x) s = Softmax<axis = 0>(t) y = Transpose(s)",
    "a token for each row": COUNT
    + "k = Unsqueeze(n, a0) t = Concat<axis = 0>(k, am1) l = Shape(t) "
    "o = ConstantOfShape<value = int64[1] {1}>(l) m = Mul(o, am1) e = Equal(t, m) "
    "u = Where(e, o, t) c = Expand(v, u) y = Concat<axis = 1>(c, x)",
    "a branch that no row steers": "k = Greater(half, big) " + branches("k", "Abs(x)", "Neg(x)"),
    "a loop that no row steers": looped("i2", "MatMul(t, w)"),
    "a function": "y = local.F<along = 1>(x)",
}


@pytest.mark.parametrize("name", MIXING)
def test_a_graph_that_mixes_rows_is_refused(name):
    body, reason = MIXING[name]
    model = model_of(body, functions=ALONG)
    open_session(model)  # It is a valid graph, so the refusal is for what it does.
    assert reason in obstacle(model)


def assert_merging_changes_nothing(model, requests):
    session = open_session(model)
    try:
        alone = [session.run(None, {"x": x})[0] for x in requests]
    except Exception:  # Then it must fail merged too, or a bad request would get an answer.
        with pytest.raises(Exception):  # noqa: B017
            session.run(None, {"x": np.concatenate(requests)})
        return
    assert [len(y) for y in alone] == [len(x) for x in requests]
    (merged,) = session.run(None, {"x": np.concatenate(requests)})
    np.testing.assert_allclose(merged, np.concatenate(alone), rtol=1e-3, atol=1e-3)


def requests_of(*shape):
    random = np.random.default_rng(1)
    requests = [random.standard_normal((rows, *shape), np.float32) for rows in (1, 2, 1)]
    requests[-1].flat[-1] = np.inf  # It shows in any row that is mixed with it, even at weight 0.
    return requests


@pytest.mark.parametrize("name", APART)
def test_a_graph_that_keeps_rows_apart_is_accepted(name):
    model = model_of(APART[name], functions=ALONG)
    assert obstacle(model) == ""
    open_session(model).run(None, {"x": requests_of(4)[0]})  # The next check lets a failure pass.
    assert_merging_changes_nothing(model, requests_of(4))


def test_a_reshape_may_count_on_a_size_being_1_only_if_it_copies_the_rows():
    """onnxruntime turns a computed number of rows into -1, which makes more rows of the surplus."""
    body = "s = Shape(x) n = Gather(s, a0) t = Concat<axis = 0>({}, a4) y = Reshape(x, t)"
    copied, computed = (model_of(body.format(each), "float[n, h, 4] x") for each in ("a0", "n"))
    assert obstacle(copied) == ""
    assert_merging_changes_nothing(copied, requests_of(1, 4))
    assert_merging_changes_nothing(copied, requests_of(2, 4))
    assert "another number of elements" in obstacle(computed)


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose<perm = [2, 0, 1]>(x) c = Concat<axis = 0>(k, a0) r = Reshape(t, c)",
        "c = Concat<axis = 0>(a0, k) p = Reshape(x, c) t = Transpose(p) "
        "f = Concat<axis = 0>(a4, am1) r = Reshape(t, f)",
        "e = Slice(x, a1, am1, a1) t = Transpose<perm = [2, 0, 1]>(e) "
        "c = Concat<axis = 0>(k, a0, a2) r = Reshape(t, c)",
    ],
    ids=["ahead of the rows", "moved ahead of them", "counts that cannot be compared"],
)
def test_a_surplus_may_end_up_in_a_size_that_only_the_analysis_knows(body):
    four = "s = Shape(x) g = Gather(s, i2) k = Unsqueeze(g, a0)"
    model = model_of(f"{four} {body} y = ReduceSum<keepdims = 0>(r, a0)", "float[n, h, 4] x")
    assert "reshapes across" in obstacle(model)


@pytest.mark.parametrize("name", ["classifier", "regressor", "lightgbm", "tfidf", "mixed_columns"])
def test_default_exports_are_accepted(name):
    assert obstacle(getattr(exports, name)()) == ""
