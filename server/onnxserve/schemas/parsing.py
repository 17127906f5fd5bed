"""Parses a caller's bytes as a message, unless that would take many times their size."""

import io
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from onnxserve.core.errors import InvalidInput, TooLarge, too_many_values
from onnxserve.schemas.wire import scan_fields

AnyMessage = TypeVar("AnyMessage", bound=Message)

# Parsing grows a payload up to 75 times, which is harmless at this size.
_UNCOUNTED_BYTES = 128 * 1024
# In values, by the memory or the time that each takes beside one number of a packed field.
_MESSAGE_COST = 128
_FIELD_COST = 8
_MAX_DEPTH = 32

# These take in memory about what they take on the wire.
_UNEXPANDED_TYPES = (
    FieldDescriptor.TYPE_STRING,
    FieldDescriptor.TYPE_BYTES,
    FieldDescriptor.TYPE_FLOAT,
    FieldDescriptor.TYPE_DOUBLE,
)
_CONTINUATION_BYTES = bytes(range(128, 256))


def parse_message(
    message_class: type[AnyMessage], payload: bytes, max_values: int | None = None
) -> AnyMessage:
    """Without `max_values`, the message is of a kind that is never large."""
    try:
        if len(payload) > _UNCOUNTED_BYTES:
            if max_values is None:
                raise TooLarge(f"this call's request is limited to {_UNCOUNTED_BYTES} bytes")
            if (
                _spend(
                    io.BytesIO(payload), message_class.DESCRIPTOR, 0, len(payload), max_values, 0
                )
                < 0
            ):
                raise too_many_values(max_values)
        return message_class.FromString(payload)
    except DecodeError:
        # The first sentence is ONNX Runtime Server's whole message.
        name = message_class.DESCRIPTOR.name
        raise InvalidInput(f"Invalid payload. It does not parse as a protobuf {name}") from None


def _spend(file: io.BytesIO, descriptor: Any, start: int, end: int, left: int, depth: int) -> int:
    """What is left of the allowance after this message. Stops once that is below zero."""
    if depth > _MAX_DEPTH:
        raise InvalidInput(f"the request is nested more than {_MAX_DEPTH} messages deep")
    for found in scan_fields(file, start, end):
        field = descriptor.fields_by_number.get(found.number)
        left -= _FIELD_COST
        if field is not None and field.message_type is not None:
            left = _spend(
                file, field.message_type, found.body, found.end, left - _MESSAGE_COST, depth + 1
            )
        elif field is not None and field.type not in _UNEXPANDED_TYPES:
            file.seek(found.body)
            left -= len(file.read(found.end - found.body).translate(None, _CONTINUATION_BYTES))
        if left < 0:
            break
    return left
