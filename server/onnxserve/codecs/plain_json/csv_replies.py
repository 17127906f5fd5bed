"""Writes replies as CSV: a line for each row, with the outputs side by side in their order."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from onnxserve.codecs.json_values.writing import PIECE_VALUES, rows_text
from onnxserve.codecs.plain_json.writing import require_rows
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.signature import OutputSpec, Signature
from onnxserve.core.spreadsheets import as_text_cell
from onnxserve.core.tensors import Array, Stack, first_of
from onnxserve.core.value_types import describe_value
from onnxserve.flow.request import Reply

CSV_TYPE = b"text/csv"
ASK_FOR_JSON = "send `Accept: application/json`"
_REPLY_TYPE = b"text/csv; charset=utf-8"
# Any other text is quoted, so that it stays one cell whichever separator a spreadsheet expects.
_BARE_TEXT = re.compile(r"[\w.-]+")


def write_csv_replies(
    outputs: Mapping[str, Stack], signature: Signature, row_count: int, has_header: bool
) -> list[Reply]:
    require_rows(outputs, signature, row_count)
    arrays = {name: _rows(stack, name) for name, stack in outputs.items()}
    header = b""
    if has_header:
        names = (_names(array, signature.outputs[name]) for name, array in arrays.items())
        header = b",".join(_text_cell(name) for own in names for name in own) + b"\n"
    lines = _lines(arrays)
    replies = []
    for _ in next(iter(outputs.values())):
        text = io.BytesIO()
        text.write(header)
        for start in range(0, row_count, PIECE_VALUES):
            text.write(b"\n".join([*islice(lines, min(PIECE_VALUES, row_count - start)), b""]))
        replies.append(Reply(text.getvalue(), _REPLY_TYPE))
    return replies


def _lines(arrays: Mapping[str, Array]) -> Iterator[bytes]:
    """Only some are Python's own objects at a time."""
    step = PIECE_VALUES // sum(array[:1].size for array in arrays.values()) + 1
    for start in range(0, max(map(len, arrays.values())), step):
        columns = [_cells(array[start : start + step], name) for name, array in arrays.items()]
        yield from map(b",".join, zip(*columns, strict=True)) if columns[1:] else columns[0]


def _rows(stack: Stack, name: str) -> Array:
    """Those of all the requests, one after another."""
    if not isinstance(stack, np.ndarray) or not stack.size:
        raise _unfit(name, describe_value(first_of(stack)))
    return stack.reshape(-1, *stack.shape[2:])


def _cells(rows: Array, name: str) -> list[bytes]:
    flat = rows.reshape(len(rows), -1)
    if not rows.dtype.hasobject:
        return [row.translate(None, b'[]"') for row in rows_text(flat)]
    if any(type(item) is not str for item in flat.flat):
        raise _unfit(name, "bytes")
    cells = map(_text_cell, flat.flat)
    return [b",".join(row) for row in zip(*[cells] * flat.shape[1], strict=True)]


def _text_cell(text: str) -> bytes:
    text = as_text_cell(text)
    return (text if _BARE_TEXT.fullmatch(text) else '"' + text.replace('"', '""') + '"').encode()


def _names(rows: Array, spec: OutputSpec) -> Iterator[str]:
    shape: Sequence[int] = [size for size in rows.shape[1:] if size > 1]
    if list(shape) == [len(spec.labels)]:
        return (f"{spec.name}.{label}" for label in spec.labels)
    return (".".join([spec.name, *map(str, place)]) for place in np.ndindex(*shape))


def _unfit(name: str, found: str) -> InvalidInput:
    return InvalidInput(f"output {quoted(name)} is {found}, which CSV cannot hold; {ASK_FOR_JSON}")
