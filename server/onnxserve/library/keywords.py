"""A program's arguments as the sources and flags of `onnxserve serve`, and its messages back."""

import numbers
import os
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from onnxserve.config.checks import suggestion
from onnxserve.config.flags import Flag, flags_of
from onnxserve.config.settings import Settings

Source: TypeAlias = str | os.PathLike[str]
Setting: TypeAlias = Source | float | bool | Sequence[Source] | None

FLAGS = {name: flag for flag in flags_of(Settings) for name in (flag.name, *flag.also)}
_BY_KEYWORD = {name.replace("-", "_"): flag for name, flag in FLAGS.items()}
_FLAG_IN_TEXT = re.compile(r"`[^`]*`|(?<![^\s(])--([a-z]+(?:-[a-z]+)*)")


def as_sources(sources: Sequence[object]) -> list[str]:
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(
                f"a source is a path or an address, and not {type(source).__name__}; "
                "give each as an argument of its own, and save a model that is in memory first"
            )
    return [os.fsdecode(source) for source in sources]  # type: ignore[arg-type]


def as_flags(settings: Mapping[str, object]) -> dict[str, list[str]]:
    """What would be typed after each flag, for `read_flags`. None leaves a flag out."""
    typed: dict[str, list[str]] = {}
    for keyword, value in settings.items():
        if not (flag := _BY_KEYWORD.get(keyword)):
            raise TypeError(
                f"unknown setting {keyword!r}{suggestion(keyword, _BY_KEYWORD)}; "
                "the settings are the flags of `onnxserve serve --help`, with underscores"
            )
        if value is not None:
            typed.setdefault(flag.keyword, []).extend(_texts(flag, value))
    return typed


def with_keywords(message: str) -> str:
    """`--http-port` becomes `http_port`. A command in backticks stays as it is."""
    return _FLAG_IN_TEXT.sub(
        lambda found: FLAGS[found[1]].keyword if found[1] in FLAGS else found[0], message
    )


def _texts(flag: Flag, value: object) -> list[str]:
    if not isinstance(value, list | tuple):
        return [_text(flag, value)]
    if flag.repeats:
        return [_text(flag, item) for item in value]
    if flag.metavar == "NAMES":
        return [",".join(_text(flag, item) for item in value)]
    raise TypeError(f"{flag.keyword} takes one value, and not a list")


def _text(flag: Flag, value: object) -> str:
    if isinstance(value, bool):
        # As text, True would be a key that anyone can guess, or a folder.
        if flag.metavar and flag.keyword not in ("batching", "bucket_checksums"):
            raise TypeError(f"{flag.keyword} takes a value, and not {value}")
        return "on" if value else "off"
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, numbers.Real):
        return str(value)
    raise TypeError(f"{flag.keyword} takes text, a number or a path, not {type(value).__name__}")
