"""Says where in a table an error lies, in the place of the instance and element that it names."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxserve.codecs.plain_json.tables.columns import Feed
from onnxserve.core.errors import ServeError, quoted

_QUOTED = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?:\.\.\.)?"""
# An element, a whole instance, or text in quotes, which is the caller's and stays as it is.
_PLACE = re.compile(
    rf"(?:instances\[\d+\]: )?(?P<feature>feature {_QUOTED} \()?(?P<label>input {_QUOTED}) "
    r"at \[(?P<row>\d+)\](?:\[(?P<element>\d+)\])?(?P<deeper>(?:\[\d+\])*)(?(feature)\))"
    rf"(?P<null> is null)?|instances\[(?P<instance>\d+)\]|{_QUOTED}"
)


class Places(NamedTuple):
    """It is kept until the reply is written, so it holds none of the table's cells."""

    name_row: Callable[[int], str]  # From the index of its instance.
    names: Sequence[str]  # Of the columns. Without them, they are counted from 1.
    feeds: Sequence[Feed]

    def reworded(self, error: ServeError) -> ServeError:
        return type(error)(_PLACE.sub(self._describe, str(error)))

    def _describe(self, found: re.Match[str]) -> str:
        if found["instance"]:
            return self.name_row(int(found["instance"]))
        feed = next((each for each in self.feeds if each.spec.label == found["label"]), None)
        if feed is None:
            return found[0]
        element, inside = int(found["element"] or 0), found["deeper"]
        if not feed.is_spread or element >= len(feed.places):
            element, inside = 0, f"[{element}]{inside}" if found["element"] else ""
        if (place := feed.places[element]) is None:
            column = quoted(feed.spec.features[element])
        else:
            column = quoted(self.names[place]) if self.names else str(place + 1)
        where = f"{self.name_row(int(found['row']))}, column {column}"
        return (
            where + (f" at {inside}" if inside else "") + (" is missing" if found["null"] else "")
        )
