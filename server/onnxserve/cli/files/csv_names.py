"""Matches a header's cells to the names that a model, or the user, has for its columns."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from onnxserve.core.names import as_skl2onnx_spells

_UNIT = re.compile(r"[(\[][^()\[\]]*[)\]]\s*$")


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip().casefold()


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", _folded(text))


# From the most exact to the least: how a cell is simplified, and how a name is.
_COMPARISONS: Sequence[tuple[Callable[[str], str], Callable[[str], str]]] = (
    (str.strip, str.strip),
    (_folded, _folded),
    (lambda cell: as_skl2onnx_spells(_folded(cell)), _folded),
    (_letters, _letters),
    (lambda cell: _letters(_UNIT.sub("", cell)), _letters),
)


def find_places(wanted: Sequence[Sequence[str]], cells: Sequence[str]) -> list[list[int]]:
    """For each group of names, the cells that match it most exactly, and no other group better."""
    found: list[list[int]] = [[] for _ in wanted]
    for of_cell, of_name in _COMPARISONS:
        taken = {at for places in found for at in places}
        free: dict[str, list[int]] = {}
        for at, cell in enumerate(cells):
            if at not in taken:
                free.setdefault(of_cell(cell), []).append(at)
        for names, places in zip(wanted, found, strict=True):
            if not places:
                simple = set(map(of_name, names)) - {""}
                places += sorted(at for name in simple for at in free.get(name, ()))
    return found
