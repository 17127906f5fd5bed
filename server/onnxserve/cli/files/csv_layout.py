"""Finds a CSV file's separator and header, and matches its columns to the model's by name."""

import contextlib
import itertools

from onnxserve.cli.files.csv_columns import (
    Column,
    Field,
    Layout,
    column_label,
    fields_of,
    row_width,
    unnamed_input,
)
from onnxserve.cli.files.csv_in_order import layout_in_order
from onnxserve.cli.files.csv_names import find_places
from onnxserve.cli.files.csv_rows import NO_SEPARATOR, SEPARATORS, CsvFile, Row
from onnxserve.cli.files.job import PredictJob, say
from onnxserve.core.errors import CommandFailed, quoted, quoted_list

_SAMPLE_ROWS = 50
_ADVICE = "--column picks them by other names"


def find_layout(file: CsvFile, job: PredictJob) -> Layout:
    samples, fields = _samples(file), fields_of(job)
    headers = [
        (rank, separator, row)
        for separator, rows in samples.items()
        for at, row in enumerate(rows)
        if fields and (rank := _rank_as_header(rows, at, fields))
    ]
    if headers:
        _, separator, header = max(headers, key=lambda each: each[0])
        if header is not samples[separator][0]:
            say(f"row {header.number} is the header, and what stands above it is skipped")
        layout = _by_name(separator, header, fields)
        used = {column.place for column in layout.columns} | set(kept_places(layout, job))
        if unused := [c for at, c in enumerate(header.cells) if at not in used and c.strip()]:
            say(f"the model has no use for the columns {quoted_list(unused)}")
        return layout
    if not job.table.columns and (spec := unnamed_input(job)):
        return layout_in_order(samples, spec, row_width(spec), job.table.decimal)
    needed = [field.names[0] for field in fields if field.is_required] or ["one of its own"]
    rows = max(samples.values(), key=lambda rows: max(len(row.cells) for row in rows))
    widest = max(rows, key=lambda row: row.filled)
    raise CommandFailed(
        f"no row names the model's columns, {quoted_list(needed)}; "
        f"row {widest.number} has {quoted_list(widest.cells)}; {_ADVICE}"
    )


def kept_places(layout: Layout, job: PredictJob) -> list[int]:
    """Of the columns that `--keep` copies into the output."""
    names, cells = job.table.kept_columns, layout.header.cells if layout.header else []
    found = find_places([(name,) for name in names], cells)
    for name, places in zip(names, found, strict=True):
        if len(places) != 1:
            raise CommandFailed(
                f"--keep {quoted(name)} must name one column; the header has {quoted_list(cells)}"
            )
    return [places[0] for places in found]


def _samples(file: CsvFile) -> dict[str, list[Row]]:
    """The first rows that have something in them, under each separator that gives any."""
    samples, separators = {}, file.declared_separator or SEPARATORS
    for separator in separators:
        rows, filled = list[Row](), (row for row in file.rows(separator) if row.filled)
        # Under the wrong separator quotes look stray. Under the right one, it is said later.
        with contextlib.suppress(CommandFailed):
            rows += itertools.islice(filled, _SAMPLE_ROWS)
        if rows:
            samples[separator] = rows
    if not samples:
        list(file.rows(separators[0]))
        raise CommandFailed(f"{file.path} is empty")
    return samples


def _rank_as_header(rows: list[Row], at: int, fields: list[Field]) -> tuple[int, ...]:
    """Empty if it is none. Under a wrong separator, a header is one cell that matches nothing."""
    above, row, below = rows[:at], rows[at], rows[at + 1 :]
    count = sum(map(bool, find_places([field.names for field in fields], row.cells)))
    follows_gap = bool(above) and above[-1].number < row.number - 1
    is_wider = all(each.filled < row.filled for each in above)
    if count == 1 and above:
        # One name may just be a word in the data. Under titles, a table is wider, and even.
        is_even = bool(below) and all(len(each.cells) == len(row.cells) for each in below)
        count = (is_wider and is_even) or (follows_gap and len(above) == 1)
    return (count, follows_gap and is_wider, -row.number) if count else ()


def _by_name(separator: str, header: Row, fields: list[Field]) -> Layout:
    columns: dict[int, Column] = {}
    missing = []
    found = find_places([field.names for field in fields], header.cells)
    for field, places in zip(fields, found, strict=True):
        if len(places) > 1 or (places and places[0] in columns):
            rivals = [quoted(columns[places[0]].field.names[0])] if len(places) == 1 else []
            raise CommandFailed(
                f"in row {header.number}, it is not clear which column is "
                f"{' and which '.join([quoted(field.names[0]), *rivals])}: "
                f"{' or '.join(column_label(header, at) for at in places[:3])}; {_ADVICE}"
            )
        if places:
            columns[places[0]] = Column(places[0], column_label(header, places[0]), field)
        elif field.is_required:
            missing.append(field.names[0])
    if missing:
        raise CommandFailed(
            f"row {header.number} has no column {quoted_list(missing)}; "
            f"it has {quoted_list(header.cells)}; {_ADVICE}"
        )
    # Between commas, a cell under no name may be the rest of a number or a text.
    width = header.extent if separator == "," else len(header.cells)
    if len(header.cells) == 1:  # So a comma in the rows separates nothing.
        separator = NO_SEPARATOR
    return Layout(separator, header, header.number + 1, width, list(columns.values()))
