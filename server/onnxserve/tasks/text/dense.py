"""sentence-transformers' `Dense` layers, which follow the pooling and which most exports lack."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxserve.config.task_files import ARCHITECTURE_FILE, DENSE_WEIGHTS_FILE
from onnxserve.core.errors import quoted
from onnxserve.core.tensors import Array
from onnxserve.core.value_types import Dimension
from onnxserve.tasks.files import TaskFiles, Unsuitable
from onnxserve.tasks.outputs import activated

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
    "Sigmoid": lambda values: activated(values, "sigmoid"),
}
_VECTOR = "sentence_embedding"


@dataclass(frozen=True, slots=True)
class Dense:
    weight: Array  # [outputs, inputs]
    bias: Array
    activation: Callable[[Array], Array]

    def __call__(self, vectors: Array) -> Array:
        """Row by row, since one product of them all rounds a row by its company."""
        return self.activation(np.stack([self.weight @ row for row in vectors]) + self.bias)


def read_layers(files: TaskFiles, folders: list[str], width: Dimension) -> list[Dense]:
    """Blocks. `width` is that of the pooled vectors. Raises Unsuitable."""
    layers = []
    for folder in folders:
        layers.append(layer := _read_layer(files, folder))
        if isinstance(width, int) and layer.weight.shape[1] != width:
            raise Unsuitable(
                f"its {folder} takes {layer.weight.shape[1]} numbers, and gets {width}"
            )
        width = len(layer.weight)
    return layers


def _read_layer(files: TaskFiles, folder: str) -> Dense:
    from safetensors.numpy import load_file

    config, name = files.read(f"{folder}/{ARCHITECTURE_FILE}"), f"{folder}/{DENSE_WEIGHTS_FILE}"
    kind = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if kind not in _ACTIVATIONS:
        raise Unsuitable(f"its {folder} asks for {quoted(kind)}, which is not supported")
    features = {config.get(key) or _VECTOR for key in ("module_input_name", "module_output_name")}
    if config.get("use_residual") or features != {_VECTOR}:
        raise Unsuitable(f"its {folder} is no plain layer on the pooled vector")
    try:
        tensors = {
            key: each.astype(np.float32) for key, each in load_file(files.folder / name).items()
        }
        weight = tensors["linear.weight"]
        bias = np.broadcast_to(tensors.get("linear.bias", np.float32(0)), weight.shape[::-1][1:])
    except Exception as error:  # The library's own class, or numpy's for a type that it lacks.
        raise Unsuitable(f"its {name} cannot be read: {error}") from None
    if not (weight.ndim == 2 and weight.size) or not (
        np.isfinite(weight).all() and np.isfinite(bias).all()
    ):
        raise Unsuitable(f"its {name} does not hold a matrix of finite numbers")
    return Dense(weight, bias, _ACTIVATIONS[kind])
