"""Turns the rows of a CSV file into the instances of a plain JSON request."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from onnxserve.cli.files import csv_numbers
from onnxserve.cli.files.csv_columns import Column, Layout
from onnxserve.cli.files.csv_rows import CsvFile, Row
from onnxserve.cli.files.job import say
from onnxserve.core.errors import CommandFailed, quoted

_ABSENT = object()
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_LARGEST_FLOATS = {16: 65504.0, 32: 3.4028235e38, 64: 1.7976931348623157e308}


class Record(NamedTuple):
    row: Row
    values: list[Any]  # One for each column of the layout.


class Instances:
    """Making it reads the whole file once."""

    def __init__(self, file: CsvFile, layout: Layout, decimal: str | None) -> None:
        self._file, self._layout, self._has_said_empty = file, layout, False
        self.columns = layout.columns
        shown: set[tuple[int, str | None]] = set()
        self.count = last_number = first_gap = 0
        for row in self._rows():
            self.count += 1
            shown.update(enumerate(map(csv_numbers.mark_shown_by, row.cells)))
            if last_number and row.number > last_number + 1:
                first_gap = first_gap or last_number + 1
            last_number = row.number
        if first_gap:
            say(f"row {first_gap} is empty; empty rows are skipped, and get no row in the output")
        self._shown = shown
        marks = [mark for mark in csv_numbers.MARKS if any(mark == each for _, each in shown)]
        # With no sign either way, only semicolons suggest that 1.234 could be a thousand and more.
        usual = ["point"] if layout.separator != ";" and not marks else marks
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

    def _rows(self) -> Iterator[Row]:
        width = self._layout.width
        for number, cells in self._file.rows(self._layout.separator):
            if number < self._layout.first_row:
                continue
            if extra := next((at for at in range(width, len(cells)) if cells[at].strip()), None):
                raise CommandFailed(
                    f"row {number}, column {extra + 1} is {quoted(cells[extra])}, "
                    f"but the table has {width} columns"
                )
            yield Row(number, cells + [""] * (width - len(cells)))

    def _value(self, row: Row, column: Column) -> Any:
        cell, element = row.cells[column.place], column.field.element
        word = cell.strip().lower()
        is_missing = not word if element.family == "string" else word in csv_numbers.MISSING
        if is_missing and column.field.has_default:
            return _ABSENT
        if element.family == "string":
            return cell.strip(" \u00a0")  # They are hard to see, and make an unknown category.
        if is_missing and element.family == "float":
            if not self._has_said_empty:
                self._has_said_empty = True
                say(f"row {row.number}, {column.label} is empty; empty numbers are sent as NaN")
            return None
        try:
            return self._number(word, column)
        except ValueError as problem:
            found = quoted(cell) if word else "empty"
            raise CommandFailed(f"row {row.number}, {column.label} is {found}; {problem}") from None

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
