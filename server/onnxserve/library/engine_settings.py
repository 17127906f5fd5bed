"""The settings that an engine has, and why it lacks the others."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from onnxserve.config.flags import read_flags
from onnxserve.config.guard_variables import check_guard_variables
from onnxserve.config.settings import Settings
from onnxserve.library.keywords import FLAGS
from onnxserve.repository.sources import Sources, resolve_sources

_REASONS = {
    "it has no port; configure the ASGI server that runs your app": """
        address http_port forwarded_allow_ips tls_cert tls_key tls_client_ca max_connections
        max_connection_age idle_timeout drain_delay""",
    "it has no gRPC": "grpc_port grpc_engine max_grpc_calls",
    "the path under which it is mounted comes from your app": "root_path",
    "your process is its one worker": "workers max_worker_memory container",
    "it logs to the logger 'onnxserve', and leaves the rest to your app": """
        log_level log_format access_log tracing payload_log payload_log_rate
        max_payload_log_bytes""",
}
LACKED = {keyword: reason for reason, keywords in _REASONS.items() for keyword in keywords.split()}


def refuse_lacked(flags: Mapping[str, object]) -> None:
    for keyword in flags:
        if reason := LACKED.get(keyword):
            raise TypeError(f"an Engine takes no {keyword}: {reason}. onnxserve.Server takes it")


def read_settings(sources: list[str], flags: Mapping[str, list[str]]) -> tuple[Settings, Sources]:
    """Paths become absolute, since the program may change its folder. Raises StartupFailed."""
    # The variables of what it lacks are meant for a server.
    lacked = [flag for flag in FLAGS.values() if flag.keyword in LACKED]
    given = read_flags(Settings, flags)
    for flag in lacked:
        given.pop(flag.setting, None)
    if given.get("model_control_mode", "poll") != "poll":
        given.setdefault("poll_interval_s", 0.0)
    settings = Settings(tuple(sources), **given)
    check_guard_variables(settings, flags, os.environ)
    settings = dataclasses.replace(
        settings,
        config_path=settings.config_path and settings.config_path.absolute(),
        key_files=tuple(
            dataclasses.replace(each, path=each.path.absolute()) for each in settings.key_files
        ),
    )
    found = resolve_sources(settings)
    models = tuple(dataclasses.replace(each, path=each.path.absolute()) for each in found.models)
    repositories = tuple(map(Path.absolute, found.repositories))
    return settings, dataclasses.replace(found, models=models, repositories=repositories)
