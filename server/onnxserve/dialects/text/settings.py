"""How a model takes text: from its config, else sentence-transformers' files, else a default."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxserve.core.errors import quoted, quoted_list
from onnxserve.core.model_config import TextConfig
from onnxserve.core.signature import Signature
from onnxserve.core.value_types import TensorType

IDS, MASK, TYPE_IDS, POSITIONS = "input_ids", "attention_mask", "token_type_ids", "position_ids"

_DEFAULT_MAX_LENGTH = 512
_POOLING_KEYS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "first",
    "pooling_mode_lasttoken": "last",
    "pooling_mode_max_tokens": "max",
}
_POOLING_WORDS = {"mean": "mean", "cls": "first", "lasttoken": "last", "max": "max"}
# Their positions start after the padding token's, so two of them are never used.
_OFFSET_POSITION_TYPES = ("roberta", "xlm-roberta", "camembert", "mpnet")


class Unsuitable(Exception):
    """The message follows "the model cannot take text:"."""


@dataclass(frozen=True, slots=True)
class TextSettings:
    task: str  # "embeddings" or "rerank".
    output: str
    values: dict[str, Any]  # By the keys of `TextConfig` that apply to the task.
    origins: dict[str, str]  # For each of those: "config", a file's name, or "default".
    lowers_case: bool
    truncates_left: bool
    dimensions: int | None  # For requests that give none.
    fixed_length: int | None  # Of a graph that takes only one.


class _Files:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, name: str, kind: type = dict) -> Any:
        """None if it is not there."""
        try:
            content = json.loads((self._folder / name).read_bytes())
        except FileNotFoundError:
            return None
        except (ValueError, RecursionError) as error:
            raise Unsuitable(f"its {name} is not valid JSON: {error}") from None
        if not isinstance(content, kind):
            raise Unsuitable(f"its {name} does not have the usual form")
        return content

    def get(self, name: str, key: str) -> Any:
        return (self.read(name) or {}).get(key)


def read_settings(folder: Path, signature: Signature, config: TextConfig) -> TextSettings:
    """Raises Unsuitable."""
    files, fixed_length = _Files(folder), _check_inputs(signature)
    output, rank = _choose_output(signature, config)
    is_scorer = output == "logits" or _shape(signature, output)[1:] in ((), (1,))
    if is_scorer and _shape(signature, output)[1:] not in ((), (1,)):
        raise Unsuitable(
            f"its output 'logits' is {signature.outputs[output].type}: neither an embedding, nor "
            "one score for each text"
        )
    # Each gives the values that the files have, best first, and then the default.
    sources: dict[str, Iterator[tuple[Any, str]]] = {
        "max_length": _max_lengths(files),
        "truncate": iter([(False, "default")]),
        "prefix": _prefixes(files),
    }
    if is_scorer:
        sources["activation"] = _activations(files)
    else:
        sources["pooling"] = (
            _poolings(files, config) if rank == 3 else iter([("none", "the graph")])
        )
        sources["normalize"] = _normalizations(files)
    values, origins = {}, {}
    for key, found in sources.items():
        own = getattr(config, key)
        values[key], origins[key] = next(found) if own is None else (own, "config")
    if not is_scorer and (values["pooling"] == "none") != (rank == 2):
        raise Unsuitable(
            f"text.pooling is {values['pooling']}, which does not fit its output {quoted(output)}, "
            f"{signature.outputs[output].type}"
        )
    if fixed_length and fixed_length < values["max_length"]:
        values["max_length"], origins["max_length"] = fixed_length, "the graph"
    lowers_case = files.get("sentence_bert_config.json", "do_lower_case") is True
    task = "rerank" if is_scorer else "embeddings"
    truncates_left = files.get("tokenizer_config.json", "truncation_side") == "left"
    kept = files.get("config_sentence_transformers.json", "truncate_dim")
    dimensions = kept if type(kept) is int and kept > 0 else None
    return TextSettings(
        task, output, values, origins, lowers_case, truncates_left, dimensions, fixed_length
    )


def _check_inputs(signature: Signature) -> int | None:
    """Gives the length that they are fixed to, if they are."""
    known = (IDS, MASK, TYPE_IDS, POSITIONS)
    if IDS not in signature.inputs:
        raise Unsuitable(f"it has no input '{IDS}'; its inputs are {quoted_list(signature.inputs)}")
    if others := [spec.name for spec in signature.required_inputs if spec.name not in known]:
        raise Unsuitable(f"it also needs {quoted_list(others)}, which no tokenizer gives")
    for spec in signature.inputs.values():
        if spec.name in known and not (
            isinstance(spec.type, TensorType) and spec.type.shape and len(spec.type.shape) == 2
        ):
            raise Unsuitable(f"its {spec.label} is {spec.type}, and not [batch, length]")
    declared = signature.inputs[IDS].type
    assert isinstance(declared, TensorType) and declared.shape
    if not isinstance(length := declared.shape[1], int):
        return None
    if MASK not in signature.inputs:
        raise Unsuitable(f"it takes exactly {length} tokens, and has no '{MASK}' to pad under")
    return length


def _shape(signature: Signature, output: str) -> tuple[object, ...]:
    declared = signature.outputs[output].type
    is_float = isinstance(declared, TensorType) and declared.element.dtype.kind == "f"
    return (getattr(declared, "shape", None) or ()) if is_float else ()


def _choose_output(signature: Signature, config: TextConfig) -> tuple[str, int]:
    ranks = {name: len(_shape(signature, name)) for name in signature.outputs}
    usable = [name for name, rank in ranks.items() if 1 <= rank <= 3]
    if not usable or config.output not in (None, *usable):
        raise Unsuitable(
            f"{'text.output must name' if usable else 'it needs'} a float output of rank 1 to 3; "
            f"it has {quoted_list(usable)}"
        )
    pooled_ranks = {None: (), "none": (2,)}.get(config.pooling, (3,))
    usual = ("logits", "sentence_embedding", "last_hidden_state", "token_embeddings")
    usable.sort(key=lambda name: (usual.index(name) if name in usual else len(usual), -ranks[name]))
    chosen = config.output or next((n for n in usable if ranks[n] in pooled_ranks), usable[0])
    return chosen, ranks[chosen]


def _max_lengths(files: _Files) -> Iterator[tuple[Any, str]]:
    positions = files.get("config.json", "max_position_embeddings")
    if type(positions) is int and files.get("config.json", "model_type") in _OFFSET_POSITION_TYPES:
        positions -= 2
    candidates = [
        (files.get("sentence_bert_config.json", "max_seq_length"), "sentence_bert_config.json"),
        (files.get("tokenizer_config.json", "model_max_length"), "tokenizer_config.json"),
        (positions, "config.json"),
    ]
    # A tokenizer with no limit says 1e30.
    sane = [each for each in candidates if type(each[0]) is int and 0 < each[0] < 10**7]
    if sane:
        yield sane[0] if sane[0] is candidates[0] else min(sane, key=lambda each: each[0])
    yield _DEFAULT_MAX_LENGTH, "default"


def _prefixes(files: _Files) -> Iterator[tuple[Any, str]]:
    name = "config_sentence_transformers.json"
    prompts, chosen = files.get(name, "prompts"), files.get(name, "default_prompt_name")
    if isinstance(prompts, dict) and isinstance(chosen, str) and type(prompts.get(chosen)) is str:
        yield prompts[chosen], name
    yield "", "default"


def _module_kinds(files: _Files) -> list[str] | None:
    modules = files.read("modules.json", list)
    if modules is None:
        return None
    return [str(each.get("type")).rpartition(".")[2] for each in modules if isinstance(each, dict)]


def _poolings(files: _Files, config: TextConfig) -> Iterator[tuple[Any, str]]:
    if extra := set(_module_kinds(files) or ()) - {"Transformer", "Pooling", "Normalize"}:
        raise Unsuitable(
            f"its modules.json lists {quoted_list(sorted(extra))}, which the graph does not hold; "
            "export it with a 'sentence_embedding' output, or set text.pooling to do without"
        )
    name = "1_Pooling/config.json"
    if (pooling := files.read(name)) is not None:
        asked = [key for key, is_on in pooling.items() if key.startswith("pooling_mode_") and is_on]
        modes = [_POOLING_KEYS.get(key) for key in asked]
        modes = modes or [_POOLING_WORDS.get(str(pooling.get("pooling_mode")))]
        prefix = next(_prefixes(files))[0] if config.prefix is None else config.prefix
        skips_prompt = prefix and pooling.get("include_prompt") is False
        if len(modes) > 1 or modes[0] is None or skips_prompt:
            raise Unsuitable(
                f"its {name} asks for a pooling that is not supported; set text.pooling"
            )
        yield modes[0], name
    if "Pooling" in (_module_kinds(files) or ()):
        raise Unsuitable(f"its modules.json lists Pooling, but it has no {name}; set text.pooling")
    yield "mean", "default"


def _normalizations(files: _Files) -> Iterator[tuple[Any, str]]:
    if (kinds := _module_kinds(files)) is not None:
        yield "Normalize" in kinds, "modules.json"
    yield True, "default"


def _activations(files: _Files) -> Iterator[tuple[Any, str]]:
    nested = files.get("config.json", "sentence_transformers")
    newest = "config_sentence_transformers.json"
    for named, origin in (
        (files.get(newest, "activation_fn"), newest),
        (isinstance(nested, dict) and nested.get("activation_fn"), "config.json"),
        (files.get("config.json", "sbert_ce_default_activation_function"), "config.json"),
    ):
        if named:
            kind = str(named).rpartition(".")[2]
            if kind not in ("Identity", "Sigmoid"):
                raise Unsuitable(f"its {origin} asks for {quoted(kind)}; set text.activation")
            yield "sigmoid" if kind == "Sigmoid" else "none", origin
    yield "sigmoid", "default"
