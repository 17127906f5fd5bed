"""JSON for several requests at a time: what their bodies have in common, and their replies."""

import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any

import orjson

from onnxserve.codecs.json_values.number_lists import NEGATIVE_ZERO
from onnxserve.codecs.json_values.parsing import COLON_ESCAPE, ONE_BYTE_CHARSET, parse_json
from onnxserve.codecs.json_values.tensors import measure, read_leaves
from onnxserve.codecs.stacks import NotAlike
from onnxserve.core.tensors import Array, element_of
from onnxserve.flow.request import Request

# Stands in a reply for what differs between requests. JSON itself never has a bare NUL.
HOLE = orjson.Fragment(b"\0")
_BACKSLASH = ord("\\")


def read_json(request: Request, is_hasty: bool, max_values: int) -> Any:
    if is_hasty:
        return orjson.loads(request.body)
    return parse_json(request.body, request.headers.get(b"content-type", b""), max_values)


def form_of(envelope: Any, body: bytes) -> bytes | None:
    """None if the data that was taken out may hold a null: that is judged for its request alone."""
    form = orjson.dumps(envelope)
    return form if body.find(b"null") < 0 or form.count(b"null") == body.count(b"null") else None


def require_exact_parse(requests: Sequence[Request], texts: Sequence[bytes], members: int) -> None:
    """Does for all at once what a hasty parse left undone. Their objects have that many members."""
    joined = b"".join(texts)
    if NEGATIVE_ZERO.search(joined):
        raise NotAlike
    content_types = (
        () if joined.isascii() else (each.headers.get(b"content-type") for each in requests)
    )
    if any(ONE_BYTE_CHARSET.search(each) for each in set(content_types) if each):
        raise NotAlike
    # Each colon is a member's, unless a string has one or a key came twice.
    if joined.count(b":") != members or (_BACKSLASH in joined and COLON_ESCAPE.search(joined)):
        for text in texts:
            parse_json(text, b"", sys.maxsize)


def stack_like(first: Array, column: Sequence[Any]) -> Array:
    """One input's nested lists from each request, of which the first gave `first`."""
    nesting, leaves = measure(list(column), "")
    return read_leaves(leaves, element_of(first), nesting, "").reshape(len(column), *first.shape)


def filled(document: Any, columns: Sequence[Sequence[bytes]], count: int) -> list[bytes]:
    """The document for each request. There is a column for each HOLE, in order."""
    text = orjson.dumps(document)
    if count == 1 or not columns:  # Joining lets go of the GIL while it copies a large text.
        holes = [*(column[0] for column in columns), b""]
        return [b"".join(chain(*zip(text.split(b"\0"), holes, strict=True)))] * count
    template = text.replace(b"%", b"%%").replace(b"\0", b"%b")
    return list(map(template.__mod__, zip(*columns, strict=True)))
