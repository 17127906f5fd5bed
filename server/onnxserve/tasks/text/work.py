"""A request's texts as runs of a model, and their outputs as a pooled row for each text."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from onnxserve.core.errors import InvalidInput, ServeError, quoted
from onnxserve.core.tensors import Array, Stack, first_of
from onnxserve.flow.codec import Part
from onnxserve.models.info import ModelInfo
from onnxserve.tasks.text.options import TextOptions

if TYPE_CHECKING:  # They need an extra.
    from onnxserve.tasks.text.text_model import TextModel
    from onnxserve.tasks.text.tokenizer import Tokens

# Small enough that the scheduler can still pad a run into another, or let others in between.
_MAX_RUN_TOKENS = 256
# What lies past this many characters for each token that the model takes will be cut or refused.
_CHARACTERS_PER_TOKEN = 6
_CHARACTERS_PER_TEXT = 10  # Its special tokens, and the calls that are made for it.
_JSON_BYTES_PER_CHARACTER = 50  # By the time that parsing and tokenising take.


class TextWork:
    """A `Work`. With a query, each text is paired with it."""

    def __init__(
        self,
        info: ModelInfo,
        texts: Sequence[str | list[int]],
        labels: Sequence[str],
        options: TextOptions,
        query: str | None = None,
    ) -> None:
        self.model = model = _text_model(info, "embeddings" if query is None else "rerank")
        self.token_count = 0
        most = model.settings.values["max_length"] * _CHARACTERS_PER_TOKEN
        lengths = [len(text) + len(query or "") + _CHARACTERS_PER_TEXT for text in texts]
        self.size: int = sum(min(length, most) for length in lengths)
        self.work_bytes = sum(lengths) * _JSON_BYTES_PER_CHARACTER
        self._info, self._options, self._query = info, options, query
        self._texts, self._labels = texts, labels
        self._runs: list[tuple[list[int], int]] = []  # The places of its texts, and their length.
        self._pooled: dict[int, Array] = {}

    def prepare(self, check_wanted: Callable[[], None]) -> list[Part]:
        """Shortest first. Texts share a run only where other callers' requests would too."""
        config, tokens = self._info.config, []
        prefix = self.model.settings.prompts.chosen(self._options.prompt)
        for text, label in zip(self._texts, self._labels, strict=True):
            check_wanted()
            tokens.append(self._tokenized(prefix, text, label))
        most_rows = config.batching.max_rows if self._info.batching.active else 1
        most_rows = min(most_rows, config.max_batch_size or most_rows)
        by_length = sorted((len(each.ids), place) for place, each in enumerate(tokens))
        self.token_count = sum(length for length, _ in by_length)
        for length, alike in itertools.groupby(by_length, lambda each: each[0]):
            places = [place for _, place in alike]
            step = max(1, min(most_rows, _MAX_RUN_TOKENS // length))
            self._runs += [(places[at : at + step], length) for at in range(0, len(places), step)]
        runs = (self.model.inputs_for([tokens[at] for at in places]) for places, _ in self._runs)
        return [Part.of_one(inputs, [self.model.settings.output]) for inputs in runs]

    def keep(self, index: int, members: range, outputs: Mapping[str, Stack]) -> int:
        own = {name: first_of(stack) for name, stack in outputs.items()}
        self._pooled[index] = self.model.pooled(own, self._runs[index][1])
        return self._pooled[index].nbytes

    def blame(self, index: int, member: int, error: ServeError) -> ServeError:
        return error

    def rows(self) -> Array:
        """In the order of the texts."""
        if not self._runs:
            return np.zeros((0, 1), np.float32)
        order = np.argsort([place for places, _ in self._runs for place in places])
        rows = np.concatenate([self._pooled[at] for at in range(len(self._runs))])[order]
        if not (is_finite := np.isfinite(rows).all(axis=1)).all():
            label = self._labels[is_finite.argmin()]
            raise InvalidInput(f"the model gives NaN or an infinity for {label}")
        return rows

    def _tokenized(self, prefix: str, text: str | list[int], label: str) -> "Tokens":
        if not isinstance(text, str):
            return self.model.take_ids(text, self._options, label)
        given = prefix + text if self._query is None else (prefix + self._query, text)
        return self.model.tokenize(given, self._options, label)


def _text_model(info: ModelInfo, task: str) -> "TextModel":
    described = info.text.described()
    if described["task"] is None:
        raise InvalidInput(f"model {quoted(info.name)} cannot take text: {described['reason']}")
    if described["task"] != task:
        gives = "embeddings" if task == "rerank" else "one score for each pair of texts"
        raise InvalidInput(f"model {quoted(info.name)} gives {gives}; use /v1/{described['task']}")
    return cast("TextModel", info.text)
