"""The models and inputs that the benchmarks use."""

import os
import shutil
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
_HEADER = '<ir_version: 10, opset_import: ["": 21]>'


def write_tiny(path: Path, seed: int = 0) -> Path:
    """float32 [N, 16] through MatMul and Relu."""
    graph = "tiny (float[n, 16] x) => (float[n, 16] y) { h = MatMul(x, w) y = Relu(h) }"
    model = parser.parse_model(_HEADER + graph)
    weights = np.random.default_rng(seed).standard_normal((16, 16), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)
    return path


def tiny_inputs() -> dict[str, np.ndarray]:
    return {"x": np.random.default_rng(1).standard_normal((1, 16), np.float32)}


def write_image_model(path: Path) -> Path:
    """float32 [N, 3, 224, 224] through GlobalAveragePool, so that moving the image is the work."""
    graph = "image (float[n, 3, 224, 224] x) => (float[n, 3, 1, 1] y) { y = GlobalAveragePool(x) }"
    onnx.save(parser.parse_model(_HEADER + graph), path)
    return path


def image_inputs(count: int = 1) -> dict[str, np.ndarray]:
    """602 KB each."""
    return {"x": np.random.default_rng(2).random((count, 3, 224, 224), np.float32)}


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


def minilm_path() -> Path:
    return Path(hf_hub_download(_MINILM, "onnx/model.onnx"))


def minilm_inputs(tokens: int = 16) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(tokens).integers(1000, 30000, (1, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def write_embedder(folder: Path) -> Path:
    """MiniLM, with its tokenizer beside it."""
    folder.mkdir(exist_ok=True)
    shutil.copyfile(hf_hub_download(_MINILM, "tokenizer.json"), folder / "tokenizer.json")
    return Path(shutil.copyfile(minilm_path(), folder / "model.onnx"))


def sentence(tokens: int) -> str:
    """With the two special ones, it has that many tokens."""
    return " ".join(np.random.default_rng(tokens).choice(_WORDS, tokens - 2))


def embedding(session: onnxruntime.InferenceSession, text: str) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(_MINILM, "tokenizer.json")).compile()
    ids = np.array([tokenizer.encode(text, padding=None).ids])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
    mean = session.run(None, inputs)[0][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def one_thread_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def write_forest(path: Path) -> tuple[Path, np.ndarray]:
    """scikit-learn's default random forest on its breast cancer data, and one row of that."""
    # Imported here, because they take seconds.
    from skl2onnx import to_onnx
    from sklearn.datasets import load_breast_cancer
    from sklearn.ensemble import RandomForestClassifier

    rows, labels = load_breast_cancer(return_X_y=True)
    rows = rows.astype(np.float32)
    onnx.save(to_onnx(RandomForestClassifier(random_state=0).fit(rows, labels), rows[:1]), path)
    return path, rows[:1]
