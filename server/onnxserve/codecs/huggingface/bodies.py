"""Reads a body as JSON, as a multipart upload, as plain text or as a file."""

import contextlib
import io
import math
import re
from typing import Any, NamedTuple, cast
from urllib.parse import parse_qsl

import orjson

from onnxserve.codecs.json_values.parsing import expect, parse_json
from onnxserve.codecs.members import Members
from onnxserve.config.extras import missing_extra
from onnxserve.core.errors import InvalidInput, TooLarge, quoted
from onnxserve.flow.request import Request
from onnxserve.tasks.image.work import MAX_PICTURES

_JSON_START = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe)?[ \t\r\n\0]{0,100}[{\[\"]")
# Browsers label JSON as text/plain, and a text may well begin with a quote or a bracket.
_OBJECT_START = re.compile(rb'(?:\xef\xbb\xbf)?\s{0,100}\{\s{0,100}"')
_MAX_FIELDS = 32


class File(NamedTuple):
    content: bytes
    label: str  # How messages name it.


class Message(NamedTuple):
    inputs: Any  # As in JSON, where a File may stand for a string.
    parameters: Members


def is_file(request: Request) -> bool:
    """By its content, since `curl --data-binary` calls everything a form."""
    content_type = request.headers.get(b"content-type", b"").lower()
    is_other = content_type.startswith((b"multipart/", b"text/plain"))
    return not (is_other or _JSON_START.match(request.body))


def is_plain_text(request: Request) -> bool:
    return request.headers.get(b"content-type", b"").lower().startswith(b"text/plain")


def read_message(request: Request, max_values: int) -> Message:
    body, content_type = request.body, request.headers.get(b"content-type", b"")
    given = _typed(parse_qsl(request.query.decode("latin-1"), keep_blank_values=True))
    if content_type.lower().startswith(b"multipart/"):
        files, fields = _read_form(body, content_type)
        texts = [value for key, value in fields if key == "inputs"]
        given += _typed([field for field in fields if field[0] != "inputs"])
        given += [("inputs", it[0] if len(it) == 1 else it) for it in (files, texts) if it]
    elif (_OBJECT_START if is_plain_text(request) else _JSON_START).match(body):
        document = parse_json(body, content_type, max_values)
        if type(document) is not dict:
            raise InvalidInput('the body must be an object, as in {"inputs": ...}')
        given += document.items()
    else:
        given.append(("inputs", File(body, "the body")))
    members: dict[str, Any] = {}
    for key, value in given:
        is_nested = key == "parameters" and value is not None
        for name, each in expect(value, dict, key).items() if is_nested else [(key, value)]:
            if each is not None and members.setdefault(name, each) != each:
                raise InvalidInput(f"{quoted(name)} is given twice; send only one")
    members.pop("options", None)  # They are about the hosted service's cache and cold starts.
    return Message(members.pop("inputs", None), Members(members))


def _typed(fields: list[tuple[str, str]]) -> list[tuple[str, Any]]:
    """A form or a query has only text, so what reads as JSON is taken as that."""
    typed = []
    for key, text in fields:
        value = {"True": True, "False": False}.get(text, text)
        with contextlib.suppress(orjson.JSONDecodeError):
            value = orjson.loads(text)
        typed.append((key, value))
    return typed


def _read_form(body: bytes, content_type: bytes) -> tuple[list[File], list[tuple[str, str]]]:
    if advice := missing_extra("image", "python_multipart"):
        raise InvalidInput(f"a multipart upload {advice}")
    from python_multipart import multipart

    files, fields, has_ended = list[File](), list[tuple[str, str]](), list[bool]()

    def on_file(file: multipart.File) -> None:
        if len(files) == MAX_PICTURES:
            raise TooLarge(f"the upload has more than {MAX_PICTURES} files")
        name = (file.file_name or file.field_name or b"").decode(errors="replace")
        files.append(
            File(cast(io.BytesIO, file.file_object).getvalue(), f"the file {quoted(name)}")
        )

    def on_field(field: multipart.Field) -> None:
        if len(fields) == _MAX_FIELDS:
            raise TooLarge(f"the upload has more than {_MAX_FIELDS} fields")
        name = (field.field_name or b"").decode()
        try:
            fields.append((name, (field.value or b"").decode()))
        except UnicodeDecodeError:
            raise InvalidInput(
                f"the field {quoted(name)} is not text; a file needs a file name, "
                "as in `curl -F file=@cat.jpg`"
            ) from None

    try:
        parser = multipart.FormParser(
            *("multipart/form-data", on_field, on_file, lambda: has_ended.append(True)),
            boundary=multipart.parse_options_header(content_type)[1].get(b"boundary"),
            config={"MAX_MEMORY_FILE_SIZE": math.inf},
        )
        try:
            parser.write(body)
        finally:
            parser.parser = None  # Its callbacks refer back to it, and hold the files in a cycle.
    except (ValueError, LookupError) as error:
        raise InvalidInput(f"the multipart upload is malformed: {quoted(str(error))}") from None
    if not has_ended:
        raise InvalidInput("the multipart upload is cut short: it lacks its last boundary")
    return files, fields
