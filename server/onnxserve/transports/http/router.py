"""Finds a request's route."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote

import httptools

from onnxserve.core.names import LABEL_PATTERN
from onnxserve.flow.codec import Codec
from onnxserve.flow.request import Reply
from onnxserve.transports.endpoints import HttpFallback, HttpRequest, HttpRoute

PATH_PARAMETERS = {"name": "[^/:]+", "version": "[0-9]+", "label": LABEL_PATTERN}
MAX_REMEMBERED_BYTES = 512


class Target(NamedTuple):
    route: HttpRoute
    method: str
    path: str
    name: str  # Those in the path; empty where it has none.
    version: str  # Or the label.
    query: bytes
    host: bytes  # With its port, if the target is in absolute form.


class Router:
    def __init__(self, routes: Sequence[HttpRoute], fallbacks: Sequence[HttpFallback]) -> None:
        """The first route that fits a path has it, and failing that the first fallback."""
        self._patterns = [(_pattern(route.path), route) for route in routes]
        self._fallbacks = fallbacks
        # For targets up to MAX_REMEMBERED_BYTES.
        self.remembered = functools.lru_cache(maxsize=1024)(self.find)

    def find(self, sent_method: bytes, target: bytes) -> Target:
        url, method = httptools.parse_url(target), sent_method.decode()
        host = b"[%b]" % url.host if url.host and b":" in url.host else url.host or b""
        host += b":%d" % url.port if url.port else b""
        path = unquote((url.path or b"/").decode(errors="replace"))
        # A HEAD is a GET whose body the connection leaves out.
        if not (found := self._match("GET" if method == "HEAD" else method, path)):
            # ONNX Runtime Server knew no query strings, so a model's name could hold a `?`.
            found = self._match(method, f"{path}?{(url.query or b'').decode('latin-1')}")
            if not (found and isinstance(found[0].handler, Codec)):
                found = self._refusal_route(path), "", ""
        return Target(found[0], method, path, found[1], found[2], url.query or b"", host)

    def _match(self, method: str, path: str) -> tuple[HttpRoute, str, str] | None:
        for pattern, route in self._patterns:
            if route.method == method and (match := pattern.fullmatch(path)):
                parameters = match.groupdict()
                version = parameters.get("version") or parameters.get("label", "")
                return route, parameters.get("name", ""), version
        return None

    def _refusal_route(self, path: str) -> HttpRoute:
        fallback = next(each for each in self._fallbacks if path.startswith(each.prefix))
        methods = {route.method for regex, route in self._patterns if regex.fullmatch(path)}
        allowed = sorted(methods | {"HEAD"} if "GET" in methods else methods)

        async def refuse(request: HttpRequest) -> Reply:
            status, message = fallback.refusal(request, allowed)
            headers = [(b"allow", ", ".join(allowed).encode())] if status == 405 else []
            return Reply(fallback.error_body(status, message), status=status, headers=headers)

        return HttpRoute("", path, refuse, fallback.error_body)


def _pattern(path: str) -> re.Pattern[str]:
    pattern = re.escape(path)
    for name, regex in PATH_PARAMETERS.items():
        pattern = pattern.replace(re.escape(f"{{{name}}}"), f"(?P<{name}>{regex})")
    return re.compile(pattern)
