"""Where a table lies in a CSV file, and which of its columns feed which input."""

from typing import NamedTuple

from onnxserve.cli.files.csv_rows import Row
from onnxserve.core.element_types import ElementType
from onnxserve.core.errors import quoted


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


def column_label(header: Row | None, index: int) -> str:
    name = header.cells[index].strip() if header and index < len(header.cells) else ""
    return f"column {index + 1}" + (f" ({quoted(name)})" if name else "")
