"""One table entry makes a flag in both spellings, its variable and its help."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxserve.cli import values
from onnxserve.core.errors import StartupFailed, quoted


@dataclass(frozen=True, slots=True)
class Flag:
    name: str  # With dashes, and without the leading two.
    setting: str
    parse: Callable[[str], Any]
    default: str | None
    metavar: str | None  # None makes it a switch, which takes no value.
    help: str

    @property
    def variable(self) -> str:
        return f"ONNXSERVE_{self.name.upper().replace('-', '_')}"


def add_flags(parser: argparse.ArgumentParser, groups: Mapping[str, Sequence[Flag]]) -> None:
    for title, flags in groups.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            is_switch = flag.parse is values.switch
            shown = flag.help + (
                f" (default: {flag.default})" if flag.default and not is_switch else ""
            )
            kind: dict[str, Any] = (
                {"action": "store_const", "const": "true"}
                if is_switch
                else {"metavar": flag.metavar}
            )
            group.add_argument(f"--{flag.name}", dest=flag.setting, help=shown, **kind)
            if "-" in flag.name:
                spelling = f"--{flag.name.replace('-', '_')}"
                group.add_argument(spelling, dest=flag.setting, help=argparse.SUPPRESS, **kind)


def read_flags(
    flags: Sequence[Flag], given: argparse.Namespace, environment: Mapping[str, str]
) -> dict[str, Any]:
    """Each flag's value by setting: from the command line, else its variable, else its default."""
    settings = {}
    for flag in flags:
        origin, text = f"--{flag.name}", getattr(given, flag.setting)
        if text is None:
            # An empty variable is how compose files and charts leave one unset.
            origin, text = flag.variable, environment.get(flag.variable, "").strip() or flag.default
        try:
            settings[flag.setting] = None if text is None else flag.parse(text)
        except ValueError as expected:
            raise StartupFailed(f"{origin} is {quoted(text)}; expected {expected}") from None
    return settings
