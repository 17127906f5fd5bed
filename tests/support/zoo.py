"""Small models, each made to show one behaviour."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, parser

RUNNABLE_TYPES = {
    TensorProto.DataType.Name(number).lower(): number
    for number in range(1, 27)
    if number not in (TensorProto.COMPLEX64, TensorProto.COMPLEX128)
}
ODD_NAME = 'a b/c:0 "é"\n<x>'


def from_text(graph, opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3]>'
    return parser.parse_model(f"{header}\n{graph}")


def from_parts(nodes, inputs, outputs):
    graph = helper.make_graph(nodes, "test", inputs, outputs)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def echo(number, shape=None, name="x"):
    """No node at all: Identity lacks a kernel for the smallest types."""
    value = helper.make_tensor_value_info(name, number, shape)
    return from_parts([], [value], [value])


def matmul(width, fill=None):
    """With `fill`, every weight is that number; otherwise they are seeded noise."""
    weights = np.random.default_rng(0).standard_normal((width, width), np.float32)
    model = from_text(f"g (float[n, {width}] x) => (float[n, {width}] y) {{ y = MatMul(x, w) }}")
    weights = weights if fill is None else np.full_like(weights, fill)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return model


def save(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **options)
    return path


def sample(number, shape, seed=0):
    """Seeded bit patterns of one element type, so NaNs and infinities come up too."""
    random = np.random.default_rng(seed)
    count = int(np.prod(shape))
    if number == TensorProto.STRING:
        texts = ["", "a\0b\0", "Zürich 🚆", '"\\\n', "None"]
        return np.array([texts[i] for i in random.integers(0, 5, count)], object).reshape(shape)
    if number == TensorProto.BOOL:
        return np.asarray(random.integers(0, 2, count) == 1).reshape(shape)
    dtype = helper.tensor_dtype_to_np_dtype(number)
    raw = random.bytes(count * dtype.itemsize)
    array = numpy_helper.to_array(onnx.TensorProto(dims=shape, data_type=number, raw_data=raw))
    if dtype == np.float32:
        # Python floats, which protobuf's typed fields take, cannot hold a signalling NaN.
        array = np.where(np.isnan(array), np.float32("nan"), array)
    return array


_TEXTS = {
    "arithmetic": """g (float[n, 3] a, float[n, 3] b) => (float[n, 3] sum, float[n, 3] product) {
        sum = Add(a, b)
        product = Mul(a, b)
    }""",
    "scalar": "g (float x) => (float y) { y = Neg(x) }",
    "fixed": "g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }",
    "image": "g (float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Neg(x) }",
    "reshape": """g (float[n] x, int64[k] shape) => (float[] y, float[n] negated) {
        [fold] y = Reshape(x, shape)
        negated = Neg(x)
    }""",
    "reshape_text": "g (string[n] x, int64[k] shape) => (string[] y) { y = Reshape(x, shape) }",
    "to_number": "g (string[n] x) => (float[n] y) { y = Cast<to = 1>(x) }",
    "category": """g (string[n] x) => (float[n, 2] y) {
        [encode] y = ai.onnx.ml.OneHotEncoder<cats_strings = ["a", "b"], zeros = 0>(x)
    }""",
    # Shaped as Silero VAD is: the state's batch axis is its second.
    "stateful": """g (float[n, 2] x, float[2, n, 2] state) => (float[n, 2] y, float[2, n, 2] next) {
        next = Add(state, x)
        y = Neg(x)
    }""",
    "unnamed_state": """g (float[?, 2] x, float[?, ?, 2] state) => (float[?, ?, 2] y) {
        y = Add(state, x)
    }""",
    "time_major": "g (float[T, B] x) => (float[T, B] y) { y = Neg(x) }",
    "layered": """g (float[batch, 1] x, float[layers, ?, 1] state) => (float[layers, ?, 1] y) {
        y = Add(state, x)
    }""",
    "unique": "g (float[batch] x) => (float[found] y) { y = Unique(x) }",
    "column_sums": """g (float[n, 3] x) => (float[3] sums, float[n, 3] negated) {
        axes = Constant<value = int64[1] {0}>()
        sums = ReduceSum<keepdims = 0>(x, axes)
        negated = Neg(x)
    }""",
    "image_bytes": "g (string[n] x) => (string[n] y_bytes) { y_bytes = Identity(x) }",
    "count_true": """g (bool[n] x) => (int32 count) {
        numbers = Cast<to = 6>(x)
        count = ReduceSum<keepdims = 0>(numbers)
    }""",
    "constant": "g () => (float[2] y) { y = Constant<value = float[2] {1.5, 2.0}>() }",
    "filled": "g (int64[k] shape) => (float[] y) { y = ConstantOfShape(shape) }",
    "overridable": """g (float[n] x, float[1] scale) => (float[n] y) <float[1] scale = {2.0}> {
        y = Mul(x, scale)
    }""",
    "sequence": """g (seq(float[n]) items, float[n] last) => (seq(float[n]) longer, int64 length) {
        longer = SequenceInsert(items, last)
        length = SequenceLength(items)
    }""",
    "optional": """g (optional(float[n]) x) => (bool present, optional(float[n]) same) {
        present = OptionalHasElement(x)
        same = Identity(x)
    }""",
    "vectorizer": """g (map(string, float) features) => (float[1, 3] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b", "c"]>(features)
    }""",
    "int_vectorizer": """g (map(int64, float) features) => (float[1, 2] y) {
        y = ai.onnx.ml.DictVectorizer<int64_vocabulary = [7, -1]>(features)
    }""",
    "zipmap": """g (float[n, 3] x) => (seq(map(int64, float)) scores) {
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = [30, 10, 20]>(x)
    }""",
    # Every kind of value that must cross into a run with an output that numpy lacks.
    "mixed": """g (string[n] text, seq(float[n]) items)
            => (bfloat16[n] half, string[n] same, seq(float[n]) longer) {
        numbers = Cast<to = 1>(text)
        half = Cast<to = 16>(numbers)
        same = Identity(text)
        longer = SequenceInsert(items, numbers)
    }""",
    # Runs for about a microsecond a step.
    "loop": """g (int64[1] steps) => (float[1] total) {
        go = Constant<value = bool {1}>()
        zero = Constant<value = float[1] {0}>()
        total = Loop<body = step (int64 i, bool c, float[1] t) => (bool c2, float[1] t2) {
            one = Constant<value = float[1] {1}>()
            c2 = Identity(c)
            t2 = Add(t, one)
        }>(steps, go, zero)
    }""",
}
# Fills a tensor of the given shape, and keeps it for as long as the loop runs.
HOLDS_MEMORY = """g (int64[1] shape, int64[1] steps) => (float[1] y) {
    held = ConstantOfShape(shape)
    go = Constant<value = bool {1}>()
    zero = ReduceMax(held)
    total = Loop<body = step (int64 i, bool c, float[1] t) => (bool c2, float[1] t2) {
        one = Constant<value = float[1] {1}>()
        c2 = Identity(c)
        t2 = Add(t, one)
    }>(steps, go, zero)
    none = Sub(total, total)
    first = Cast<to = 7>(none)
    still_held = Gather(held, first)
    y = Add(total, still_held)
}"""
# One operator, which cannot be interrupted, and takes minutes for the shape [1, 1, 1500, 1500].
UNSTOPPABLE = from_text("""g (int64[4] shape) => (float[1, 1, h, w] y) {
    ones = ConstantOfShape<value = float[1] {1}>(shape)
    y = LpPool<kernel_shape = [300, 300]>(ones)
}""")
# It keeps its copies for n ** 4 steps, so a large run lasts until the watchdog has seen it.
REPEAT = from_text("""g (string[1] x, int64[1] n) => (string[m] y) <bool go = {1}> {
    copies = Expand(x, n)
    count = Shape(copies)
    square = Mul(count, count)
    steps = Mul(square, square)
    same = Loop<body = step (int64 i, bool c, int64[1] t) => (bool c2, int64[1] t2) {
        c2 = Identity(c)
        t2 = Identity(t)
    }>(steps, go, count)
    y = Expand(copies, same)
}""")
ENDLESS = {"steps": np.array([2**62])}


def _loosely_declared():
    """As real exporters write: a literal -1, one name for two sizes, an output fixed at [1]."""
    inputs = [
        helper.make_tensor_value_info("a", TensorProto.FLOAT, [-1, "?"]),
        helper.make_tensor_value_info("b", TensorProto.FLOAT, ["?"]),
    ]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1])
    return from_parts([helper.make_node("Neg", ["b"], ["y"])], inputs, [output])


MODELS = {
    **{name: from_text(text) for name, text in _TEXTS.items()},
    **{f"echo_{name}": echo(number) for name, number in RUNNABLE_TYPES.items()},
    "loose": _loosely_declared(),
    "odd_name": echo(TensorProto.FLOAT, ["n"], ODD_NAME),
    "three_int4": echo(TensorProto.INT4, [3]),
    "some_int4": echo(TensorProto.INT4, ["n"]),
}


def write(folder, name):
    return save(MODELS[name], folder / f"{name}.onnx")


def write_all(folder):
    return [write(folder, name) for name in MODELS]


# It takes only text that spells a number, which made-up input does not.
PICKY = MODELS["to_number"]
