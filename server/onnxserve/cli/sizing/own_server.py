"""Serves the model, with one candidate's settings at a time. It writes only to `scratch`."""

import logging
import os
import secrets
import shlex
import tempfile
from pathlib import Path
from typing import Any

from onnxserve.cli.sizing import config_edit
from onnxserve.cli.sizing.candidates import AS_CONFIGURED, Candidate
from onnxserve.cli.sizing.generator import Address
from onnxserve.config.settings import Settings
from onnxserve.core.errors import CommandFailed, printable, quoted, quoted_list
from onnxserve.library.server import Server
from onnxserve.repository import hub, layout
from onnxserve.repository.catalog import Catalog
from onnxserve.repository.layout import Origin
from onnxserve.repository.listing import Listing, Version
from onnxserve.repository.sources import resolve_sources

_NEW_DEFAULTS_FILE = "settings.yaml"
_MAX_PRINTED_LINES = 30
# The variables of a deployment would have this server listen elsewhere, or log made-up requests.
_IGNORED_VARIABLES = (
    *("TLS_CERT", "TLS_KEY", "TLS_CLIENT_CA", "PAYLOAD_LOG", "TRACING", "ACCESS_LOG", "CONTAINER"),
    *("DEMO", "MODEL_REPOSITORY", "MODEL_PATH", "MODEL_NAME", "ROOT_PATH"),
    *("LOAD", "LOAD_MODEL", "MAX_MODEL_MEMORY", "MODEL_CONTROL_MODE"),
)


def ignore_deployment_variables() -> None:
    for name in _IGNORED_VARIABLES:
        os.environ.pop(f"ONNXSERVE_{name}", None)


class OwnServer:
    def __init__(self, settings: Settings, flags: dict[str, Any], name: str, scratch: Path) -> None:
        """`flags` are those that the user gave, and `name` picks one of a folder's models."""
        self._settings, self._scratch, self._key = settings, scratch, secrets.token_hex()
        own = {"cache_dir": settings.cache_dir or scratch / "cache", "log_level": "error"}
        self._flags: dict[str, Any] = own | flags
        self._flags |= {"address": "127.0.0.1", "http_port": 0, "grpc_port": 0}
        self._flags |= {"poll_interval": 0, "drain_delay": 0, "drain_timeout": 0}
        self._flags |= {"log_format": "text", "api_key": self._key}
        self._server: Server | None = None
        self._listing = _local_listing(settings, name)
        self.name = self._listing.place.name if self._listing else name
        self.version_number = 0  # Of the one that is measured, once the server has said.

    def samples(self) -> tuple[Any, ...] | None:
        """None for a model in a bucket, whose config only the server has."""
        if version := self._version():
            return version.config.samples
        return () if hub.SCHEME in self._settings.sources[0] else None

    def advice(self, candidate: Candidate, command: list[str]) -> str:
        """YAML that can be pasted whole, since all but the settings is in comments."""
        file, body = self._config_file(), ""
        heading = "No other setting that was tried is clearly better, so change nothing."
        if candidate.workers:
            heading = "The model's config can stay as it is."
            command = [*command, "--workers", candidate.workers]
        elif candidate.key:
            base = file or self._settings.config_path
            command = command if base else [*command, "--config", _NEW_DEFAULTS_FILE]
            heading, body = (
                f"Save this as {base or _NEW_DEFAULTS_FILE}.",
                config_edit.edited(base, candidate),
            )
            if body.count("\n") > _MAX_PRINTED_LINES:
                body = config_edit.edited(base, candidate, only_section=True)
                heading = f"Put this into {base}, in place of any section of that name."
        comments = [heading, f"Serve it with: {shlex.join(command)}"]
        return "".join(f"# {printable(each)}\n" for each in comments) + body

    def _version(self) -> Version | None:
        return self._listing.versions.get(self.version_number) if self._listing else None

    def _config_file(self) -> Path | None:
        """The model's own file that wins over its others, or the one to make.

        None if the model's folder is not the user's, so that settings go to --config.
        """
        version = self._version()
        if not (version and self._listing) or self._listing.place.origin is Origin.SUPPLIED:
            return None
        place = self._listing.place
        kinds = (*layout.YAML_SUFFIXES, ".pbtxt")
        last = [each for each in version.config_paths if each.suffix in kinds][-1:]
        if last and last[0].suffix != ".pbtxt":
            return last[0]
        return place.path / "config.yaml" if place.is_folder else place.path.with_suffix(".yaml")

    def start(self, candidate: Candidate = AS_CONFIGURED) -> Address:
        self.stop()
        sources, flags = list(self._settings.sources), dict(self._flags)
        if candidate.workers:
            flags["workers"] = candidate.workers
        if candidate.key:
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            if file := self._config_file():
                sources = [self._source_with(file, config_edit.edited(file, candidate), folder)]
            else:
                flags["config"] = folder / "defaults.yaml"
                edited = config_edit.edited(self._settings.config_path, candidate)
                flags["config"].write_text(edited, "utf-8")
        self._server = Server(*sources, **flags)
        return Address(self._server.start().url, self._key)

    def stop(self) -> None:
        if self._server:
            self._server.stop()

    def _source_with(self, file: Path, content: str, folder: Path) -> str:
        """The model's own files win over any flag, so it is served from links to them."""
        assert self._listing
        place = self._listing.place
        source = _absolute(place.path.parent if place.origin is Origin.REPOSITORY else place.path)
        top = _absolute(layout.folders_around(source)[0]) if source.is_file() else source
        copy_of_top = folder / (top.name or "root")  # The name of a folder has a meaning.
        config_edit.link_all_but(_absolute(file), top, copy_of_top).write_text(content, "utf-8")
        copy = copy_of_top / source.relative_to(top)
        return str(copy) if place.origin is Origin.REPOSITORY else f"{place.name}={copy}"


def chosen_name(names: list[str], name: str) -> str:
    if name in names or (len(names) == 1 and not name):
        return name or names[0]
    if not names:
        raise CommandFailed("no model was found; `onnxserve check` may say why")
    start = f"there is no model {quoted(name)}" if name else "there are several models"
    raise CommandFailed(f"{start}; put one of {quoted_list(names)} after the folder or address")


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _local_listing(settings: Settings, name: str) -> Listing | None:
    logging.getLogger("onnxserve").setLevel(logging.ERROR)  # `onnxserve check` gives the warnings.
    sources = resolve_sources(settings)
    if sources.remote:
        return None
    listings = Catalog(sources, settings).scan()
    return listings[chosen_name(sorted(listings), name)]
