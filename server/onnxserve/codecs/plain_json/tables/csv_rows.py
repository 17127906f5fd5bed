"""From a `text/csv` body to its rows of cells, within the server's limits."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from onnxserve.codecs.json_values.number_lists import count_byte
from onnxserve.core.errors import InvalidInput, TooLarge, quoted, too_many_values

# One call of the parser makes an object of each cell in a row, and holds the GIL meanwhile.
MAX_ROW_CHARACTERS = 2**20
# As a row does in JSON, where it is a list with a comma after it.
_VALUES_PER_ROW = 4
_PARAMETER = re.compile(r';\s*(charset|header)\s*=\s*"?([^;,"\s]*)')
# Python also has codecs that are no character sets, and some of those take quadratic time.
_CHARSET = re.compile(
    r"utf-?(?:8|(?:16|32)(?:-?[lb]e)?)|(?:us-)?ascii|(?:iso-?8859-|latin-?)[0-9]{1,2}"
    r"|(?:windows-|cp)(?:125[0-8]|932)|shift[-_]jis|euc-(?:jp|kr)|gb(?:k|2312|18030)|big5"
)
_HAS_HEADER = {None: None, "present": True, "absent": False}
_DECLARE_CHARSET = "save it as UTF-8, or name its charset, as in `text/csv; charset=windows-1252`"


class CsvBody(NamedTuple):
    content: bytes
    charset: str
    has_header: bool | None  # None unless the caller has said.


def parse_csv(body: bytes, content_type: bytes, max_values: int) -> CsvBody:
    """Only the model says what a cell is, so the rows are read later."""
    charset = _parameters(content_type).get("charset", "utf-8")
    if not _CHARSET.fullmatch(charset):
        raise _unknown_charset(charset)
    if len(body) * _VALUES_PER_ROW > max_values and count_values(body) > max_values:
        raise too_many_values(max_values)
    return CsvBody(body, charset, says_header(content_type))


def count_values(body: bytes) -> int:
    """No fewer than it has: commas and line breaks inside quotes count too."""
    line_count = max(count_byte(body, b"\n"), count_byte(body, b"\r"))
    return count_byte(body, b",") + _VALUES_PER_ROW * line_count


def says_header(media_type: bytes) -> bool | None:
    """RFC 4180's parameter, in a Content-Type or an Accept."""
    if (word := _parameters(media_type).get("header")) not in _HAS_HEADER:
        raise InvalidInput(f"text/csv has header={quoted(word or '')}; expected present or absent")
    return _HAS_HEADER[word]


def numbered_rows(body: CsvBody) -> Iterator[tuple[int, list[str]]]:
    """Counted from 1, as a spreadsheet does. An empty line has its number, and is left out."""
    number, room = 1, MAX_ROW_CHARACTERS

    def lines() -> Iterator[str]:
        nonlocal room
        text = io.TextIOWrapper(io.BytesIO(body.content), body.charset, newline="")
        line = text.readline(room + 1).removeprefix("\ufeff")
        while line:
            if (room := room - len(line)) <= 0:
                raise TooLarge(
                    f"row {number} is over the limit of {MAX_ROW_CHARACTERS} characters; "
                    "send rows this long as JSON"
                )
            yield line
            line = text.readline(room)

    try:
        for cells in csv.reader(lines(), strict=True):
            if cells:
                yield number, cells
            number, room = number + 1, MAX_ROW_CHARACTERS
    except csv.Error as error:
        advice = (
            "send text this long as JSON"
            if "limit" in str(error)
            else "cells have commas between them, not semicolons or tabs, and a quote inside a "
            "quoted cell is written twice"
        )
        raise InvalidInput(f"malformed CSV in row {number}: {error}; {advice}") from None
    except UnicodeError:
        raise not_text(body) from None
    except LookupError:
        raise _unknown_charset(body.charset) from None


def not_text(body: CsvBody) -> InvalidInput:
    return InvalidInput(f"the body is not text in {body.charset}; {_DECLARE_CHARSET}")


def _parameters(media_type: bytes) -> dict[str, str]:
    return dict(_PARAMETER.findall(media_type.decode("latin-1").lower()))


def _unknown_charset(charset: str) -> InvalidInput:
    return InvalidInput(f"the charset {quoted(charset)} is not known; send the table in UTF-8")
