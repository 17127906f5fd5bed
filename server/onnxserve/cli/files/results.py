"""What a job gives for its rows or pictures, between the server and the output."""

import functools
import io
import itertools
from typing import Any, NamedTuple

import orjson

Columns = dict[str, list[Any]]


_json_line = functools.partial(orjson.dumps, option=orjson.OPT_APPEND_NEWLINE)


class Reject(NamedTuple):
    number: int  # Of its row or picture, from 1.
    reason: str
    cells: list[Any]
    text: str | None = None  # Of a row that could not be split into the table's cells.


class Results(NamedTuple):
    """Those of one chunk, by column. All values are JSON's."""

    numbers: list[int]  # Of the rows that were scored.
    kept: Columns  # Cells of the table itself, by header.
    outputs: Columns
    rejects: list[tuple[Any, ...]]  # Each has the members of a Reject.
    learnt: dict[str, Any]  # What trials have shown of the model up to here.

    @property
    def row_count(self) -> int:
        return len(self.numbers) + len(self.rejects)

    def json_lines(self, keys: list[str] | None = None) -> bytes:
        """An object for each row. `keys` take the place of the columns' names."""
        columns, lines = self.kept | self.outputs, io.BytesIO()
        rows = zip(*columns.values(), strict=True)
        objects = map(dict, map(zip, itertools.repeat(keys or list(columns)), rows))
        lines.writelines(map(_json_line, objects))  # Not joined: each holds a large buffer.
        return lines.getvalue()


class Heading(NamedTuple):
    """What is known of the columns before there is any row."""

    kept: dict[str, str | None]  # With DuckDB's name for its type, where the input declares one.
    outputs: list[dict[str, Any]]  # As in a model's metadata.
