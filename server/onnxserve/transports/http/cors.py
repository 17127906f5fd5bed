"""Lets pages from the listed origins call the server."""

from collections.abc import Mapping

from onnxserve.flow.request import Reply
from onnxserve.transports.sites import SiteCheck

_VARY = b"vary: origin\r\n"
_ALLOWED = (
    b"access-control-allow-origin: %b\r\naccess-control-expose-headers: x-ms-request-id, "
    b"x-ms-client-request-id, inference-header-content-length, retry-after, x-model-version, "
    b"x-request-id, etag\r\n"
)


def preflight_reply(sites: SiteCheck, headers: Mapping[bytes, bytes]) -> Reply | None:
    """To an OPTIONS request, if it is from an allowed origin."""
    if not sites.is_listed(headers.get(b"origin", b"")):
        return None
    allowed = [
        (b"access-control-allow-methods", b"GET, POST, PUT, DELETE"),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
        (b"access-control-max-age", b"600"),
    ]
    return Reply(b"", content_type=None, headers=allowed)


def header_lines(sites: SiteCheck, headers: Mapping[bytes, bytes]) -> bytes:
    origin = headers.get(b"origin", b"")
    return _ALLOWED % origin + _VARY if sites.is_listed(origin) else _VARY
