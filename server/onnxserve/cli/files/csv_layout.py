"""Finds a CSV file's separator and header, and matches its columns to the model's by name."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from typing import Any

from onnxserve.cli.files.csv_columns import Column, Field, Layout, column_label
from onnxserve.cli.files.csv_in_order import layout_in_order
from onnxserve.cli.files.csv_rows import NO_SEPARATOR, SEPARATORS, CsvFile, Row
from onnxserve.cli.files.job import PredictJob, say
from onnxserve.core.element_types import BY_NAME
from onnxserve.core.errors import CommandFailed, quoted, quoted_list

_SAMPLE_ROWS = 50


def find_layout(file: CsvFile, job: PredictJob) -> Layout:
    samples = _samples(file)
    fields, inputs = _fields(job), job.main_inputs()
    headers = [
        (rank, separator, row)
        for separator, rows in samples.items()
        for at, row in enumerate(rows)
        if (rank := _rank_as_header(row, rows[:at], fields))
    ]
    if headers:
        _, separator, header = max(headers, key=lambda each: each[0])
        if header is not samples[separator][0]:
            say(f"row {header.number} is the header, and what stands above it is skipped")
        return _by_name(separator, header, fields, samples[separator])
    if len(inputs) == 1 and "features" not in inputs[0]:
        return layout_in_order(samples, inputs[0], _width(inputs[0]), job.table.decimal)
    needed = quoted_list([field.key for field in fields if field.is_required] or ["one of its own"])
    rows = max(samples.values(), key=lambda rows: max(len(row.cells) for row in rows))
    widest = max(rows, key=lambda row: sum(map(bool, row.cells)))
    raise CommandFailed(
        f"no row names the model's columns, {needed}; "
        f"row {widest.number} has {quoted_list(widest.cells)}"
    )


def _samples(file: CsvFile) -> dict[str, list[Row]]:
    """The first rows, under each separator that gives any."""
    samples, separators = {}, file.declared_separator or SEPARATORS
    for separator in separators:
        rows = list[Row]()
        # Under the wrong separator quotes look stray. Under the right one, it is said later.
        with contextlib.suppress(CommandFailed):
            rows += itertools.islice(file.rows(separator), _SAMPLE_ROWS)
        if rows:
            samples[separator] = rows
    if not samples:
        list(file.rows(separators[0]))
        raise CommandFailed(f"{file.path} is empty")
    return samples


def _rank_as_header(row: Row, above: list[Row], fields: list[Field]) -> tuple[int, ...]:
    """Empty if it is none. Under a wrong separator, a header is one cell that matches nothing."""
    count = sum(bool(_places(field, row.cells)) for field in fields)
    follows_gap = bool(above) and above[-1].number < row.number - 1
    is_wider = all(each.filled < row.filled for each in above)
    # One name may just be a word in the data, which is no wider than the rows before it.
    if not count or (count == 1 and not (is_wider or (follows_gap and len(above) == 1))):
        return ()
    return count, follows_gap and is_wider, -row.number


def _fields(job: PredictJob) -> list[Field]:
    fields, defaults = [], job.signature["defaults"]
    main_inputs = job.main_inputs()
    for spec in job.signature["inputs"]:
        if "features" not in spec and _width(spec) != 1:
            if len(main_inputs) > 1 and spec in main_inputs:
                raise CommandFailed(
                    f"input {quoted(spec['name'])} is {spec['type']}; name its columns under "
                    "`features` in the model's config"
                )
            continue
        aliases = [alias for alias, own in job.signature["aliases"].items() if own == spec["name"]]
        element = BY_NAME[spec["element_type"]]
        for key in spec.get("features") or [spec["name"]]:
            names = (key,) if "features" in spec else (key, *aliases)
            is_required = key not in defaults and not spec["optional"]
            fields.append(Field(key, names, element, key in defaults, is_required))
    return fields


def _width(spec: dict[str, Any]) -> int | None:
    """How many cells one row of it takes, if that is fixed."""
    if spec["kind"] not in ("tensor", "optional") or len(spec["shape"]) > 2:
        if spec["optional"]:
            return 0
        raise CommandFailed(f"input {quoted(spec['name'])} is {spec['type']}, which is no table")
    size = spec["shape"][1]["size"] if len(spec["shape"]) == 2 else 1
    return None if size < 0 or spec["unknown_rank"] else int(size)


def _places(field: Field, cells: Sequence[str]) -> list[int]:
    """Of the cells that name it most exactly. Exporters turn other characters into underscores."""
    for simplified in (str.strip, _folded, lambda text: re.sub(r"[\W_]", "", _folded(text))):
        names = set(map(simplified, field.names)) - {""}
        if places := [at for at, cell in enumerate(cells) if simplified(cell) in names]:
            return places
    return []


def _folded(text: str) -> str:
    return text.strip().casefold()


def _by_name(separator: str, header: Row, fields: list[Field], rows: list[Row]) -> Layout:
    columns: dict[int, Column] = {}
    for field in fields:
        places = _places(field, header.cells)
        if len(places) > 1 or (places and places[0] in columns):
            raise CommandFailed(
                f"in row {header.number}, it is not clear which column is {quoted(field.key)}: "
                f"{quoted_list([column_label(header, at) for at in places])}"
            )
        if places:
            columns[places[0]] = Column(places[0], column_label(header, places[0]), field)
    found = {column.field.key for column in columns.values()}
    if missing := [each.key for each in fields if each.is_required and each.key not in found]:
        raise CommandFailed(
            f"row {header.number} has no column {quoted_list(missing)}; "
            f"it has {quoted_list(header.cells)}"
        )
    if unused := [
        cell for at, cell in enumerate(header.cells) if at not in columns and cell.strip()
    ]:
        say(f"the model has no use for the columns {quoted_list(unused)}")
    width = len(header.cells)
    # With a single column, a decimal comma or a comma in text separates nothing.
    if width == 1 and separator == "," and any(len(row.cells) > 1 for row in rows):
        separator = NO_SEPARATOR
    return Layout(separator, header.number + 1, width, list(columns.values()))
