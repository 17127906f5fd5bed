"""Writes a table's predictions, as they come."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson

from onnxserve.cli.files.array_outputs import is_array
from onnxserve.cli.files.csv_columns import counted
from onnxserve.cli.files.job import PredictJob, say
from onnxserve.core.errors import CommandFailed

_FORMULA_STARTS = ("=", "+", "-", "@")
_SIGN_OR_NUMBER = re.compile(
    r" *[-+](?:[.,]?[0-9][0-9.,]*(?:e[-+]?[0-9]+)?%?|inf|infinity)? *", re.IGNORECASE | re.ASCII
)
_UNEVEN = "the outputs differ in size or keys from row to row; save them as .json"


class ScoredRow(NamedTuple):
    kept: dict[str, str]  # Cells of the table itself, by header.
    outputs: dict[str, Any]
    number: int = 0  # Of its row, if it comes from a table.


def write_json(job: PredictJob, rows: Iterator[ScoredRow]) -> None:
    for index, row in enumerate(rows):
        job.output.write((b",\n" if index else b"[\n") + orjson.dumps(row.kept | row.outputs))
    job.output.write(b"\n]\n")


def write_npy(job: PredictJob, rows: Iterator[ScoredRow]) -> None:
    first, *others = job.signature["outputs"]
    is_numbers = is_array(first) and first["element_type"] != "string"
    if others or not is_numbers or job.table.kept_columns:
        raise CommandFailed("an .npy holds one output of numbers alone; save as .csv or .json")
    values = (row.outputs[first["name"]] for row in rows)
    listed = (list(each.values()) if isinstance(each, dict) else each for each in values)
    arrays = [np.array(each, first["element_type"]) for each in listed]
    if len({each.shape for each in arrays}) > 1:
        raise CommandFailed(_UNEVEN)
    np.save(job.output, np.stack(arrays))


def write_csv(job: PredictJob, rows: Iterator[ScoredRow]) -> None:
    text = io.TextIOWrapper(job.output, "utf-8", newline="")
    # Quoting all text keeps it in one cell, whichever separator a spreadsheet expects.
    writer, header = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC), None
    formula_count = 0

    def write(cells: list[Any]) -> None:
        nonlocal formula_count
        are_formulas = list(map(_is_formula, cells))
        formula_count += sum(are_formulas)
        # An apostrophe is how spreadsheets are told that a cell is text.
        pairs = zip(cells, are_formulas, strict=True)
        writer.writerow([f"'{cell}" if is_formula else cell for cell, is_formula in pairs])

    try:
        for kept, outputs, _ in rows:
            pairs = [pair for name, value in outputs.items() for pair in _cells(name, value)]
            names = [name for name, _ in pairs]
            if header is None:
                header = names
                write([*kept, *header])
            if names != header:
                raise CommandFailed(_UNEVEN)
            write([*kept.values(), *(value for _, value in pairs)])
    finally:
        text.detach()
    if formula_count:
        say(
            f"an apostrophe was put before {counted(formula_count, 'cell')} that a spreadsheet "
            "would run as a formula; .json has the text unchanged"
        )


WRITERS = {".csv": write_csv, ".json": write_json, ".npy": write_npy}


def _cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and len(value) == 1:
        yield from _cells(name, value[0])
    elif isinstance(value, list | dict):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _cells(f"{name}.{key}", member)
    else:
        yield name, value


def _is_formula(value: Any) -> bool:
    if not isinstance(value, str) or _SIGN_OR_NUMBER.fullmatch(value):
        return False
    return value.lstrip().startswith(_FORMULA_STARTS) or value[:1] in ("\t", "\r")
