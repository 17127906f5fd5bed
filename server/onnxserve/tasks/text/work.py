"""A request's texts as runs of a model, and what is kept of their outputs for each text."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np

from onnxserve.core.errors import ServeError
from onnxserve.core.tensors import Array, Stack, first_of
from onnxserve.flow.codec import Part
from onnxserve.models.info import ModelInfo
from onnxserve.tasks.choosing import require_task
from onnxserve.tasks.outputs import require_finite
from onnxserve.tasks.text.options import TextOptions

if TYPE_CHECKING:  # They need an extra.
    from onnxserve.tasks.text.text_model import TextModel
    from onnxserve.tasks.text.tokenizer import Tokens

Text: TypeAlias = str | tuple[str, str] | list[int]  # One, a pair, or token ids.

# Small enough that the scheduler can still pad a run into another, or let others in between.
_MAX_RUN_TOKENS = 256
# What lies past this many characters for each token that the model takes will be cut or refused.
_CHARACTERS_PER_TOKEN = 6
_CHARACTERS_PER_TEXT = 10  # Its special tokens, and the calls that are made for it.
_JSON_BYTES_PER_CHARACTER = 50  # By the time that parsing and tokenising take.


class TextWork:
    """A `Work`. Each task's own class says what is kept of an output, and makes the answer."""

    tasks: tuple[str, ...]  # Those of the models that it is for.
    answer_cost = 1

    def __init__(
        self, info: ModelInfo, texts: Sequence[Text], labels: Sequence[str], options: TextOptions
    ) -> None:
        require_task(info, *self.tasks)
        self.model = cast("TextModel", info.task)
        self.token_count = 0
        most = self.model.settings["max_length"] * _CHARACTERS_PER_TOKEN
        lengths = [character_count(text) + _CHARACTERS_PER_TEXT for text in texts]
        self.size: int = sum(min(length, most) for length in lengths)
        self.work_bytes = sum(lengths) * _JSON_BYTES_PER_CHARACTER
        self._info, self._options = info, options
        self._texts, self._labels = texts, labels
        self._prefix = self.model.settings.prompts.chosen(options.prompt)
        self._windows: list[tuple[int, Tokens]] = []  # With the place of each one's text.
        self._runs: list[tuple[list[int], int]] = []  # The places of its windows, and their length.
        self._kept: dict[int, Array] = {}

    def prepare(self, check_wanted: Callable[[], None]) -> list[Part]:
        """Shortest first. Texts share a run only where other callers' requests would too."""
        for place, (text, label) in enumerate(zip(self._texts, self._labels, strict=True)):
            check_wanted()
            self._windows += [(place, tokens) for tokens in self._tokenized(text, label)]
        tokens, most_rows = [each for _, each in self._windows], self._info.rows_per_run
        # Only their pieces are needed again.
        self._windows = [(at, each._replace(ids=(), type_ids=())) for at, each in self._windows]
        by_length = sorted((len(each.ids), place) for place, each in enumerate(tokens))
        self.token_count = sum(length for length, _ in by_length)
        for length, alike in itertools.groupby(by_length, lambda each: each[0]):
            places = [place for _, place in alike]
            step = max(1, min(most_rows, _MAX_RUN_TOKENS // length))
            self._runs += [(places[at : at + step], length) for at in range(0, len(places), step)]
        runs = (self.model.inputs_for([tokens[at] for at in places]) for places, _ in self._runs)
        return [Part.of_one(inputs, self.model.output_names) for inputs in runs]

    def keep(self, index: int, members: range, outputs: Mapping[str, Stack]) -> int:
        """A copy, which keeps none of the hidden states alive."""
        places, length = self._runs[index]
        output = cast(Array, first_of(outputs[self.model.output_names[0]]))
        kept = np.array(self._reduced(output, length), np.float32)
        self._kept.update(zip(places, kept, strict=True))
        return kept.nbytes

    def blame(self, index: int, member: int, error: ServeError) -> ServeError:
        return error

    def results(self) -> list[list[tuple["Tokens", Array]]]:
        """For each text, its windows with what was kept of them."""
        results: list[list[tuple[Tokens, Array]]] = [[] for _ in self._texts]
        for at, (place, tokens) in enumerate(self._windows):
            require_finite(self._kept[at], self._labels[place])
            results[place].append((tokens, self._kept[at]))
        return results

    def rows(self) -> Array:
        """Where each text is one window."""
        if not self._kept:
            return np.zeros((0, 1), np.float32)
        rows = np.array([self._kept[at] for at in range(len(self._kept))])
        worst = np.isfinite(rows).all(axis=1).argmin()
        require_finite(rows[worst], self._labels[worst])
        return rows

    def _tokenized(self, text: Text, label: str) -> list["Tokens"]:
        if isinstance(text, list):
            return [self.model.take_ids(text, self._options, label)]
        given = self._prefix + text if isinstance(text, str) else (self._prefix + text[0], text[1])
        return [self.model.tokenize(given, self._options, label)]

    def _reduced(self, output: Array, token_count: int) -> Array:
        """It runs on the event loop."""
        return output.reshape(len(output), -1)


def character_count(text: Text) -> int:
    """A token id counts as a character."""
    return sum(map(len, text)) if isinstance(text, tuple) else len(text)
