"""A model's way with text: from texts to its inputs."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxserve.config.model_config import EMBEDDINGS, RERANK, TEXT_CLASSIFICATION
from onnxserve.core.errors import InvalidInput
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array, Value
from onnxserve.core.value_types import TensorType
from onnxserve.tasks import settings as shown
from onnxserve.tasks.choosing import task_path
from onnxserve.tasks.classes import Classes
from onnxserve.tasks.files import Unsuitable
from onnxserve.tasks.outputs import float_shape
from onnxserve.tasks.text.dense import read_layers
from onnxserve.tasks.text.files import TextFiles
from onnxserve.tasks.text.graph import IDS, MASK, POSITIONS, TYPE_IDS, empty_caches
from onnxserve.tasks.text.options import TextOptions
from onnxserve.tasks.text.settings import TextSettings
from onnxserve.tasks.text.tokenizer import ModelTokenizer, Tokens
from onnxserve.tasks.text.truncation import Cut

_EXAMPLES: dict[str, dict[str, Any]] = {
    EMBEDDINGS: {"input": "Hello, world"},
    RERANK: {"query": "What is ONNX?", "documents": ["A kind of stone", "A model format"]},
}
_EXAMPLE_TEXT = "Ada Lovelace had a wonderful day in London."
_MAX_WINDOW_REPEATS = 8


class TextModel:
    """A `Task`. Any number of threads may use it at once."""

    takes, picture_input = "text", ""

    def __init__(self, files: TextFiles, signature: Signature, settings: TextSettings) -> None:
        """Blocks. Raises Unsuitable."""
        self.settings, self.name, self.output_names = settings, settings.task, [settings["output"]]
        self.classes = Classes(settings["labels"] or (), settings["activation"] or "none")
        self._dtypes = {
            name: spec.type.element.dtype
            for name, spec in signature.inputs.items()
            if name in (IDS, MASK, TYPE_IDS, POSITIONS) and isinstance(spec.type, TensorType)
        }
        self._caches = empty_caches(signature)
        shape = float_shape(signature, settings["output"])
        self._gives_tokens = len(shape) == 3
        self.dense_layers = read_layers(files, settings["dense"] or [], shape[-1])
        self.tokenizer = ModelTokenizer(files, self.name in (RERANK, TEXT_CLASSIFICATION))
        self._special_count = self.tokenizer.special_count
        if settings["max_length"] <= self._special_count:
            raise Unsuitable(
                f"its max_length leaves no room beside {self._special_count} special tokens"
            )

    @property
    def probability_activation(self) -> str:
        """For clients that count on a reranker's scores lying between 0 and 1."""
        activation, origin = self.settings.found["activation"]
        is_logit = self.name == RERANK and self.settings["output"] == "logits"
        return "sigmoid" if is_logit and not origin.endswith("config") else str(activation)

    def described(self) -> dict[str, Any]:
        own = self.settings
        return shown.described(own.task, own.found) | {"prompts": list(own["prompts"])}

    def summary(self) -> str:
        return f"text {self.name}: {shown.summary(self.settings.found)}"

    def example(self, model_name: str) -> tuple[str, str] | None:
        if self.name in _EXAMPLES:
            return f"/v1/{self.name}", json.dumps({"model": model_name, **_EXAMPLES[self.name]})
        return task_path(model_name), json.dumps({"inputs": _EXAMPLE_TEXT})

    def tokenize(self, given: str | tuple[str, str], options: TextOptions, label: str) -> Tokens:
        """Blocks."""
        if options.max_second_length and not isinstance(given, str):
            given = given[0], self.tokenizer.beginning(given[1], options.max_second_length, label)
        return self._checked(self.tokenizer.encode(given, self._cut(options), label), label)

    def windows(
        self, text: str, stride: int | None, options: TextOptions, label: str
    ) -> list[Tokens]:
        """Blocks. A stride must have passed `window_repeats`."""
        cut = self._cut(options) if stride is None else Cut(self._length(options), "right")
        found = self.tokenizer.windows(text, cut, stride, label)
        return [self._checked(tokens, label) for tokens in found]

    def window_repeats(self, stride: int, options: TextOptions) -> float:
        """How often each token is run."""
        room = self._length(options) - self._special_count
        if stride > (most := room - -(-room // _MAX_WINDOW_REPEATS)):
            raise InvalidInput(f"stride is {stride}; windows of this model share at most {most}")
        return room / (room - stride)

    def take_ids(self, ids: list[int], options: TextOptions, label: str) -> Tokens:
        if options.prompt:
            raise InvalidInput(f"{label} is token ids, which cannot take {options.prompt.member}")
        return self._checked(self.tokenizer.take_ids(ids, self._cut(options), label), label)

    def inputs_for(self, group: Sequence[Tokens]) -> dict[str, Value]:
        """The texts of a group have one length."""
        ids = np.array([each.ids for each in group])
        arrays = {IDS: ids, MASK: np.ones(ids.shape, np.int64)}
        if TYPE_IDS in self._dtypes:
            arrays[TYPE_IDS] = np.array([each.type_ids for each in group])
        if POSITIONS in self._dtypes:
            arrays[POSITIONS] = self._positions(ids)
        if length := self.settings.fixed_length:
            # A graph that pools may count on its tokenizer's side, and we count on the right.
            is_left = self.tokenizer.pads_left and not self._gives_tokens
            missing, pad_id = length - ids.shape[1], self.tokenizer.pad_id
            widths = ((0, 0), (missing, 0) if is_left else (0, missing))
            arrays = {
                name: np.pad(array, widths, constant_values=pad_id if name == IDS else 0)
                for name, array in arrays.items()
            }
        inputs = {name: arrays[name].astype(dtype) for name, dtype in self._dtypes.items()}
        for name, cache in self._caches.items():
            shape = [size if isinstance(size, int) else len(ids) for size in cache.shape or ()]
            inputs[name] = np.zeros(shape, cache.element.dtype)
        return {**inputs}

    def _positions(self, ids: Array) -> Array:
        if (padding := self.settings.padding_position) is None:
            return np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        is_counted = ids != padding
        positions: Array = is_counted.cumsum(axis=1) * is_counted + padding
        return positions

    def _cut(self, options: TextOptions) -> Cut | None:
        if not (self.settings["truncate"] if options.truncate is None else options.truncate):
            return None
        if options.max_length is None and self.settings.found["max_length"][1] == "default":
            return None  # Nothing says where this model's texts end.
        side = options.cut_side or ("left" if self.tokenizer.cuts_left else "right")
        return Cut(self._length(options), side)

    def _length(self, options: TextOptions) -> int:
        most: int = self.settings["max_length"]
        if options.max_length and not self._special_count < options.max_length <= most:
            raise InvalidInput(
                f"{options.length_member} is {options.max_length}; this model takes "
                f"{self._special_count + 1} to {most}"
            )
        return options.max_length or most

    def _checked(self, tokens: Tokens, label: str) -> Tokens:
        count, most = len(tokens.ids), self.settings["max_length"]
        if not count:
            raise InvalidInput(f"{label} has no tokens")
        if count <= most:
            return tokens
        if self.settings.found["max_length"][1] == "default":
            raise InvalidInput(
                f"{label} has {count} tokens, and no file says whether the model takes more than "
                f"{most}; shorten it, or set text.max_length in the model's config"
            )
        whole = ', or a "stride" to read all of it in windows' if tokens.pieces else ""
        raise InvalidInput(
            f"{label} has {count} tokens, and the model takes at most {most}; shorten it, or send "
            f'"truncate": true{whole}. `text: {{truncate: true}}` in its config cuts all texts'
        )
