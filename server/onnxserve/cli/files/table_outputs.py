"""Writes a job's results, as they come."""

import itertools
import math
import operator
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import orjson

from onnxserve.cli.files.array_outputs import is_array
from onnxserve.cli.files.columns import counted
from onnxserve.cli.files.parquet_output import write_parquet
from onnxserve.cli.files.progress import say
from onnxserve.cli.files.results import Heading, Results
from onnxserve.cli.files.saving import Output
from onnxserve.core.errors import CommandFailed
from onnxserve.core.spreadsheets import as_text_cell

_UNEVEN = "the outputs differ in size or keys from row to row; save them as .jsonl or .parquet"
_PLAIN_LINES = re.compile(r'(?:(?:\w[^"\n]*+)?\n)*+')  # None is a formula, or has a quote.


def write_json(output: Output, _: Heading, results: Iterator[Results]) -> None:
    start = b"[\n"
    for each in results:
        output.file.write(start + b",\n".join(each.json_lines().splitlines()))
        start = b",\n"
    output.file.write(b"[]\n" if start == b"[\n" else b"\n]\n")


def write_json_lines(output: Output, _: Heading, results: Iterator[Results]) -> None:
    for each in results:
        output.file.write(each.json_lines())


def write_npy(output: Output, heading: Heading, results: Iterator[Results]) -> None:
    spec, *others = heading.outputs
    if others or not is_array(spec) or spec["element_type"] == "string" or heading.kept:
        raise CommandFailed("an .npy holds one output of numbers alone; save as .csv or .json")
    row_count, row_shape = 0, tuple(max(axis["size"], 0) for axis in spec["shape"][1:])
    with tempfile.TemporaryFile(dir=output.folder) as values:  # The header has their number.
        for each in results:
            rows = each.outputs[spec["name"]]
            rows = [list(row.values()) for row in rows] if type(rows[0]) is dict else rows
            try:
                array = np.array(rows, spec["element_type"])
            except ValueError:
                raise CommandFailed(_UNEVEN) from None
            if row_count and array.shape[1:] != row_shape:
                raise CommandFailed(_UNEVEN)
            row_count, row_shape = row_count + len(array), array.shape[1:]
            values.write(array.tobytes())
        header = {"descr": np.dtype(spec["element_type"]).str, "fortran_order": False}
        np.lib.format.write_array_header_1_0(
            output.file, header | {"shape": (row_count, *row_shape)}
        )
        values.seek(0)
        shutil.copyfileobj(values, output.file)


def write_csv(output: Output, heading: Heading, results: Iterator[Results]) -> None:
    header, formula_count = None, 0

    def write(columns: list[Sequence[Any]]) -> None:
        nonlocal formula_count
        cells, counts = zip(*map(_csv_cells, columns), strict=True)
        formula_count += sum(counts)
        rows = zip(*cells, strict=True)
        output.file.write("\n".join([*map(",".join, rows), ""]).encode())

    for each in results:
        flat = [pair for name, column in each.outputs.items() for pair in _flat(name, column)]
        if header is None:
            header = [name for name, _ in flat]
            write([[name] for name in (*each.kept, *header)])
        if header != [name for name, _ in flat]:
            raise CommandFailed(_UNEVEN)
        write([*each.kept.values(), *(column for _, column in flat)])
    if header is None:
        header = [name for spec in heading.outputs for name in _declared_names(spec)]
        write([[name] for name in (*heading.kept, *header)])
    if formula_count:
        say(
            f"an apostrophe was put before {counted(formula_count, 'cell')} that a spreadsheet "
            "would run as a formula; .json has the text unchanged"
        )


# None of them is given results with no row.
WRITERS: dict[str, Callable[[Output, Heading, Iterator[Results]], None]] = {
    ".csv": write_csv,
    ".json": write_json,
    ".jsonl": write_json_lines,
    ".parquet": write_parquet,
    ".npy": write_npy,
}


def _flat(name: str, column: Sequence[Any]) -> Iterator[tuple[str, Sequence[Any]]]:
    """A column for each value in its lists and objects."""
    kinds = set(map(type, column))
    if not kinds & {list, dict}:
        yield name, column
        return
    if len(kinds) > 1 or len(set(map(len, column))) > 1:
        raise CommandFailed(_UNEVEN)
    if kinds == {list}:
        for at, member in enumerate(zip(*column, strict=True)):
            yield from _flat(f"{name}.{at}" if column[0][1:] else name, member)
        return
    for key in column[0]:
        try:
            yield from _flat(f"{name}.{key}", list(map(operator.itemgetter(key), column)))
        except KeyError:
            raise CommandFailed(_UNEVEN) from None


def _declared_names(spec: dict[str, Any]) -> list[str]:
    """What `_flat` would give for a row, as far as the model says."""
    sizes = [axis["size"] for axis in spec.get("shape", [])[1:] if axis["size"] != 1]
    if min(sizes, default=0) < 0 or not math.prod(sizes):
        return [spec["name"]]
    keys = [spec["labels"]] if "labels" in spec else map(range, sizes)
    return [".".join(map(str, (spec["name"], *each))) for each in itertools.product(*keys)]


def _csv_cells(column: Sequence[Any]) -> tuple[list[str], int]:
    """With the number of formulas among them.

    Quoting all text keeps it in one cell, whichever separator a spreadsheet expects.
    `csv.writer` formats floats one by one, which made it the largest cost of a whole job.
    """
    kinds = set(map(type, column))
    if kinds <= {int, float}:
        return orjson.dumps(column).decode()[1:-1].split(","), 0
    if kinds == {str} and _PLAIN_LINES.fullmatch(lines := "\n".join(column) + "\n"):
        cells = ('"' + lines.replace("\n", '"\n"')).split("\n")[:-1]
        if len(cells) == len(column):  # Else one has a line break of its own.
            return cells, 0
    cells, formula_count = [], 0
    for cell in column:
        if isinstance(cell, int | float):
            cells.append(str(cell))
            continue
        # A kept list is written as JSON, since the next may be longer.
        text = cell if type(cell) is str else "" if cell is None else orjson.dumps(cell).decode()
        safe = as_text_cell(text)
        formula_count += safe != text
        cells.append('"' + safe.replace('"', '""') + '"')
    return cells, formula_count
