"""A model's way with text: from texts to its inputs, and from its output to vectors or scores."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxserve.config.text_files import MODULES_FILE
from onnxserve.core.errors import InvalidInput
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array, Value
from onnxserve.core.value_types import TensorType
from onnxserve.tasks.text.files import TextFiles, Unsuitable
from onnxserve.tasks.text.graph import IDS, MASK, POSITIONS, TYPE_IDS
from onnxserve.tasks.text.options import TextOptions
from onnxserve.tasks.text.settings import TextSettings
from onnxserve.tasks.text.tokenizer import ModelTokenizer, Tokens
from onnxserve.tasks.text.truncation import Cut

_POOLINGS = {
    "mean": lambda states: states.mean(axis=1, dtype=np.float32),
    "max": lambda states: states.max(axis=1),
    "first": lambda states: states[:, 0],
    "last": lambda states: states[:, -1],
}
_TINY_NORM = 1e-12


class TextModel:
    """Any number of threads may use it at once."""

    def __init__(self, files: TextFiles, signature: Signature, settings: TextSettings) -> None:
        """Blocks. Raises Unsuitable."""
        self.settings = settings
        self._values = settings.values
        self._dtypes = {
            name: spec.type.element.dtype
            for name, spec in signature.inputs.items()
            if name in (IDS, MASK, TYPE_IDS, POSITIONS) and isinstance(spec.type, TensorType)
        }
        self._tokenizer = ModelTokenizer(files, takes_pairs=settings.task == "rerank")
        self._special_count = self._tokenizer.special_count
        if self._values["max_length"] <= self._special_count:
            raise Unsuitable(
                f"its max_length leaves no room beside {self._special_count} special tokens"
            )

    def described(self) -> dict[str, Any]:
        own = self.settings
        prompts = list(own.prompts.named)
        return {"task": own.task, **own.values, "prompts": prompts, "origins": own.origins}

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

    def tokenize(self, given: str | tuple[str, str], options: TextOptions, label: str) -> Tokens:
        """Blocks."""
        return self._checked(self._tokenizer.encode(given, self._cut(options), label), label)

    def take_ids(self, ids: list[int], options: TextOptions, label: str) -> Tokens:
        if options.prompt:
            raise InvalidInput(f"{label} is token ids, which cannot take {options.prompt.member}")
        return self._checked(self._tokenizer.take_ids(ids, self._cut(options), label), label)

    def inputs_for(self, group: Sequence[Tokens]) -> dict[str, Value]:
        """The texts of a group have one length."""
        ids = np.array([each.ids for each in group])
        arrays = {
            IDS: ids,
            MASK: np.ones_like(ids),
            TYPE_IDS: np.array([each.type_ids for each in group]),
            POSITIONS: self._positions(ids),
        }
        if length := self.settings.fixed_length:
            # A graph that pools may count on its tokenizer's side; `pooled` counts on the right.
            is_left = self._tokenizer.pads_left and self._values.get("pooling") not in _POOLINGS
            missing, pad_id = length - ids.shape[1], self._tokenizer.pad_id
            widths = ((0, 0), (missing, 0) if is_left else (0, missing))
            arrays = {
                name: np.pad(array, widths, constant_values=pad_id if name == IDS else 0)
                for name, array in arrays.items()
            }
        return {name: arrays[name].astype(dtype) for name, dtype in self._dtypes.items()}

    def pooled(self, outputs: Mapping[str, Value], token_count: int) -> Array:
        """A row for each text of a group, which keeps none of the hidden states alive."""
        output = outputs[self.settings.output]
        assert isinstance(output, np.ndarray)
        if pool := _POOLINGS.get(self._values.get("pooling", "")):
            with np.errstate(all="ignore"):  # The caller refuses what is not finite.
                output = pool(output[:, :token_count])
        return np.array(output, np.float32).reshape(len(output), -1)

    def vectors(self, pooled: Array, dimensions: int | None, normalize: bool | None) -> Array:
        """The last two are the request's wishes, if it has any."""
        if dimensions and dimensions > pooled.shape[1]:
            raise InvalidInput(f"dimensions is {dimensions}; this model gives {pooled.shape[1]}")
        kept = pooled[:, : dimensions or self.settings.dimensions]
        if self._values["normalize"] if normalize is None else normalize:
            # sentence-transformers cuts to its own `truncate_dim` after normalising.
            is_own = self.settings.origins["normalize"] == MODULES_FILE
            measured = pooled if is_own and not (dimensions or normalize) else kept
            norms = np.linalg.norm(measured.astype(np.float64), axis=1, keepdims=True)
            kept = kept / np.maximum(norms, _TINY_NORM)
        return np.ascontiguousarray(kept, np.float32)

    def scores(self, logits: Array) -> Array:
        if self._values["activation"] == "none":
            return logits
        scores: Array = np.exp(-np.logaddexp(0, -logits))
        return scores

    def _positions(self, ids: Array) -> Array:
        if (padding := self.settings.padding_position) is None:
            return np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        is_counted = ids != padding
        positions: Array = is_counted.cumsum(axis=1) * is_counted + padding
        return positions

    def _cut(self, options: TextOptions) -> Cut | None:
        if not (self._values["truncate"] if options.truncate is None else options.truncate):
            return None
        most = self._values["max_length"]
        if options.max_length is None and self.settings.origins["max_length"] == "default":
            return None  # Nothing says where this model's texts end.
        if options.max_length and not self._special_count < options.max_length <= most:
            raise InvalidInput(
                f"truncate_prompt_tokens is {options.max_length}; this model takes "
                f"{self._special_count + 1} to {most}"
            )
        side = options.cut_side or ("left" if self._tokenizer.cuts_left else "right")
        return Cut(options.max_length or most, side)

    def _checked(self, tokens: Tokens, label: str) -> Tokens:
        count, most = len(tokens.ids), self._values["max_length"]
        if not count:
            raise InvalidInput(f"{label} has no tokens")
        if count <= most:
            return tokens
        if self.settings.origins["max_length"] == "default":
            raise InvalidInput(
                f"{label} has {count} tokens, and no file says whether the model takes more than "
                f"{most}; shorten it, or set text.max_length in the model's config"
            )
        raise InvalidInput(
            f"{label} has {count} tokens, and the model takes at most {most}; "
            'shorten it, or send "truncate": true'
        )
