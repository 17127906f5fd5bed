"""`.csv` and `.tsv`: sent in chunks, and written as the replies come."""

import csv
import dataclasses
import io
import sys
from collections.abc import Iterator
from typing import Any

import orjson

from onnxserve.cli.files import table_texts
from onnxserve.cli.files.csv_instances import Instances
from onnxserve.cli.files.csv_layout import find_layout
from onnxserve.cli.files.csv_rows import CsvFile
from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.table_requests import Prediction, TableSender
from onnxserve.core.errors import CommandFailed

_FORMULA_STARTS = ("=", "+", "-", "@")
_BAR_CHARACTERS = 30


def predict(job: PredictJob) -> None:
    if job.text_task:
        job = dataclasses.replace(job, signature=table_texts.signature(job.text_task))
    file = CsvFile(job.source, job.table.encoding)
    instances = Instances(file, find_layout(file, job), job.table.decimal)
    if not instances.count:
        raise CommandFailed(f"{job.source} has no rows under its header")
    predictions = _predictions(job, instances)
    if job.output_suffix == ".csv":
        _write_csv(job, predictions)
        return
    for index, prediction in enumerate(predictions):
        job.output.write((b",\n" if index else b"[\n") + orjson.dumps(prediction))
    job.output.write(b"\n]\n")


def _predictions(job: PredictJob, instances: Instances) -> Iterator[Prediction]:
    shows_bar, done = sys.stderr.isatty() and not job.output.isatty(), 0
    try:
        for chunk in TableSender(job, instances).chunks():
            yield from chunk
            done += len(chunk)
            if shows_bar:
                bar = "#" * (_BAR_CHARACTERS * done // instances.count)
                sys.stderr.write(
                    f"\r[{bar:{_BAR_CHARACTERS}}] {done:,} of {instances.count:,} rows"
                )
    finally:
        sys.stderr.write("\n" if shows_bar and done else "")


def _write_csv(job: PredictJob, predictions: Iterator[Prediction]) -> None:
    text = io.TextIOWrapper(job.output, "utf-8", newline="")
    # Quoting all text keeps it in one cell, whichever separator a spreadsheet expects.
    writer, header = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC), None
    try:
        for prediction in predictions:
            pairs = [pair for name, value in prediction.items() for pair in _cells(name, value)]
            if header is None:
                header = [name for name, _ in pairs]
                writer.writerow(map(_inert, header))
            if len(pairs) != len(header):
                raise CommandFailed(
                    "the outputs differ in size from row to row; save them as .json"
                )
            writer.writerow(_inert(value) for _, value in pairs)
    finally:
        text.detach()


def _cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and len(value) == 1:
        yield from _cells(name, value[0])
    elif isinstance(value, list | dict):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _cells(f"{name}.{key}", member)
    else:
        yield name, value


def _inert(value: Any) -> Any:
    """An apostrophe is how spreadsheets are told that a cell is text."""
    if isinstance(value, str) and (
        value.lstrip().startswith(_FORMULA_STARTS) or value[:1] in ("\t", "\r")
    ):
        return f"'{value}"
    return value
