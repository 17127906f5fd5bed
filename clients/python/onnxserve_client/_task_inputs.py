"""A task's texts or pictures as a request's body. The type alone says which they are."""

import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import httpx
import numpy as np

Picture: TypeAlias = bytes | bytearray | memoryview | os.PathLike[str] | IO[bytes]
Text: TypeAlias = str | Mapping[str, Any]
TaskInput: TypeAlias = Text | Picture | Iterable[Text | tuple[str, str] | list[str] | Picture]


class TaskBody(NamedTuple):
    content: bytes
    content_type: str
    is_one: bool  # The caller gave no list.
    is_lone_upload: bool = False  # The server cannot tell it from a list of one.

    def answer(self, reply: bytes) -> Any:
        """One answer for one input, and a list of them for a list."""
        answer = json.loads(reply)
        if self.is_lone_upload:
            return answer if self.is_one else [answer]
        # One text's labels come in a list of their own, as Hugging Face's clients expect.
        return answer[0] if self.is_one and answer and isinstance(answer[0], list) else answer


def write_task_body(inputs: TaskInput, parameters: Mapping[str, Any]) -> TaskBody:
    """It reads the files, so it blocks."""
    given: Any = inputs
    is_one = isinstance(given, str | Mapping) or _is_picture(given)
    items = [given] if is_one else _listed(given)
    if not any(map(_is_picture, items)):
        document = {"inputs": given if is_one else items, "parameters": parameters}
        return TaskBody(_json(document).encode(), "application/json", is_one)
    files = [("inputs", _named_content(item, at)) for at, item in enumerate(items)]
    fields = {"parameters": _json(parameters)}
    form = httpx.Request("POST", "/", data=fields, files=files)
    return TaskBody(form.read(), form.headers["content-type"], is_one, len(items) == 1)


def _is_picture(item: object) -> bool:
    return isinstance(item, bytes | bytearray | memoryview | os.PathLike) or hasattr(item, "read")


def _listed(inputs: Any) -> list[Any]:
    if isinstance(inputs, tuple) and len(inputs) == 2 and all(isinstance(s, str) for s in inputs):
        raise TypeError("a tuple of two texts is unclear: send [a, b], or [(a, b)] for a pair")
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind not in "OTU":
        raise TypeError("an array of numbers goes to predict(); send a picture as its file's bytes")
    # A set has no order to give the answers in, and a data frame would give its header.
    if not isinstance(inputs, Iterable) or isinstance(inputs, set) or hasattr(inputs, "columns"):
        raise _unusable(inputs)
    return list(inputs)


def _named_content(item: Any, at: int) -> tuple[str, bytes]:
    """The name is the one that the server's messages use."""
    if not _is_picture(item):
        raise TypeError(
            f"inputs[{at}] is a {type(item).__name__} among pictures; name a file with Path(...)"
        )
    if isinstance(item, os.PathLike):
        return _base_name(item), Path(item).read_bytes()
    if isinstance(item, io.TextIOBase):
        raise TypeError("the file is open as text; send file.read(), or open a picture with 'rb'")
    name = getattr(item, "name", None)
    content = item.read() if hasattr(item, "read") else item
    return _base_name(name) if isinstance(name, str) else f"inputs[{at}]", bytes(content)


def _base_name(path: str | os.PathLike[str]) -> str:
    return os.fsencode(Path(path).name).decode(errors="replace")


def _json(document: object) -> str:
    def plain(value: object) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        if isinstance(value, Mapping):
            return dict(value)
        raise _unusable(value)

    return json.dumps(document, default=plain)


def _unusable(value: object) -> TypeError:
    return TypeError(
        f"a {type(value).__name__} cannot be sent here; expected text, a picture's bytes, "
        "its Path or its open file, or a list of those"
    )
