"""Finds a row that may sum up the others, since its cells fit the model as well as theirs."""

import math
import re
from typing import Any

from onnxserve.cli.files.columns import Column
from onnxserve.core.errors import quoted

LABEL = r"(?:totals?|sum|average|mean|(?:sub-?|[^ ]+ )total) ?:?"
LABEL_WORDS = ("total", "sum", "average", "mean")  # Each label has one.

_MIN_ADDENDS = 3  # Of fewer, a row is too often the sum by chance.
_SHOWN_ROUNDING = 1e-3


def label_fault(number: int, cells: list[str], columns: list[Column]) -> str | None:
    place = next((at for at, cell in enumerate(cells) if cell.strip()), 0)
    if not re.fullmatch(LABEL, label := cells[place].strip(), re.IGNORECASE):
        return None
    # Where only text is sent, `total` is a text like any other.
    is_all_text = all(each.field.element.family == "string" for each in columns)
    if is_all_text and any(each.place == place for each in columns):
        return None
    return _may_be_total(number, f"starts with {quoted(label)}")


class Sums:
    """Finds a last row of totals in any language, or with no label."""

    def __init__(self, columns: list[Column]) -> None:
        families = (each.field.element.family for each in columns)
        numeric = [at for at, family in enumerate(families) if family not in ("string", "bool")]
        self._sums, self._addend_counts = dict.fromkeys(numeric, 0.0), dict.fromkeys(numeric, 0)
        self._last: dict[int, float] = {}

    def add(self, values: list[list[Any]]) -> None:
        """Takes the next rows, by column."""
        for at in self._sums:
            numbers = list(filter(None, values[at]))
            try:
                self._sums[at] += sum(numbers)
            except TypeError:  # An infinity, which is sent as text.
                self._sums[at] = math.nan
            self._addend_counts[at] += len(numbers)
        self._last = {at: values[at][-1] for at in self._sums if values[at][-1]}

    def last_row_fault(self, number: int) -> str | None:
        are_sums = (
            self._addend_counts[at] > _MIN_ADDENDS
            and not math.isnan(self._sums[at])
            and math.isclose(last, self._sums[at] - last, rel_tol=_SHOWN_ROUNDING)
            for at, last in self._last.items()
        )
        if self._last and all(are_sums):
            return _may_be_total(number, "holds the sums of the rows above it")
        return None


def _may_be_total(number: int, sign: str) -> str:
    return (
        f"row {number} {sign}, and may be no example; remove it, add `--footer-rows COUNT` to "
        "skip the last rows, or `--footer-rows 0` to score it"
    )
