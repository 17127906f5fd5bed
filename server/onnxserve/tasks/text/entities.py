"""Texts in, entities out, grouped as transformers' aggregation strategies group them."""

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from onnxserve.config.model_config import TOKEN_CLASSIFICATION
from onnxserve.core.tensors import Array
from onnxserve.models.info import ModelInfo
from onnxserve.tasks.text.options import TextOptions
from onnxserve.tasks.text.work import Text, TextWork

if TYPE_CHECKING:  # It needs an extra.
    from onnxserve.tasks.text.tokenizer import Tokens

STRATEGIES = ("simple", "none", "first", "average", "max")


class _Span(NamedTuple):
    """A token, a word or an entity."""

    label: str
    score: np.float32
    word: str
    start: int
    end: int


class EntityFinding(TextWork):
    tasks = (TOKEN_CLASSIFICATION,)
    answer_cost = 20

    def __init__(
        self,
        info: ModelInfo,
        texts: Sequence[str],
        labels: Sequence[str],
        options: TextOptions,
        stride: int | None,
    ) -> None:
        """With a stride, a long text is read in windows that share so many tokens."""
        super().__init__(info, texts, labels, options)
        self._stride = stride
        if stride is not None:  # All of the text is run, and some of it several times.
            repeats = self.model.window_repeats(stride, options)
            self.size = int(sum(map(len, texts)) * repeats) + self.size
            self.work_bytes = int(self.work_bytes * repeats)

    def entities(self, strategy: str, ignored: Collection[str]) -> list[list[dict[str, Any]]]:
        found = []
        for windows in self.results():
            each = [list(self._of_window(*window, strategy, ignored)) for window in windows]
            found.append(_without_repeats(each) if len(each) > 1 else each[0])
        return found

    def _tokenized(self, text: Text, label: str) -> list["Tokens"]:
        assert isinstance(text, str)
        return self.model.windows(text, self._stride, self._options, label)

    def _reduced(self, output: Array, token_count: int) -> Array:
        return output[:, :token_count]

    def _of_window(
        self, tokens: "Tokens", logits: Array, strategy: str, ignored: Collection[str]
    ) -> Iterator[dict[str, Any]]:
        classes, pieces, join = self.model.classes, tokens.pieces, self.model.tokenizer.joined
        scores = classes.scores(logits)[[piece.place for piece in pieces]]
        if strategy in ("none", "simple"):
            best = zip(pieces, scores.argmax(axis=1).tolist(), scores.max(axis=1), strict=True)
            spans = [
                _Span(classes.label(number), score, piece.text, piece.start, piece.end)
                for piece, number, score in best
            ]
        else:
            spans = []
            for start, end in _runs([not piece.continues_word for piece in pieces]):
                own = _word_scores(scores[start:end], strategy)
                word = join([piece.text for piece in pieces[start:end]])
                label, place = classes.label(int(own.argmax())), pieces[start].start
                spans.append(_Span(label, own.max(), word, place, pieces[end - 1].end))
        if strategy == "none":
            for piece, span in zip(pieces, spans, strict=True):
                if span.label not in ignored:
                    yield _written("entity", span) | {"index": piece.place}
            return
        kinds = [span.label[2:] if span.label[:2] in ("B-", "I-") else span.label for span in spans]
        begins = [
            span.label.startswith("B-") or kinds[at] != kinds[at - 1]
            for at, span in enumerate(spans)
        ]
        for start, end in _runs(begins):
            members, kind = spans[start:end], spans[start].label.split("-", 1)[-1]
            if kind not in ignored:
                score, word = np.mean([m.score for m in members]), join([m.word for m in members])
                whole = _Span(kind, score, word, members[0].start, members[-1].end)
                yield _written("entity_group", whole)


def _runs(begins: Sequence[bool]) -> Iterator[tuple[int, int]]:
    starts = [at for at, is_first in enumerate(begins) if is_first or not at]
    return zip(starts, [*starts[1:], len(begins)], strict=False)


def _word_scores(scores: Array, strategy: str) -> Array:
    if strategy == "average":
        return np.asarray(scores.mean(axis=0))
    return np.asarray(scores[0 if strategy == "first" else scores.max(axis=1).argmax()])


def _written(key: str, span: _Span) -> dict[str, Any]:
    return dict(zip((key, *_Span._fields[1:]), span, strict=True))


def _without_repeats(windows: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Of entities that overlap the longest stays, and of equals the surest."""
    kept: list[dict[str, Any]] = []
    for entity in sorted((each for found in windows for each in found), key=lambda it: it["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda it: (it["end"] - it["start"], it["score"]))
        else:
            kept.append(entity)
    return kept
