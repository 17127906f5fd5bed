"""What every task does with a graph's outputs."""

from collections.abc import Callable

import numpy as np

from onnxserve.core.errors import InvalidInput
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array
from onnxserve.core.value_types import Dimension, TensorType

# From [rows, places, width] to [rows, width].
POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda states: states.mean(axis=1, dtype=np.float32),
    "max": lambda states: states.max(axis=1),
    "first": lambda states: states[:, 0],
    "last": lambda states: states[:, -1],
}
_TINY_NORM = 1e-12


def float_shape(signature: Signature, output: str) -> tuple[Dimension, ...]:
    """Empty for an output of any other type."""
    declared = signature.outputs[output].type
    is_float = isinstance(declared, TensorType) and declared.element.dtype.kind == "f"
    return (getattr(declared, "shape", None) or ()) if is_float else ()


def require_finite(values: Array, label: str) -> None:
    if not np.isfinite(values).all():
        raise InvalidInput(f"the model gives NaN or an infinity for {label}")


def lengths(vectors: Array) -> Array:
    """A column to divide the rows by."""
    norms = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    return np.asarray(np.maximum(norms, _TINY_NORM))


def activated(logits: Array, activation: str) -> Array:
    """Along the last axis."""
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))
    if activation == "softmax":
        powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
    return logits
