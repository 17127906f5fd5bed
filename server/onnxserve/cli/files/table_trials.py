"""Finds out by trial what a model's metadata does not say, and a table's answers depend on."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from onnxserve.cli.files.csv_instances import SPACES, Instances, Record, as_written, place_of
from onnxserve.cli.files.job import PredictJob, say
from onnxserve.config.model_config import TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION
from onnxserve.core.errors import CommandFailed, quoted_list

Prediction = dict[str, Any]  # One row's outputs, by name.
Outcome = list[Prediction] | str  # One for each row, or the reason for which they were refused.

_ROUNDING = 1e-3


class Trials:
    def __init__(
        self, job: PredictJob, instances: Instances, send: Callable[[Sequence[list[Any]]], Outcome]
    ) -> None:
        self._columns, self._row_count, self._send = instances.columns, instances.count, send
        self._texts = [
            at for at, each in enumerate(self._columns) if each.field.element.family == "string"
        ]
        self._takes_null = dict.fromkeys(self._texts, False) if job.task else {}
        self._remarks_on_gaps = job.task in (TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION)
        self._checks_spaces = not job.task and job.table.spaces is None
        self._checks_rows = not job.task and job.table.chunk_rows is None

    def with_empty_texts(self, record: Record) -> Record:
        """An empty cell is missing where the model has a way to say so, and else empty text."""
        gaps = [at for at in self._texts if record.values[at] is None]
        if gaps and self._remarks_on_gaps:
            self._remarks_on_gaps = False
            say(
                f"{place_of(record.row, self._columns[gaps[0]])}; such cells are sent as empty text"
            )
        for at in gaps:
            if at not in self._takes_null:
                self._takes_null[at] = self._tries_null(record, at, gaps)
        empty = {at: "" for at in gaps if not self._takes_null[at]}
        return record._replace(values=_changed(record, empty)) if empty else record

    def _tries_null(self, record: Record, at: int, gaps: list[int]) -> bool:
        empty = dict.fromkeys(gaps, "")
        as_null = self._send([_changed(record, empty | {at: None})])
        if not isinstance(as_null, str):
            return True
        as_empty = self._send([_changed(record, empty)])
        if isinstance(as_empty, str):  # Another cell may be the cause of both refusals.
            return as_null == as_empty or not ("null" in as_null or "missing" in as_null)
        say(f"{self._columns[at].label} has empty cells, which are sent as empty text")
        return False

    def check_spaces(self, chunk: Sequence[Record]) -> None:
        """A model that was trained on ` Private` takes `Private` for an unknown category.

        It shows by answering alike for two other paddings, and differently for the file's own.
        """
        padded = [(each, cells) for each in chunk if (cells := self._padded_cells(each))]

        def send(extra: str, rows: list[tuple[Record, dict[int, str]]]) -> Outcome:
            return self._send(
                [_changed(each, {at: cells[at] + extra for at in cells}) for each, cells in rows]
            )

        if not padded or isinstance(written := send("", padded), str):
            return
        one, other = (send(" " * count, padded) for count in (2, 3))
        if isinstance(one, str) or isinstance(other, str):
            is_known = [isinstance(one, str) and isinstance(other, str)] * len(padded)
        else:
            triples = zip(written, one, other, strict=True)
            is_known = [_agree(b, c) and not _agree(a, b) for a, b, c in triples]
        if any(is_known):
            record, cells = padded[is_known.index(True)]
            raise CommandFailed(
                f"row {record.row.number} has spaces around {quoted_list(cells.values())}, and "
                "the model was trained with such; add `--spaces keep`, or `--spaces strip`"
            )

    def _padded_cells(self, record: Record) -> dict[int, str]:
        places = self._texts if self._checks_spaces else []
        cells = {
            at: as_written(record.row, self._columns[at]) for at in places if record.values[at]
        }
        return {at: cell for at, cell in cells.items() if cell != cell.strip(SPACES)}

    def check_rows_are_apart(self, part: Sequence[Record], predictions: list[Prediction]) -> None:
        """Where a row's answer depends on its neighbours, it would on how the table is cut."""
        if not self._checks_rows or not 1 < len(part) < self._row_count:
            return
        self._checks_rows = False
        for at in (0, -1):
            alone = self._send([part[at].values])
            if isinstance(alone, str) or _agree(alone, [predictions[at]]):
                continue
            if _agree(alone, self._send([part[at].values])):  # Else the model is random.
                raise CommandFailed(
                    f"row {part[at].row.number} gets another answer alone than among others; add "
                    f"`--chunk-rows 1` to send each alone, or `--chunk-rows {self._row_count}` to "
                    "send all at once"
                )


def _changed(record: Record, changes: dict[int, Any]) -> list[Any]:
    return [changes.get(at, value) for at, value in enumerate(record.values)]


def _agree(one: Any, other: Any) -> bool:
    """But for the rounding of a merged run."""
    if isinstance(one, dict) and isinstance(other, dict):
        one, other = list(one.items()), list(other.items())
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_agree, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_ROUNDING, abs_tol=_ROUNDING)
    return bool(one == other)
