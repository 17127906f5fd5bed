"""Works out where a table begins in a CSV file, and which of its columns feed which input."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from onnxserve.cli.files.csv_numbers import MISSING, is_number
from onnxserve.cli.files.csv_rows import SEPARATORS, CsvFile, Row
from onnxserve.cli.files.job import PredictJob, say
from onnxserve.core.element_types import BY_NAME, ElementType
from onnxserve.core.errors import CommandFailed, quoted, quoted_list

_SAMPLE_ROWS = 50
_PLAIN_WORDS = (*MISSING, "true", "false")


class Field(NamedTuple):
    """Something of the model's that one column can fill: an input, or one of its features."""

    key: str  # Its name in a request; empty for a column that goes by its place.
    names: tuple[str, ...]  # What a header may call it.
    element: ElementType
    has_default: bool
    is_required: bool


class Column(NamedTuple):
    place: int
    label: str  # How messages name it.
    field: Field


class Layout(NamedTuple):
    separator: str
    first_row: int  # The number of the row from which on all are data.
    width: int
    columns: list[Column]


def find_layout(file: CsvFile, job: PredictJob) -> Layout:
    samples = {}
    for separator in file.declared_separator or SEPARATORS:
        rows = samples[separator] = list[Row]()
        # Under the wrong separator quotes look stray. Under the right one, it is said later.
        with contextlib.suppress(CommandFailed):
            rows += itertools.islice(file.rows(separator), _SAMPLE_ROWS)
    if not any(samples.values()):
        list(file.rows(next(iter(samples))))
        raise CommandFailed(f"{file.path} is empty")
    fields, inputs = _fields(job), job.main_inputs()
    headers = (
        (sum(bool(_places(field, row.cells)) for field in fields), -row.number, separator, row)
        for separator, rows in samples.items()
        for row in rows
    )
    # Under a wrong separator, a header of several cells is one cell that matches nothing.
    count, _, separator, header = max(headers, key=lambda each: each[:2])
    if count:
        return _by_name(separator, header, fields, samples[separator])
    if len(inputs) == 1 and "features" not in inputs[0]:
        return _in_order(samples, inputs[0])
    needed = quoted_list([field.key for field in fields if field.is_required] or ["one of its own"])
    rows = max(samples.values(), key=lambda rows: max((len(row.cells) for row in rows), default=0))
    widest = max(rows, key=lambda row: sum(map(bool, row.cells)))
    raise CommandFailed(
        f"no row names the model's columns, {needed}; "
        f"row {widest.number} has {quoted_list(widest.cells)}"
    )


def _fields(job: PredictJob) -> list[Field]:
    fields, defaults = [], job.signature["defaults"]
    main_inputs = job.main_inputs()
    for spec in job.signature["inputs"]:
        if "features" not in spec and _width(spec) not in (1, None):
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
                f"{quoted_list([_label(header, at) for at in places])}"
            )
        if places:
            columns[places[0]] = Column(places[0], _label(header, places[0]), field)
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
        separator = "\0"
    return Layout(separator, header.number + 1, width, list(columns.values()))


def _in_order(samples: dict[str, list[Row]], spec: dict[str, Any]) -> Layout:
    element, width = BY_NAME[spec["element_type"]], _width(spec)
    is_text = element.family == "string"

    def is_data(row: Row) -> bool:
        return (
            is_text
            or any(map(is_number, row.cells))
            or all(_folded(cell) in _PLAIN_WORDS for cell in row.cells)
        )

    def fit(separator: str) -> tuple[int, int]:
        rows = [row.cells for row in samples[separator]]
        readable = sum(all(is_number(cell) or not cell.strip() for cell in cells) for cells in rows)
        return sum(len(cells) == width for cells in rows), 0 if is_text else readable

    separator = max(samples, key=fit)
    rows = samples[separator]
    start = next((at for at, row in enumerate(rows) if is_data(row)), len(rows))
    if start == len(rows):
        raise CommandFailed(
            f"the first {len(rows)} rows have no numbers for {quoted(spec['name'])}"
        )
    # pandas numbers the columns of an array, and by default the rows too.
    names = rows[start].cells[not rows[start].cells[0] :]
    start += (
        not is_text
        and len(names) > 1
        and names == list(map(str, range(len(names))))
        and len(rows) > start + 1
    )
    header = rows[start - 1] if start else None
    cells = rows[start].cells
    found = len(cells)
    while found > (width or found) and not cells[found - 1].strip():
        found -= 1
    skipped = int(
        bool(header and not header.cells[0].strip() and found - 1 == (width or found - 1))
    )
    if found - skipped != (width or found - skipped):
        raise CommandFailed(
            f"row {rows[start].number} has {found} columns, and {quoted(spec['name'])} takes "
            f"{width}; to pick them by name, list them under `features` in the model's config"
        )
    say(
        f"the model names no columns, so {'all but the first' if skipped else 'they'} go to "
        f"{quoted(spec['name'])} in order, from row {rows[start].number} on"
    )
    field = Field("", (), element, has_default=False, is_required=True)
    columns = [Column(at, _label(header, at), field) for at in range(skipped, found)]
    return Layout(separator, rows[start].number, found, columns)


def _label(header: Row | None, index: int) -> str:
    name = header.cells[index].strip() if header and index < len(header.cells) else ""
    return f"column {index + 1}" + (f" ({quoted(name)})" if name else "")
