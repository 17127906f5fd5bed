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
    ARCHITECTURE_FILE,
    DENSE_FOLDERS,
    DENSE_WEIGHTS_FILE,
    MODULES_FILE,
    POOLING_FILE,
    PROMPTS_FILE,
    TOKENIZER_CONFIG_FILE,
)
from onnxserve.core.errors import quoted, quoted_list
from onnxserve.core.signature import OutputSpec, Signature
from onnxserve.core.value_types import Dimension
from onnxserve.tasks.classes import read_activation, read_labels, require_labels_fit
from onnxserve.tasks.files import Found, Unsuitable
from onnxserve.tasks.outputs import float_shape
from onnxserve.tasks.text.files import TextFiles, Unsaid
from onnxserve.tasks.text.graph import (
    POSITIONS,
    check_inputs,
    choose_output,
    classifier_output,
    classifier_task,
)
from onnxserve.tasks.text.prompts import Prompts

_DEFAULT_MAX_LENGTH = 512
_POOLING_KEYS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "first",
    "pooling_mode_lasttoken": "last",
    "pooling_mode_max_tokens": "max",
}
_MODULE_ORDER = ("Transformer", "Pooling", "Dense", "Normalize")
_POOLING_WORDS = {"mean": "mean", "cls": "first", "lasttoken": "last", "max": "max"}
# Their positions start after the padding token's id.
_OFFSET_POSITION_TYPES = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet"),
    *("longformer", "luke", "xmod", "ibert", "data2vec-text", "esm", "lilt", "markuplm"),
    *("layoutlmv3", "clap", "clap_text_model", "altclip", "altclip_text_model"),
)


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
    _check_processing(files, signature, is_plain)
    found["max_length"] = _max_length(files, own, server, fixed_length)
    found["truncate"] = setting("truncate", lambda: (False, "default"))
    found["prefix"] = setting("prefix", lambda: _default_prompt(files))
    found["prompts"] = _named_prompts(files, own, server)
    if is_classifier:
        found |= _classifying(files, spec, shape[-1], own, task)
    elif task == RERANK:
        found["activation"] = setting("activation", lambda: _activation(files, spec.name))
        if found["activation"][0] == "softmax":
            raise Unsuitable("text.activation is softmax, which would make its one score 1")
    else:
        if own.pooling and (own.pooling == "none") != (len(shape) == 2):
            raise Unsuitable(
                f"text.pooling is {own.pooling}, which does not fit its output "
                f"{quoted(spec.name)}, {spec.type}"
            )
        if len(shape) == 3 and not own.pooling and (dense := _dense_folders(files)):
            found["dense"] = dense, MODULES_FILE
        found["pooling"] = _pooling(files, own, server, len(shape), found["max_length"][0])
        found["normalize"] = setting("normalize", lambda: _normalize(files, found["pooling"][1]))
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
    return TextSettings(task, found, prompts, dimensions, fixed_length, _padding_position(files))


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


def _classifying(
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


def _named_prompts(files: TextFiles, own: TextConfig, server: TextConfig) -> Found:
    stated = _prompts(files)
    if own.prompts:
        return stated | dict(own.prompts), "config"
    if server.prompts and not any(stated.values()):
        return dict(server.prompts), "--config"
    return stated, PROMPTS_FILE if stated else "default"


def _dense_folders(files: TextFiles) -> list[str]:
    """Those that the graph lacks, since its output is not yet pooled."""
    kinds, folders = files.module_kinds(), files.module_folders("Dense")
    if extra := set(kinds) - set(_MODULE_ORDER):
        problem = f"lists {quoted_list(sorted(extra))}, which the graph does not hold"
    elif kinds != sorted(kinds, key=_MODULE_ORDER.index):
        problem = "lists its modules in an unusual order"
    elif absent := [each for each in folders if not files.has(f"{each}/{DENSE_WEIGHTS_FILE}")]:
        problem = f"lists 'Dense', and it has no {quoted(f'{absent[0]}/{DENSE_WEIGHTS_FILE}')}"
    elif not all(
        each in DENSE_FOLDERS and files.read(f"{each}/{ARCHITECTURE_FILE}") for each in folders
    ):
        problem = f"lists 'Dense', whose folder has no {ARCHITECTURE_FILE}"
    else:
        return folders
    raise Unsuitable(
        f"its {MODULES_FILE} {problem}; export it with a 'sentence_embedding' output, or set "
        "text.pooling to do without"
    )


def _check_processing(files: TextFiles, signature: Signature, is_plain: bool) -> None:
    """Refuses a model that is given something other than the text's tokens."""
    name = files.encoder_file
    if "message" in files.section(name, "modality_config"):
        raise Unsuitable(f"its {name} puts each text into a chat template, which is not supported")
    for key in ("query_length", "document_length", "query_expansion"):
        if files.get(name, key):
            raise Unsuitable(f"its {name} sets {key}, which is not supported")
    # sentence-transformers uses the template of any model that it did not save itself.
    if not (files.has(MODULES_FILE) or is_plain) and (template := files.chat_template_file()):
        raise Unsaid(
            f"its {template} has a chat template, which is not supported, and nothing says that "
            "it takes plain text",
            'prefix: ""',
        )
    if files.model_type().startswith("siglip"):
        raise Unsuitable("SigLIP needs its texts padded without a mask, which is not supported")
    if POSITIONS in signature.inputs and not files.model_type():
        raise Unsuitable(
            f"it has no {ARCHITECTURE_FILE} with a model_type to say where its {POSITIONS} start"
        )


def _padding_position(files: TextFiles) -> int | None:
    if files.model_type() not in _OFFSET_POSITION_TYPES:
        return None
    if files.get(ARCHITECTURE_FILE, "position_embedding_type") == "rotary":
        return None
    pad_id = files.get(ARCHITECTURE_FILE, "pad_token_id")
    return pad_id if type(pad_id) is int and files.model_type() != "mpnet" else 1


def _max_length(
    files: TextFiles, own: TextConfig, server: TextConfig, fixed_length: int | None
) -> Found:
    def sane(*candidates: Found) -> list[Found]:  # A tokenizer with no limit says 1e30.
        return [each for each in candidates if type(each[0]) is int and 0 < each[0] < 10**7]

    name, positions = files.encoder_file, files.get(ARCHITECTURE_FILE, "max_position_embeddings")
    if not (own.max_length or files.has(name) or files.is_in_place("Transformer")):
        raise Unsuitable(
            f"its {MODULES_FILE} keeps the Transformer's settings in a folder that is not read; "
            f"copy {name} from there to beside {MODULES_FILE}, or set text.max_length"
        )
    if type(positions) is int and (padding_position := _padding_position(files)) is not None:
        positions -= padding_position + 1
    stated = sane(
        (files.processing().get("max_length"), name),
        (files.tokenizer_arguments().get("model_max_length"), name),
        (files.get(name, "max_seq_length"), name),
    )
    limits = stated[:1] or sane(
        (files.get(TOKENIZER_CONFIG_FILE, "model_max_length"), TOKENIZER_CONFIG_FILE),
        (positions, ARCHITECTURE_FILE),
    )
    # What is meant for every model can shorten this one's length, but not add to it.
    limits += sane((server.max_length, "--config"))
    if own.max_length:
        limits = [(own.max_length, "config")]
    limits += sane((fixed_length, "the graph"))
    return min(limits, key=lambda each: each[0], default=(_DEFAULT_MAX_LENGTH, "default"))


def _prompts(files: TextFiles) -> dict[str, str]:
    prompts = files.section(PROMPTS_FILE, "prompts")
    return {name: text for name, text in prompts.items() if isinstance(text, str)}


def _default_prompt(files: TextFiles) -> Found:
    if (chosen := files.get(PROMPTS_FILE, "default_prompt_name")) is None:
        return "", "default"
    if (prompt := _prompts(files).get(str(chosen))) is None:
        raise Unsaid(f"its {PROMPTS_FILE} lacks the default prompt that it names", 'prefix: ""')
    return prompt, PROMPTS_FILE


def _pooling(
    files: TextFiles, own: TextConfig, server: TextConfig, rank: int, max_length: int
) -> Found:
    if own.pooling:
        return own.pooling, "config"
    if rank == 2:
        return "none", "the graph"
    if files.has(POOLING_FILE) and files.is_in_place("Pooling"):
        return _stated_pooling(files.read(POOLING_FILE)), POOLING_FILE
    if server.pooling not in (None, "none"):
        return server.pooling, "--config"
    if files.has(POOLING_FILE):
        raise Unsaid(f"its {MODULES_FILE} does not use its {POOLING_FILE}", "pooling: mean")
    normalizes = not files.has(MODULES_FILE) or "Normalize" in files.module_kinds()
    raise Unsaid(
        f"it has no {POOLING_FILE} to say whether its pooling is mean, first, last or max",
        f"pooling: mean, normalize: {str(normalizes).lower()}, max_length: {max_length}",
    )


def _stated_pooling(content: dict[str, Any]) -> str:
    if words := content.get("pooling_mode"):
        modes = [_POOLING_WORDS.get(str(w)) for w in (words if type(words) is list else [words])]
    else:
        asked = [key for key, is_on in content.items() if key.startswith("pooling_mode_") and is_on]
        modes = [_POOLING_KEYS.get(key) for key in asked]
    if len(modes) != 1 or modes[0] is None:
        raise Unsuitable(
            f"its {POOLING_FILE} asks for a pooling that is not supported; set text.pooling"
        )
    return modes[0]


def _normalize(files: TextFiles, pooling_origin: str) -> Found:
    if files.has(MODULES_FILE):
        return "Normalize" in files.module_kinds(), MODULES_FILE
    if pooling_origin == POOLING_FILE:
        raise Unsaid(f"it has no {MODULES_FILE} to say what follows its pooling", "normalize: true")
    # A graph that pools has given the model's vector. A config that does is a recipe of its own.
    return (False, "the graph") if pooling_origin == "the graph" else (True, "default")


def _activation(files: TextFiles, output: str) -> Found:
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
    return "sigmoid", ARCHITECTURE_FILE  # What naming none means to sentence-transformers.
