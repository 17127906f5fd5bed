"""Calls a server over REST, for the commands that do."""

import json
import logging
import re
import ssl
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx

from onnxserve.core.errors import CommandFailed, quoted

JSON = {"content-type": "application/json"}
_TRIES_WHEN_BUSY = 5
_BUSY_PAUSE_S = 1.0
_MAX_SHOWN_CHARACTERS = 300

# It logs each request, and some commands share their log with a server.
logging.getLogger("httpx").setLevel(logging.WARNING)
logging.getLogger("httpcore").setLevel(logging.WARNING)


class Unreachable(CommandFailed):
    """There is no connection, or no whole answer came over it in time."""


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
    headers: httpx.Headers


class Remote:
    """It calls the address that it is given and no other: no proxy, and no redirect."""

    def __init__(
        self, url: str, api_key: str | None, timeout_s: float, tls_ca: Path | None = None
    ) -> None:
        self._url, self._timeout_s = without_credentials(url), timeout_s
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
            if base.scheme not in ("http", "https") or not base.host or (base.port or 0) >> 16:
                raise ValueError
            # The system's authorities, not httpx's own. Reading them is slow, so only for TLS.
            authorities = (
                ssl.create_default_context(cafile=tls_ca)
                if base.scheme == "https"
                else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            )
        except (ValueError, httpx.InvalidURL):
            raise CommandFailed(
                f"{quoted(self._url)} is no URL like http://localhost:8001"
            ) from None
        except OSError as error:
            raise CommandFailed(f"cannot use --tls-ca: {error}") from None
        key_header = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._client = httpx.Client(
            # A name and password in the URL would take the key's place.
            base_url=base.copy_with(userinfo=b"", query=None, fragment=None),
            headers={"accept-encoding": "identity", **key_header},
            timeout=timeout_s,
            verify=authorities,
            trust_env=False,
        )

    def close(self) -> None:
        self._client.close()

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
            try:
                response = self._client.request(method, path, content=body, headers=headers)
            except httpx.RequestError as error:
                raise self._failure(error) from None
            del response.stream  # It points back, so both bodies would wait for the collector.
            if response.status_code == 200:
                return Reply(response.content, response.headers)
            if response.status_code != 503 or not tries_left:
                break
            time.sleep(_BUSY_PAUSE_S)
        raise Refused(response.status_code, response.content)

    def _failure(self, error: httpx.RequestError) -> Unreachable:
        if isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout):
            return Unreachable(f"no answer from {self._url} within {self._timeout_s:g} seconds")
        reason = str(error).rstrip(".") or type(error).__name__
        hint = "" if isinstance(error, httpx.ConnectError) else "; is that its REST port?"
        return Unreachable(f"no answer from {self._url}: {reason}{hint}")


def without_credentials(url: str) -> str:
    """For a message, which may end up in a log. The URL need not be valid."""
    return re.sub(r"[^/]*@|\?.*", "", url)


def model_path(prefix: str, name: str, version: object = "") -> str:
    kind = "labels" if str(version)[:1].isalpha() else "versions"
    versioned = f"/{kind}/{quote(str(version), safe='')}" if version != "" else ""
    return f"{prefix}/models/{quote(name, safe='')}{versioned}"
