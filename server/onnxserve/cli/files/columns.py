"""What of a model's a table's columns can fill."""

import re
from typing import Any, NamedTuple

from onnxserve.cli.files.column_names import find_places
from onnxserve.cli.files.job import PredictJob
from onnxserve.core.element_types import BY_NAME, ElementType
from onnxserve.core.errors import CommandFailed, quoted, quoted_list

_ID = re.compile(r"(?:^|[\W_])id\W*$|^unnamed: 0$", re.IGNORECASE)


class Row(NamedTuple):
    number: int  # As a spreadsheet counts, from 1; 0 for names that stand in no row.
    cells: list[str]

    @property
    def label(self) -> str:
        return f"row {self.number}" if self.number else "the table"

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def extent(self) -> int:
        """Up to its last cell that has something in it."""
        return max((at for at, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


class Field(NamedTuple):
    """Something of the model's that one column can fill: an input, or one of its features."""

    key: str  # Its name in a request; empty for a column that goes by its place.
    names: tuple[str, ...]  # What a header may call it.
    element: ElementType
    has_default: bool = False
    is_required: bool = True
    categories: frozenset[Any] = frozenset()  # For remarks alone: few servers publish them.


class Column(NamedTuple):
    place: int
    label: str  # How messages name it.
    field: Field


def column_label(header: Row | None, index: int) -> str:
    name = header.cells[index].strip() if header and index < len(header.cells) else ""
    return f"column {index + 1}" + (f" ({quoted(name)})" if name else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def names_an_id(cell: str) -> bool:
    return bool(_ID.search(cell.strip()))


def ask_which_columns(header: Row, spec: dict[str, Any]) -> CommandFailed:
    return CommandFailed(
        f"{header.label} has {quoted_list(header.cells)}; "
        f"say which go to {quoted(spec['name'])}, each with --column NAME"
    )


def fields_of(job: PredictJob) -> list[Field]:
    """Under the model's own names, but for those that `--column` gives."""
    fields, chosen = _own_fields(job), job.table.columns
    spec = unnamed_input(job)
    if chosen and spec and row_width(spec) != 1:
        require_width(spec, len(chosen), "--column names")
        return [Field("", (name,), BY_NAME[spec["element_type"]]) for name in chosen]
    for choice in chosen:
        own, has_sign, name = choice.partition("=")
        places = find_places([field.names for field in fields], [own]) if has_sign else []
        at = next((at for at, found in enumerate(places) if found), None)
        if at is None and spec and len(chosen) == 1:
            at, name = [field.key for field in fields].index(spec["name"]), choice
        if at is None:
            keys = quoted_list([field.key for field in fields])
            raise CommandFailed(f"--column {quoted(choice)} must be INPUT=NAME, for one of {keys}")
        fields[at] = fields[at]._replace(names=(name,), is_required=True)
    return fields


def require_width(spec: dict[str, Any], count: int, subject: str) -> None:
    if (width := row_width(spec)) != count and (width is not None or not count):
        raise CommandFailed(
            f"{subject} {counted(count, 'column')}, and {quoted(spec['name'])} takes "
            f"{width or 'some'}; pick {'it' if width == 1 else 'each'} with --column NAME"
        )


def unnamed_input(job: PredictJob) -> dict[str, Any] | None:
    """The model's only input, if it has no features: one that can take columns in order."""
    inputs = job.main_inputs()
    return inputs[0] if len(inputs) == 1 and "features" not in inputs[0] else None


def row_width(spec: dict[str, Any]) -> int | None:
    """How many cells one row of it takes, if that is fixed."""
    if spec["kind"] not in ("tensor", "optional") or len(spec["shape"]) > 2:
        if spec["optional"]:
            return 0
        raise CommandFailed(f"input {quoted(spec['name'])} is {spec['type']}, which is no table")
    size = spec["shape"][1]["size"] if len(spec["shape"]) == 2 else 1
    return None if size < 0 or spec["unknown_rank"] else int(size)


def _own_fields(job: PredictJob) -> list[Field]:
    fields, defaults = [], job.signature["defaults"]
    main_inputs = job.main_inputs()
    known = {
        (each["input"], each["column"]): each["values"] for each in job.signature["categories"]
    }
    for spec in job.signature["inputs"]:
        if "features" not in spec and row_width(spec) != 1:
            if len(main_inputs) > 1 and spec in main_inputs:
                raise CommandFailed(
                    f"input {quoted(spec['name'])} is {spec['type']}; name its columns under "
                    "`features` in the model's config, or send it as lists in JSON lines or Parquet"
                )
            continue
        aliases = [alias for alias, own in job.signature["aliases"].items() if own == spec["name"]]
        element = BY_NAME[spec["element_type"]]
        for at, key in enumerate(spec.get("features") or [spec["name"]]):
            names = (key,) if "features" in spec else (key, *aliases)
            is_required = key not in defaults and not spec["optional"]
            categories = frozenset(known.get((spec["name"], at), ()))
            fields.append(Field(key, names, element, key in defaults, is_required, categories))
    return fields
