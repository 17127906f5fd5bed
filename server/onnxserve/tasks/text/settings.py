"""How a model takes text, from its config, its files and the server's config. Never a guess."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onnxserve.config.model_config import (
    EMBEDDINGS,
    RERANK,
    TEXT_CLASSIFICATION,
    TOKEN_CLASSIFICATION,
    ModelConfig,
    TextConfig,
)
from onnxserve.config.task_files import (
    MODULES_FILE,
    POOLING_FILE,
    PROMPTS_FILE,
)
from onnxserve.core.errors import quoted
from onnxserve.core.signature import Signature
from onnxserve.tasks.files import Found, Unsuitable
from onnxserve.tasks.outputs import float_shape
from onnxserve.tasks.text.files import TextFiles
from onnxserve.tasks.text.graph import (
    check_inputs,
    choose_output,
    classifier_output,
    classifier_task,
)
from onnxserve.tasks.text.lengths import read_max_length, read_padding_position
from onnxserve.tasks.text.pooling import dense_folders, read_normalize, read_pooling
from onnxserve.tasks.text.processing import check_processing
from onnxserve.tasks.text.prompts import Prompts, read_default_prompt, read_named_prompts
from onnxserve.tasks.text.scoring import read_classes, read_score_activation


@dataclass(frozen=True, slots=True)
class TextSettings:
    task: str
    found: dict[str, Found]  # By the keys of `TextConfig` that apply, "labels" and "dense".
    prompts: Prompts
    dimensions: int | None  # For requests that give none.
    fixed_length: int | None  # Of a graph that takes only one.
    padding_position: int | None  # Where positions count on from it, as RoBERTa's do.

    def __getitem__(self, key: str) -> Any:
        return self.found.get(key, (None,))[0]


def read_settings(files: TextFiles, signature: Signature, config: ModelConfig) -> TextSettings:
    """Raises Unsuitable."""
    own, server, fixed_length = config.text, config.default_text, check_inputs(signature)
    task = config.task or classifier_task(signature, files, own, server)
    if is_classifier := task in (TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION):
        # What is meant for all embedders or rerankers would change a classifier's answers.
        server = TextConfig(max_length=server.max_length, truncate=server.truncate)

    def setting(key: str, from_files: Callable[[], Found]) -> Found:
        for each, origin in ((own, "config"), (server, "--config")):
            if (value := getattr(each, key)) is not None:
                return value, origin
        return from_files()

    if task and is_classifier:
        found: dict[str, Found] = {"output": classifier_output(signature, own, task)}
    else:
        found = {"output": choose_output(signature, files, own, server)}
        task = _task_of_output(signature, found["output"][0], task)
    spec, shape = signature.outputs[found["output"][0]], float_shape(signature, found["output"][0])
    is_plain = is_classifier or (own.prefix, server.prefix) != (None, None)
    check_processing(files, signature, is_plain)
    found["max_length"] = read_max_length(files, own, server, fixed_length)
    found["truncate"] = setting("truncate", lambda: (False, "default"))
    named = read_named_prompts(files, own, server)
    found["prefix"] = setting("prefix", lambda: read_default_prompt(files, named[0]))
    found["prompts"] = named
    if is_classifier:
        found |= read_classes(files, spec, shape[-1], own, task)
    elif task == RERANK:
        found["activation"] = setting("activation", lambda: read_score_activation(files, spec.name))
        if found["activation"][0] == "softmax":
            raise Unsuitable("text.activation is softmax, which would make its one score 1")
    else:
        if own.pooling and (own.pooling == "none") != (len(shape) == 2):
            raise Unsuitable(
                f"text.pooling is {own.pooling}, which does not fit its output "
                f"{quoted(spec.name)}, {spec.type}"
            )
        if len(shape) == 3 and not own.pooling and (dense := dense_folders(files)):
            found["dense"] = dense, MODULES_FILE
        found["pooling"] = read_pooling(files, own, server, len(shape), found["max_length"][0])
        found["normalize"] = setting(
            "normalize", lambda: read_normalize(files, found["pooling"][1])
        )
    prompts = Prompts(
        found["prompts"][0],
        found["prefix"][0],
        are_pooled=bool(own.pooling) or files.get(POOLING_FILE, "include_prompt") is not False,
    )
    if prompts.default and not prompts.are_pooled:
        raise Unsuitable(
            f"its {POOLING_FILE} asks for a pooling that is not supported, which leaves out the "
            "prefix; set text.pooling"
        )
    kept = files.get(PROMPTS_FILE, "truncate_dim")
    dimensions = kept if type(kept) is int and kept > 0 else None
    return TextSettings(
        task, found, prompts, dimensions, fixed_length, read_padding_position(files)
    )


def _task_of_output(signature: Signature, output: str, configured: str | None) -> str:
    declared = signature.outputs[output].type
    task = RERANK if float_shape(signature, output)[1:] in ((), (1,)) else EMBEDDINGS
    if configured not in (None, task):
        raise Unsuitable(
            f"its output {quoted(output)} is {declared}, which is not for {configured}"
        )
    if output == "logits" and task == EMBEDDINGS and not configured:
        raise Unsuitable(
            f"its output 'logits' is {declared}: neither an embedding, nor one score for each "
            f"text. If it is a classifier, put `task: {TEXT_CLASSIFICATION}` or "
            f"`task: {TOKEN_CLASSIFICATION}` in its config"
        )
    return task


# What naming none means to sentence-transformers.
