"""`SCHEME://BUCKET[/KEY]`, and what is known of the objects there."""

import re
from typing import NamedTuple

from onnxserve.core.errors import StartupFailed, printable

BUCKET_SCHEMES = ("s3://", "gs://", "az://")

_BUCKET = re.compile(r"[a-zA-Z0-9][\w.-]*", re.ASCII)
_MAX_NAME_BYTES = 255


class Address(NamedTuple):
    scheme: str
    bucket: str
    key: str  # With no slash at either end, and empty for a whole bucket.

    def __str__(self) -> str:
        return self.of(self.key)

    def of(self, key: str) -> str:
        """Another key of its bucket, for a message."""
        return printable(f"{self.scheme}://{self.bucket}/{key}".removesuffix("/"))


class Object(NamedTuple):
    size_bytes: int
    etag: str
    modified_ns: int


Objects = dict[str, Object]  # By key.


def parse_address(text: str) -> Address:
    """Raises StartupFailed, which does not repeat what may be a secret."""
    scheme, _, rest = text.partition("://")
    bucket, _, key = rest.partition("/")
    key = key.removesuffix("/")
    if not _BUCKET.fullmatch(bucket) or "?" in key or (key and not is_path(key)):
        raise StartupFailed(
            f"a source is not of the form {scheme}://BUCKET/FOLDER; keys, tokens and the address "
            "of a server go in the cloud's own variables"
        )
    return Address(scheme, bucket, key)


def is_path(key: str) -> bool:
    """Whether it can name a file under a folder, and none outside it."""
    return "\0" not in key and all(
        part not in (b"", b".", b"..") and len(part) <= _MAX_NAME_BYTES
        for part in key.encode(errors="replace").split(b"/")
    )


def inside(folder: str) -> str:
    """What every key in that folder starts with."""
    return f"{folder}/" if folder else ""
