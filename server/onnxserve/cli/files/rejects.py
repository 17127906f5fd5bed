"""The rows that do not fit, each with its number, the reason and its own cells."""

import itertools
from collections.abc import Iterator
from typing import IO, Any

import orjson

from onnxserve.cli.files.results import Heading, Reject, Results

_WRITTEN_AT_ONCE = 1000


class Rejects:
    """They wait in a file, since there may be as many as there are rows."""

    def __init__(self, scratch: IO[bytes], names: list[str], types: list[str | None]) -> None:
        self._scratch, self._names, self._types = scratch, names, types
        self.count, self.first_reason, self._has_texts = 0, "", False

    def add(self, members: tuple[Any, ...]) -> None:
        reject = Reject(*members)
        self.count, self.first_reason = self.count + 1, self.first_reason or reject.reason
        self._has_texts |= reject.text is not None
        self._scratch.write(orjson.dumps(tuple(reject), option=orjson.OPT_APPEND_NEWLINE))

    def heading(self) -> Heading:
        own = (name or f"column {at}" for at, name in enumerate(self._names, 1))
        names = ["row", "reason", *own, *["line"] * self._has_texts]
        taken: set[str] = set()
        for at, name in enumerate(names):
            choices = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
            names[at] = next(each for each in choices if each.lower() not in taken)
            taken.add(names[at].lower())
        types = ["BIGINT", "VARCHAR", *self._types, "VARCHAR"]
        return Heading(dict(zip(names, types, strict=False)), [])

    def results(self) -> Iterator[Results]:
        names = self.heading().kept
        self._scratch.seek(0)
        while lines := list(itertools.islice(self._scratch, _WRITTEN_AT_ONCE)):
            rejects = [Reject(*orjson.loads(line)) for line in lines]
            rows = ((each.number, each.reason, *each.cells, each.text) for each in rejects)
            columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=False))
            yield Results(columns["row"], columns, {}, [], {})
