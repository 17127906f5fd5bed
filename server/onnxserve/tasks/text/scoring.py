"""What turns a reranker's or a classifier's logits into scores."""

from onnxserve.config.model_config import (
    TOKEN_CLASSIFICATION,
    TextConfig,
)
from onnxserve.config.task_files import (
    ARCHITECTURE_FILE,
    PROMPTS_FILE,
)
from onnxserve.core.errors import quoted
from onnxserve.core.signature import OutputSpec
from onnxserve.core.value_types import Dimension
from onnxserve.tasks.classes import read_activation, read_labels, require_labels_fit
from onnxserve.tasks.files import Found, Unsuitable
from onnxserve.tasks.text.files import TextFiles, Unsaid


def read_classes(
    files: TextFiles, output: OutputSpec, count: Dimension, own: TextConfig, task: str
) -> dict[str, Found]:
    unused = ["pooling", "normalize", *("prefix", "prompts") * (task == TOKEN_CLASSIFICATION)]
    for key in unused:
        if getattr(own, key) not in (None, {}):
            raise Unsuitable(f"text.{key} does not apply to its task, {task}")
    labels = read_labels(files, output.labels)
    require_labels_fit(labels, count, output)
    activation = (own.activation, "config") if own.activation else None
    if not (activation := activation or read_activation(files, output, count)):
        raise Unsuitable(
            f"nothing says whether its output {quoted(output.name)} holds logits or scores; put "
            "`text: {activation: softmax}` in its config, or `none` if the graph has applied it"
        )
    return {"labels": labels, "activation": activation}


def read_score_activation(files: TextFiles, output: str) -> Found:
    """The files describe what follows the logits, which a graph may have taken in."""
    activation, origin = _stated_activation(files)
    if activation != "none" and output != "logits":
        raise Unsaid(
            f"its output {quoted(output)} is not named 'logits', so nothing says whether its "
            "activation is sigmoid, or none because the graph has applied it",
            "activation: sigmoid",
        )
    return activation, origin


def _stated_activation(files: TextFiles) -> Found:
    nested = files.section(ARCHITECTURE_FILE, "sentence_transformers")
    for named, origin in (
        (files.get(PROMPTS_FILE, "activation_fn"), PROMPTS_FILE),
        (nested.get("activation_fn"), ARCHITECTURE_FILE),
        (files.get(ARCHITECTURE_FILE, "sbert_ce_default_activation_function"), ARCHITECTURE_FILE),
    ):
        if named:
            kind = str(named).rpartition(".")[2]
            if kind not in ("Identity", "Sigmoid"):
                raise Unsuitable(f"its {origin} asks for {quoted(kind)}; set text.activation")
            return "sigmoid" if kind == "Sigmoid" else "none", origin
    if not files.has(ARCHITECTURE_FILE):
        raise Unsaid(
            f"it has no {ARCHITECTURE_FILE} to say whether its activation is sigmoid or none",
            "activation: sigmoid",
        )
    return "sigmoid", ARCHITECTURE_FILE
