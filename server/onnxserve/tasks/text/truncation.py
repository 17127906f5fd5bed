"""Which tokens of a text, or of a pair of texts, are kept: tokenizers' `longest_first`.

That library's own truncation is a setting of the tokenizer, which requests share.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Span = tuple[int, int]  # A start and an end.


class Cut(NamedTuple):
    max_length: int
    side: Literal["left", "right"]  # Which end goes.


def kept_spans(places: Sequence[int], lengths: Sequence[int], total: int, cut: Cut) -> list[Span]:
    """Of `total` tokens. Each text has its length, and its place among the special tokens."""
    kept = _kept_lengths(lengths, cut.max_length - (total - sum(lengths)))
    spans, start, earlier_tokens = [], 0, 0
    for text in sorted(range(len(places)), key=places.__getitem__):
        gap = places[text] + earlier_tokens + (0 if cut.side == "left" else kept[text])
        spans.append((start, gap))
        start = gap + lengths[text] - kept[text]
        earlier_tokens += lengths[text]
    return [*spans, (start, total)]


def _kept_lengths(lengths: Sequence[int], room: int) -> list[int]:
    """The shorter of a pair keeps up to half of the room. Of equals, that is the first."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
