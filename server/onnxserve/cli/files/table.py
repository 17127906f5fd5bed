"""What a table of any format gives to the code that sends it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import orjson

from onnxserve.cli.files.columns import Column
from onnxserve.core.errors import quoted


class Chunk(NamedTuple):
    """Rows that follow each other. The dictionaries go by a row's index in it."""

    numbers: list[int]
    rows: list[Sequence[Any]]  # Each has a cell for each of the table's columns.
    faults: dict[int, str]  # Why a row does not fit, in words that name it.
    texts: dict[int, str]  # Of rows that could not be split into cells.
    values: list[list[Any]]  # To send: a list for each Column, with None for a missing value.
    kept: list[list[Any]]
    spaced: dict[int, list[str]]  # By the index of a Column: its texts, if spaces were stripped.

    def place_of(self, at: int, column: Column) -> str:
        """Where a cell is, and what it holds."""
        cell = self.rows[at][column.place]
        text = cell if isinstance(cell, str) else orjson.dumps(cell).decode()
        shown = quoted(text) if text.strip() and cell is not None else "empty"
        return f"row {self.numbers[at]}, {column.label} is {shown}"


class Table(Protocol):
    """Making one reads the whole file once."""

    names: list[str]  # Of all its columns; empty text for one that has none.
    types: list[str | None]  # DuckDB's names for theirs, where the file declares them.
    columns: list[Column]  # Those that are sent.
    kept: dict[str, int]  # The places of those that are copied into the output.
    count: int  # Of its rows, with those that do not fit.

    def chunks(self, size: int) -> Iterator[Chunk]: ...
