"""Turns the rows of a CSV file into the instances of a plain JSON request."""

import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from onnxserve.cli.files import csv_numbers
from onnxserve.cli.files.csv_columns import Column, Field, Layout, counted
from onnxserve.cli.files.csv_rows import CsvFile, Row
from onnxserve.cli.files.job import say
from onnxserve.core.errors import CommandFailed, quoted, quoted_list

_ABSENT = object()
_INFINITIES = {"inf": "Infinity", "-inf": "-Infinity"}  # As pandas writes them, and as JSON does.
_TOTALS = ("total", "totals", "grand total", "sum")
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_LARGEST_FLOATS = {16: 65504.0, 32: 3.4028235e38, 64: 1.7976931348623157e308}


class Record(NamedTuple):
    row: Row
    values: list[Any]  # One for each column of the layout.


def place_of(row: Row, column: Column) -> str:
    """Where a cell is, and what it holds."""
    cell = row.cells[column.place]
    return f"row {row.number}, {column.label} is {quoted(cell) if cell.strip() else 'empty'}"


def is_unknown_category(value: object, field: Field) -> bool:
    """Text is compared with text alone, and numbers with numbers."""
    known = next(iter(field.categories), None)
    is_comparable = isinstance(value, str if isinstance(known, str) else int | float)
    return known is not None and is_comparable and value not in field.categories


class Instances:
    """Making it reads the whole file once."""

    def __init__(
        self, file: CsvFile, layout: Layout, decimal: str | None, needs_text: bool = False
    ) -> None:
        """With `needs_text`, a row is empty if its cell for the model is."""
        self._needs_text = needs_text
        self._file, self._layout, self._said = file, layout, set[str]()
        self.columns = layout.columns
        self.count = 0
        numeric = [each.place for each in self.columns if each.field.element.family != "string"]
        self._shown: set[tuple[int, str | None]] = set()
        for row in self._rows():
            self.count += 1
            self._shown.update((at, csv_numbers.mark_shown_by(row.cells[at])) for at in numeric)
        marks = list({mark for _, mark in self._shown if mark})
        # With no sign either way, 1.234 could be a thousand and more where such people's
        # spreadsheets save it: between semicolons or tabs.
        usual = ["point"] if layout.separator not in ";\t" and not marks else marks
        self._mark = decimal or (usual[0] if len(usual) == 1 else None)
        self._is_told = decimal is not None

    def __iter__(self) -> Iterator[Record]:
        for row in self._rows():
            yield Record(row, [self._value(row, column) for column in self.columns])

    def keyed(self, values: list[Any]) -> Any:
        """A record's values as an instance: by name, unless the columns go in order."""
        if not self.columns[0].field.key:
            return values
        pairs = zip(self.columns, values, strict=True)
        return {column.field.key: value for column, value in pairs if value is not _ABSENT}

    def _say_once(self, kind: str, note: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            say(note)

    def _rows(self) -> Iterator[Row]:
        width, next_number = self._layout.width, self._layout.first_row
        last = max(self.columns, key=lambda column: column.place)
        for row in self._file.rows(self._layout.separator):
            number, cells = row
            if number < next_number:
                continue
            own = cells[last.place : last.place + 1] if self._needs_text else cells
            is_empty = not any(map(str.strip, own))
            if is_empty or number > next_number:
                state = "has no text" if self._needs_text else "is empty"
                note = "such rows are skipped, and get no row in the output"
                self._say_once("gap", f"row {next_number} {state}; {note}")
            next_number = number + 1
            if is_empty:
                continue
            if len(cells) > width and (extent := row.extent) > width:
                raise CommandFailed(
                    f"row {number}, column {extent} is {quoted(cells[extent - 1])}, "
                    f"but the table has {counted(width, 'column')}"
                )
            if cells[0].strip().lower() in _TOTALS:
                self._say_once("total", f"row {number} may be a total; it is scored like any other")
            if len(cells) <= last.place:
                note = "cells that are missing count as empty"
                self._say_once("short", f"row {number} ends before {last.label}; {note}")
            yield Row(number, cells + [""] * (width - len(cells)))

    def _value(self, row: Row, column: Column) -> Any:
        value = self._read(row, column)
        if column.field.categories and is_unknown_category(value, column.field):
            known = quoted_list(list(map(str, sorted(column.field.categories))))
            note = f"{place_of(row, column)}, the column's first unknown; the model knows {known}"
            self._say_once(column.label, note)
        return value

    def _text(self, row: Row, column: Column) -> str:
        cell, known = row.cells[column.place], column.field.categories
        if cell in known:
            return cell
        if not unicodedata.is_normalized("NFC", cell):
            note = "it is sent so, and may not match the same word in the model"
            self._say_once("accents", f"{place_of(row, column)}, with loose accents; {note}")
        text = cell.strip(" \u00a0")  # They are hard to see, and make an unknown category.
        if not text and "" not in known and "nan" in known:
            note = "such cells are sent as 'nan', the model's category for them"
            self._say_once("nan", f"{place_of(row, column)}; {note}")
            return "nan"
        return text

    def _read(self, row: Row, column: Column) -> Any:
        cell, element = row.cells[column.place], column.field.element
        word = cell.strip().lower()
        is_missing = not word if element.family == "string" else word in csv_numbers.MISSING
        if is_missing and column.field.has_default:
            return _ABSENT
        if element.family == "string":
            return self._text(row, column)
        if is_missing and element.family == "float":
            note = "it and any other missing numbers are sent as NaN"
            self._say_once("missing", f"{place_of(row, column)}; {note}")
            return None
        if word in _INFINITIES and element.family == "float":
            return _INFINITIES[word]
        try:
            return self._number(word, column)
        except ValueError as problem:
            raise CommandFailed(f"{place_of(row, column)}; {problem}") from None

    def _number(self, word: str, column: Column) -> bool | int | float:
        """Raises ValueError that says what was expected."""
        element = column.field.element
        if word in _TRUTHS:
            return _TRUTHS[word] if element.family == "bool" else int(_TRUTHS[word])
        if element.family == "bool":
            raise ValueError("expected true or false")
        # Only its own column can show that a mark stands for thousands.
        is_sure = self._is_told or (column.place, self._mark) in self._shown
        is_doubtful = not is_sure and ("," if self._mark == "point" else ".") in word
        marks = csv_numbers.MARKS if is_doubtful or self._mark is None else [self._mark]
        readings = {n for mark in marks if (n := csv_numbers.read_number(word, mark)) is not None}
        if len(readings) > 1:
            raise ValueError("say how to read it with `--decimal point` or `--decimal comma`")
        if not readings:
            raise ValueError("expected a number")
        (number,) = readings
        if element.family == "float":
            if abs(float(number)) > _LARGEST_FLOATS.get(element.bits, float("inf")):
                raise ValueError(f"that is too large for {element.name}")
            return float(number)
        lowest, highest = element.integer_range
        if "e" in word:
            raise ValueError("a spreadsheet has rounded it; save it with all its digits")
        if not lowest <= number <= highest or number != int(number):
            raise ValueError(f"expected a whole number from {lowest} to {highest}")
        return int(number)
