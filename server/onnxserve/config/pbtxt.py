"""Parses protobuf's text format without a schema, and remembers which fields were looked at.

The tokens are protobuf's. Its `text_format.Parse` cannot do the rest: it refuses a misspelt field,
or drops it unseen, and the operator is to be told of each field that is ignored. It also refuses
slips that stored files have, such as a comma that ends a list, or quotes around a number.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf import text_format

from onnxserve.config.checks import ConfigError, wrong

_MAX_DEPTH = 32
_CLOSERS = {"{": "}", "<": ">"}
_TRUE_WORDS = ("true", "True", "t", "1")
_DEFAULT_WORDS = ("", "0", "false", "False", "f", "PRIORITY_DEFAULT", "REJECT")


class Message:
    """Every scalar is text. Fields are read by name, and any of them may repeat."""

    def __init__(self, path: str = "") -> None:
        self.path = path
        self.fields: dict[str, list[str | Message]] = {}
        self._read: set[str] = set()
        self._read_as_one: set[str] = set()

    def texts(self, name: str) -> list[str]:
        return self._values(name, str, "a plain value")

    def text(self, name: str, default: str = "") -> str:
        self._read_as_one.add(name)
        return [default, *self.texts(name)][-1]

    def switch(self, name: str) -> bool:
        return self.text(name) in _TRUE_WORDS

    def choice(self, name: str, choices: Sequence[str]) -> str:
        """An enum, by name or by number. Any other value gives the first, and is left unread."""
        word = self.text(name, choices[0])
        for number, choice in enumerate(choices):
            if word in (choice, str(number)):
                return choice
        self.mark_unread(name)
        return choices[0]

    def integers(self, name: str) -> list[int]:
        try:
            return [text_format.ParseInteger(each, True, True) for each in self.texts(name)]
        except ValueError:
            raise wrong(self.key(name), self.text(name), "a whole number") from None

    def integer(self, name: str, default: int = 0) -> int:
        self._read_as_one.add(name)
        return [default, *self.integers(name)][-1]

    def messages(self, name: str) -> list["Message"]:
        return self._values(name, Message, "a block in braces")

    def message(self, name: str) -> "Message":
        """An empty one if the field is absent."""
        return [Message(self.key(name)), *self.messages(name)][-1]

    def has(self, name: str) -> bool:
        """An empty list is the same as none."""
        return bool(self.fields.get(name))

    def key(self, name: str) -> str:
        return f"{self.path}.{name}".removeprefix(".")

    def unread_keys(self) -> Iterator[str]:
        """Less those that say only what holds anyway, as in a config that Triton printed."""
        for name, values in self.fields.items():
            if name not in self._read:
                yield from () if all(map(_is_default, values)) else [self.key(name)]
            elif name in self._read_as_one and len(set(values)) > 1:
                yield f"{self.key(name)} (all but the last)"
            else:
                for value in values:
                    yield from value.unread_keys() if isinstance(value, Message) else ()

    def is_unread(self, name: str) -> bool:
        return self.has(name) and name not in self._read

    def mark_unread(self, name: str) -> None:
        self._read.discard(name)

    def mark_read(self) -> None:
        """With all that is in it."""
        self._read.update(self.fields)
        for values in self.fields.values():
            for value in values:
                if isinstance(value, Message):
                    value.mark_read()

    def _values(self, name: str, kind: type, expected: str) -> list[Any]:
        self._read.add(name)
        values = self.fields.get(name, [])
        if not all(isinstance(value, kind) for value in values):
            raise ConfigError(f"{self.key(name)} must be {expected}")
        return values


def _is_default(value: str | Message) -> bool:
    if isinstance(value, str):
        return value in _DEFAULT_WORDS
    # An empty block turns something on, as `dynamic_batching {}` does.
    parts = [each for values in value.fields.values() for each in values]
    return bool(parts) and all(map(_is_default, parts))


def parse_pbtxt(content: str) -> Message:
    try:
        return _message(text_format.Tokenizer(content.splitlines()), "", closer="", depth=0)
    except text_format.ParseError as error:
        problem = str(error).rpartition("': ")[2][:200]
        raise ConfigError(
            f"line {error.GetLine()}, column {error.GetColumn()}: {problem}"
        ) from None


def _message(tokens: Any, path: str, closer: str, depth: int) -> Message:
    if depth > _MAX_DEPTH:
        raise tokens.ParseError(f"nested more than {_MAX_DEPTH} deep")
    message = Message(path)
    while not (tokens.TryConsume(closer) if closer else tokens.AtEnd()):
        if tokens.AtEnd():
            raise tokens.ParseErrorPreviousToken(f'Expected "{closer}".')
        name = tokens.ConsumeIdentifier()
        tokens.TryConsume(":")
        values = message.fields.setdefault(name, [])
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_value(tokens, message.key(name), depth))
                tokens.TryConsume(",")
        else:
            values.append(_value(tokens, message.key(name), depth))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return message


def _value(tokens: Any, path: str, depth: int) -> str | Message:
    token: str = tokens.token
    if token in _CLOSERS:
        tokens.NextToken()
        return _message(tokens, path, _CLOSERS[token], depth + 1)
    if token[:1] in ("'", '"'):
        return str(tokens.ConsumeString())
    if not token.lstrip("+-.")[:1].isalnum():
        raise tokens.ParseError("Expected a value.")
    tokens.NextToken()
    return token
