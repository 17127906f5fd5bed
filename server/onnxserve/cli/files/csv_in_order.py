"""The layout of a CSV file for a model that names no columns. In doubt, a row is data."""

import re
from typing import Any

from onnxserve.cli.files.csv_columns import (
    Column,
    Field,
    Layout,
    column_label,
    require_width,
    row_width,
)
from onnxserve.cli.files.csv_numbers import MISSING, is_number
from onnxserve.cli.files.csv_rows import NO_SEPARATOR, Row
from onnxserve.cli.files.job import say
from onnxserve.core.element_types import BY_NAME
from onnxserve.core.errors import CommandFailed, quoted, quoted_list

_PLAIN_WORDS = (*MISSING, "true", "false")
_AMOUNT = re.compile(r"[^\w\s]? ?[0-9][0-9.,]* ?[^\d\s]{0,3}")  # As in $1.50 and 12 kg.


def layout_in_order(
    samples: dict[str, list[Row]], spec: dict[str, Any], is_prose: bool, decimal: str | None
) -> Layout:
    """`samples` are the first rows under each separator."""
    width = row_width(spec)
    element, name = BY_NAME[spec["element_type"]], quoted(spec["name"])
    is_text = element.family == "string"
    separator = max(samples, key=lambda each: _fit(samples[each], width))
    rows = samples[separator]
    if width == 1 and (
        _is_one_text(rows, is_prose) if is_text else _is_one_number(rows, separator, decimal)
    ):
        rows = [Row(each.number, [separator.join(each.cells)]) for each in rows]
        separator = NO_SEPARATOR
    start = 0 if is_text else _first_data_row(rows)
    if start == len(rows):
        raise CommandFailed(f"no row up to row {rows[-1].number} has numbers for {name}")
    header = rows[start - 1] if start else None
    skipped = int(header is not None and not header.cells[0].strip())  # The index of pandas.
    # For text, nothing tells a title from data, so the widest row speaks.
    widest = max(
        rows if is_text else rows[max(start - 1, 0) : start + 1], key=lambda row: row.extent
    )
    found = widest.extent
    if width and not header:
        found = max(found, min(width, len(rows[start].cells)))
    require_width(spec, found - skipped, f"row {widest.number} has")
    if header:
        say(f"row {header.number} is taken for a header: {quoted_list(header.cells)}")
    say(
        f"the model names no columns, so {'all but the first' if skipped else 'they'} go to "
        f"{name} in order, from row {rows[start].number} on"
    )
    if is_text:
        say(f"{quoted(rows[0].cells[0])} is scored too; if it is a header, name it with --column")
    field = Field("", (), element)
    columns = [Column(at, column_label(header, at), field) for at in range(skipped, found)]
    first_row = rows[start - 1].number + 1 if start else 1
    return Layout(separator, header, first_row, found, columns)


def _fit(rows: list[Row], width: int | None) -> tuple[int, ...]:
    """A separator that is in the file goes before one that leaves every row whole."""
    split = [row for row in rows if len(row.cells) > 1]
    readable = sum(all(is_number(cell) or not cell.strip() for cell in row.cells) for row in split)
    return sum(row.extent == width for row in split), readable, len(split)


def _is_one_text(rows: list[Row], is_prose: bool) -> bool:
    """Whether what looks like a separator belongs to the text."""
    counts = {len(row.cells) for row in rows}
    return counts == {1} or (is_prose and len(counts) > 1)


def _is_one_number(rows: list[Row], separator: str, decimal: str | None) -> bool:
    """Whether what looks like a separator is a decimal comma."""
    if all(row.extent == 1 for row in rows):
        return False
    has_lone_header = len(rows[0].cells) == 1 and all(map(_has_values, rows[1:]))
    return separator == "," and (has_lone_header or decimal == "comma")


def _has_values(row: Row) -> bool:
    cells = [cell.strip().lower() for cell in row.cells]
    are_plain = all(cell in _PLAIN_WORDS or _AMOUNT.fullmatch(cell) for cell in cells)
    return are_plain or any(map(is_number, cells))


def _first_data_row(rows: list[Row]) -> int:
    """After the header, if there is one. Above that stand only titles, which are narrower."""
    widest = max(row.filled for row in rows)
    for at, row in enumerate(rows):
        names = row.cells[not row.cells[0].strip() :]
        # pandas numbers the columns of an array.
        is_numbering = len(rows) > at + 1 and names[1:] and names == [*map(str, range(len(names)))]
        is_full = row.filled + (len(names) < len(row.cells)) >= widest
        is_before_gap = at + 1 < len(rows) and rows[at + 1].number > row.number + 1
        if not is_full or (widest == 1 and is_before_gap and not _has_values(row)):
            continue
        if is_numbering or not _has_values(row):
            return at + 1
        break
    return next((at for at, row in enumerate(rows) if _has_values(row)), len(rows))
