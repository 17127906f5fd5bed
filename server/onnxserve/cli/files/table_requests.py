"""Sends a table's rows in chunks, and traces a refusal back to its row and column."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import orjson

from onnxserve.cli.files import table_texts
from onnxserve.cli.files.csv_instances import Instances, Record, is_unknown_category, place_of
from onnxserve.cli.files.csv_rows import Row
from onnxserve.cli.files.job import PredictJob, say
from onnxserve.cli.remote import Refused
from onnxserve.core.errors import CommandFailed

Prediction = dict[str, Any]  # One row's outputs, by name.

_BAD_REQUEST, _NOT_FOUND, _TOO_LARGE = 400, 404, 413
_ROUNDING = 1e-3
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

    def chunks(self) -> Iterator[list[tuple[Row, Prediction]]]:
        """In the order of the rows."""
        records, first = iter(self._instances), None
        try:
            while chunk := list(itertools.islice(records, self._chunk_rows)):
                predictions = self._send(chunk)
                first = first or (chunk, predictions)
                yield list(zip((each.row for each in chunk), predictions, strict=True))
            # A model whose file is overwritten keeps its version number.
            is_long = self._instances.count > self._chunk_rows
            if first and is_long and not _agree(first[1], self._send(first[0])):
                say("the first rows now get other answers: the model was changed, or is random")
        except Refused as refusal:
            if refusal.status != _NOT_FOUND:
                raise
            raise CommandFailed(
                f"the model was replaced or removed meanwhile ({refusal.reason}); "
                "run this again, so that one version scores all rows"
            ) from None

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
        return f"{place_of(bad.row, self._instances.columns[at])}, which was refused"

    def _guilty_column(self, bad: Record) -> int | None:
        """The runtime names a node, not an input. So this finds a cell that spoils a good row."""
        if len(bad.values) == 1:
            return 0
        others = itertools.islice(self._instances, _MAX_ROWS_TRIED_FOR_COMPARISON)
        try:
            good = next(each.values for each in others if self._accepts(each.values))
        except (StopIteration, CommandFailed):  # As where a whole column is misspelt.
            fields = (column.field for column in self._instances.columns)
            unknown = list(map(is_unknown_category, bad.values, fields))
            return unknown.index(True) if any(unknown) else None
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


def _agree(one: Any, other: Any) -> bool:
    """But for the rounding of a merged run."""
    if isinstance(one, dict) and isinstance(other, dict):
        one, other = list(one.items()), list(other.items())
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_agree, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_ROUNDING, abs_tol=_ROUNDING)
    return bool(one == other)


def _post_instances(job: PredictJob, instances: list[Any]) -> list[Prediction]:
    # An input of one value a row takes no list around it.
    if type(instances[0]) is list and len(job.main_inputs()[0]["shape"]) == 1:
        instances = [only for (only,) in instances]
    reply = job.remote.post(job.predict_path, orjson.dumps({"instances": instances}))
    first, *others = (spec["name"] for spec in job.signature["outputs"])
    return [each if others else {first: each} for each in orjson.loads(reply.body)["predictions"]]
