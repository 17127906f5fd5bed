"""Shorthand for the OpenAPI description that each route carries."""

from collections.abc import Mapping
from typing import Any

Schema = dict[str, Any]

ANY: Schema = {}
BOOLEAN: Schema = {"type": "boolean"}
INTEGER: Schema = {"type": "integer"}
STRING: Schema = {"type": "string"}
OBJECT: Schema = {"type": "object"}
BYTES: Schema = {"schema": {"type": "string", "format": "binary"}}

_ERRORS = {
    400: "A bad request, or a value that the model rejects",
    401: "The server wants a key, and this is none",
    403: "Management is off, or the key is not the admin token; or another site calls",
    404: "No such model, version or route",
    405: "The route does not take this method",
    409: "The model, its version or a sequence's next step is not what the request expects",
    412: "The release has changed since the tag in `If-Match` was read",
    413: "Over a size or memory limit",
    500: "The server's fault; its log has the detail",
    503: "Not ready; try again after `Retry-After` seconds",
    504: "The time ran out",
    507: "The disk has no room for an upload or a load",
}

SEQUENCE_HEADERS = [
    {"name": f"x-sequence-{name}", "in": "header", "description": meaning, "schema": schema}
    for name, schema, meaning in (
        ("id", STRING, "Names the sequence. A model with state needs it, and others refuse it"),
        ("start", BOOLEAN, "Begins the sequence, with a fresh state"),
        ("end", BOOLEAN, "Frees the sequence's state after this step"),
        ("step", INTEGER, "The step's number, from 1. Any other than the next is refused"),
    )
]


def array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def record(required: Mapping[str, Schema], **optional: Schema) -> Schema:
    return {"type": "object", "required": list(required), "properties": {**required, **optional}}


def by_name(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def json_content(schema: Schema, **examples: Any) -> Schema:
    named = {name: {"value": example} for name, example in examples.items()}
    return {"application/json": {"schema": schema, "examples": named}}


def operation(tag: str, summary: str, reply: Schema, request: Schema | None = None) -> Schema:
    """`reply` and `request` are OpenAPI content objects. Any route can give any of the errors."""
    error_body = {
        "anyOf": [
            record({"error": STRING}),
            record({"error": record({"message": STRING, "type": STRING})}),
            record({"message": STRING}),
            record({"error_code": INTEGER, "error_message": STRING}),
        ]
    }
    errors = {
        str(status): {
            "description": meaning,
            "content": {"application/json": {"schema": error_body}},
        }
        for status, meaning in _ERRORS.items()
    }
    described: Schema = {
        "tags": [tag],
        "summary": summary,
        "responses": {"200": {"description": "Done", "content": reply}} | errors,
    }
    if request:
        described["requestBody"] = {"required": True, "content": request}
    return described
