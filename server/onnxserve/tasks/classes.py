"""A classifier's labels and scores, whatever it classifies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxserve.config.task_files import ARCHITECTURE_FILE
from onnxserve.core.errors import InvalidInput
from onnxserve.core.signature import OutputSpec
from onnxserve.core.tensors import Array
from onnxserve.core.value_types import Dimension
from onnxserve.tasks.files import Found, TaskFiles, Unsuitable
from onnxserve.tasks.outputs import activated

_ACTIVATING_OPERATORS = ("Softmax", "Sigmoid")
_LINEAR_OPERATORS = (
    *("Gemm", "MatMul", "Add", "Conv", "GlobalAveragePool", "AveragePool", "ReduceMean"),
    *("FusedGemm", "FusedMatMul", "QGemm", "QLinearAdd", "QLinearMatMul", "MatMulNBits"),
    "LogSoftmax",  # Its values are logits too.
)


@dataclass(frozen=True, slots=True)
class Classes:
    labels: Sequence[str]  # Empty if nothing names them.
    activation: str

    def label(self, index: int) -> str:
        return self.labels[index] if self.labels else f"LABEL_{index}"

    def require_count(self, count: int) -> None:
        """For a graph that does not declare how many it has."""
        if self.labels and len(self.labels) != count:
            raise InvalidInput(f"the model gives {count} scores, and has {len(self.labels)} labels")

    def scores(self, logits: Array, activation: str | None = None) -> Array:
        self.require_count(logits.shape[-1])
        return activated(logits, activation or self.activation)

    def ranked(
        self, logits: Array, top_k: int | None, activation: str | None
    ) -> list[dict[str, Any]]:
        """In the order of the logits, since a sigmoid makes all large ones 1."""
        scores, best = self.scores(logits, activation), np.argsort(-logits, kind="stable")[:top_k]
        return [{"label": self.label(at), "score": scores[at]} for at in best.tolist()]


def read_labels(files: TaskFiles, configured: Sequence[str | int]) -> Found:
    if configured:
        return tuple(map(str, configured)), "config"
    named = files.section(ARCHITECTURE_FILE, "id2label")
    if named.keys() != set(map(str, range(len(named)))):
        raise Unsuitable(f"id2label in its {ARCHITECTURE_FILE} does not count up from 0")
    labels = tuple(str(named[str(at)]) for at in range(len(named)))
    return labels, ARCHITECTURE_FILE if labels else "default"


def require_labels_fit(labels: Found, count: Dimension, output: OutputSpec) -> None:
    if labels[0] and isinstance(count, int) and len(labels[0]) != count:
        raise Unsuitable(
            f"it has {len(labels[0])} labels (from {labels[1]}), and its output '{output.name}', "
            f"{output.type}, has {count} classes; give one for each as `labels` in its config"
        )


def read_activation(files: TaskFiles, output: OutputSpec, count: Dimension) -> Found | None:
    """None if nothing says whether the graph has applied one."""
    if output.last_operator in _ACTIVATING_OPERATORS:
        return "none", "the graph"
    if output.name != "logits" and output.last_operator not in _LINEAR_OPERATORS:
        return None
    problem = files.get(ARCHITECTURE_FILE, "problem_type")
    origin = ARCHITECTURE_FILE if files.has(ARCHITECTURE_FILE) else "default"
    if problem == "regression":
        return "none", origin
    return "sigmoid" if problem == "multi_label_classification" or count == 1 else "softmax", origin
