"""The rules for the names of models, versions and columns, wherever they come from."""

import re

from onnxserve.core.errors import quoted

# A request with this header is answered only by a model that has the fingerprint which it gives.
FINGERPRINT_HEADER = b"x-model-fingerprint"
# Requests with the same value get the same version of a model whose traffic is split.
ROUTING_KEY_HEADER = b"x-routing-key"
VERSION_HEADER = b"x-model-version"
# It starts with a letter, so that it can stand wherever a version can.
LABEL_PATTERN = "[A-Za-z][A-Za-z0-9_.-]{0,62}"
# The id that a caller or a proxy has given a request. The server's own is another.
REQUEST_ID_HEADER = b"x-request-id"
DEFAULT_MODEL = "default"
_MAX_NAME_BYTES = 200
_MAX_VERSION_DIGITS = 18
_MAX_COLUMN_CHARACTERS = 1024
_NOT_AN_IDENTIFIER = re.compile(r"[^\w+]")


def check_model_name(name: str) -> str:
    """Raises ValueError unless the name is safe as one segment of a URL and of a path."""
    if not name or name.startswith("."):
        problem = "is empty or starts with a dot"
    elif not name.isprintable() or any(char in name for char in "/\\:"):
        problem = "holds a slash, a backslash, a colon or a control character"
    elif len(name.encode()) > _MAX_NAME_BYTES:
        problem = f"is longer than {_MAX_NAME_BYTES} bytes"
    else:
        return name
    raise ValueError(f"the model name {quoted(name)} {problem}")


def as_skl2onnx_spells(column: str) -> str:
    """The name that it gives the input for a table's column."""
    name = _NOT_AN_IDENTIFIER.sub("_", column[:_MAX_COLUMN_CHARACTERS])
    return f"_{name}" if name[:1].isdigit() else name


def parse_version(text: str) -> int | None:
    """The version that `text` names, or None if it is not a version."""
    if text.isascii() and text.isdigit() and len(text) <= _MAX_VERSION_DIGITS:
        return int(text)
    return None
