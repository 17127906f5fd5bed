"""Reads Parquet."""

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import orjson

from onnxserve.cli.files.columns import Row
from onnxserve.cli.files.columns_by_name import kept_places
from onnxserve.cli.files.csv_numbers import NON_FINITE_NAMES
from onnxserve.cli.files.database import database, identifier, path_of
from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.source import Source
from onnxserve.cli.files.table import Chunk
from onnxserve.core.errors import CommandFailed, quoted

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_NESTED = ("list", "array", "struct", "map")
_AS_IN_JSON = (
    *("boolean", "float", "double"),
    *(sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint")),
)
_INDEX_OF_PANDAS = "__index_level_"
_MAX_DECIMAL_DIGITS = 38  # DuckDB reads a longer one as a float.
_COUNT = "SELECT count(*) FROM read_parquet(?)"
_SCHEMA = "SELECT name, ifnull(num_children, 0), ifnull(precision, 0) FROM parquet_schema(?)"


class ParquetFile:
    def __init__(self, source: Source, job: PredictJob) -> None:
        self._source = source
        with self._opened() as (connection, path):
            described = connection.execute("FROM read_parquet(?) LIMIT 0", [path]).description
            self.count: int = connection.execute(_COUNT, [path]).fetchall()[0][0]
            fields = connection.execute(_SCHEMA, [path]).fetchall()
        # DuckDB renames a column `ID` that follows an `id`, so the names are the file's own.
        own = [
            (name, digits, alias, kind)
            for (name, digits), (alias, kind, *_) in zip(_columns(fields), described, strict=True)
            if not name.startswith(_INDEX_OF_PANDAS) or name in job.table.kept_columns
        ]
        self.names, self._types = [name for name, *_ in own], [kind for *_, kind in own]
        self._aliases = [alias for _, _, alias, _ in own]
        for at in kept_places(Row(0, self.names), job):
            name, digits, *_ = own[at]
            if digits > _MAX_DECIMAL_DIGITS:
                raise CommandFailed(
                    f"--keep {quoted(name)} would be rounded, since its decimals have "
                    f"more than {_MAX_DECIMAL_DIGITS} digits; save that column as text"
                )
        self.types: list[str | None] = list(map(str, self._types))
        self.nested = {at for at, kind in enumerate(self._types) if kind.id in _NESTED}

    def chunks(self, size: int, sent: Collection[int], others: Collection[int]) -> Iterator[Chunk]:
        read = {at: _json_type(self._types[at], at in sent) for at in {*sent, *others}}
        selected = ", ".join(
            f"CAST({identifier(name)} AS {read[at]})" if at in read else "NULL"
            for at, name in enumerate(self._aliases)
        )
        with self._opened() as (connection, path):
            connection.execute(f"SELECT {selected} FROM read_parquet(?)", [path])
            first = 1
            while rows := connection.fetchmany(size):
                self._source.check_unchanged()
                yield Chunk(
                    list(range(first, first + len(rows))), _as_json(rows, read), {}, {}, [], [], {}
                )
                first += len(rows)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple["DuckDBPyConnection", str]]:
        failure = f"{self._source.name} cannot be read as Parquet"
        with self._source.uncompressed() as file, database(failure) as connection:
            yield connection, path_of(file)


def _columns(fields: list[tuple[str, int, int]]) -> list[tuple[str, int]]:
    """The name of each, and the most digits of a decimal in it. Members follow their parent."""
    columns, member_count = list[tuple[str, int]](), 0
    for name, child_count, digits in fields[1:]:
        if member_count:
            columns[-1] = columns[-1][0], max(columns[-1][1], digits)
            member_count -= 1
        else:
            columns.append((name, digits))
        member_count += child_count
    return columns


def _json_type(kind: Any, is_sent: bool, is_member: bool = False) -> str:
    """What JSON has no type for, such as a date or a decimal, is read as text that casts back."""
    if kind.id not in _NESTED:
        is_number = kind.id == "decimal" and is_sent and is_member
        return "DOUBLE" if is_number else str(kind) if kind.id in _AS_IN_JSON else "VARCHAR"
    members = [(name, each) for name, each in kind.children if not isinstance(each, int)]
    types = [_json_type(each, is_sent, is_member=True) for _, each in members]
    if kind.id == "struct":
        pairs = zip(members, types, strict=True)
        return f"STRUCT({', '.join(f'{identifier(name)} {own}' for (name, _), own in pairs)})"
    return f"MAP(VARCHAR, {types[1]})" if kind.id == "map" else f"{types[0]}[]"


def _as_json(rows: list[Any], types: dict[int, str]) -> list[Any]:
    """orjson writes NaN and the infinities as null, so they become text."""
    columns: list[Any] = list(zip(*rows, strict=True))
    floats = (at for at, name in types.items() if "FLOAT" in name or "DOUBLE" in name)
    doubtful = [at for at in floats if b"null" in orjson.dumps(columns[at])]
    for at in doubtful:
        columns[at] = list(map(_finite, columns[at]))
    return list(zip(*columns, strict=True)) if doubtful else rows


def _finite(value: Any) -> Any:
    if type(value) is float:
        return value if math.isfinite(value) else NON_FINITE_NAMES[str(value)]
    if type(value) is dict:
        return {key: _finite(each) for key, each in value.items()}
    return list(map(_finite, value)) if type(value) is list else value
