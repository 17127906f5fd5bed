"""`.csv` and `.tsv`: sent in chunks, and written as the replies come."""

import csv
import io
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from onnxserve.cli.files.csv_instances import Instances
from onnxserve.cli.files.csv_layout import find_layout
from onnxserve.cli.files.csv_rows import CsvFile
from onnxserve.cli.files.job import PredictJob, say
from onnxserve.cli.remote import Refused
from onnxserve.core.errors import CommandFailed

Chunk = Sequence[tuple[int, Any]]  # Each row's number, and its instance.

_FORMULA_STARTS = ("=", "+", "-", "@")
_BAR_CHARACTERS = 30


def predict(job: PredictJob) -> None:
    file = CsvFile(job.source)
    if file.encoding == "cp1252":
        say("the file is not UTF-8, and is read as Windows-1252")
    layout = find_layout(file, job)
    instances = Instances(file, layout, job.decimal)
    if not instances.count:
        raise CommandFailed(f"{job.source} has no rows under its header")
    predictions = _predictions(job, instances)
    if job.output_suffix == ".csv":
        _write_csv(job, predictions)
        return
    for index, prediction in enumerate(predictions):
        job.output.write((b",\n" if index else b"[\n") + orjson.dumps(prediction))
    job.output.write(b"\n]\n")


def _predictions(job: PredictJob, instances: Instances) -> Iterator[dict[str, Any]]:
    """For each row in order, its outputs by name."""
    first_axes = [spec["shape"][0]["size"] for spec in job.main_inputs() if spec["shape"]]
    limits = [job.remote.get_json(f"{job.v2_path}/config")["max_batch_size"], *first_axes]
    chunk_rows = min(size for size in (job.chunk_rows, *limits) if size > 0)
    names = [spec["name"] for spec in job.signature["outputs"]]
    # An input of one value a row takes no list around it.
    is_bare = all(len(spec["shape"]) == 1 for spec in job.main_inputs())
    rows = ((n, each[0] if is_bare and type(each) is list else each) for n, each in instances)
    shows_bar, done = sys.stderr.isatty() and not job.output.isatty(), 0
    try:
        while chunk := list(itertools.islice(rows, chunk_rows)):
            for each in _send(job, chunk):
                yield each if len(names) > 1 else {names[0]: each}
            done += len(chunk)
            if shows_bar:
                bar = "#" * (_BAR_CHARACTERS * done // instances.count)
                sys.stderr.write(
                    f"\r[{bar:{_BAR_CHARACTERS}}] {done:,} of {instances.count:,} rows"
                )
    finally:
        sys.stderr.write("\n" if shows_bar and done else "")


def _send(job: PredictJob, chunk: Chunk) -> list[Any]:
    """A chunk that is refused is halved, until it is small enough or the guilty row is found."""
    body = orjson.dumps({"instances": [instance for _, instance in chunk]})
    try:
        return list(orjson.loads(job.remote.post(job.predict_path, body).body)["predictions"])
    except Refused as refusal:
        if refusal.status not in (400, 413):
            raise
        if len(chunk) == 1:
            raise CommandFailed(f"row {chunk[0][0]} was refused: {refusal.reason}") from None
    half = len(chunk) // 2
    return _send(job, chunk[:half]) + _send(job, chunk[half:])


def _write_csv(job: PredictJob, predictions: Iterator[dict[str, Any]]) -> None:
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
