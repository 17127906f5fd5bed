"""Where the server is, and how to be let in."""

import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

_SCHEMES = ("http", "https", "grpc", "grpcs")


@dataclass(frozen=True, slots=True)
class Tls:
    """PEM files: `ca` replaces the default authorities; `cert` and `key` identify this client."""

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise ValueError("a client certificate needs both cert and key")


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str
    is_grpc: bool
    host_and_port: str
    tls: Tls | None  # None for plain text.
    headers: dict[str, str] = field(repr=False)


def parse_endpoint(url: str, api_key: str | None, tls: Tls | None) -> Endpoint:
    parts = urlsplit(url)
    if parts.scheme not in _SCHEMES or not parts.hostname:
        raise ValueError(
            f"{url!r} is not an address such as http://localhost:8001 or grpc://localhost:50051; "
            "with TLS the schemes are https and grpcs"
        )
    is_grpc, is_secure = parts.scheme.startswith("grpc"), parts.scheme.endswith("s")
    if is_grpc and parts.path.strip("/"):
        raise ValueError(f"{url!r} has a path, which a gRPC address cannot have")
    if not isinstance(tls, Tls | None):
        raise TypeError('tls must be a Tls, as in Tls(ca="ca.pem")')
    if tls and not is_secure:
        raise ValueError(f"tls is given, but {url!r} is plain text; use {parts.scheme}s://")
    # The transports' own complaint about a bad header would quote the key.
    if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
        raise ValueError("api_key must be printable ASCII, with no white space at either end")
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    return Endpoint(url, is_grpc, parts.netloc, (tls or Tls()) if is_secure else None, headers)
