"""Follows the files of certificates and keys, and keeps the last good content of each.

Workers get that content from here and never read the files, so one can start at any moment.
"""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from onnxserve.config.checks import Refusal
from onnxserve.config.settings import KeyFile, Settings, read_secrets
from onnxserve.control.messages import Credentials, TlsFiles
from onnxserve.control.tls import UnusableTls, server_context
from onnxserve.core.errors import StartupFailed
from onnxserve.repository.model_files import is_open_for_writing

log = logging.getLogger(__name__)

_INTERVAL_S = 1.0
# Half of a key is a key too, and half of a chain is a chain. So a change must stand this long.
_SETTLE_S = 0.25
_NOUNS = {"tls": "TLS", "api_keys": "API keys", "admin_tokens": "admin tokens"}


@dataclasses.dataclass(frozen=True, slots=True)
class _Problem:
    message: str


class CredentialFiles:
    def __init__(self, settings: Settings) -> None:
        """Raises StartupFailed."""
        # By the member of Credentials that they give: the files, and how to read them.
        self._sources: dict[str, tuple[Iterable[Path], Callable[[], Any]]] = {
            each.setting: ([each.path], functools.partial(_read_keys, each))
            for each in settings.key_files
            if each.path.is_file()  # A pipe can be read only once.
        }
        tls = None
        if paths := _tls_paths(settings):
            self._sources["tls"] = (paths.values(), functools.partial(_read_tls, paths))
            if isinstance(found := _read_tls(paths), _Problem):
                raise StartupFailed(found.message)
            tls = found
        self.current = Credentials(settings.api_keys, settings.admin_tokens, tls)
        self._problems: dict[str, _Problem] = {}
        self._is_asked = asyncio.Event()

    def unusable(self) -> dict[str, bool]:
        """For each followed kind, whether an older content stands in for its files."""
        return {kind: kind in self._problems for kind in self._sources}

    def look_now(self) -> None:
        self._is_asked.set()

    async def follow(self, on_change: Callable[[Credentials], None]) -> None:
        while self._sources:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_INTERVAL_S):
                    await self._is_asked.wait()
            self._is_asked.clear()
            before = self.current
            await self.look()
            if self.current != before:
                on_change(self.current)

    async def look(self) -> None:
        for kind, (paths, read) in self._sources.items():
            found = await asyncio.to_thread(read)
            if found == self._problems.get(kind, getattr(self.current, kind)):
                continue
            await asyncio.sleep(_SETTLE_S)
            is_open = await asyncio.to_thread(any, map(is_open_for_writing, paths))
            if is_open or found != await asyncio.to_thread(read):
                continue
            if isinstance(found, _Problem):
                self._problems[kind] = found
                log.error("%s; the last good content stays in use", found.message)
            else:
                self._problems.pop(kind, None)
                self.current = dataclasses.replace(self.current, **{kind: found})
                log.info("the files for %s are in use as they now stand", _NOUNS[kind])


def _read_keys(file: KeyFile) -> tuple[str, ...] | _Problem:
    flag = f"--{file.setting.removesuffix('s').replace('_', '-')}-file"
    try:
        return file.other_keys + read_secrets(file.path).keys
    except Refusal as refusal:
        return _Problem(f"cannot use {flag}: expected {refusal.text}")


def _tls_paths(settings: Settings) -> dict[str, Path]:
    """By flag, in the order of TlsFiles. Raises StartupFailed."""
    named = {
        "--tls-cert": settings.tls_cert,
        "--tls-key": settings.tls_key,
        "--tls-client-ca": settings.tls_client_ca,
    }
    if any(named.values()) and not (settings.tls_cert and settings.tls_key):
        raise StartupFailed("TLS needs both --tls-cert and --tls-key")
    return {flag: path for flag, path in named.items() if path}


def _read_tls(paths: Mapping[str, Path]) -> TlsFiles | _Problem:
    contents = []
    for flag, path in paths.items():
        try:
            contents.append(path.read_bytes())
        except OSError as error:
            return _Problem(f"cannot use {flag}: {error.strerror}")
    try:
        return _checked(TlsFiles(*contents))
    except UnusableTls as error:
        return _Problem(str(error))


@functools.lru_cache(maxsize=1)
def _checked(tls: TlsFiles) -> TlsFiles:
    server_context(tls)
    return tls
