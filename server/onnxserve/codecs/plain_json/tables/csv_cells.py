"""Reads CSV's cells as the JSON values that their input's type calls for.

A cell that is no such value stays text, and is refused where any other wrong element is.
"""

import math
import re
from contextlib import suppress
from typing import Any

from onnxserve.codecs.json_values.parsing import HugeNumber
from onnxserve.core.signature import InputSpec
from onnxserve.core.value_types import TensorType, innermost_type

# As pandas, R, numpy, spreadsheets and databases write them, in lower case.
_WORDS = dict.fromkeys(("", "na", "n/a", "#n/a", "<na>", "nan", "null")) | {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_TRUTHS = {"true": True, "false": False}
# `float` alone would also take 1_000, and the digits of other scripts.
_NUMBER = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[-+]?[0-9]++)?")
_INTEGER = re.compile(r"[-+]?[0-9]{1,20}")
_NUMBER_CHARACTERS = re.compile(r"[-+0-9.eE ]*+")


def read_cells(cells: list[str], spec: InputSpec) -> list[Any]:
    """An empty cell is a missing value. Any other text stays as it is for an input of text."""
    if (family := _family(spec)) == "string":
        return [cell or None for cell in cells]
    if _NUMBER_CHARACTERS.fullmatch("".join(cells)):
        with suppress(ValueError):
            numbers = list(map(float if family == "float" else int, cells))
            if family != "float" or math.isfinite(sum(numbers)):
                return numbers
    return [_read_cell(cell, family == "float") for cell in cells]


def takes_text(spec: InputSpec) -> bool:
    return _family(spec) == "string"


def is_word(cell: str) -> bool:
    """Whether it could be nothing but text: no number, no truth value, no mark of a gap."""
    return type(_read_cell(cell, True)) is str


def _family(spec: InputSpec) -> str:
    tensor = innermost_type(spec.type)
    return tensor.element.family if isinstance(tensor, TensorType) else "string"


def _read_cell(cell: str, is_float: bool) -> Any:
    text = cell.strip().lower()
    if not _NUMBER.fullmatch(text):
        return _TRUTHS.get(text, _WORDS.get(text, cell))
    if not is_float and _INTEGER.fullmatch(text):
        return int(text)
    return HugeNumber(text) if math.isinf(number := float(text)) else number
