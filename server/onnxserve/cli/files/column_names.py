"""Matches a header's cells to the names that a model, or the user, has for its columns."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from onnxserve.core.names import as_skl2onnx_spells

Comparison = tuple[Callable[[str], str], Callable[[str], str]]  # For a cell, and for a name.

_UNIT = re.compile(r"[(\[][^()\[\]]*[)\]]\s*$")
# What only parts words. A hyphen at the edge of a word is a sign, as in `A-` and `lag -1`.
_GAP = re.compile(r"(?:\s-\s|(?<=[^\W_])-(?=[^\W_])|[\s_.,:?/'’()\[\]])+")
_SPELLED_UNIT = re.compile(r"__[^\W_]+_$")  # skl2onnx's `length__cm_`.


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip().casefold()


def _words(text: str) -> str:
    """Signs stay, and so does a gap between digits: `x 1 1` is not `x 11`."""
    folded = _folded(text)
    joined = re.sub(r"(?<![0-9]) | (?![0-9])", "", _GAP.sub(" ", folded))
    has_lost_sign = folded.endswith("_") and not _SPELLED_UNIT.search(folded)
    return joined + "_" * has_lost_sign


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", _folded(text))


# From the most exact to the least.
SAME: Sequence[Comparison] = (
    (str.strip, str.strip),
    (_folded, _folded),
    (lambda cell: as_skl2onnx_spells(_folded(cell)), _folded),
    (_words, _words),
)
SAME_BUT_FOR_UNIT: Sequence[Comparison] = (
    *SAME,
    (lambda cell: _words(_UNIT.sub("", cell)), _words),
)
# Enough to find a header by, and to suggest a column, but not to send one.
ALIKE: Sequence[Comparison] = (
    *SAME_BUT_FOR_UNIT,
    (_letters, _letters),
    (lambda cell: _letters(_UNIT.sub("", cell)), _letters),
    (lambda cell: _letters(_UNIT.sub("", cell)), lambda name: _letters(_UNIT.sub("", name))),
)


def find_places(
    wanted: Sequence[Sequence[str]], cells: Sequence[str], comparisons: Sequence[Comparison] = SAME
) -> list[list[int]]:
    """For each group of names, the cells that match it most exactly, and no other group better."""
    found: list[list[int]] = [[] for _ in wanted]
    for of_cell, of_name in comparisons:
        is_exact = of_cell is of_name and of_cell in (str.strip, _folded)
        taken = {at for places in found for at in places}
        free: dict[str, list[int]] = {}
        for at, cell in enumerate(cells):
            if at not in taken:
                free.setdefault(of_cell(cell), []).append(at)
        for names, places in zip(wanted, found, strict=True):
            if not places:
                simple = set(map(of_name, names if is_exact else _without_lossy(names))) - {""}
                places += sorted(at for name in simple for at in free.get(name, ()))
    return found


def _without_lossy(names: Sequence[str]) -> list[str]:
    """Beside the alias `spend ($)`, its spelling `spend____` no longer stands for `spend (€)`."""
    spelled = {as_skl2onnx_spells(name) for name in names if as_skl2onnx_spells(name) != name}
    return [name for name in names if name not in spelled]
