"""Sends a table's rows in chunks, and traces a refusal back to its row and column."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import orjson

from onnxserve.cli.files import table_texts
from onnxserve.cli.files.csv_instances import Instances, Record
from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.remote import Refused
from onnxserve.core.errors import CommandFailed, quoted

Prediction = dict[str, Any]  # One row's outputs, by name.

_BAD_REQUEST, _TOO_LARGE = 400, 413
_MAX_ROWS_TRIED_FOR_COMPARISON = 20


class TableSender:
    def __init__(self, job: PredictJob, instances: Instances) -> None:
        self._instances = instances
        self._post: Callable[[list[Any]], list[Prediction]]
        if job.text_task:
            self._post = functools.partial(table_texts.post, job)
            limits = [table_texts.MAX_CHUNK_ROWS]
        else:
            self._post = functools.partial(_post_instances, job)
            limits = [spec["shape"][0]["size"] for spec in job.main_inputs() if spec["shape"]]
            limits.append(job.remote.get_json(f"{job.v2_path}/config")["max_batch_size"])
        self._chunk_rows = min(size for size in (job.table.chunk_rows, *limits) if size > 0)

    def chunks(self) -> Iterator[list[Prediction]]:
        """In the order of the rows."""
        records = iter(self._instances)
        while chunk := list(itertools.islice(records, self._chunk_rows)):
            yield self._send(chunk)

    def _send(self, chunk: Sequence[Record]) -> list[Prediction]:
        """One that is refused is halved, until it is small enough or the guilty row is found."""
        try:
            return self._post([self._instances.keyed(record.values) for record in chunk])
        except Refused as refusal:
            if refusal.status not in (_BAD_REQUEST, _TOO_LARGE):
                raise
            if len(chunk) == 1:
                raise CommandFailed(f"{self._blame(chunk[0])}: {refusal.reason}") from None
        half = len(chunk) // 2
        return self._send(chunk[:half]) + self._send(chunk[half:])

    def _blame(self, bad: Record) -> str:
        at = self._guilty_column(bad)
        if at is None:
            return f"row {bad.row.number} was refused"
        column = self._instances.columns[at]
        cell = bad.row.cells[column.place]
        found = quoted(cell) if cell.strip() else "empty"
        return f"row {bad.row.number}, {column.label} is {found}, which was refused"

    def _guilty_column(self, bad: Record) -> int | None:
        """The runtime names a node, not an input. So this finds a cell that spoils a good row."""
        if len(bad.values) == 1:
            return 0
        others = itertools.islice(self._instances, _MAX_ROWS_TRIED_FOR_COMPARISON)
        try:
            good = next(each.values for each in others if self._accepts(each.values))
        except (StopIteration, CommandFailed):
            return None
        low, high = 0, len(good) - 1
        while low < high:
            middle = (low + high) // 2
            if self._accepts(bad.values[: middle + 1] + good[middle + 1 :]):
                low = middle + 1
            else:
                high = middle
        return None if self._accepts([*good[:low], bad.values[low], *good[low + 1 :]]) else low

    def _accepts(self, values: list[Any]) -> bool:
        try:
            self._post([self._instances.keyed(values)])
        except Refused as refusal:
            if refusal.status not in (_BAD_REQUEST, _TOO_LARGE):
                raise
            return False
        return True


def _post_instances(job: PredictJob, instances: list[Any]) -> list[Prediction]:
    # An input of one value a row takes no list around it.
    if type(instances[0]) is list and len(job.main_inputs()[0]["shape"]) == 1:
        instances = [only for (only,) in instances]
    reply = job.remote.post(job.predict_path, orjson.dumps({"instances": instances}))
    first, *others = (spec["name"] for spec in job.signature["outputs"])
    return [each if others else {first: each} for each in orjson.loads(reply.body)["predictions"]]
