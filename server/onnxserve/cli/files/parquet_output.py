"""Writes Parquet: the rows wait in a file until all have shown what their types are."""

import collections
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from onnxserve.cli.files.database import database, identifier, path_of
from onnxserve.cli.files.results import Heading, Results
from onnxserve.cli.files.saving import Output
from onnxserve.core.errors import CommandFailed, quoted_list

_ELEMENT_TYPES = {
    "bool": "BOOLEAN",
    "string": "VARCHAR",
    "float16": "FLOAT",
    "bfloat16": "FLOAT",
    "float32": "FLOAT",
    "float64": "DOUBLE",
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (16, 32, 64)},
    "int8": "TINYINT",
    "uint8": "UTINYINT",
}
_ROW_GROUP_BYTES = 16 * 2**20  # As JSON. DuckDB holds a whole group in memory.
_MIN_GROUP_ROWS = 2048  # DuckDB's own least.
_MAX_STRUCT_MEMBERS = 1000
_EXACT_AS_FLOAT = 2**53


class _SeenType:
    """The type that fits all the values that it has been shown; JSON where no other does."""

    def __init__(self) -> None:
        self._kinds: set[type] = set()
        self._lowest = self._highest = 0
        self._items: _SeenType | None = None
        self._members = collections.defaultdict[str, _SeenType](_SeenType)

    def see(self, values: list[Any]) -> None:
        kinds = set(map(type, values))
        self._kinds |= kinds - {type(None)}
        if int in kinds:
            integers = [each for each in values if type(each) is int]
            self._lowest = min(self._lowest, *integers)
            self._highest = max(self._highest, *integers)
        if list in kinds:
            self._items = self._items or _SeenType()
            self._items.see([item for each in values if type(each) is list for item in each])
        if dict in kinds and len(self._members) <= _MAX_STRUCT_MEMBERS:
            objects = [each for each in values if type(each) is dict]
            for key in dict.fromkeys(itertools.chain.from_iterable(objects)):
                self._members[key].see([each.get(key) for each in objects])

    def name(self) -> str:
        keys = self._members.keys()
        if self._kinds == {list} and self._items:
            return f"{self._items.name()}[]"
        are_names = all(keys) and len(set(map(str.lower, keys))) == len(keys)
        if self._kinds == {dict} and are_names and 0 < len(keys) <= _MAX_STRUCT_MEMBERS:
            members = (f"{identifier(key)} {self._members[key].name()}" for key in keys)
            return f"STRUCT({', '.join(members)})"
        if self._kinds == {int} and (self._highest < 2**63 or self._lowest >= 0):
            return "BIGINT" if self._highest < 2**63 else "UBIGINT"
        if self._kinds - {int} == {float} and max(self._highest, -self._lowest) <= _EXACT_AS_FLOAT:
            return "DOUBLE"
        return "BOOLEAN" if self._kinds == {bool} else "VARCHAR" if self._kinds <= {str} else "JSON"


def write_parquet(output: Output, heading: Heading, results: Iterator[Results]) -> None:
    # Only an answer shows whether an output with labels was a ZipMap, which gives objects.
    first = list(itertools.islice(results, 1))
    maps = {name for each in first for name, rows in each.outputs.items() if type(rows[0]) is dict}
    declared = heading.kept | {
        spec["name"]: _declared_type(spec, spec["name"] in maps if first else "labels" in spec)
        for spec in heading.outputs
    }
    counts = collections.Counter(map(str.lower, declared))
    if alike := [name for name in declared if counts[name.lower()] > 1]:
        raise CommandFailed(f"{quoted_list(alike)} differ only in case; save as .jsonl or .csv")
    seen = {name: _SeenType() for name, kind in declared.items() if kind is None}
    keys, row_count, longest_bytes = [f"c{at}" for at in range(len(declared))], 0, 2**20
    with (
        tempfile.TemporaryFile(dir=output.folder) as rows,
        tempfile.TemporaryFile(dir=output.folder) as written,
    ):
        for each in itertools.chain(first, results):
            columns = each.kept | each.outputs
            for name in seen:
                seen[name].see(columns[name])
            rows.write(lines := each.json_lines(keys))
            row_count += len(each.numbers)
            longest_bytes = max(longest_bytes, *map(len, lines.splitlines()))
        group_rows = max(_ROW_GROUP_BYTES * row_count // (rows.tell() + 1), _MIN_GROUP_ROWS)
        types = [kind or seen[name].name() for name, kind in declared.items()]
        selected = ", ".join(map("{} AS {}".format, keys, map(identifier, declared)))
        with database("the output cannot be written as Parquet", writes=True) as connection:
            connection.execute(
                f"""COPY (
                    SELECT {selected} FROM read_json('{path_of(rows)}', columns = ?,
                        format = 'newline_delimited', maximum_object_size = {longest_bytes + 2})
                ) TO '{path_of(written)}'
                (FORMAT parquet, USE_TMP_FILE false, ROW_GROUP_SIZE {group_rows})""",
                [dict(zip(keys, types, strict=True))],
            )
        written.seek(0)
        shutil.copyfileobj(written, output.file)


def _declared_type(spec: dict[str, Any], is_map: bool) -> str | None:
    """Of one row of an output. None where only its values can say."""
    element = _ELEMENT_TYPES.get(spec.get("element_type", ""))
    if spec["kind"] != "tensor" or not element or spec["unknown_rank"]:
        return None
    if spec["name"].endswith("_bytes"):  # The server writes those as objects.
        return None
    if is_map:
        return f"MAP(VARCHAR, {element})"
    return element + "[]" * (len(spec["shape"]) - 1)
