"""A model's way with text: from texts to its inputs, and from its output to vectors or scores."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, Truncation

from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array, Value
from onnxserve.core.text_files import TOKENIZER_FILE
from onnxserve.core.value_types import TensorType
from onnxserve.dialects.text.settings import (
    IDS,
    MASK,
    POSITIONS,
    TYPE_IDS,
    TextSettings,
    Unsuitable,
)

_POOLINGS = {
    "mean": lambda states: states.mean(axis=1, dtype=np.float32),
    "max": lambda states: states.max(axis=1),
    "first": lambda states: states[:, 0],
    "last": lambda states: states[:, -1],
}
_TINY_NORM = 1e-12


class Tokens(NamedTuple):
    ids: Sequence[int]
    type_ids: Sequence[int]


class TextModel:
    """Any number of threads may use it at once."""

    def __init__(self, folder: Path, signature: Signature, settings: TextSettings) -> None:
        """Blocks. Raises Unsuitable."""
        self.settings = settings
        self._values = settings.values
        self._dtypes = {
            name: spec.type.element.dtype
            for name, spec in signature.inputs.items()
            if name in (IDS, MASK, TYPE_IDS, POSITIONS) and isinstance(spec.type, TensorType)
        }
        try:
            content = (folder / TOKENIZER_FILE).read_bytes()
            editable = Tokenizer.from_str(content.decode(json.detect_encoding(content)))
            self._pad_id = editable.padding.pad_id if editable.padding else 0
            # The file's own are whatever its model was last trained or called with.
            editable.padding = editable.truncation = None
            self._tokenizer = editable.compile()
        except ValueError as error:
            raise Unsuitable(f"its {TOKENIZER_FILE} cannot be read: {error}") from None
        self._truncation = Truncation(
            self._values["max_length"], direction="left" if settings.truncates_left else "right"
        )
        self._vocabulary_size = self._tokenizer.get_vocab_size()
        special_count = len(self._tokenizer.encode(("", "") if settings.task == "rerank" else ""))
        if self._values["max_length"] <= special_count:
            raise Unsuitable(f"its max_length leaves no room beside {special_count} special tokens")

    def described(self) -> dict[str, Any]:
        own = self.settings
        return {"task": own.task, "output": own.output, **own.values, "origins": own.origins}

    def summary(self) -> str:
        shown = (
            f"{key} {json.dumps(value, ensure_ascii=False)} ({self.settings.origins[key]})"
            for key, value in self._values.items()
            if value or key not in ("prefix", "truncate")
        )
        return f"text {self.settings.task}: {', '.join(shown)}"

    def example(self, model_name: str) -> tuple[str, str] | None:
        body: dict[str, Any] = {"input": "Hello, world"}
        if self.settings.task == "rerank":
            body = {"query": "What is ONNX?", "documents": ["A kind of stone", "A model format"]}
        return f"/v1/{self.settings.task}", json.dumps({"model": model_name, **body})

    def tokenize(self, text: str, other: str | None, truncate: bool | None, label: str) -> Tokens:
        """Blocks. With `other`, of the pair. `truncate` is the request's wish, if it has one."""
        text = self._prepared(self._values["prefix"] + text)
        given = text if other is None else (text, self._prepared(other))
        truncation = self._truncation if self._truncates(truncate) else None
        try:
            encoding = self._tokenizer.encode(given, truncation=truncation)
        except ValueError as error:
            raise InvalidInput(f"{label} cannot be tokenised: {quoted(str(error))}") from None
        self._check_length(len(encoding), label)
        return Tokens(encoding.ids, encoding.type_ids)

    def take_ids(self, ids: list[int], truncate: bool | None, label: str) -> Tokens:
        """As they are: the caller has added any special tokens."""
        if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary_size:
            raise InvalidInput(
                f"{label} has a token outside this model's vocabulary of {self._vocabulary_size}; "
                "send text, or tokens from the model's own tokenizer"
            )
        most = self._values["max_length"]
        if len(ids) > most and self._truncates(truncate):
            ends_specially = ids[-1] in self._tokenizer.added_tokens
            ids = [*ids[: most - 1], ids[-1] if ends_specially else ids[most - 1]]
        self._check_length(len(ids), label)
        return Tokens(ids, [0] * len(ids))

    def inputs_for(self, group: Sequence[Tokens]) -> dict[str, Value]:
        """The texts of a group have one length."""
        ids = np.array([each.ids for each in group])
        arrays = {
            IDS: ids,
            MASK: np.ones_like(ids),
            TYPE_IDS: np.array([each.type_ids for each in group]),
            POSITIONS: np.indices(ids.shape)[1],
        }
        if length := self.settings.fixed_length:
            widths = ((0, 0), (0, length - ids.shape[1]))
            arrays = {
                name: np.pad(array, widths, constant_values=self._pad_id if name == IDS else 0)
                for name, array in arrays.items()
            }
        return {name: arrays[name].astype(dtype) for name, dtype in self._dtypes.items()}

    def pooled(self, outputs: Mapping[str, Value], token_count: int) -> Array:
        """A row for each text of a group, which keeps none of the hidden states alive."""
        output = outputs[self.settings.output]
        assert isinstance(output, np.ndarray)
        if pool := _POOLINGS.get(self._values.get("pooling", "")):
            output = pool(output[:, :token_count])
        return np.array(output, np.float32).reshape(len(output), -1)

    def vectors(self, pooled: Array, dimensions: int | None) -> Array:
        if dimensions and dimensions > pooled.shape[1]:
            raise InvalidInput(f"dimensions is {dimensions}; this model gives {pooled.shape[1]}")
        vectors = np.ascontiguousarray(pooled[:, : dimensions or self.settings.dimensions])
        if self._values["normalize"]:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _TINY_NORM)
        return vectors

    def scores(self, logits: Array) -> Array:
        if self._values["activation"] == "none":
            return logits
        scores: Array = np.exp(-np.logaddexp(0, -logits))
        return scores

    def _prepared(self, text: str) -> str:
        return text.lower() if self.settings.lowers_case else text

    def _truncates(self, truncate: bool | None) -> bool:
        return bool(self._values["truncate"] if truncate is None else truncate)

    def _check_length(self, token_count: int, label: str) -> None:
        if not token_count:
            raise InvalidInput(f"{label} has no tokens")
        if token_count > (most := self._values["max_length"]):
            raise InvalidInput(
                f"{label} has {token_count} tokens, and the model takes at most {most}; "
                'shorten it, or send "truncate": true'
            )
