"""Parsers for flag values. Each raises ValueError that says what it expected."""

import math
import re

from onnxserve.core.names import parse_version
from onnxserve.telemetry.logs import LEVELS

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *(?:([kmg])(i?)b?|b)?", re.IGNORECASE)
_SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


def port(text: str) -> int:
    if text.isascii() and text.isdigit() and int(text) <= 65535:
        return int(text)
    raise ValueError("a port from 0 to 65535")


def positive_count(text: str) -> int:
    if text.isascii() and text.isdigit() and int(text) > 0:
        return int(text)
    raise ValueError("a whole number greater than 0")


def version(text: str) -> int:
    if (number := parse_version(text)) is not None:
        return number
    raise ValueError("digits, since a URL can name no other version")


def size_bytes(text: str) -> int:
    if match := _SIZE.fullmatch(text.strip()):
        number, prefix, is_binary = match.groups()
        power = "kmg".index(prefix.lower()) + 1 if prefix else 0
        if size := int(float(number) * (1024 if is_binary else 1000) ** power):
            return size
    raise ValueError("a size such as 1048576, 1MiB or 2GB")


def seconds(text: str) -> float:
    try:
        number = float(text.removesuffix("s"))
    except ValueError:
        number = math.nan
    if 0 <= number < 1e9:
        return number
    raise ValueError("a number of seconds, 0 or more")


def positive_seconds(text: str) -> float:
    if number := seconds(text):
        return number
    raise ValueError("a number of seconds greater than 0")


def switch(text: str) -> bool:
    if text.lower() in _SWITCH_WORDS:
        return _SWITCH_WORDS[text.lower()]
    raise ValueError("true or false")


def log_level(text: str) -> str:
    if text.lower() in LEVELS:
        return text.lower()
    raise ValueError(f"one of {', '.join(LEVELS)}")
