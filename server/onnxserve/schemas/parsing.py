"""Parses a caller's bytes as a message."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from onnxserve.core.errors import InvalidInput

AnyMessage = TypeVar("AnyMessage", bound=Message)


def parse_message(message_class: type[AnyMessage], payload: bytes) -> AnyMessage:
    try:
        return message_class.FromString(payload)
    except DecodeError:
        # The first sentence is ONNX Runtime Server's whole message.
        name = message_class.DESCRIPTOR.name
        raise InvalidInput(f"Invalid payload. It does not parse as a protobuf {name}") from None
