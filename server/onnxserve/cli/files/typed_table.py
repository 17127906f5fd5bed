"""JSON lines or Parquet as a table. Their cells have types of their own, and may hold lists."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

from onnxserve.cli.files.cells import WHICH_DECIMAL, NumberReader
from onnxserve.cli.files.column_names import find_places
from onnxserve.cli.files.columns import Column, Row, fields_of, unnamed_input
from onnxserve.cli.files.columns_by_name import (
    all_but_the_kept,
    columns_by_name,
    count_named,
    kept_places,
)
from onnxserve.cli.files.csv_numbers import is_number
from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.progress import say
from onnxserve.cli.files.table import Chunk
from onnxserve.core.element_types import STRING
from onnxserve.core.errors import quoted

_ONE_CELL = {"kind": "tensor", "shape": [{"size": -1}], "unknown_rank": False}


class TypedFile(Protocol):
    names: list[str]
    types: list[str | None]
    nested: set[int]  # The places of the columns that hold lists or objects.
    count: int

    def chunks(self, size: int, sent: Collection[int], others: Collection[int]) -> Iterator[Chunk]:
        """With no values yet. Cells at other places than these may be left empty."""


class TypedTable:
    def __init__(self, file: TypedFile, job: PredictJob) -> None:
        self._file, self._job = file, job
        self.names, self.types, self.count = file.names, file.types, file.count
        self._texts = NumberReader(job.table.decimal or "point", None)
        self._decimals = NumberReader("point", None)
        if not file.names and not file.count:  # As JSON lines with no line.
            self.names, self.types = (
                list(job.table.kept_columns),
                [None] * len(job.table.kept_columns),
            )
        header = Row(0, self.names)
        self.kept = {self.names[at]: at for at in kept_places(header, job)}
        self.columns = self._columns(header, job) if file.names or file.count else []

    def _columns(self, header: Row, job: PredictJob) -> list[Column]:
        lists = [self.names[at] for at in sorted(self._file.nested)]
        free = [name for name in self.names if name not in self.kept]
        (first, *others), table = job.main_inputs(), job.table
        if not others and not table.columns and len(free) == 1 and free[0] in lists:
            say(f"{quoted(free[0])} goes to {quoted(first['name'])}")
            job = replace(job, table=replace(table, columns=(f"{first['name']}={free[0]}",)))
        inputs = [
            _as_one_cell(spec) if _is_given_whole(spec, lists, job) else spec
            for spec in job.signature["inputs"]
        ]
        job = job.with_signature(job.signature | {"inputs": inputs})
        fields, spec = fields_of(job), unnamed_input(job)
        if spec and not job.table.columns and not count_named(header, fields):
            columns = all_but_the_kept(header, spec, job)
        else:
            columns = columns_by_name(header, fields, job)
        return [each._replace(label=f"column {quoted(self.names[each.place])}") for each in columns]

    def chunks(self, size: int) -> Iterator[Chunk]:
        if not self.count:
            return
        sent = {column.place for column in self.columns}
        others = range(len(self.names)) if self._job.takes_rejects else self.kept.values()
        for chunk in self._file.chunks(size, sent, others):
            cells = list(zip(*chunk.rows, strict=True))
            chunk.values.extend(
                self._values(cells[each.place], each, chunk) for each in self.columns
            )
            chunk.kept.extend(list(cells[at]) for at in self.kept.values())
            yield chunk

    def _values(self, cells: Sequence[Any], column: Column, chunk: Chunk) -> list[Any]:
        """They go as they are, and the server judges them. Text for a number is read here."""
        kinds, family = set(map(type, cells)), column.field.element.family
        for at, cell in enumerate(cells if self._job.task and kinds != {str} else ()):
            if not isinstance(cell, str | None):  # A task would take it for token ids, or a pair.
                chunk.faults.setdefault(at, f"{chunk.place_of(at, column)}; expected text")
        if family == "string" or not kinds & {str, bool}:
            return list(cells)
        texts = [cell if type(cell) is str else "0" for cell in cells]
        numbers = self._texts if self.types[column.place] in (None, "VARCHAR") else self._decimals
        for at, text in enumerate(texts if self._job.table.decimal is None else ()):
            if "," in text and is_number(text):
                chunk.faults.setdefault(at, f"{chunk.place_of(at, column)}; {WHICH_DECIMAL}")
        read = numbers.read(texts, column, chunk)
        return [
            own if type(cell) is str else int(cell) if type(cell) is bool else cell
            for cell, own in zip(cells, read, strict=True)
        ]


def _is_given_whole(spec: dict[str, Any], lists: list[str], job: PredictJob) -> bool:
    """Whether one column of lists holds this input, rather than a column for each value."""
    names = [
        spec["name"],
        *(k for k, own in job.signature["aliases"].items() if own == spec["name"]),
    ]
    for choice in job.table.columns:
        own, has_sign, name = choice.partition("=")
        if has_sign and any(find_places([names], [own])):
            names = [name]
        elif len(job.table.columns) == 1 and job.main_inputs() == [spec]:
            names = [choice]
    return any(find_places([names], lists))


def _as_one_cell(spec: dict[str, Any]) -> dict[str, Any]:
    """A map or a sequence has no type of element to hold its cells to."""
    plain = {key: value for key, value in spec.items() if key != "features"}
    return {"element_type": STRING.name} | plain | _ONE_CELL
