"""Finds the model's columns, and those to keep, by the names in a table's header."""

import re
import shlex
from typing import Any

from onnxserve.cli.files.column_names import ALIKE, SAME_BUT_FOR_UNIT, find_places
from onnxserve.cli.files.columns import (
    Column,
    Field,
    Row,
    ask_which_columns,
    column_label,
    names_an_id,
    require_width,
    unnamed_input,
)
from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.progress import say
from onnxserve.core.element_types import BY_NAME
from onnxserve.core.errors import CommandFailed, quoted, quoted_list
from onnxserve.core.names import as_skl2onnx_spells


def count_named(header: Row, fields: list[Field]) -> int:
    return sum(map(bool, find_places([field.names for field in fields], header.cells, ALIKE)))


def column_advice(job: PredictJob) -> str:
    if unnamed_input(job):
        return "--column takes a name from the header"
    return "--column INPUT=NAME takes one by another name"


def columns_by_name(header: Row, fields: list[Field], job: PredictJob) -> list[Column]:
    columns: dict[int, Column] = {}
    missing = []
    names = [field.names for field in fields]
    found = find_places(names, header.cells, SAME_BUT_FOR_UNIT)
    alike = find_places(names, header.cells, ALIKE)
    for field, places, similar in zip(fields, found, alike, strict=True):
        if similar and not places:
            raise _only_alike(header, similar[0], field)
        if len(places) > 1 or (places and places[0] in columns):
            rivals = [quoted(columns[places[0]].field.names[0])] if len(places) == 1 else []
            raise CommandFailed(
                f"in {header.label}, it is not clear which column is "
                f"{' and which '.join([quoted(field.names[0]), *rivals])}: "
                f"{' or '.join(column_label(header, at) for at in places[:3])}; "
                + column_advice(job)
            )
        if places:
            columns[places[0]] = Column(places[0], column_label(header, places[0]), field)
            _remark_on_lost_signs(header.cells[places[0]].strip(), field)
        elif field.is_required:
            missing.append(field.names[0])
        elif field.has_default:
            say(f"no column is {quoted(field.names[0])}, so every row gets its default")
    if missing:
        raise CommandFailed(
            f"{header.label} has no column {quoted_list(missing)}; "
            f"it has {quoted_list(header.cells)}; {column_advice(job)}"
        )
    used = {*columns, *kept_places(header, job)}
    if unused := [cell for at, cell in enumerate(header.cells) if at not in used and cell.strip()]:
        say(f"the model has no use for the columns {quoted_list(unused)}")
    return list(columns.values())


def kept_places(header: Row | None, job: PredictJob) -> list[int]:
    """Of the columns that `--keep` copies into the output."""
    names, cells = job.table.kept_columns, header.cells if header else []
    found = find_places([(name,) for name in names], cells)
    for name, places in zip(names, found, strict=True):
        if len(places) != 1:
            raise CommandFailed(
                f"--keep {quoted(name)} must name one column; the header has {quoted_list(cells)}"
            )
    return [places[0] for places in found]


def all_but_the_kept(header: Row, spec: dict[str, Any], job: PredictJob) -> list[Column]:
    """For a model that names no columns."""
    kept = kept_places(header, job)
    places = [at for at, cell in enumerate(header.cells) if cell.strip() and at not in kept]
    places = [0] if len(header.cells) == 1 else places
    beside = "beside those that are kept, " if kept else ""
    require_width(spec, len(places), f"{beside}{header.label} has")
    names = quoted_list([header.cells[at] for at in places])
    # People keep what is scored too. Then what is left is an id, or some other text.
    is_one_text = spec["element_type"] == "string" and len(header.cells) > 1
    if any(names_an_id(header.cells[at]) for at in places) or is_one_text:
        raise ask_which_columns(header, spec)
    say(f"the model names no columns, so {names} go to {quoted(spec['name'])} in order")
    field = Field("", (), BY_NAME[spec["element_type"]])
    return [Column(at, column_label(header, at), field) for at in places]


def _only_alike(header: Row, place: int, field: Field) -> CommandFailed:
    cell = header.cells[place].strip()
    choice = shlex.quote(f"{field.key}={cell}" if field.key else cell)
    return CommandFailed(
        f"in {header.label}, {column_label(header, place)} is like {quoted(field.names[0])}, "
        f"but a unit or a sign differs; if the model was trained on it, add --column {choice}"
    )


def _remark_on_lost_signs(cell: str, field: Field) -> None:
    spelled = as_skl2onnx_spells(cell)
    if re.search(r"[^\w\s()\[\].+-]", cell) and field.names == (spelled,):
        say(f"{quoted(cell)} goes to {quoted(spelled)}, whose name has lost its signs")
