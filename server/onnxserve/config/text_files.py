"""Turns the bytes of a config, label, release or key file into text."""

import json


def decode_text(content: bytes, errors: str = "strict") -> str:
    """Raises UnicodeDecodeError.

    Windows PowerShell saves UTF-16, and Notepad may add a BOM. The standard library tells those
    from UTF-8 by the first bytes. A code page is refused, since nothing in a file says which it is.
    """
    return content.decode(json.detect_encoding(content), errors)


def why_not_text(error: UnicodeDecodeError) -> str:
    """It follows the file's name, and quotes nothing, since the file may hold secrets."""
    line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
    return f"is not UTF-8 or UTF-16 text, in line {line}; save it as UTF-8"
