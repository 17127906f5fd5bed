"""The rules for model names and versions, wherever they come from."""

from onnxserve.core.errors import quoted

DEFAULT_MODEL = "default"
_MAX_NAME_BYTES = 200
_MAX_VERSION_DIGITS = 18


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


def parse_version(text: str) -> int | None:
    """The version that `text` names, or None if it is not a version."""
    if text.isascii() and text.isdigit() and len(text) <= _MAX_VERSION_DIGITS:
        return int(text)
    return None
