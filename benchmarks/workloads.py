"""The models and inputs that the benchmarks use."""

import functools
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import numpy_helper, parser
from tokenizers import Tokenizer

_MINILM = "Xenova/all-MiniLM-L6-v2"
_WORDS = "the a river town old new people work near over morning market".split()
_HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'
_MEASURES = ["age", "income", "balance", "tenure", "visits", "spend", "distance"]
_CITIES = ["Oslo", "Lima", "Nairobi", "Buenos Aires", "Rome", "Kuala Lumpur", "Quito", "Toronto"]

FOLDER = Path(__file__).resolve().parents[1] / "build" / "bench"

Inputs = dict[str, np.ndarray]


def _write(path: Path, graph: str, seed: int = 0, **weight_shapes: tuple[int, ...]) -> Path:
    model, random = parser.parse_model(_HEADER + graph), np.random.default_rng(seed)
    for name, shape in weight_shapes.items():
        weights = random.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    onnx.save(model, path)
    return path


def write_tiny(path: Path, seed: int = 0) -> Path:
    """float32 [N, 16] through MatMul and Relu."""
    graph = "tiny (float[n, 16] x) => (float[n, 16] y) { h = MatMul(x, w) y = Relu(h) }"
    return _write(path, graph, seed, w=(16, 16))


def write_square(path: Path, width: int) -> Path:
    """As tiny, of any width."""
    signature = f"square (float[n, {width}] x) => (float[n, {width}] y)"
    return _write(path, signature + "{ h = MatMul(x, w) y = Relu(h) }", w=(width, width))


def tiny_inputs(seed: int = 1) -> Inputs:
    return {"x": np.random.default_rng(seed).standard_normal((1, 16), np.float32)}


def write_pair(path: Path) -> Path:
    """As tiny, on the sum of two inputs."""
    signature = "pair (float[n, 16] a, float[n, 16] b) => (float[n, 16] y)"
    return _write(path, signature + "{ x = Add(a, b) h = MatMul(x, w) y = Relu(h) }", w=(16, 16))


def pair_inputs(seed: int) -> Inputs:
    a, b = np.random.default_rng(seed).standard_normal((2, 1, 16), np.float32)
    return {"a": a, "b": b}


def write_table(path: Path) -> Path:
    """Eight inputs of [N, 1], one of them a string, and next to no arithmetic."""
    inputs = ", ".join(f"float[n, 1] {name}" for name in _MEASURES)
    codes = [float(each) for each in range(len(_CITIES))]
    encoding = f"keys_strings = {_CITIES}, values_floats = {codes}".replace("'", '"')
    graph = f"""table ({inputs}, string[n, 1] city) => (float[n, 1] y) {{
        code = ai.onnx.ml.LabelEncoder <{encoding}> (city)
        row = Concat <axis = 1> ({", ".join(_MEASURES)}, code)
        y = MatMul(row, w) }}"""
    return _write(path, graph, w=(8, 1))


def table_inputs(seed: int, rows: int = 1) -> Inputs:
    random = np.random.default_rng(seed)
    numbers = {name: random.standard_normal((rows, 1), np.float32) for name in _MEASURES}
    return numbers | {"city": random.choice(_CITIES, (rows, 1)).astype(object)}


def write_pipeline(path: Path) -> Path:
    """A scikit-learn classifier of table's columns, as skl2onnx exports it: with a ZipMap."""
    # Imported here, because they take seconds.
    import pandas
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    rows = pandas.DataFrame({name: each[:, 0] for name, each in table_inputs(0, 1000).items()})
    score = rows["age"] + rows["spend"] + (rows["city"] == "Oslo")
    labels = np.array(["leaves", "pauses", "stays"])[np.digitize(score, [-0.5, 0.5])]
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), _MEASURES),
        (OneHotEncoder(handle_unknown="ignore"), ["city"]),
    )
    fitted = make_pipeline(columns, LogisticRegression()).fit(rows, labels)
    onnx.save(to_onnx(fitted, rows[:1]), path)
    return path


def write_row_sums(path: Path) -> Path:
    """Sums rows of 1,000 floats, and takes a missing value for zero."""
    graph = """sums (float[n, 1000] x) => (float[n, 1] y) <float zero = {0}, int64[1] last = {1}> {
        missing = IsNaN(x) filled = Where(missing, zero, x) y = ReduceSum(filled, last) }"""
    return _write(path, graph)


def write_repeater(path: Path) -> Path:
    """Gives 8 MiB for each float."""
    graph = """repeater (float[n, 1] x) => (float[n, 2097152] y) <int64[2] wide = {1, 2097152}> {
        y = Expand(x, wide) }"""
    return _write(path, graph)


def write_divider(path: Path) -> Path:
    """The lowest integer, divided by -1, kills the process that runs it."""
    return _write(path, "divide (int64[n] a, int64[n] b) => (int64[n] y) { y = Div(a, b) }")


def write_heavy(path: Path) -> Path:
    """400 MB of weights, in 24 layers."""
    layers = " ".join(f"h{at + 1} = MatMul(h{at}, w{at})" for at in range(24))
    graph = f"heavy (float[n, 2048] h0) => (float[n, 2048] h24) {{ {layers} }}"
    return _write(path, graph, **{f"w{at}": (2048, 2048) for at in range(24)})


def heavy_inputs() -> Inputs:
    """So small that 24 layers of growth leave them finite."""
    return {"h0": np.full((1, 2048), 1e-30, np.float32)}


def write_image_model(path: Path) -> Path:
    """float32 [N, 3, 224, 224] through GlobalAveragePool, so that moving the image is the work."""
    graph = "image (float[n, 3, 224, 224] x) => (float[n, 3, 1, 1] y) { y = GlobalAveragePool(x) }"
    return _write(path, graph)


def image_inputs(seed: int = 2, count: int = 1) -> Inputs:
    """602 KB each."""
    return {"x": np.random.default_rng(seed).random((count, 3, 224, 224), np.float32)}


def write_resnet18(path: Path) -> Path:
    """ResNet-18 with its batch norms folded in, as exporters leave it, and random weights."""
    random, lines, weights = np.random.default_rng(3), [], {}

    def convolve(source: str, fan_in: int, fan_out: int, side: int, stride: int) -> str:
        name = f"c{len(weights)}"
        scale = np.float32((fan_in * side * side) ** -0.5)
        weights[f"{name}w"] = (
            random.standard_normal((fan_out, fan_in, side, side), np.float32) * scale
        )
        weights[f"{name}b"] = np.zeros(fan_out, np.float32)
        attributes = f"pads = {[side // 2] * 4}, strides = {[stride] * 2}"
        lines.append(f"{name} = Conv <{attributes}> ({source}, {name}w, {name}b)")
        return name

    def apply(operator: str, *sources: str) -> str:
        lines.append(f"v{len(lines)} = {operator} ({', '.join(sources)})")
        return f"v{len(lines) - 1}"

    pool = "MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>"
    value, width = apply(pool, apply("Relu", convolve("x", 3, 64, 7, 2))), 64
    for wider in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = wider // width
        inner = convolve(
            apply("Relu", convolve(value, width, wider, 3, stride)), wider, wider, 3, 1
        )
        shortcut = convolve(value, width, wider, 1, stride) if stride > 1 else value
        value, width = apply("Relu", apply("Add", inner, shortcut)), wider
    weights["classes"] = random.standard_normal((512, 1000), np.float32) / 20
    lines.append(f"y = MatMul({apply('Flatten', apply('GlobalAveragePool', value))}, classes)")
    signature = "resnet (float[n, 3, 224, 224] x) => (float[n, 1000] y)"
    model = parser.parse_model(f"{_HEADER}{signature} {{ {' '.join(lines)} }}")
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    onnx.save(model, path)
    return path


def write_photo_classifier(path: Path) -> Path:
    """ResNet-18, which takes pictures as torchvision's does."""
    scaling = "scale: 1/255, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]"
    config = f"task: image-classification\nimage: {{resize: 256, {scaling}}}\n"
    (path.parent / "config.yaml").write_text(config)
    return write_resnet18(path)


def minilm_path() -> Path:
    return Path(hf_hub_download(_MINILM, "onnx/model.onnx"))


def minilm_inputs(tokens: int = 16, seed: int = 0, rows: int = 1) -> Inputs:
    return _token_inputs(
        np.random.default_rng([tokens, seed]).integers(1000, 30000, (rows, tokens))
    )


def _token_inputs(ids: np.ndarray) -> Inputs:
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def write_embedder(path: Path) -> Path:
    """MiniLM, which takes text."""
    _put_text_files(path.parent, "{pooling: mean, normalize: true, max_length: 256}")
    return Path(shutil.copyfile(minilm_path(), path))


def write_text_classifier(path: Path) -> Path:
    """MiniLM, with a head of two classes on its first token."""
    _put_text_files(path.parent, "{max_length: 256}\ntask: text-classification")
    model, head = (
        onnx.load(minilm_path()),
        parser.parse_graph(
            """head (float[n, t, 384] last_hidden_state) => (float[n, 2] logits)
            <int64 first = {0}> {
            token = Gather <axis = 1> (last_hidden_state, first)
            logits = MatMul(token, classes) }"""
        ),
    )
    classes = np.random.default_rng(0).standard_normal((384, 2), np.float32) / 10
    model.graph.node.extend(head.node)
    model.graph.initializer.extend([*head.initializer, numpy_helper.from_array(classes, "classes")])
    model.graph.output[0].CopyFrom(head.output[0])
    onnx.save(model, path)
    return path


def write_reranker(path: Path) -> Path:
    """A cross-encoder with MiniLM's tokenizer and next to no arithmetic."""
    _put_text_files(path.parent, "{activation: none, max_length: 512}")
    graph = """reranker (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, 1] logits)
        <int64[1] tokens = {1}> {
        scores = Gather(w, input_ids) mask = Cast <to = 1> (attention_mask)
        kept = Mul(scores, mask) logits = ReduceSum(kept, tokens) }"""
    return _write(path, graph, w=(30522,))


def _put_text_files(folder: Path, settings: str) -> None:
    shutil.copyfile(hf_hub_download(_MINILM, "tokenizer.json"), folder / "tokenizer.json")
    (folder / "config.yaml").write_text(f"text: {settings}\n")


def sentence(tokens: int, seed: int = 0) -> str:
    """With the two special ones, it has that many tokens."""
    return " ".join(np.random.default_rng([tokens, seed]).choice(_WORDS, tokens - 2))


def sentences(count: int, seed: int = 0) -> list[str]:
    """Of 6 to 24 tokens."""
    return [sentence(6 + index * 7 % 19, seed * count + index) for index in range(count)]


@functools.cache
def _tokenizer():
    tokenizer = Tokenizer.from_file(hf_hub_download(_MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _token_ids(text: str) -> list[int]:
    return list(_tokenizer().encode(text).ids)


def text_inputs(text: str) -> Inputs:
    return _token_inputs(np.array([_token_ids(text)]))


def _embedding(session: onnxruntime.InferenceSession, text: str) -> np.ndarray:
    mean = session.run(None, text_inputs(text))[0][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def scores(
    session: onnxruntime.InferenceSession, query: str, documents: Sequence[str]
) -> np.ndarray:
    """The reranker's. MiniLM's tokenizer joins a pair by leaving out the second text's [CLS]."""
    first, scored = _token_ids(query), {}
    for document in set(documents):
        ids = np.array([first + _token_ids(document)[1:]])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        scored[document] = session.run(None, inputs)[0].item()
    return np.float32([scored[each] for each in documents])


def answers(
    session: onnxruntime.InferenceSession, request: Inputs | str | Sequence[str]
) -> list[np.ndarray]:
    """What onnxruntime gives, in the order of the outputs' names. Texts give their embeddings."""
    if not isinstance(request, Mapping):
        texts = [request] if isinstance(request, str) else request
        return [np.stack([_embedding(session, each) for each in texts])]
    return [
        np.float32([[row[key] for key in sorted(row)] for row in output])  # From a ZipMap.
        if isinstance(output, list)
        else output
        for output in session.run(sorted(each.name for each in session.get_outputs()), request)
    ]


def one_thread_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def write_forest(path: Path) -> Path:
    """scikit-learn's default random forest, on 30 features."""
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    rows = forest_inputs(0, 500)["X"]
    labels = np.where(rows[:, :5].sum(axis=1) > 0, "high", "low")
    onnx.save(to_onnx(RandomForestClassifier(random_state=0).fit(rows, labels), rows[:1]), path)
    return path


def forest_inputs(seed: int, rows: int = 1) -> Inputs:
    return {"X": np.random.default_rng(seed).standard_normal((rows, 30), np.float32)}


_WRITERS = {
    "tiny": write_tiny,
    "pair": write_pair,
    "table": write_table,
    "pipeline": write_pipeline,
    "forest": write_forest,
    "image": write_image_model,
    "resnet": write_resnet18,
    "minilm": lambda path: shutil.copyfile(minilm_path(), path),
    "embedder": write_embedder,
    "sentiment": write_text_classifier,
    "photos": write_photo_classifier,
    "reranker": write_reranker,
    "sums": write_row_sums,
    "repeater": write_repeater,
    "divide": write_divider,
    "heavy": write_heavy,
}


def model(name: str) -> Path:
    """Its file, which is kept until this module changes."""
    path = FOLDER / name / "model.onnx"
    if not path.exists() or path.stat().st_mtime < Path(__file__).stat().st_mtime:
        path.parent.mkdir(parents=True, exist_ok=True)
        _WRITERS[name](path)
    return path


def models(*names: str) -> dict[str, Path]:
    return {name: model(name) for name in names}
