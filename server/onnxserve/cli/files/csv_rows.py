"""Splits a CSV file into rows, with the separator that DuckDB finds.

The rows themselves come from the `csv` module. DuckDB's reader drops empty lines, so it cannot
number rows; it refuses mixed line ends; and once it may pad short rows, an unclosed quote makes
it drop the rest of the file without a word.
"""

import csv
import io
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from onnxserve.cli.files.columns import Row
from onnxserve.cli.files.database import database, path_of
from onnxserve.cli.files.job import TableOptions
from onnxserve.cli.files.source import Source
from onnxserve.core.errors import CommandFailed

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\0"  # For a file of one column.

_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " ", "none": NO_SEPARATOR}
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.I)
_DECIMAL_COMMA = re.compile(r"(?<![^;\t|])[-+0-9. ]*,[0-9]+ *(?![^;\t|])")
_PUNCTUATION = re.compile(r"[,;] ")
_SNIFF = """SELECT if(len(Columns) > 1, Delimiter, ',') FROM sniff_csv(
    ?, all_varchar = true, null_padding = true, strict_mode = false, ignore_errors = true)"""
_NUMBERED_LINE = re.compile(r"[0-9]+[,;]")
_SAMPLE_ROWS = 50
_BLOCK_ROWS = 250
_MAX_SAMPLE_LINE_CHARACTERS = 2**16
_MAX_CELL_CHARACTERS = 16 * 2**20


Line = tuple[int, list[str], str]  # A row's number, its cells less spaces before them, its text.


class Block(NamedTuple):
    numbers: list[int]
    rows: list[list[str]]
    texts: list[str]

    def lines(self) -> Iterator[Line]:
        return zip(self.numbers, self.rows, self.texts, strict=True)

    def part(self, which: slice) -> "Block":
        return Block(self.numbers[which], self.rows[which], self.texts[which])

    def extend(self, other: "Block") -> None:
        self.numbers.extend(other.numbers)
        self.rows.extend(other.rows)
        self.texts.extend(other.texts)


class CsvFile:
    def __init__(self, source: Source, options: TableOptions) -> None:
        self.source, self._options = source, options
        self.has_quotes = options.quotes != "text"
        with source.text(options.encoding) as file:
            declared = _SEPARATOR_LINE.fullmatch(file.readline())
        self._skipped_lines = int(declared is not None)
        told = options.separator or (declared and declared[1])
        self.is_separator_told = bool(told)
        self.separator = _NAMED_SEPARATORS.get(told, told) if told else self._sniffed_separator()
        csv.field_size_limit(_MAX_CELL_CHARACTERS)

    def _sniffed_separator(self) -> str:
        with self.source.text(self._options.encoding) as file:
            lines = itertools.islice(file, max((self._options.header_row or 0) - 1, 0), None)
            head = list(itertools.islice(filter(str.strip, lines), _SAMPLE_ROWS))
        if self.source.format == ".tsv" and "\t" in "".join(head):
            return "\t"
        failure = f"name the separator of {self.source.name} with `--separator MARK`"
        with tempfile.TemporaryFile() as sample, database(failure) as connection:
            sample.write(
                "\n".join([*map(_for_sniffing, head or ["_"]), ""]).encode(errors="replace")
            )
            return str(connection.execute(_SNIFF, [path_of(sample)]).fetchall()[0][0])

    def top_rows(self) -> list[Row]:
        """The first that have anything in them, from `--header-row` on."""
        first, found = self._options.header_row or 0, list[Row]()
        rows = (Row(number, cells) for number, cells, _ in self.rows() if number >= first)
        try:
            found += itertools.islice((row for row in rows if row.filled), _SAMPLE_ROWS)
        except CommandFailed:  # If the table turns out to have one column, a quote may be no fault.
            if not found:
                raise
        if not found or (first and found[0].number != first):
            raise CommandFailed(f"{f'row {first} of ' if first else ''}{self.source.name} is empty")
        return found

    def rows(self) -> Iterator[Line]:
        return itertools.chain.from_iterable(block.lines() for block in self.blocks())

    def blocks(self, skipped_rows: int = 0) -> Iterator[Block]:
        """The rows before a fault are given before it is raised."""
        with self.source.text(self._options.encoding) as file:
            ahead, behind = itertools.tee(itertools.islice(file, self._skipped_lines, None))
            reader, number = self._reader(ahead), 1
            while True:
                rows, failure, lines_before = list[list[str]](), None, reader.line_num
                size = _BLOCK_ROWS if number > skipped_rows else 1
                try:
                    rows += itertools.islice(reader, size)
                except csv.Error as error:
                    failure = _unreadable(number + len(rows), error)
                texts = list(itertools.islice(behind, reader.line_num - lines_before))
                if len(texts) != len(rows):
                    texts = self._texts_by_row(texts, number, len(rows))
                if "\0\0" in "".join(texts):  # In their place may have been any number of rows.
                    number += next(at for at, text in enumerate(texts) if "\0\0" in text)
                    raise CommandFailed(
                        f"row {number} has zero bytes, as a copy that was not finished has"
                    )
                if rows and number > skipped_rows:
                    yield Block(list(range(number, number + len(rows))), rows, texts)
                if failure:
                    raise failure
                if not rows:
                    return
                number += len(rows)

    def _reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            skipinitialspace=self.has_quotes or self.separator != NO_SEPARATOR,
            strict=True,
        )

    def _texts_by_row(self, lines: list[str], first_number: int, row_count: int) -> list[str]:
        """Where some rows have several lines."""
        reader, start, texts = self._reader(lines), 0, []
        for number, cells in enumerate(itertools.islice(reader, row_count), first_number):
            own_lines, start = lines[start : reader.line_num], reader.line_num
            if own_lines[1:]:
                self._check_is_one_row(number, own_lines, len(cells))
            texts.append("".join(own_lines))
        return texts

    def with_spaces(self, cells: list[str], text: str) -> list[str]:
        """A row's cells as they were written, with the spaces before them."""
        if f"{self.separator} " not in text and text[:1] != " ":
            return cells
        if not self.has_quotes or '"' not in text:
            written = text.rstrip("\r\n").split(self.separator)
            return written + cells[len(written) :] if self.separator != " " else cells
        written = next(csv.reader(io.StringIO(text, newline=""), delimiter=self.separator))
        if len(written) != len(cells):  # A space stands before a quote.
            return cells
        pairs = zip(written, cells, strict=True)
        return [own if own.lstrip(" ") == cell else cell for own, cell in pairs]

    def _check_is_one_row(self, number: int, lines: list[str], width: int) -> None:
        """A cell that starts with a quote takes in all rows up to one whose cell ends with one."""
        if width == 1 or self._options.quotes:
            return
        # Prose has commas and semicolons of its own, so there the lines must also be numbered.
        if all(line.count(self.separator) == width - 1 for line in lines) and (
            self.separator not in ",;" or all(map(_NUMBERED_LINE.match, lines))
        ):
            raise CommandFailed(
                f"row {number} has a quoted cell of {len(lines)} lines, and each looks like a "
                "row; add `--quotes text` if they are rows, or `--quotes csv` if it is one cell"
            )


def _unreadable(number: int, error: csv.Error) -> CommandFailed:
    if "field limit" in str(error):
        return CommandFailed(
            f"row {number} has an unclosed quote, or a cell of more than "
            f"{_MAX_CELL_CHARACTERS:,} characters"
        )
    return CommandFailed(
        f"row {number} has a stray or unclosed quote; if quotes do not enclose cells in this "
        "file, add `--quotes text`"
    )


def _for_sniffing(line: str) -> str:
    """Less what DuckDB would take for separators: decimal commas, and punctuation in a cell."""
    line = _DECIMAL_COMMA.sub("0", line[:_MAX_SAMPLE_LINE_CHARACTERS].rstrip("\r\n"))
    plain = _PUNCTUATION.sub("_", line)
    return plain if set(plain) & set(SEPARATORS) else line
