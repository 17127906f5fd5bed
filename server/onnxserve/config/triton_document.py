"""config.pbtxt as the JSON that Triton hands to a Python model."""

import re
from typing import Any

from onnxserve.config.pbtxt import Message

_MAPS = ("parameters", "metric_tags", "cc_model_filenames", "inputs")
_LISTS = (
    *("input", "output", "dims", "shape", "instance_group", "gpus", "model_warmup", "versions"),
    *("preferred_batch_size", "control_input", "control", "state", "initial_state"),
    *(f"{kind}_false_true" for kind in ("int32", "fp32", "bool")),
)
_TEXTS = ("name", "string_value", "key", "value", "label_filename", "default_model_filename")


def config_document(message: Message) -> dict[str, Any]:
    """Only the fields that the file has. None of them counts as read."""
    document: dict[str, Any] = {}
    for name, values in message.fields.items():
        items = [_item(name, each) for each in values]
        if name in _MAPS:
            entries = (each for each in items if isinstance(each, dict) and each)
            document[name] = {str(each.get("key", "")): each.get("value", {}) for each in entries}
        elif name in _LISTS:
            document[name] = items
        elif items:
            document[name] = items[-1]
    return document


def _item(name: str, value: str | Message) -> Any:
    if isinstance(value, Message):
        return config_document(value)
    if name in _TEXTS:
        return value
    if re.fullmatch(r"-?[0-9]{1,19}", value):
        return int(value)
    if re.fullmatch(r"-?[0-9]*\.[0-9]+", value):
        return float(value)
    return {"true": True, "false": False}.get(value.lower(), value)
