"""Routes under the prefix that a proxy gives the server, whether or not it takes that off."""

import re
from collections.abc import Sequence

from onnxserve.transports.endpoints import HttpFallback, HttpRoute
from onnxserve.transports.http.router import Router, Target


class RootedRouter(Router):
    def __init__(
        self, routes: Sequence[HttpRoute], fallbacks: Sequence[HttpFallback], root_path: str
    ) -> None:
        super().__init__(routes, fallbacks)
        pattern = rb"%b(?:/|(?=\?)|$)" % re.escape(root_path.encode())
        self._root = re.compile(pattern) if root_path else None

    def find(self, sent_method: bytes, target: bytes) -> Target:
        """A path that is a route as it stands stays that one: the prefix may well be `/v1`."""
        found = super().find(sent_method, target)
        if self._root and not found.route.method and (root := self._root.match(target)):
            return super().find(sent_method, b"/" + target[root.end() :])
        return found
