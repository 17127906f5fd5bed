"""Starts a real server for a moment, so that a model which crashes its process is only news."""

import argparse
import asyncio
import dataclasses
import os
import secrets
import sys
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from onnxserve.cli import serve
from onnxserve.cli.remote import Remote
from onnxserve.core.errors import CommandFailed, is_disk_full
from onnxserve.repository.cache import Cache
from onnxserve.repository.catalog import Catalog
from onnxserve.repository.sources import Sources, resolve_sources
from onnxserve.supervisor.credentials import CredentialFiles
from onnxserve.supervisor.model_record import ModelRecord
from onnxserve.supervisor.ports import claim_ports, host_and_port
from onnxserve.supervisor.supervisor import Supervisor
from onnxserve.telemetry.logs import configure_logging

_TIMEOUT_S = 600


class Trial(NamedTuple):
    records: list[ModelRecord]
    passed_over: list[str]  # Why some things that look like models are not among the records.
    warnings: list[str]  # Of what else in the sources has no effect.
    remote: Remote
    sources: Sources


def run_trial(arguments: argparse.Namespace, examine: Callable[[Trial], bool]) -> NoReturn:
    """`examine` is called once all has loaded or failed. The exit status is 0 if it says yes."""
    key = secrets.token_hex()
    settings = dataclasses.replace(
        serve.read_settings(arguments),
        address="127.0.0.1",
        http_port=0,
        grpc_port=0,
        workers=1,
        load="all",
        max_model_memory_bytes=None,
        model_control_mode="poll",
        startup_models=(),
        tls_cert=None,
        tls_key=None,
        tls_client_ca=None,
        drain_delay_s=0,
        api_keys=(key,),
        key_files=(),
        has_access_log=False,
        has_tracing=False,
        payload_log=None,
        log_format="text",
    )
    if not (settings.sources or settings.repositories or settings.model_path or settings.demo):
        raise CommandFailed("name a model file, a folder, a bucket or hf://ORG/REPO; or try --demo")
    configure_logging(settings.log_level, settings.log_format)
    catalog, ports = Catalog(resolve_sources(settings), settings), claim_ports(settings)
    remote = Remote(host_and_port(ports.http), key, _TIMEOUT_S)
    verdicts = []

    def visit(records: list[ModelRecord]) -> None:
        sources = catalog.sources
        passed_over = sum((each.problems for each in sources.mirrors), catalog.passed_over)
        warnings = sum((each.warnings for each in sources.mirrors), catalog.warnings)
        try:
            verdict = examine(Trial(records, passed_over, warnings, remote, sources))
            print(end="", flush=True)
        except OSError as error:
            if not is_disk_full(error):
                raise
            sys.stdout = None  # The exit would try to flush it again.
            raise CommandFailed(f"cannot write the output: {error.strerror}") from None
        verdicts.append(verdict)

    cache = Cache(settings.cache_dir, settings.max_cache_bytes)
    asyncio.run(Supervisor(settings, ports, catalog, cache, CredentialFiles(settings)).run(visit))
    print(end="", flush=True)
    os._exit(0 if verdicts == [True] else 1)
