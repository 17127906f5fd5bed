"""Reads JSON lines. DuckDB would give a column one type, and stop at the first line that is bad."""

import itertools
import json
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import orjson

from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.source import Source
from onnxserve.cli.files.table import Chunk
from onnxserve.core.errors import CommandFailed, quoted

_MAX_COLUMNS = 100_000
_SURVEYED_ROWS = 1000
_INTEGERS = range(-(2**63), 2**64)
_VAST = re.compile(rb"e\+?[1-9][0-9]")  # How orjson writes a large float.


class JsonLines:
    """Its columns are all the keys that any line has. A line that is no object is one cell."""

    def __init__(self, source: Source, job: PredictJob) -> None:
        self._source, self._encoding = source, job.table.encoding
        self._bare_name = job.main_inputs()[0]["name"] if job.main_inputs() else "value"
        self.count = 0
        first_values: dict[str, Any] = {}
        for chunk, objects in self._batches(_SURVEYED_ROWS):
            if chunk.faults and not job.takes_rejects:
                raise CommandFailed(chunk.faults[min(chunk.faults)])
            self.count += len(objects)
            keys: Collection[str] = set[str]().union(*objects)
            if any(key not in first_values for key in keys):  # Only then does their order matter.
                keys = dict.fromkeys(itertools.chain.from_iterable(objects))
            for key in keys:
                if first_values.get(key) is None:
                    values = (each[key] for each in objects if each.get(key) is not None)
                    first_values[key] = next(values, None)
            if len(first_values) > _MAX_COLUMNS:
                raise CommandFailed(f"{source.name} has more than {_MAX_COLUMNS:,} different keys")
        self.names = list(first_values)
        self.types: list[str | None] = [None] * len(self.names)
        are_nested = (isinstance(each, list | dict) for each in first_values.values())
        self.nested = set(itertools.compress(itertools.count(), are_nested))

    def chunks(self, size: int, sent: Collection[int], others: Collection[int]) -> Iterator[Chunk]:
        for chunk, objects in self._batches(size, [self.names[at] for at in others]):
            self._source.check_unchanged()
            columns = (
                _column(objects, name) if at in sent or at in others else [None] * len(objects)
                for at, name in enumerate(self.names)
            )
            chunk.rows.extend(zip(*columns, strict=True))
            yield chunk
        self._source.check_unchanged()

    def _batches(
        self, size: int, copied: Collection[str] = ()
    ) -> Iterator[tuple[Chunk, list[dict[str, Any]]]]:
        with self._source.text(self._encoding) as file:
            filled = (each for each in enumerate(file, 1) if not each[1].isspace())
            while batch := list(itertools.islice(filled, size)):
                numbers, lines = zip(*batch, strict=True)
                chunk = Chunk(list(numbers), [], {}, {}, [], [], {})
                objects = _plain_objects(lines, self._bare_name, copied)
                yield chunk, objects or [self._object(*each, chunk) for each in enumerate(lines)]

    def _object(self, at: int, line: str, chunk: Chunk) -> dict[str, Any]:
        try:
            value = _CAREFUL.decode(line)
            orjson.dumps(value)  # It refuses half a surrogate pair, and very deep nesting.
        except (ValueError, TypeError, RecursionError) as error:
            cause = (
                f"{error.msg} at {error.pos + 1}"
                if isinstance(error, json.JSONDecodeError)
                else error
            )
            chunk.faults[at] = f"row {chunk.numbers[at]} is not a line of valid JSON: {cause}"
            chunk.texts[at] = line
            return {}
        return value if isinstance(value, dict) else {self._bare_name: value}


def _plain_objects(
    lines: tuple[str, ...], bare_name: str, copied: Collection[str]
) -> list[dict[str, Any]] | None:
    """None if any needs a closer look: orjson rounds vast integers, and drops a repeated key."""
    try:
        values = list(map(orjson.loads, lines))
    except orjson.JSONDecodeError:
        return None
    objects = [each for each in values if type(each) is dict]
    if "".join(lines).count('":') != sum(map(len, objects)):
        return None
    if len(objects) < len(values):
        objects = [each if type(each) is dict else {bare_name: each} for each in values]
    for key in copied:
        cells = _column(objects, key)
        if set(map(type, cells)) & {float, list, dict} and _VAST.search(orjson.dumps(cells)):
            return None
    return objects


def _column(objects: list[dict[str, Any]], key: str) -> list[Any]:
    return list(map(dict.get, objects, itertools.repeat(key)))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        repeated = next(one for one, other in itertools.pairwise(keys) if one == other)
        raise ValueError(f"it has the key {quoted(repeated)} twice")
    return members


# A number that a request could not hold stays text. Python writes a bare NaN for a gap.
_CAREFUL = json.JSONDecoder(
    object_pairs_hook=_without_repeats,
    parse_constant=lambda text: None if text == "NaN" else text,
    parse_int=lambda text: int(text) if int(text) in _INTEGERS else text,
    parse_float=lambda text: float(text) if math.isfinite(float(text)) else text,
)
