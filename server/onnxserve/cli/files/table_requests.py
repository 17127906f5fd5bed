"""Sends a table's rows in chunks, and traces a refusal back to its row and column."""

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from onnxserve.cli.files import table_texts
from onnxserve.cli.files.cells import Remarks, is_unknown_category
from onnxserve.cli.files.columns import Column
from onnxserve.cli.files.job import PredictJob, Request
from onnxserve.cli.files.results import Columns, Reject, Results
from onnxserve.cli.files.table import Chunk, Table
from onnxserve.cli.files.table_trials import Outcome, Trials, Values
from onnxserve.cli.files.waiting import patiently
from onnxserve.cli.remote import Refused
from onnxserve.core.errors import CommandFailed

_BAD_REQUEST, _TOO_LARGE = 400, 413
_DEFAULT_CHUNK_ROWS = 1000
_MAX_ROWS_TRIED_FOR_COMPARISON = 20


def instances_of(rows: Sequence[Values], columns: list[Column]) -> list[Any]:
    """By name, unless the columns go in order."""
    if not columns[0].field.key:
        return list(rows)
    keys = itertools.repeat([column.field.key for column in columns])
    return list(map(dict, map(zip, keys, rows)))


def tensor_request(job: PredictJob, instances: list[Any]) -> Request:
    # An input of one value a row takes no list around it.
    if type(instances[0]) is tuple and len(job.main_inputs()[0]["shape"]) == 1:
        instances = [only for (only,) in instances]
    return Request(job.predict_path, orjson.dumps({"instances": instances}))


class TableSender:
    def __init__(self, job: PredictJob, table: Table) -> None:
        self._job, self._table = job, table
        if job.task:
            limits = [table_texts.MAX_CHUNK_ROWS]
        else:
            config = patiently(lambda: job.remote.get_json(f"{job.v2_path}/config"), job.wait_s)
            limits = [spec["shape"][0]["size"] for spec in job.main_inputs() if spec.get("shape")]
            limits.append(config["max_batch_size"])
        limits.append(job.table.chunk_rows or _DEFAULT_CHUNK_ROWS)
        self._chunk_rows = min(size for size in limits if size > 0)
        self._trials = Trials(job, table, self._try)

    def score(self, skipped_chunks: int, learnt: dict[str, Any]) -> Iterator[Results]:
        """In the order of the rows."""
        self._trials.learnt |= learnt
        remarks = Remarks(self._table.columns)
        for index, chunk in enumerate(self._table.chunks(self._chunk_rows)):
            remarks.look_at(chunk)
            if index >= skipped_chunks:
                yield self._results(chunk)

    def _results(self, chunk: Chunk) -> Results:
        if chunk.faults and not self._job.takes_rejects:
            raise CommandFailed(chunk.faults[min(chunk.faults)])
        rows = self._trials.with_empty_texts(chunk)
        predictions = self._send(chunk, rows, _fitting(chunk))
        scored = _fitting(chunk) if chunk.faults else []
        numbers, *kept = (
            [column[at] for at in scored] if chunk.faults else column
            for column in (chunk.numbers, *chunk.kept)
        )
        rejects = [
            Reject(chunk.numbers[at], reason, list(chunk.rows[at]), _line(chunk.texts.get(at)))
            for at, reason in sorted(chunk.faults.items())
        ]
        kept_columns = dict(zip(self._table.kept, kept, strict=True))
        outputs = self._by_output(predictions)
        return Results(
            numbers, kept_columns, outputs, list(map(tuple, rejects)), self._trials.learnt
        )

    def _by_output(self, predictions: list[Any]) -> Columns:
        first, *others = names = [spec["name"] for spec in self._job.signature["outputs"]]
        if not others:
            return {first: predictions}
        return {name: list(map(operator.itemgetter(name), predictions)) for name in names}

    def _try(self, rows: Sequence[Values]) -> Outcome:
        instances = instances_of(rows, self._table.columns)
        try:
            if self._job.task:
                return table_texts.post(self._job, instances)
            reply = self._job.post(*tensor_request(self._job, instances))
        except Refused as refusal:
            if refusal.status not in (_BAD_REQUEST, _TOO_LARGE):
                raise
            return refusal.reason
        predictions: list[Any] = orjson.loads(reply)["predictions"]
        if len(predictions) != len(rows):
            raise CommandFailed(f"the model gave {len(predictions)} answers for {len(rows)} rows")
        return predictions

    def _send(self, chunk: Chunk, rows: list[Values], part: list[int]) -> list[Any]:
        """A part that is refused is halved, until it is small enough or the guilty row is found."""
        if not part:
            return []
        outcome = self._try(rows if len(part) == len(rows) else [rows[at] for at in part])
        if not isinstance(outcome, str) or len(part) == 1:
            self._trials.check_spaces(chunk, rows, part)
        if not isinstance(outcome, str):
            self._trials.learnt.setdefault("good_row", rows[part[0]])
            self._trials.check_rows_are_apart(chunk, rows, part, outcome)
            return outcome
        if len(part) > 1:
            half = len(part) // 2
            return self._send(chunk, rows, part[:half]) + self._send(chunk, rows, part[half:])
        (at,) = part
        # The user has never seen the request, whose members the server speaks of.
        reason = re.sub(r"^instances\[0\]: ", "", outcome).replace("instances[0]", "the row")
        chunk.faults[at] = f"{self._blame(chunk, rows, at)}: {reason}"
        if not self._job.takes_rejects:
            raise CommandFailed(chunk.faults[at])
        return []

    def _blame(self, chunk: Chunk, rows: list[Values], at: int) -> str:
        guilty = self._guilty_column(rows[at], rows)
        if guilty is None:
            return f"row {chunk.numbers[at]} was refused"
        return f"{chunk.place_of(at, self._table.columns[guilty])}, which was refused"

    def _guilty_column(self, bad: Values, others: list[Values]) -> int | None:
        """The runtime names a node, not an input. So this finds a cell that spoils a good row."""
        if len(bad) == 1:
            return 0
        learnt = self._trials.learnt
        if "good_row" not in learnt and not learnt.get("has_sought_good_row"):
            learnt["has_sought_good_row"] = True
            if found := next(filter(self._accepts, others[:_MAX_ROWS_TRIED_FOR_COMPARISON]), None):
                learnt["good_row"] = found
        if "good_row" not in learnt:  # As where a whole column is misspelt.
            return self._suspect_column(bad)
        good, low, high = tuple(learnt["good_row"]), 0, len(bad) - 1
        while low < high:
            middle = (low + high) // 2
            if self._accepts(bad[: middle + 1] + good[middle + 1 :]):
                low = middle + 1
            else:
                high = middle
        return None if self._accepts((*good[:low], bad[low], *good[low + 1 :])) else low

    def _suspect_column(self, bad: Values) -> int | None:
        """With no good row to compare it with: an unknown category, or else a gap."""
        fields = [column.field for column in self._table.columns]
        unknown = list(map(is_unknown_category, bad, fields))
        if any(unknown):
            return unknown.index(True)
        filled = list(bad)
        for at, field in enumerate(fields):
            if filled[at] is None and field.element.family == "float":
                filled[at] = 1
                if self._accepts(tuple(filled)):
                    return at
        return None

    def _accepts(self, values: Values) -> bool:
        return not isinstance(self._try([values]), str)


def _fitting(chunk: Chunk) -> list[int]:
    return list(itertools.filterfalse(chunk.faults.__contains__, range(len(chunk.numbers))))


def _line(text: str | None) -> str | None:
    return text and text.rstrip("\r\n")
