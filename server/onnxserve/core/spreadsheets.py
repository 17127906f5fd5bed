"""Keeps text that is written to CSV from being run by the spreadsheet that opens it."""

import re

_FORMULA_STARTS = ("=", "+", "-", "@")
_SIGN_OR_NUMBER = re.compile(
    r" *[-+](?:[.,]?[0-9][0-9.,]*(?:e[-+]?[0-9]+)?%?|inf|infinity)? *", re.IGNORECASE | re.ASCII
)


def is_formula(text: str) -> bool:
    may_be = text.lstrip().startswith(_FORMULA_STARTS) or text[:1] in ("\t", "\r")
    return may_be and not _SIGN_OR_NUMBER.fullmatch(text)


def as_text_cell(text: str) -> str:
    """An apostrophe is how spreadsheets are told that a cell is text."""
    return f"'{text}" if is_formula(text) else text
