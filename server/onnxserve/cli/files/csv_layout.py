"""Finds a CSV file's header, and which of its columns feed which input. In doubt, it asks."""

import re
from typing import Any, NamedTuple

from onnxserve.cli.files.column_names import ALIKE, find_places
from onnxserve.cli.files.columns import (
    Column,
    Field,
    Row,
    ask_which_columns,
    column_label,
    fields_of,
    names_an_id,
    require_width,
    row_width,
    unnamed_input,
)
from onnxserve.cli.files.columns_by_name import (
    all_but_the_kept,
    column_advice,
    columns_by_name,
    count_named,
)
from onnxserve.cli.files.csv_numbers import INFINITIES, MISSING, is_number
from onnxserve.cli.files.csv_rows import NO_SEPARATOR, SEPARATORS, CsvFile
from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.progress import say
from onnxserve.core.element_types import BY_NAME, STRING
from onnxserve.core.errors import CommandFailed, quoted, quoted_list

# What programs write where a number should be. A row of these is no header.
_PLAIN_WORDS = (*MISSING, *INFINITIES, "true", "false", "none", "<na>", "-nan", "\\n")
_FAILED_FORMULA = re.compile(r"#[\w/]+[!?]")  # As in #DIV/0!
_AMOUNT = re.compile(r"[^\w\s]? ?[0-9][0-9.,]* ?[^\d\s]{0,3}")  # As in $1.50 and 12 kg.
_MAX_TITLE_ROWS = 2


class Layout(NamedTuple):
    header: Row | None
    width: int
    columns: list[Column]

    @property
    def first_row(self) -> int:
        return self.header.number + 1 if self.header else 1

    @property
    def least_cells(self) -> int:
        """How many a whole row has."""
        named = self.header.extent if self.header else self.width
        return max(named, *(column.place + 1 for column in self.columns))


def find_layout(file: CsvFile, job: PredictJob) -> Layout:
    """Where the table has one column, it leaves `file` with no separator."""
    fields, spec, options = fields_of(job), unnamed_input(job), job.table
    is_told = bool(options.columns or options.kept_columns or options.header_row)
    if options.header_row == 0 and (is_told or not spec):
        raise CommandFailed("--header-row 0 leaves no names to find the columns by")
    takes_one_text = spec and spec["element_type"] == "string" and row_width(spec) == 1
    if takes_one_text and not is_told and _is_read_by_lines(file, fields, options.header_row):
        return Layout(None, 1, [Column(0, column_label(None, 0), Field("", (), STRING))])
    rows = file.top_rows()
    try:
        return _layout_of(rows, file, fields, job)
    except CommandFailed as error:
        others = set(SEPARATORS) - {file.separator}
        if file.is_separator_told or not others & set("".join(rows[0].cells + rows[-1].cells)):
            raise
        raise CommandFailed(f"{error}; if it was split wrongly, add `--separator MARK`") from None


def _is_read_by_lines(file: CsvFile, fields: list[Field], header_row: int | None) -> bool:
    """A `.txt` file is a text on each line, quotes and all, unless it has a header or columns."""
    if file.source.format != ".txt" or (file.is_separator_told and file.separator != NO_SEPARATOR):
        return False
    before = file.separator, file.has_quotes
    file.separator, file.has_quotes = NO_SEPARATOR, False
    lines = [row.cells[0] for row in file.top_rows()]
    first = Row(1, [cell for cell in lines[0].split(before[0]) if cell.strip()[-1:] not in ".!?"])
    # Sentences have a space after a comma, where tables have none.
    split = re.compile(rf'{re.escape(before[0])}(?![ "]|$|(?<=[0-9],)[0-9]{{3}}\b)')
    has_columns = 2 * sum(bool(split.search(line)) for line in lines) >= len(lines)
    is_named = header_row is None and count_named(first, fields)
    if not file.is_separator_told and (has_columns or is_named):
        file.separator, file.has_quotes = before
        return False
    return True


def _layout_of(rows: list[Row], file: CsvFile, fields: list[Field], job: PredictJob) -> Layout:
    spec, options = unnamed_input(job), job.table
    # Where the user has said which row it is, no other can be the header.
    candidates = rows if options.header_row is None else rows[: int(options.header_row > 0)]
    kept = [Field("", (name,), STRING) for name in options.kept_columns]
    if header := _header_among(candidates, fields):
        found = find_places([field.names for field in fields], header.cells, ALIKE)
        pairs = zip(fields, found, strict=True)
        numeric = [at for field, places in pairs if field.element is not STRING for at in places]
        _check_titles(rows, header, numeric, is_named=bool(options.columns))
        columns = columns_by_name(header, fields, job)
    elif not spec or options.columns:
        needed = [field.names[0] for field in fields if field.is_required] or ["one of its own"]
        widest = max(rows, key=lambda row: row.filled)
        raise CommandFailed(
            f"no row names the model's columns, {quoted_list(needed)}; "
            f"row {widest.number} has {quoted_list(widest.cells)}; {column_advice(job)}"
        )
    elif header := _header_among(candidates, kept):
        columns = all_but_the_kept(header, spec, job)
        numeric = [each.place for each in columns if each.field.element is not STRING]
        _check_titles(rows, header, numeric, is_named=False)
    else:
        return _in_order(rows, file, spec, job)
    # Between commas, a cell under no name may be the rest of a number or a text.
    width = header.extent if file.separator == "," else len(header.cells)
    if len(header.cells) == 1:  # So a comma in the rows separates nothing.
        file.separator = NO_SEPARATOR
    return Layout(header, width, columns)


def _header_among(rows: list[Row], fields: list[Field]) -> Row | None:
    """The first that has the most names, unless that is a title above a wider one."""
    named = [(count, row) for row in rows if (count := count_named(row, fields))]
    if not named:
        return None
    return max(named, key=lambda each: (each[0], each[1].filled > 1, -each[1].number))[1]


def _check_titles(rows: list[Row], header: Row, numeric: list[int], is_named: bool) -> None:
    """What stands above the header is skipped, so it must not be able to be an example.

    `numeric` are the places of the columns that are sent as numbers.
    """
    if not (above := rows[: rows.index(header)]):
        return
    is_near_top = len(above) <= _MAX_TITLE_ROWS
    is_set_apart = above[-1].number < header.number - 1 or (is_named and is_near_top)
    for row in (each for each in above if len(each.cells) >= header.extent):
        cells = [row.cells[at] for at in numeric if row.cells[at].strip().lower() not in MISSING]
        may_be_example = cells and all(map(is_number, cells))
        if not numeric:
            may_be_example = row.filled >= header.filled and not is_set_apart
        if may_be_example:
            raise CommandFailed(
                f"row {header.number} looks like the header, but row {row.number} above it may be "
                f"an example; add `--header-row {header.number}` to skip what is above, "
                "`--header-row 0` if there is no header, or --column NAME if it is another row"
            )
    say(f"row {header.number} is the header, and what stands above it is skipped")


def _in_order(rows: list[Row], file: CsvFile, spec: dict[str, Any], job: PredictJob) -> Layout:
    """For a model that names no columns."""
    width, element, told_row = row_width(spec), BY_NAME[spec["element_type"]], job.table.header_row
    is_text = element.family == "string"
    is_comma_within = job.table.decimal == "comma" or _is_one_column(rows, is_text, bool(told_row))
    if width == 1 and file.separator == "," and not file.is_separator_told and is_comma_within:
        file.separator = NO_SEPARATOR
        rows = file.top_rows()
    if told_row is not None:
        header = rows[0] if told_row else None
    else:
        header = None if is_text else _header_above_numbers(rows)
    if header and any(map(names_an_id, header.cells)):
        raise ask_which_columns(header, spec)
    skipped = int(header is not None and not header.cells[0].strip())  # The index of pandas.
    top = rows[rows.index(header) :][:2] if header else rows[: None if is_text else 1]
    widest = max(top, key=lambda row: row.extent)
    found = max(widest.extent, min(width, len(rows[0].cells)) if width and not header else 0)
    if is_text and found > 1 == width and not file.is_separator_told:
        raise CommandFailed(
            f"row {widest.number} has {found} columns, and {quoted(spec['name'])} takes 1; pick it "
            "with --column NAME, or add `--separator none` if each row is one text"
        )
    require_width(spec, found - skipped, f"row {widest.number} has")
    if told_row is None and (is_text or (header and not skipped and not _has_words(header))):
        # A header that is scored shifts every row, and a row that is taken for one is lost.
        row = header or rows[0]
        raise CommandFailed(
            f"row {row.number} has {quoted_list(row.cells)}, and may be a header or an example; "
            f"add `--header-row {row.number}`, or `--header-row 0` if there is no header"
        )
    if header:
        say(f"row {header.number} is taken for a header: {quoted_list(header.cells)}")
    say(
        f"the model names no columns, so {'all but the first' if skipped else 'they'} go to "
        f"{quoted(spec['name'])} in order, from row {header.number + 1 if header else 1} on"
    )
    field = Field("", (), element)
    columns = [Column(at, column_label(header, at), field) for at in range(skipped, found)]
    return Layout(header, found, columns)


def _is_one_column(rows: list[Row], is_text: bool, has_header: bool) -> bool:
    """Under a header of one cell, a comma is part of a text or of a number."""
    if rows[0].cells[1:] or set(rows[0].cells[0]) & set(";\t|"):
        return False
    if is_text:
        return has_header or 2 * sum(len(row.cells) == 1 for row in rows) > len(rows)
    return all(map(_has_values, rows[1:]))


def _header_above_numbers(rows: list[Row]) -> Row | None:
    """Above it stand only titles, which are narrower or set apart by an empty row."""
    widest = max(row.filled for row in rows)
    for row, following in zip(rows, [*rows[1:], None], strict=True):
        names = row.cells[not row.cells[0].strip() :]
        # pandas numbers the columns of an array.
        is_numbering = following and names[1:] and names == [*map(str, range(len(names)))]
        is_before_gap = following and following.number > row.number + 1
        is_full = row.filled + (len(names) < len(row.cells)) >= widest
        if not is_full or (widest == 1 and is_before_gap and not _has_values(row)):
            continue
        if is_numbering or not _has_values(row):
            _check_titles(rows, row, list(range(row.extent)), is_named=False)
            return row
        break
    first_data = next((at for at, row in enumerate(rows) if _has_values(row)), len(rows))
    return rows[first_data - 1] if first_data else None


def _has_words(row: Row) -> bool:
    return any(
        re.search(r"[^\W\d_]", cell) and cell.strip().lower() not in MISSING for cell in row.cells
    )


def _has_values(row: Row) -> bool:
    cells = [cell.strip().lower() for cell in row.cells]
    are_plain = all(
        cell in _PLAIN_WORDS or _AMOUNT.fullmatch(cell) or _FAILED_FORMULA.fullmatch(cell)
        for cell in cells
    )
    return are_plain or any(map(is_number, cells))
