"""Numbers as spreadsheets write them, with a point or a comma for the fraction."""

import re
from decimal import Decimal

# What stands for a missing number, once it is in lower case.
MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
# As pandas, R and Java write them, and as JSON does.
INFINITIES = {
    sign + word: "-Infinity" if sign == "-" else "Infinity"
    for sign in ("", "+", "-")
    for word in ("inf", "infinity")
}
# From Python's words to JSON's.
NON_FINITE_NAMES = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def _pattern(fraction_mark: str, group_mark: str) -> re.Pattern[str]:
    whole = rf"[0-9]*|[1-9][0-9]{{0,2}}([{group_mark} '’\u00a0\u202f])[0-9]{{3}}(?:\3[0-9]{{3}})*"
    return re.compile(
        rf"([-+\u2212]?)({whole})(?:[{fraction_mark}]([0-9]*))?([eE][-+]?[0-9]{{1,4}})?"
    )


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
MARKS = tuple(_PATTERNS)


def read_number(cell: str, mark: str) -> Decimal | None:
    """None if it is no number under this convention."""
    match = _PATTERNS[mark].fullmatch(cell.strip())
    if not match or not (match[2] or match[4]):
        return None
    sign, whole, group_mark, fraction, exponent = match.groups("")
    whole = whole.replace(group_mark, "") if group_mark else whole
    return Decimal(f"{'-' if sign in ('-', '−') else ''}{whole or 0}.{fraction or 0}{exponent}")


def is_number(cell: str) -> bool:
    return any(read_number(cell, mark) is not None for mark in MARKS)


def mark_shown_by(cell: str) -> str | None:
    """The one convention under which it is a number, if there is just one."""
    if "." not in cell and "," not in cell:
        return None
    fitting = [mark for mark in MARKS if _PATTERNS[mark].fullmatch(cell.strip())]
    return fitting[0] if len(fitting) == 1 else None
