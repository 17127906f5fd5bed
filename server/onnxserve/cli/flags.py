"""Puts declared flags on the command line, in both spellings."""

import argparse
import itertools
from collections.abc import Collection
from typing import Any

from onnxserve.config.flags import Flag, flags_of


def add_flags(parser: argparse.ArgumentParser, options: Any, shown: Collection[str] = ()) -> None:
    """If only some groups are `shown`, the others work, but are left out of the help."""
    for title, flags in itertools.groupby(flags_of(options), lambda flag: flag.group):
        group = parser.add_argument_group(title)
        for flag in flags:
            add_flag(group, flag, is_shown=title in shown or not shown)


def add_flag(group: argparse._ActionsContainer, flag: Flag, is_shown: bool) -> None:
    kind: dict[str, Any] = {"action": "append_const", "const": "true", "dest": flag.keyword}
    if flag.metavar:
        kind = {"action": "append", "metavar": flag.metavar, "dest": flag.keyword}
    text = flag.help + ("; may be repeated" if flag.repeats else "")
    text += f" (default: {flag.default})" if flag.default else ""
    text = text if is_shown else argparse.SUPPRESS
    names = [flag.name, *flag.also]
    group.add_argument(*(f"--{name}" for name in names), help=text, **kind)
    if spellings := [f"--{name.replace('-', '_')}" for name in names if "-" in name]:
        group.add_argument(*spellings, help=argparse.SUPPRESS, **kind)
