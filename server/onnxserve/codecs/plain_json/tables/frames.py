"""Reads MLflow's `dataframe_split` and `dataframe_records`, which are pandas' forms, as instances.

pandas writes a missing value as NaN in `to_dict` and as null in `to_json`, so both mean one here.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from onnxserve.codecs.json_values.number_lists import NumberList, in_pieces, unpacked
from onnxserve.codecs.json_values.parsing import expect, shown
from onnxserve.codecs.plain_json.options import RECORDS, SPLIT
from onnxserve.codecs.plain_json.tables.columns import (
    Feed,
    columns_in_order,
    counted,
    instances_of,
    known_names,
    match_columns,
    row_width,
    takes_any_names,
)
from onnxserve.codecs.plain_json.tables.places import Places
from onnxserve.core.errors import InvalidInput, quoted, too_many_values
from onnxserve.core.signature import InputSpec, Signature

_SPLIT_KEYS = ("columns", "data", "index")


def read_split(frame: Any, signature: Signature, max_values: int) -> tuple[Any, Places]:
    """The index only labels the rows, which are answered in their order."""
    frame = expect(frame, dict, f'"{SPLIT}"')
    for key in (key for key in frame if key not in _SPLIT_KEYS):
        raise InvalidInput(
            f'"{SPLIT}" has the unknown key {quoted(key)}; expected "data", and perhaps '
            '"columns" and "index"'
        )
    data = _rows(frame.get("data"), f'"data" in "{SPLIT}"')
    index = frame.get("index")
    if index is not None and len(_rows(index, f'"index" in "{SPLIT}"')) != len(data):
        raise InvalidInput(f'"data" has {counted(len(data), "row")}, but "index" has {len(index)}')
    names = _column_names(frame.get("columns"))
    width = len(names or _rows(data[0], "data[0]"))
    feeds = match_columns(names, signature) if names else columns_in_order(width, signature)
    if len(data) * sum(len(feed.places) for feed in feeds) > max_values:
        raise too_many_values(max_values)
    places = Places("data[{}]".format, names, feeds)
    if _is_matrix_as_wanted(data, width, feeds, signature):
        return data, places

    def convert(rows: list[Any], start: int) -> list[Any]:
        if set(map(type, rows)) != {list} or set(map(len, rows)) != {width}:
            rows = [_row(row, at, width, bool(names)) for at, row in enumerate(rows, start)]
        return instances_of(rows, feeds, signature, _nan_as_null)

    return _converted(data, convert), places


def read_records(records: Any, signature: Signature, has_nan: bool) -> tuple[Any, Places]:
    """They are keyed rows already, unless their keys are only the numbers of columns."""
    records, name_row = _rows(records, f'"{RECORDS}"'), f"{RECORDS}[{{}}]".format
    first = expect(records[0], dict, name_row(0))
    known = [name for name in known_names(list(first), signature) if name]
    numbers = list(map(str, range(len(first))))
    if first and not known and first.keys() == set(numbers):
        feeds = match_columns(numbers, signature)

        def by_number(piece: list[Any], start: int) -> list[Any]:
            for at, record in enumerate(piece, start):
                if expect(record, dict, name_row(at)).keys() != first.keys():
                    raise InvalidInput(f"{name_row(at)} has other keys than {name_row(0)}")
            rows = [list(map(record.get, numbers)) for record in piece]
            return instances_of(rows, feeds, signature, _nan_as_null)

        return _converted(records, by_number), Places(name_row, numbers, feeds)
    if len(first) > len(known) and _is_unnamed_matrix(known, list(first), signature):
        raise InvalidInput(
            f"the columns of {signature.required_inputs[0].label} have no names, and the keys of "
            f'a JSON object have no order; send "{SPLIT}", or name them with `features` in the '
            "model's config"
        )

    def without_nan(piece: list[Any], _: int) -> list[Any]:
        return [
            {key: None if item != item else item for key, item in record.items()}
            if type(record) is dict
            else record
            for record in piece
        ]

    instances = _converted(records, without_nan) if has_nan else records
    return instances, _record_places(first, name_row, signature)


def _record_places(
    first: Mapping[str, Any], name_row: Callable[[int], str], signature: Signature
) -> Places:
    keys = {signature.find_input(key): key for key in first}
    names: list[str] = []
    feeds = []
    for spec in signature.inputs.values():
        is_spread = bool(spec.features) and spec.name not in keys
        own = spec.features if is_spread else [keys.get(spec.name, spec.name)]
        feeds.append(Feed(spec, range(len(names), len(names) + len(own)), is_spread))
        names += own
    return Places(name_row, names, feeds)


def _is_unnamed_matrix(known: Sequence[str], keys: Sequence[str], signature: Signature) -> bool:
    is_nameless = takes_any_names(known, keys, signature)
    return is_nameless and (row_width(signature.required_inputs[0]) or 0) > 1


def _is_matrix_as_wanted(
    data: Sequence[Any], width: int, feeds: Sequence[Feed], signature: Signature
) -> bool:
    """Long lists of numbers, in the order of the model's only input, are an array already."""
    return (
        type(data) is NumberList
        and data.is_numbers
        and data.shape[1:] == [width]
        and len(signature.inputs) == 1
        and feeds[0].is_spread
        and not feeds[0].keys
        and list(feeds[0].places) == list(range(width))
    )


def _rows(item: Any, label: str) -> Sequence[Any]:
    rows: Sequence[Any] = item if type(item) is NumberList else expect(item, list, label)
    if not rows:
        raise InvalidInput(f"{label} is empty")
    return rows


def _row(row: Any, index: int, width: int, has_names: bool) -> Any:
    if len(_rows(row, f"data[{index}]")) != width:
        other = '"columns"' if has_names else "data[0]"
        raise InvalidInput(
            f"data[{index}] has {counted(len(row), 'value')}, but {other} has {width}"
        )
    return unpacked(row)


def _column_names(columns: Any) -> list[str]:
    names = [] if columns is None else _rows(columns, f'"columns" in "{SPLIT}"')
    for at, name in enumerate(names):
        if type(name) not in (str, int):
            raise InvalidInput(f"columns[{at}] is {shown(name)}; expected a name or an integer")
    return list(map(str, names))


def _converted(rows: Sequence[Any], convert: Callable[[list[Any], int], list[Any]]) -> Any:
    """`convert` gets some rows and the index of the first. A long list stays packed."""

    def pieces() -> Iterator[list[Any]]:
        start = 0
        for piece in in_pieces(rows):
            yield convert(piece, start)
            start += len(piece)

    return NumberList.of(pieces()) if type(rows) is NumberList else next(pieces())


def _nan_as_null(cells: list[Any], _: InputSpec) -> list[Any]:
    return [None if cell != cell else cell for cell in cells]
