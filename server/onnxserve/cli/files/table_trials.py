"""Finds out by trial what a model's metadata does not say, and a table's answers depend on."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.progress import say
from onnxserve.cli.files.table import Chunk, Table
from onnxserve.config.model_config import TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION
from onnxserve.core.errors import CommandFailed, quoted_list

Values = tuple[Any, ...]  # Those of one row that are sent.
Outcome = list[Any] | str  # A prediction for each row, or the reason for which they were refused.

_ROUNDING = 1e-3
_MAX_REMEMBERED_CELLS = 10_000


class Trials:
    def __init__(
        self, job: PredictJob, table: Table, send: Callable[[Sequence[Values]], Outcome]
    ) -> None:
        self._columns, self._row_count, self._send = table.columns, table.count, send
        self._texts = [
            at for at, each in enumerate(self._columns) if each.field.element.family == "string"
        ]
        # As JSON, so that a run which goes on from this one decides as this one would have.
        self.learnt: dict[str, Any] = {_null_key(at): False for at in self._texts if job.task}
        self._remarks_on_gaps = job.task in (TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION)
        self._checks_spaces = not job.task and job.table.spaces is None
        self._checks_rows = not job.task and job.table.chunk_rows is None
        self._tried_cells: set[tuple[int, int]] = set()

    def with_empty_texts(self, chunk: Chunk) -> list[Values]:
        """Its rows. An empty cell is missing where the model can be told so, else empty text."""
        columns = list(chunk.values)
        for at in (each for each in self._texts if None in columns[each]):
            gaps = (row for row, value in enumerate(columns[at]) if value is None)
            if (row := next((each for each in gaps if each not in chunk.faults), None)) is None:
                continue
            if self._remarks_on_gaps:
                self._remarks_on_gaps = False
                say(f"{chunk.place_of(row, self._columns[at])}; such cells are sent as empty text")
            if _null_key(at) not in self.learnt:
                values = tuple(column[row] for column in chunk.values)
                self.learnt[_null_key(at)] = self._tries_null(values, at)
            if not self.learnt[_null_key(at)]:
                columns[at] = ["" if value is None else value for value in columns[at]]
        return list(zip(*columns, strict=True))

    def _tries_null(self, values: Values, at: int) -> bool:
        empty = {each: "" for each in self._texts if values[each] is None}
        as_null = self._send([_changed(values, empty | {at: None})])
        if not isinstance(as_null, str):
            return True
        as_empty = self._send([_changed(values, empty)])
        if isinstance(as_empty, str):  # Another cell may be the cause of both refusals.
            return as_null == as_empty or not ("null" in as_null or "missing" in as_null)
        say(f"{self._columns[at].label} has empty cells, which are sent as empty text")
        return False

    def check_spaces(self, chunk: Chunk, rows: list[Values], part: list[int]) -> None:
        """A model that was trained on ` Private` takes `Private` for an unknown category.

        It shows by answering alike for two other paddings, and differently for the file's own.
        """
        padded = self._newly_padded(chunk, rows, part) if self._checks_spaces else {}

        def send(extra: str) -> Outcome:
            return self._send(
                [
                    _changed(rows[row], {at: cell + extra for at, cell in cells.items()})
                    for row, cells in padded.items()
                ]
            )

        if not padded or isinstance(written := send(""), str):
            return
        one, other = (send(" " * count) for count in (2, 3))
        if isinstance(one, str) or isinstance(other, str):
            is_known = [isinstance(one, str) and isinstance(other, str)] * len(padded)
        else:
            triples = zip(written, one, other, strict=True)
            is_known = [_agree(b, c) and not _agree(a, b) for a, b, c in triples]
        if any(is_known):
            row, cells = list(padded.items())[is_known.index(True)]
            raise CommandFailed(
                f"row {chunk.numbers[row]} has spaces around {quoted_list(cells.values())}, and "
                "the model was trained with such; add `--spaces keep`, or `--spaces strip`"
            )

    def _newly_padded(
        self, chunk: Chunk, rows: list[Values], part: list[int]
    ) -> dict[int, dict[int, str]]:
        """The cells with spaces around them, of each row that has one which is not yet tried."""
        if len(self._tried_cells) > _MAX_REMEMBERED_CELLS:
            self._tried_cells.clear()
        new = set()
        for at, cells in chunk.spaced.items():
            for cell, row in {cells[row]: row for row in reversed(part)}.items():
                if (
                    rows[row][at]
                    and cell != rows[row][at]
                    and (at, hash(cell)) not in self._tried_cells
                ):
                    self._tried_cells.add((at, hash(cell)))
                    new.add(row)
        return {
            row: {
                at: cells[row]
                for at, cells in chunk.spaced.items()
                if rows[row][at] and cells[row] != rows[row][at]
            }
            for row in sorted(new)
        }

    def check_rows_are_apart(
        self, chunk: Chunk, rows: list[Values], part: list[int], predictions: list[Any]
    ) -> None:
        """Where a row's answer depends on its neighbours, it would on how the table is cut."""
        if (
            not self._checks_rows
            or "rows_are_apart" in self.learnt
            or not 1 < len(part) < self._row_count
        ):
            return
        self.learnt["rows_are_apart"] = True
        for at in (0, -1):
            alone = self._send([rows[part[at]]])
            if isinstance(alone, str) or _agree(alone, [predictions[at]]):
                continue
            if _agree(alone, self._send([rows[part[at]]])):  # Else the model is random.
                raise CommandFailed(
                    f"row {chunk.numbers[part[at]]} gets another answer alone than among others; "
                    f"add `--chunk-rows 1` to send each alone, or `--chunk-rows {self._row_count}` "
                    "to send all at once"
                )


def _null_key(at: int) -> str:
    return f"takes_null_{at}"


def _changed(values: Values, changes: dict[int, Any]) -> Values:
    return tuple(changes.get(at, value) for at, value in enumerate(values))


def _agree(one: Any, other: Any) -> bool:
    """But for the rounding of a merged run."""
    if isinstance(one, dict) and isinstance(other, dict):
        one, other = list(one.items()), list(other.items())
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_agree, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_ROUNDING, abs_tol=_ROUNDING)
    return bool(one == other)
