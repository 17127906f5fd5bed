"""Calls a server over REST, for the commands that do."""

import http.client
import json
import ssl
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from onnxserve.core.errors import CommandFailed, quoted

JSON = {"content-type": "application/json"}
_TRIES_WHEN_BUSY = 5
_BUSY_PAUSE_S = 1.0
_MAX_SHOWN_CHARACTERS = 300


class Refused(CommandFailed):
    def __init__(self, status: int, body: bytes) -> None:
        try:
            reply = json.loads(body)
            error = reply.get("error") or reply["error_message"]
            self.reason = str(error["message"] if isinstance(error, dict) else error)
        except (ValueError, LookupError, AttributeError):  # A proxy's page, say.
            self.reason = body.decode(errors="replace")[:_MAX_SHOWN_CHARACTERS]
        self.status = status
        super().__init__(f"the server answered {status}: {self.reason}")


class Reply(NamedTuple):
    body: bytes
    headers: http.client.HTTPMessage


class Remote:
    def __init__(
        self, url: str, api_key: str | None, timeout_s: float, tls_ca: Path | None = None
    ) -> None:
        self._url = url
        self._key_header = {"authorization": f"Bearer {api_key}"} if api_key else {}
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
            self._prefix = parts.path.rstrip("/")
            self._connection = http.client.HTTPConnection(parts.hostname, parts.port, timeout_s)
            if parts.scheme == "https":
                context = ssl.create_default_context(cafile=tls_ca)
                self._connection = http.client.HTTPSConnection(
                    parts.hostname, parts.port, timeout=timeout_s, context=context
                )
        except (ValueError, http.client.InvalidURL):
            raise CommandFailed(f"{quoted(url)} is no URL like http://localhost:8001") from None
        except OSError as error:
            raise CommandFailed(f"cannot use --tls-ca: {error}") from None

    def get_json(self, path: str) -> Any:
        try:
            return json.loads(self._send("GET", path, None, {}).body)
        except ValueError:
            raise CommandFailed(f"{self._url} does not answer as onnxserve does") from None

    def get(self, path: str) -> Reply:
        return self._send("GET", path, None, {})

    def put(self, path: str, body: bytes, headers: Mapping[str, str]) -> Reply:
        return self._send("PUT", path, body, headers)

    def post(self, path: str, body: bytes, headers: Mapping[str, str] = JSON) -> Reply:
        return self._send("POST", path, body, headers)

    def _send(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> Reply:
        for tries_left in reversed(range(_TRIES_WHEN_BUSY)):
            was_open = self._connection.sock is not None
            try:
                self._connection.request(
                    method, self._prefix + path, body, {**headers, **self._key_header}
                )
                response = self._connection.getresponse()
                content = response.read()
            except (OSError, http.client.HTTPException) as error:
                self._connection.close()
                if was_open and tries_left and isinstance(error, ConnectionError):
                    continue  # The server had closed it as idle.
                hint = (
                    "; is that its REST port?"
                    if isinstance(error, http.client.HTTPException)
                    else ""
                )
                reason = getattr(error, "strerror", None) or type(error).__name__
                raise CommandFailed(f"no answer from {self._url}: {reason}{hint}") from None
            if response.status == 200:
                return Reply(content, response.headers)
            if response.status != 503 or not tries_left:
                break
            time.sleep(_BUSY_PAUSE_S)
        raise Refused(response.status, content)


def model_path(prefix: str, name: str, version: object = "") -> str:
    kind = "labels" if str(version)[:1].isalpha() else "versions"
    versioned = f"/{kind}/{quote(str(version), safe='')}" if version != "" else ""
    return f"{prefix}/models/{quote(name, safe='')}{versioned}"
