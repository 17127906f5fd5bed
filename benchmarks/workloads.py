"""The models and inputs that the benchmarks use."""

import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import numpy_helper, parser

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


def minilm_path() -> Path:
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def minilm_inputs(tokens: int = 16) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(tokens).integers(1000, 30000, (1, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def one_thread_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def write_forest(path: Path) -> tuple[Path, list[float]]:
    """scikit-learn's default random forest on its breast cancer data, and one row of that."""
    # Imported here, so that the FastAPI peer does not carry them.
    from skl2onnx import to_onnx
    from sklearn.datasets import load_breast_cancer
    from sklearn.ensemble import RandomForestClassifier

    rows, labels = load_breast_cancer(return_X_y=True)
    rows = rows.astype(np.float32)
    onnx.save(to_onnx(RandomForestClassifier(random_state=0).fit(rows, labels), rows[:1]), path)
    return path, rows[0].tolist()
