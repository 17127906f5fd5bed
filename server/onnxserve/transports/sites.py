"""Keeps web pages from using a server that has no key, through the browser of someone who can.

A page has two ways in. It can point its own name at this machine (DNS rebinding), which shows in
`Host`. Or it can send a request whose reply it cannot read, as a form does, which shows in
`Sec-Fetch-Site` or `Origin`. A page cannot forge those headers, and it knows no key.
"""

import ipaddress
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from onnxserve.config.settings import Settings
from onnxserve.core.errors import Forbidden, quoted

# The console sends it. Another origin's page may not, unless a preflight has allowed it to.
_CONSOLE_HEADER = b"x-onnxserve-console"
_MAX_REMEMBERED_HOSTS = 256
_LOOPBACK_NAMES = (
    *("localhost", "*.localhost", "localhost.localdomain", "ip6-localhost", "ip6-loopback"),
    *("localhost4", "localhost4.localdomain4", "localhost6", "localhost6.localdomain6"),
)
_HOST = re.compile(r"(\[[0-9a-f:.]{2,45}(?:%[\w.-]{1,32})?\]|[\w.-]{1,253}?)\.?(?::\d{0,5})?", re.A)
# No look-up stands behind an address, so none can be rebound. `127.1` and `0x7f000001` are two.
_ADDRESS = re.compile(r"\[.*\]|(?:(?:0x[0-9a-f]+|\d+)(?:\.|$)){1,4}")


class SiteCheck:
    def __init__(self, settings: Settings, bound_address: str) -> None:
        self._is_needed = not settings.api_keys
        self._origins = {origin.lower().rstrip("/").encode() for origin in settings.cors_origins}
        self._names = (*_LOOPBACK_NAMES, settings.address.lower(), *settings.allowed_hosts)
        # Beyond loopback, only the operator knows the names that lead to the server.
        self._checks_host = bool(settings.allowed_hosts) or is_loopback(bound_address)
        self._good_hosts = {b""}  # A browser always names one.

    def is_listed(self, origin: bytes) -> bool:
        """Whether --cors-origin allows it."""
        return bool(origin) and (b"*" in self._origins or origin.lower() in self._origins)

    def check(self, method: str, headers: Mapping[bytes, bytes]) -> None:
        """Raises Forbidden. A program's request costs three look-ups."""
        if self._is_needed:
            if self._checks_host and headers.get(b"host", b"") not in self._good_hosts:
                self._check_host(headers[b"host"])
            if b"origin" in headers or b"sec-fetch-site" in headers:
                self._check_page(method, headers)

    def check_grpc(self, headers: Mapping[bytes, bytes]) -> None:
        """A browser speaks HTTP/2 only with TLS, where the certificate vouches for the name."""
        if self._is_needed and b"origin" in headers:
            self._check_page("POST", headers)

    def _check_host(self, host: bytes) -> None:
        text = host.decode("latin-1").lower()
        if not (match := _HOST.fullmatch(text)):
            raise Forbidden(f"the Host header {quoted(text)} is not one name or address")
        name = match[1]
        if not (_ADDRESS.fullmatch(name) or any(fnmatchcase(name, each) for each in self._names)):
            raise Forbidden(
                f"this server has no key, and does not answer to the name {quoted(name)}; "
                "if that name is yours, give it to --allowed-host, or set --api-key"
            )
        if len(self._good_hosts) < _MAX_REMEMBERED_HOSTS:
            self._good_hosts.add(host)

    def _check_page(self, method: str, headers: Mapping[bytes, bytes]) -> None:
        origin = headers.get(b"origin", b"")
        # A link opens in a window of its own. An image or a frame would tell its page the status.
        is_link = method == "GET" and headers.get(b"sec-fetch-dest", b"document") == b"document"
        if is_link or _is_own_page(origin, headers) or self.is_listed(origin):
            return
        page = quoted(origin.decode("latin-1")) if origin not in (b"", b"null") else "another site"
        raise Forbidden(
            f"this server has no key, and the request comes from a page of {page}; "
            "if that page is yours, give its origin to --cors-origin"
        )


def _is_own_page(origin: bytes, headers: Mapping[bytes, bytes]) -> bool:
    """The browser's own verdict comes first, since a proxy may have rewritten Host."""
    if site := headers.get(b"sec-fetch-site"):
        return site in (b"same-origin", b"none")
    # Old browsers give none, and nor does any over plain HTTP to a host that is not loopback.
    hosts = (headers.get(name) for name in (b"host", b"x-forwarded-host"))
    authority = origin.lower().partition(b"://")[2]
    return _CONSOLE_HEADER in headers or any(host and host.lower() == authority for host in hosts)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:  # An ASGI server may give a name, or the path of a socket.
        return False
