"""Reads a CSV body as instances, a few thousand cells at a time."""

import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from onnxserve.codecs.json_values.number_lists import NumberList
from onnxserve.codecs.plain_json.tables.columns import (
    Feed,
    columns_in_order,
    counted,
    instances_of,
    known_names,
    match_columns,
    row_width,
)
from onnxserve.codecs.plain_json.tables.csv_cells import read_cells, takes_text
from onnxserve.codecs.plain_json.tables.csv_header import is_header
from onnxserve.codecs.plain_json.tables.csv_rows import CsvBody, not_text, numbered_rows
from onnxserve.codecs.plain_json.tables.places import Places
from onnxserve.core.errors import InvalidInput, quoted, too_many_values
from onnxserve.core.signature import Signature
from onnxserve.core.value_types import TensorType, present_type

CELLS_AT_ONCE = 16 * 1024
_OTHER_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}
_DECIMAL_COMMA = re.compile(r"-?[0-9]++,[0-9]++")


def read_csv(body: CsvBody, signature: Signature, max_values: int) -> tuple[Any, Places]:
    rows = numbered_rows(body)
    if not (top := list(islice(rows, 2))):
        raise InvalidInput("the table has no rows")
    first_number, first = top[0]
    if "\0" in first[0][:2] and body.has_header is not False:
        raise not_text(body)
    _refuse_other_separators(first_number, first, body, signature)
    if top[1:] and len(first) < len(top[1][1]):
        raise InvalidInput(
            f"{_uneven(*top[1], first_number, len(first))}; remove any title above the table, and "
            "put quotes around a cell that has a comma"
        )
    has_header = body.has_header
    if has_header is None:
        has_header = is_header(first_number, first, not top[1:], signature)
    try:
        if has_header:
            feeds = _by_header(first, signature)
        else:
            feeds = columns_in_order(len(first), signature)
    except InvalidInput as error:
        advice = ""
        if not first[-1]:
            advice = ". Remove any title above the table, and any comma after its last column"
        elif not top[1:]:
            advice = ". The body is one line; with curl, use --data-binary"
        raise InvalidInput(f"row {first_number}: {error}{advice}") from None
    _refuse_padding(first_number, first, feeds)

    numbers = array("I")
    unnamed = [at for at, name in enumerate(first) if has_header and at and not name.strip()]
    values = _checked(chain(top[has_header:], rows), top[0], has_header, unnamed, numbers)
    width = sum(len(feed.places) for feed in feeds)

    def pieces() -> Iterator[list[Any]]:
        while piece := list(islice(values, CELLS_AT_ONCE // max(width, len(first)) + 1)):
            if len(numbers) * width > max_values:  # With the features that take their defaults.
                raise too_many_values(max_values)
            yield instances_of(piece, feeds, signature, read_cells)

    instances = (
        list(chain(*pieces())) if len(body.content) <= CELLS_AT_ONCE else NumberList.of(pieces())
    )
    if not numbers:
        raise InvalidInput(f"the table has a header, in row {first_number}, and no rows below it")
    return instances, Places(lambda at: f"row {numbers[at]}", first if has_header else (), feeds)


def _by_header(header: Sequence[str], signature: Signature) -> list[Feed]:
    """A first column with no name is pandas' index. Any other with none must be empty."""
    places = [at for at, name in enumerate(header) if name.strip()]
    if not places:
        raise InvalidInput("the header names no column")
    return [
        Feed(
            feed.spec,
            [None if at is None else places[at] for at in feed.places],
            feed.is_spread or _is_matrix(feed),
            feed.keys,
        )
        for feed in match_columns([header[at] for at in places], signature)
    ]


def _is_matrix(feed: Feed) -> bool:
    """A cell holds no list, so the one column of such an input is its only element."""
    declared = present_type(feed.spec.type)
    is_rank_two = isinstance(declared, TensorType) and len(declared.shape or ()) == 2
    return is_rank_two and row_width(feed.spec) != 1


def _checked(
    rows: Iterator[tuple[int, list[str]]],
    first: tuple[int, list[str]],
    has_header: bool,
    unnamed: Sequence[int],
    numbers: "array[int]",
) -> Iterator[list[str]]:
    """The rows that are to be answered. The number of each is added to `numbers`."""
    first_number, width = first[0], len(first[1])
    previous = first_number if has_header else 0
    for number, cells in rows:
        if len(cells) != width:
            if len(cells) == 1 and cells[0].isspace():
                continue
            raise InvalidInput(_uneven(number, cells, first_number, width))
        if width == 1 and number > previous + 1:
            raise InvalidInput(
                f"row {previous + 1} is empty, which in a table of one column could be a missing "
                'value; remove it, or write "" there'
            )
        if width > 1 and not any(cells):
            raise InvalidInput(
                f"row {number} has only empty cells, so it could be a gap or a row of missing "
                "values; remove it, or write NA for one of its numbers"
            )
        for place in unnamed:
            if cells[place]:
                raise InvalidInput(
                    f"row {number} has {quoted(cells[place])} in column {place + 1}, which has no "
                    f"name in row {first_number}; name it, or remove any title above the table"
                )
        numbers.append(previous := number)
        yield cells


def _uneven(number: int, cells: Sequence[str], first_number: int, width: int) -> str:
    return f"row {number} has {counted(len(cells), 'cell')}, but row {first_number} has {width}"


def _refuse_other_separators(
    number: int, cells: Sequence[str], body: CsvBody, signature: Signature
) -> None:
    """Only to name the cause. In a row of values, text may have any of them."""
    line = ",".join(cells)
    for mark, plural in _OTHER_SEPARATORS.items():
        if mark not in line or not (marked := [cell for cell in cells if mark in cell.strip()]):
            continue
        has_decimal_comma = any(map(_DECIMAL_COMMA.fullmatch, line.split(mark)))
        may_be_text = (
            not body.has_header
            and any(map(takes_text, signature.inputs.values()))
            and (len(signature.inputs) == 1 or (len(cells) > 1 and not has_decimal_comma))
        )
        if not may_be_text and None in known_names(marked, signature):
            raise InvalidInput(
                f"row {number} has {plural} between its cells; text/csv has commas there, "
                "and a point in its numbers"
            )


def _refuse_padding(number: int, cells: Sequence[str], feeds: Sequence[Feed]) -> None:
    """To a number it makes no difference, but ' Oslo' would be another city."""
    has_text = any(takes_text(feed.spec) and any(feed.places) for feed in feeds)
    is_padded = has_text and all(cell.startswith(" ") for cell in cells[1:])
    if is_padded and any(cell.strip() for cell in cells[1:]):
        raise InvalidInput(
            f"row {number} has a space after each comma, which would become part of the text; "
            "remove the spaces"
        )
