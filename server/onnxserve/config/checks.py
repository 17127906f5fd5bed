"""The types of flags and config keys: what people may write, and what they are told if they err.

Importing this does not import pydantic. Workers only read values that are checked already, and
would otherwise start later by the time that the import takes.
"""

import difflib
import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from onnxserve.core.errors import quoted

Item = TypeVar("Item")

_MAX_SHOWN_CHARACTERS = 60
_SIZE = r"^\s*([0-9]{1,18}(?:\.[0-9]+)?) *(?:([kmgtKMGT])([iI]?))?[bB]?\s*$"
# YAML 1.2 reads all but `true` and `false` as text.
SWITCH_WORDS = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}


class ConfigError(Exception):
    """A model's files cannot be served as they stand. The message is one line."""


def wrong(key: str, value: Any, expected: str) -> ConfigError:
    found = (
        quoted(value) if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)
    )
    if len(found) > _MAX_SHOWN_CHARACTERS:
        found = found[:_MAX_SHOWN_CHARACTERS] + "..."
    return ConfigError(f"{key or 'the file'} is {found}; expected {expected}")


def suggestion(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f" (did you mean {quoted(close[0])}?)" if close else ""


class Refusal(ValueError):
    """Its text is what was expected of a value. With a `key`, it is a message about that key."""

    def __init__(self, text: str, key: str | None = None) -> None:
        self.text, self.key = text, key


@dataclass(frozen=True, eq=False)
class Expected:
    """Goes in `Annotated`. Whatever fails in the annotated type is refused in these `words`."""

    words: str
    read: Callable[..., Any] = lambda value: value  # Before the type's check; may raise ValueError.
    bounds: Mapping[str, Any] = field(default_factory=dict)  # Pydantic's, such as `ge`.
    holds: Callable[[Any], object] = lambda _: True  # After the type's check.
    choices: Collection[str] = ()  # For "did you mean".
    written: Any = None  # For the JSON Schema: the type that `read` takes, or a schema itself.
    metavar: str = "NAME"
    in_folder: bool = False  # `read` also gets the config's `Folder`.

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core.core_schema import with_info_wrap_validator_function as wrapped

        schema = written = {**handler(source), **self.bounds}
        if self.written and not isinstance(self.written, dict):
            written = handler.generate_schema(self.written)
        return wrapped(self._validate, schema, json_schema_input_schema=written)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return dict(self.written) if isinstance(self.written, dict) else handler(schema)

    def _validate(self, value: Any, check: Callable[[Any], Any], info: Any) -> Any:
        try:
            kept = check(self.read(value, info.context) if self.in_folder else self.read(value))
            if self.holds(kept):
                return kept
        except (ValueError, TypeError, LookupError) as error:
            causes = error.errors()[0].get("ctx", {}) if hasattr(error, "errors") else {}
            if isinstance(causes.get("error", error), Refusal):  # A part has words of its own.
                raise
        raise Refusal(self.words + (suggestion(str(value), self.choices) if self.choices else ""))


def as_whole(value: Any) -> int:
    """Templates and flags give numbers as text. Unlike pydantic, this refuses 1.0 and `true`."""
    if type(value) is int or (isinstance(value, str) and value.isascii() and value.isdigit()):
        return int(value)
    raise ValueError


def whole_number(lowest: int, highest: int = 2**31 - 1, metavar: str = "COUNT") -> Expected:
    span = f"from {lowest} to {highest}" if highest < 2**31 - 1 else f"of {lowest} or more"
    bounds = {"ge": lowest, "le": highest}
    return Expected(f"a whole number {span}", as_whole, bounds, metavar=metavar)


def one_of(*words: str, metavar: str = "NAME", **synonyms: str) -> Expected:
    """In any letter case."""
    meanings = {word: word for word in words} | synonyms
    schema = {"enum": [{"true": True, "false": False}.get(word, word) for word in meanings]}
    rest: dict[str, Any] = {"choices": words, "written": schema, "metavar": metavar}
    return Expected(f"one of {', '.join(words)}", lambda it: meanings.get(str(it).lower()), **rest)


def as_text(value: Any) -> str:
    """A bare number or word counts as its text."""
    if value is None or isinstance(value, list | dict):
        raise Refusal("text")
    return str(value)


def as_list(value: Any) -> list[Any]:
    """A lone item counts as a list of one."""
    return value if isinstance(value, list) else [value]


def by_name(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Refusal("a mapping")
    return {str(name): item for name, item in value.items()}


def snake_case(key: str) -> str:
    return re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", key).lower().replace("-", "_")


def known_keys(keys: Collection[str], section: Any) -> dict[str, Any]:
    """They may be written in snake_case or camelCase. An empty value counts as left out."""
    if not isinstance(section, dict):
        raise Refusal(f"a mapping with any of the keys {', '.join(keys)}")
    given = {}
    for written, value in by_name(section).items():
        if (name := snake_case(written)) not in keys:
            hint = f"{suggestion(name, keys)}; the keys there are {', '.join(keys)}"
            raise Refusal("unknown key {}" + hint, written)
        if name in given:
            raise Refusal("{} is given twice, in two spellings", written)
        if value is not None:
            given[name] = value
    return given


def _size_bytes(value: Any) -> int | None:
    if match := re.match(_SIZE, str(value)):
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    return None


# fmt: off
# A file may have a million items, and only the first bad one is reported.
FIRST_ERROR = {"fail_fast": True}
Named = Annotated[Mapping[str, Item], Expected("a mapping", by_name, FIRST_ERROR)]
Several = Annotated[tuple[Item, ...], Expected("a list", as_list, FIRST_ERROR)]
Text = Annotated[str, Expected("text", as_text, written={"type": ["string", "number", "boolean"]})]
Switch = Annotated[bool, Expected(
    "true or false", lambda value: SWITCH_WORDS.get(str(value).lower()),
    written={"enum": [True, False, "on", "off", "yes", "no"]})]
Size = Annotated[int, Expected(
    "a size such as 1048576, 1MiB or 2GB", _size_bytes, {"gt": 0}, metavar="SIZE",
    written={"type": ["number", "string"], "minimum": 1, "pattern": _SIZE})]
# fmt: on
