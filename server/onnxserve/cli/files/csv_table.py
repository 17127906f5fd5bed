"""A CSV file as a table. Each row under the header is an example, is empty, or has a fault."""

import bisect
import collections
import itertools
import operator
import re
from collections.abc import Iterator

from onnxserve.cli.files import csv_totals
from onnxserve.cli.files.cells import NumberReader
from onnxserve.cli.files.columns import Row, column_label, counted
from onnxserve.cli.files.columns_by_name import kept_places
from onnxserve.cli.files.csv_layout import find_layout
from onnxserve.cli.files.csv_numbers import is_number
from onnxserve.cli.files.csv_rows import Block, CsvFile, Line
from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.progress import say
from onnxserve.cli.files.source import Source
from onnxserve.cli.files.table import Chunk
from onnxserve.config.model_config import TOKEN_CLASSIFICATION
from onnxserve.core.errors import CommandFailed, quoted

_SPACES = " \u00a0"  # Around text they are hard to see, and make an unknown category.
_CUT_NUMBER = re.compile(r"[-+]?[0-9]+[.,]")
_FRACTION = re.compile(r"[-+]?[0-9]+([.,][-+0-9eE]*|)")
_MIN_ROWS_COMPARED = 20  # Of fewer, the last too often has the fewest decimals by chance.
_SURVEYED_ROWS = 1000


class CsvTable:
    def __init__(self, source: Source, job: PredictJob) -> None:
        self._file, self._job, self._options = CsvFile(source, job.table), job, job.table
        self._layout = layout = find_layout(self._file, job)
        names = [name.strip() for name in layout.header.cells] if layout.header else []
        self.names = (names + [""] * layout.width)[: layout.width]
        self.types: list[str | None] = ["VARCHAR"] * layout.width
        self.columns = layout.columns
        self.kept = {names[at]: at for at in kept_places(layout.header, job)}
        self._header_names = _as_names(names) if layout.width > 1 else []
        # With no sign either way, 1.234 could be a thousand and more where such people's
        # spreadsheets save it: between semicolons or tabs.
        usual_mark = None if self._file.separator in ";\t" else "point"
        self._numbers = NumberReader(job.table.decimal, usual_mark)
        first_name = re.escape("".join(self._header_names[:1]))
        unusual = rf'[\s\ufeff"]*+(?:|{first_name}|{csv_totals.LABEL})[\s"]*'
        self._is_unusual_start = re.compile(unusual, re.IGNORECASE).fullmatch
        self._has_said_empty = False
        self._faults: dict[int, str] = {}  # By number, of the rows that were read last.
        self._last_fault: str | None = None
        self.count = 0
        self._survey()

    def chunks(self, size: int) -> Iterator[Chunk]:
        sums, left = csv_totals.Sums(self.columns), self.count
        for batch in self._batches(size):
            self._file.source.check_unchanged()
            chunk, left = self._chunk(batch), left - len(batch.rows)
            if self._options.footer_rows is None:
                sums.add(chunk.values)
                fault = None if left else self._last_fault or sums.last_row_fault(batch.numbers[-1])
                if fault:
                    chunk.faults.setdefault(len(batch.rows) - 1, fault)
            yield chunk
        self._file.source.check_unchanged()

    def _chunk(self, batch: Block) -> Chunk:
        numbers, rows, texts = batch
        faults = {bisect.bisect_left(numbers, at): fault for at, fault in self._faults.items()}
        chunk = Chunk(numbers, list(rows), faults, {at: texts[at] for at in faults}, [], [], {})
        cells = written = list(zip(*rows, strict=True))
        if any(each.field.element.family == "string" for each in self.columns):
            whole = "\n" + "\n".join(texts)
            if f"{self._file.separator} " in whole or "\n " in whole:
                written = list(zip(*map(self._file.with_spaces, rows, texts), strict=False))
        for at, column in enumerate(self.columns):
            if column.field.element.family != "string":
                chunk.values.append(self._numbers.read(cells[column.place], column, chunk))
                continue
            own, spaces = written[column.place], "" if self._options.spaces == "keep" else _SPACES
            stripped = list(map(str.strip, own, itertools.repeat(spaces)))
            if stripped != list(own):
                chunk.spaced[at] = list(own)
            has_gaps = "" in stripped or any(map(str.isspace, stripped))
            values = [text if text.strip() else None for text in stripped] if has_gaps else stripped
            chunk.values.append(list(values))
        # An entity's offsets must fit the text that is kept beside it.
        keeps_spaces = self._job.task == TOKEN_CLASSIFICATION and self._options.spaces == "keep"
        chunk.kept.extend(
            list((written if keeps_spaces else cells)[at]) for at in self.kept.values()
        )
        return chunk

    def _survey(self) -> None:
        """Counts the rows and sees how numbers are written, before anything is sent."""
        numeric = [each.place for each in self.columns if each.field.element.family != "string"]
        tail: list[Line] = []
        for batch in self._batches(_SURVEYED_ROWS):
            if self._faults and not self._job.takes_rejects:
                raise CommandFailed(self._faults[min(self._faults)])
            self.count += len(batch.rows)
            tail = [*tail, *batch.part(slice(-2, None)).lines()][-2:]
            # The cells of a row that does not fit may stand under other columns than their own.
            fitting = (cells for number, cells, _ in batch.lines() if number not in self._faults)
            rows = list(fitting) if self._faults else batch.rows
            columns = list(zip(*rows, strict=True))
            for place in numeric if rows else ():
                self._numbers.look_at(columns[place], place)
            last_fault = self._faults.get(tail[-1][0])
        if not tail:
            return
        number, cells, text = tail[-1]
        if text and not text.endswith(("\r", "\n")):
            self._check_is_whole(number, cells, last_fault)
        if self._options.footer_rows is None:
            self._last_fault = self._footer_fault(number, cells, tail[0][0] < number - 1)

    def _batches(self, size: int) -> Iterator[Block]:
        batch = Block([], [], [])
        self._faults.clear()
        for block in self._examples():
            start = 0
            while start < len(block.rows):
                end = start + size - len(batch.rows)
                batch.extend(block.part(slice(start, end)))
                start = end
                if len(batch.rows) == size:
                    yield batch
                    batch = Block([], [], [])
                    self._faults.clear()
        if batch.rows:
            yield batch

    def _examples(self) -> Iterator[Block]:
        """Each is as wide as the table. Empty rows at the end are padding, and shift nothing."""
        width, next_number, separators_only = self._layout.width, self._layout.first_row, 0
        for block in self._above_footer():
            if block.numbers[0] == next_number and self._is_ordinary(block):
                next_number += len(block.rows)
                yield block
                continue
            for number, cells, text in block.lines():
                if not (is_filled := _is_filled(cells)):
                    if len(cells) > 1:
                        separators_only = separators_only or number
                    # `""` alone is how a program writes the empty cell of a table's only column.
                    if width > 1 or len(cells) > 1 or text.isspace():
                        continue
                if number > next_number and self._options.empty_rows == "score":
                    yield from (
                        Block([at], [[""] * width], [""]) for at in range(next_number, number)
                    )
                elif number > next_number:
                    self._skip_empty(separators_only or next_number, has_cells=separators_only > 0)
                next_number, separators_only = number + 1, 0
                if is_filled and (fault := self._fault_of(number, cells)):
                    self._faults[number] = fault
                if is_filled or self._options.empty_rows != "skip":
                    yield Block([number], [(cells + [""] * width)[:width]], [text])

    def _is_ordinary(self, block: Block) -> bool:
        """Whether each of its rows is an example as it stands."""
        if set(map(len, block.rows)) != {self._layout.width}:
            return False
        firsts = list(map(operator.itemgetter(0), block.rows))
        words = "".join(firsts).lower()
        signs = (*csv_totals.LABEL_WORDS, *self._header_names[:1])
        if all(map(str.strip, firsts)) and not any(sign and sign in words for sign in signs):
            return True
        unusual = itertools.compress(block.rows, map(self._is_unusual_start, firsts))
        return all(_is_filled(cells) and not self._fault_of(0, cells) for cells in unusual)

    def _above_footer(self) -> Iterator[Block]:
        blocks = self._file.blocks(skipped_rows=self._layout.first_row - 1)
        footer_rows = self._options.footer_rows
        return _without_last(blocks, footer_rows) if footer_rows else blocks

    def _skip_empty(self, number: int, has_cells: bool) -> None:
        is_by_position = self._job.output_suffix == ".npy"
        may_be_example = self._layout.width == 1 or (has_cells and is_by_position)
        if may_be_example and self._options.empty_rows is None:
            raise CommandFailed(
                f"row {number} is empty, and without it the outputs would not line up with the "
                "rows; add `--empty-rows skip`, or `--empty-rows score` if it is an example"
            )
        if not self._has_said_empty:
            self._has_said_empty = True
            say(f"row {number} is empty; such rows are skipped, and get no row in the output")

    def _fault_of(self, number: int, cells: list[str]) -> str | None:
        width, count = self._layout.width, len(cells)
        if count > width and (extent := Row(number, cells).extent) > width:
            return (
                f"row {number}, column {extent} is {quoted(cells[extent - 1])}, "
                f"but the table has {counted(width, 'column')}"
            )
        if count < width and count < self._layout.least_cells and not self._options.pads_short_rows:
            return (
                f"row {number} ends before {column_label(self._layout.header, count)}, so it "
                "may be cut off; add --pad-short-rows if the rest is empty, or "
                "`--footer-rows COUNT` if it is part of a footer"
            )
        names = self._header_names
        if names and _as_name(cells[0]) == names[0] and _as_names(cells) == names:
            return f"row {number} repeats the header; remove it"
        if width > 1 and self._options.footer_rows != 0:
            return csv_totals.label_fault(number, cells, self.columns)
        return None

    def _check_is_whole(self, number: int, cells: list[str], fault: str | None) -> None:
        """Many a whole file lacks its last line end, so that alone shows nothing.

        One that is cut off has lost rows that no list of rejects could name.
        """
        if fault and "may be cut off" in fault:
            raise CommandFailed(fault)
        cell = cells[-1].strip()
        if len(cells) - 1 <= max(column.place for column in self.columns) and (
            not cell or _CUT_NUMBER.fullmatch(cell) or self._has_fewest_decimals(number, cell)
        ):
            raise CommandFailed(
                f"the file stops in row {number}, "
                f"{column_label(self._layout.header, len(cells) - 1)}, so it may be cut off; "
                "if it is whole, add a line end"
            )

    def _has_fewest_decimals(self, last_number: int, cell: str) -> bool:
        if not (own := _FRACTION.fullmatch(cell)):
            return False
        compared = 0
        lines = itertools.chain.from_iterable(map(Block.lines, self._above_footer()))
        for number, cells, _ in lines:
            if number < last_number and cells and (other := _FRACTION.fullmatch(cells[-1].strip())):
                if len(other[1]) <= len(own[1]):
                    return False
                compared += 1
        return compared >= _MIN_ROWS_COMPARED

    def _footer_fault(self, number: int, cells: list[str], follows_gap: bool) -> str | None:
        is_remark = len(cells) > 1 and Row(number, cells).extent == 1 and not is_number(cells[0])
        if is_remark and (follows_gap or any(column.place for column in self.columns)):
            return (
                f"row {number} has only {quoted(cells[0])}, and may be a footer; add "
                "`--footer-rows COUNT` to skip the last rows, or `--footer-rows 0` to score it"
            )
        return None


def _without_last(blocks: Iterator[Block], footer_rows: int) -> Iterator[Block]:
    """Less the last so many rows that have anything in them."""
    held, filled_count = collections.deque[tuple[Block, int]](), 0
    for block in blocks:
        held.append((block, sum(map(_is_filled, block.rows))))
        filled_count += held[-1][1]
        while filled_count - held[0][1] > footer_rows:
            filled_count -= held[0][1]
            yield held.popleft()[0]
    if filled_count > footer_rows:
        block = held[0][0]
        filled = [at for at, cells in enumerate(block.rows) if _is_filled(cells)]
        end = filled[filled_count - footer_rows - 1] + 1
        yield block.part(slice(end))


def _is_filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _as_name(cell: str) -> str:
    """Files that were joined keep their byte order marks."""
    return cell.strip('\ufeff" ').lower()


def _as_names(cells: list[str]) -> list[str]:
    return list(map(_as_name, cells[: Row(0, cells).extent]))
