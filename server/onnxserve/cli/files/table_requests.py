"""Sends a table's rows in chunks, and traces a refusal back to its row and column."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import orjson

from onnxserve.cli.files import table_texts
from onnxserve.cli.files.csv_instances import Instances, Record, is_unknown_category, place_of
from onnxserve.cli.files.csv_rows import Row
from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.table_trials import Outcome, Prediction, Trials
from onnxserve.cli.remote import Refused
from onnxserve.core.errors import CommandFailed

_BAD_REQUEST, _TOO_LARGE = 400, 413
_DEFAULT_CHUNK_ROWS = 1000
_MAX_ROWS_TRIED_FOR_COMPARISON = 20


class TableSender:
    def __init__(self, job: PredictJob, instances: Instances) -> None:
        self._instances = instances
        self._post: Callable[[list[Any]], list[Prediction]]
        if job.task:
            self._post = functools.partial(table_texts.post, job)
            limits = [table_texts.MAX_CHUNK_ROWS]
        else:
            self._post = functools.partial(_post_instances, job)
            limits = [spec["shape"][0]["size"] for spec in job.main_inputs() if spec["shape"]]
            limits.append(job.remote.get_json(f"{job.v2_path}/config")["max_batch_size"])
        limits.append(job.table.chunk_rows or _DEFAULT_CHUNK_ROWS)
        self._chunk_rows = min(size for size in limits if size > 0)
        self._trials = Trials(job, instances, self._try)

    def chunks(self) -> Iterator[list[tuple[Row, Prediction]]]:
        """In the order of the rows."""
        records = iter(self._instances)
        while chunk := list(itertools.islice(records, self._chunk_rows)):
            chunk = list(map(self._trials.with_empty_texts, chunk))
            yield list(zip((each.row for each in chunk), self._send(chunk), strict=True))

    def _try(self, rows: Sequence[list[Any]]) -> Outcome:
        try:
            return self._post(list(map(self._instances.keyed, rows)))
        except Refused as refusal:
            if refusal.status not in (_BAD_REQUEST, _TOO_LARGE):
                raise
            return refusal.reason

    def _send(self, chunk: Sequence[Record]) -> list[Prediction]:
        """One that is refused is halved, until it is small enough or the guilty row is found."""
        outcome = self._try([record.values for record in chunk])
        if not isinstance(outcome, str) or len(chunk) == 1:
            self._trials.check_spaces(chunk)
        if not isinstance(outcome, str):
            self._trials.check_rows_are_apart(chunk, outcome)
            return outcome
        if len(chunk) == 1:
            # The user has never seen the request, whose members the server speaks of.
            reason = outcome.replace("instances[0]", "the row")
            raise CommandFailed(f"{self._blame(chunk[0])}: {reason}")
        half = len(chunk) // 2
        return self._send(chunk[:half]) + self._send(chunk[half:])

    def _blame(self, bad: Record) -> str:
        at = self._guilty_column(bad)
        if at is None:
            return f"row {bad.row.number} was refused"
        return f"{place_of(bad.row, self._instances.columns[at])}, which was refused"

    def _guilty_column(self, bad: Record) -> int | None:
        """The runtime names a node, not an input. So this finds a cell that spoils a good row."""
        if len(bad.values) == 1:
            return 0
        first = itertools.islice(self._instances, _MAX_ROWS_TRIED_FOR_COMPARISON)
        others = map(self._trials.with_empty_texts, first)
        try:
            good = next(each.values for each in others if self._accepts(each.values))
        except (StopIteration, CommandFailed):  # As where a whole column is misspelt.
            return self._suspect_column(bad)
        low, high = 0, len(good) - 1
        while low < high:
            middle = (low + high) // 2
            if self._accepts(bad.values[: middle + 1] + good[middle + 1 :]):
                low = middle + 1
            else:
                high = middle
        return None if self._accepts([*good[:low], bad.values[low], *good[low + 1 :]]) else low

    def _suspect_column(self, bad: Record) -> int | None:
        """With no good row to compare it with: an unknown category, or else a gap."""
        fields = [column.field for column in self._instances.columns]
        unknown = list(map(is_unknown_category, bad.values, fields))
        if any(unknown):
            return unknown.index(True)
        filled = list(bad.values)
        for at, field in enumerate(fields):
            if filled[at] is None and field.element.family == "float":
                filled[at] = 1
                if self._accepts(filled):
                    return at
        return None

    def _accepts(self, values: list[Any]) -> bool:
        return not isinstance(self._try([values]), str)


def _post_instances(job: PredictJob, instances: list[Any]) -> list[Prediction]:
    # An input of one value a row takes no list around it.
    if type(instances[0]) is list and len(job.main_inputs()[0]["shape"]) == 1:
        instances = [only for (only,) in instances]
    reply = job.post(job.predict_path, orjson.dumps({"instances": instances}))
    first, *others = (spec["name"] for spec in job.signature["outputs"])
    return [each if others else {first: each} for each in orjson.loads(reply)["predictions"]]
