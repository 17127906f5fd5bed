"""`onnxserve serve`."""

import argparse
import asyncio
import dataclasses
import functools
import importlib.util
import logging
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NoReturn

from onnxserve.cli import container
from onnxserve.cli.flags import add_flags
from onnxserve.config.extras import require_extra
from onnxserve.config.flags import read_flags
from onnxserve.config.guard_variables import check_guard_variables
from onnxserve.config.settings import Settings
from onnxserve.control import open_files
from onnxserve.core.errors import StartupFailed
from onnxserve.repository.cache import Cache
from onnxserve.repository.catalog import Catalog
from onnxserve.repository.sources import resolve_sources
from onnxserve.supervisor.credentials import CredentialFiles
from onnxserve.supervisor.ports import claim_ports, host_and_port, url_of
from onnxserve.supervisor.supervisor import Supervisor
from onnxserve.telemetry.logs import configure_logging
from onnxserve.telemetry.payload_files import PayloadFiles

log = logging.getLogger(__name__)

USAGE = "[SOURCE ...] [flags]"
EPILOG = """\
Each flag also takes underscores, and has a variable: --http-port is ONNXSERVE_HTTP_PORT.

examples:
  onnxserve serve --demo
  onnxserve serve model.onnx
  onnxserve serve spam=filter.onnx hf://Xenova/all-MiniLM-L6-v2
  onnxserve serve s3://models/prod
  onnxserve serve ./models --address 0.0.0.0 --workers auto --api-key-file keys.txt
"""


def add_arguments(
    parser: argparse.ArgumentParser, shown_groups: Collection[str] = (), noun: str = "SOURCE"
) -> None:
    parser.add_argument(
        "sources",
        nargs="*",
        metavar=noun,
        help=f"a file, a folder, s3://, gs://, az:// or hf://ORG/REPO; NAME={noun} names one model",
    )
    add_flags(parser, Settings, shown_groups)


def run(
    arguments: argparse.Namespace, on_ready: Callable[[str, str], None] = lambda *_: None
) -> NoReturn:
    """`on_ready` gets the URL and the gRPC target, once the models are loaded."""
    settings = read_settings(arguments)
    check_guard_variables(settings, vars(arguments), os.environ)
    configure_logging(settings.log_level, settings.log_format)
    credentials = CredentialFiles(settings)
    if settings.payload_log:
        PayloadFiles(settings.payload_log, settings.max_payload_log_bytes).require_usable()
    settings = _within_open_file_limit(settings)
    catalog = Catalog(resolve_sources(settings), settings)
    ports = claim_ports(settings)
    if settings.is_container:
        scheme = "tcp" if settings.tls_client_ca else "https" if settings.tls_cert else "http"
        container.publish_url(f"{scheme}://{host_and_port(ports.http, to_connect=True)}")
    cache = Cache(settings.cache_dir, settings.max_cache_bytes)
    grpc_target = host_and_port(ports.grpc, to_connect=True)
    announce = functools.partial(on_ready, url_of(ports, settings), grpc_target)
    status = asyncio.run(Supervisor(settings, ports, catalog, cache, credentials, announce).run())
    # A normal exit would wait for a large copy, or for a network mount that hangs.
    os._exit(status)


def read_settings(arguments: argparse.Namespace) -> Settings:
    given, sources = read_flags(Settings, vars(arguments)), arguments.sources
    if given.get("is_container"):
        own = {name: value for name, value in os.environ.items() if value.strip()}
        given = read_flags(Settings, vars(arguments), container.default_variables(own))
        if not (sources or any(map(given.get, ("repositories", "model_path", "demo")))):
            if model_file := own.get("MODEL_ABSOLUTE_PATH"):  # As in ONNX Runtime Server's image.
                given["model_path"] = Path(model_file)
            else:
                sources = [container.default_source(own)]
    if given.get("model_control_mode", "poll") != "poll":
        given.setdefault("poll_interval_s", 0.0)
    settings = Settings(tuple(sources), **given)
    if settings.has_tracing:
        require_extra("tracing", "opentelemetry.exporter.otlp.proto.http", "--tracing")
    if settings.grpc_engine == "nghttp2" and not importlib.util.find_spec("ngh2"):
        raise StartupFailed("--grpc-engine nghttp2 needs the package ngh2, which is not installed")
    return settings


def _within_open_file_limit(settings: Settings) -> Settings:
    """A worker that has run out of files can neither answer a probe nor load a model."""
    limit, possible = open_files.raise_open_file_limit(), open_files.possible_connections()
    if possible >= settings.max_connections:
        return settings
    log.warning(
        "the limit of %d open files allows %d connections on each port; for the %d of "
        "--max-connections, raise it to %d (ulimit -n)",
        *(limit, possible, settings.max_connections),
        open_files.files_needed(settings.max_connections),
    )
    return dataclasses.replace(settings, max_connections=possible)
