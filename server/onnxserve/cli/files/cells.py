"""Turns a table's cells into the values of a plain JSON request, a column at a time."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import orjson

from onnxserve.cli.files import csv_numbers
from onnxserve.cli.files.columns import Column, Field
from onnxserve.cli.files.progress import say
from onnxserve.cli.files.table import Chunk
from onnxserve.core.errors import quoted_list

WHICH_DECIMAL = "say how to read it with `--decimal point` or `--decimal comma`"

_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_LARGEST_FLOATS = {16: 65504.0, 32: 3.4028235e38, 64: 1.7976931348623157e308}
# With only these in it, a cell means to Python's own readers what it means to `read_number`.
_PLAIN = {
    "point": re.compile(r"[-+0-9 eE.]*"),
    "comma": re.compile(r"[-+0-9 eE,]*"),
    None: re.compile(r"[-+0-9 eE]*"),
}
_SHOW_NO_MARK = re.compile(r"(?:(?:-?[1-9][0-9]{0,2}[.,][0-9]{3}|[^.,\n]*)\n)*+")


def is_unknown_category(value: object, field: Field) -> bool:
    """Text is compared with text alone, and numbers with numbers."""
    known = next(iter(field.categories), None)
    is_comparable = isinstance(value, str if isinstance(known, str) else int | float)
    return known is not None and is_comparable and value not in field.categories


def _has_loose_accents(value: object) -> bool:
    return not unicodedata.is_normalized("NFC", orjson.dumps(value).decode())


class NumberReader:
    """It is shown all of a table's numbers before it reads any."""

    def __init__(self, told_mark: str | None, usual_mark: str | None) -> None:
        """The usual one counts where no number shows which mark stands before the fraction."""
        self._told_mark, self._mark = told_mark, told_mark or usual_mark
        self._shown: set[tuple[int, str]] = set()

    def look_at(self, cells: Sequence[str], place: int) -> None:
        text = "\n".join(cells) + "\n"
        is_known = ("," not in text and (place, "point") in self._shown) or (
            "." not in text and (place, "comma") in self._shown
        )
        has_no_mark = "," not in text and "." not in text
        if self._told_mark or is_known or has_no_mark or _SHOW_NO_MARK.fullmatch(text):
            return
        self._shown.update((place, mark) for mark in map(csv_numbers.mark_shown_by, cells) if mark)
        if marks := {mark for _, mark in self._shown}:
            self._mark = marks.pop() if len(marks) == 1 else None

    def read(self, cells: Sequence[str], column: Column, chunk: Chunk) -> list[Any]:
        """A cell that does not fit becomes None, and a fault of its row."""
        with contextlib.suppress(ValueError):
            return self._read_plain(cells, column)
        values, problems = {}, {}
        plain = list(filter(_PLAIN[self._mark].fullmatch, filter(None, distinct := set(cells))))
        with contextlib.suppress(ValueError):
            values = dict(zip(plain, self._read_plain(plain, column), strict=True))
        for cell in distinct - values.keys():
            try:
                values[cell] = self.read_one(cell, column)
            except ValueError as problem:
                problems[cell] = problem
        for at, cell in enumerate(cells if problems else ()):
            if cell in problems:
                chunk.faults.setdefault(at, f"{chunk.place_of(at, column)}; {problems[cell]}")
        return list(map(values.get, cells))

    def _read_plain(self, cells: Sequence[str], column: Column) -> list[Any]:
        """All at once. Raises ValueError if any of them needs a closer look."""
        element, text = column.field.element, "".join(cells)
        if element.family == "bool" or not _PLAIN[self._mark].fullmatch(text):
            raise ValueError
        if element.family == "float":
            pointed = [cell.replace(",", ".") for cell in cells] if "," in text else cells
            values: list[Any] = list(map(float, pointed))
            highest = _LARGEST_FLOATS.get(element.bits, _LARGEST_FLOATS[64])
            fits = math.hypot(*values) <= highest  # It is no less than the largest.
        else:
            values = list(map(int, cells))
            lowest, highest = element.integer_range
            fits = lowest <= min(values, default=0) and max(values, default=0) <= highest
        if not fits:
            raise ValueError
        return values

    def read_one(self, cell: str, column: Column) -> Any:
        """Raises ValueError that says what was expected."""
        element, word = column.field.element, cell.strip().lower()
        if word in csv_numbers.MISSING and (column.field.has_default or element.family == "float"):
            return None
        if word in csv_numbers.INFINITIES and element.family == "float":
            return csv_numbers.INFINITIES[word]
        if word in _TRUTHS:
            return _TRUTHS[word] if element.family == "bool" else int(_TRUTHS[word])
        if element.family == "bool":
            raise ValueError("expected true or false")
        # Only its own column can show that a mark stands for thousands.
        is_sure = self._told_mark or (column.place, self._mark) in self._shown
        is_doubtful = not is_sure and ("," if self._mark == "point" else ".") in word
        marks = csv_numbers.MARKS if is_doubtful or self._mark is None else [self._mark]
        readings = {n for mark in marks if (n := csv_numbers.read_number(word, mark)) is not None}
        if len(readings) > 1:
            raise ValueError(WHICH_DECIMAL)
        if not readings:
            raise ValueError("expected a number")
        (number,) = readings
        if element.family == "float":
            if abs(float(number)) > _LARGEST_FLOATS.get(element.bits, _LARGEST_FLOATS[64]):
                raise ValueError(f"that is too large for {element.name}")
            return float(number)
        lowest, highest = element.integer_range
        if "e" in word:
            raise ValueError("a spreadsheet has rounded it; save it with all its digits")
        if not lowest <= number <= highest or number != int(number):
            raise ValueError(f"expected a whole number from {lowest} to {highest}")
        return int(number)


class Remarks:
    """Notes on values that are sent, but may not be what the user means. Each is said once."""

    def __init__(self, columns: list[Column]) -> None:
        self._columns, self._said = columns, set[str]()

    def look_at(self, chunk: Chunk) -> None:
        for column, values in zip(self._columns, chunk.values, strict=True):
            if column.field.element.family == "string":
                self._look_at_accents(chunk, column, values)
            elif "missing" not in self._said and not all(values) and None in values:
                gaps = [at for at, value in enumerate(values) if value is None]
                self._say("missing", chunk, column, gaps, "; such cells are sent as missing")
            if column.field.categories and column.label not in self._said:
                self._look_at_categories(chunk, column, values)

    def _look_at_accents(self, chunk: Chunk, column: Column, values: list[Any]) -> None:
        if "accents" not in self._said and _has_loose_accents(values):
            loose = [at for at, value in enumerate(values) if _has_loose_accents(value)]
            note = (
                ", with loose accents; it is sent so, and may not match the same word in the model"
            )
            self._say("accents", chunk, column, loose, note)

    def _look_at_categories(self, chunk: Chunk, column: Column, values: list[Any]) -> None:
        with contextlib.suppress(TypeError):  # Lists are no categories.
            new = set(values) - column.field.categories
            if unknown := {each for each in new if is_unknown_category(each, column.field)}:
                known = quoted_list(list(map(str, sorted(column.field.categories))))
                note = f", the column's first unknown; the model knows {known}"
                places = [at for at, value in enumerate(values) if value in unknown]
                self._say(column.label, chunk, column, places, note)

    def _say(self, kind: str, chunk: Chunk, column: Column, places: list[int], note: str) -> None:
        if sent := [at for at in places if at not in chunk.faults]:
            self._said.add(kind)
            say(chunk.place_of(sent[0], column) + note)
