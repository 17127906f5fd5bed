"""`onnxserve serve`."""

import argparse
import asyncio
import os
from pathlib import Path

from onnxserve.cli import values
from onnxserve.cli.flags import Flag, add_flags, read_flags
from onnxserve.core.errors import StartupFailed
from onnxserve.core.settings import Settings
from onnxserve.repository.sources import wanted_versions
from onnxserve.supervisor.ports import claim_ports
from onnxserve.supervisor.supervisor import Supervisor
from onnxserve.telemetry.logs import configure_logging

SUMMARY = "serve ONNX models over REST and gRPC"
EPILOG = """\
Each flag also takes underscores, and has a variable: --http-port is ONNXSERVE_HTTP_PORT.

examples:
  onnxserve serve --demo
  onnxserve serve model.onnx
  onnxserve serve spam=filter.onnx iris.onnx --address 0.0.0.0
"""

# fmt: off
FLAGS = {
    "models": [
        Flag("demo", "demo", values.switch, "false", None,
             "serve the built-in iris classifier"),
    ],
    "network": [
        Flag("address", "address", str, "127.0.0.1", "ADDRESS",
             "where both ports listen"),
        Flag("http-port", "http_port", values.port, "8001", "PORT",
             "the REST port; 0 picks a free one"),
        Flag("grpc-port", "grpc_port", values.port, "50051", "PORT",
             "the gRPC port; 0 picks a free one"),
    ],
    "limits": [
        Flag("max-request-bytes", "max_request_bytes", values.size_bytes, "64MiB", "SIZE",
             "the largest request, on both transports"),
        Flag("request-timeout", "request_timeout_s", values.positive_seconds, "60", "SECONDS",
             "the longest that a request may wait and run"),
        Flag("drain-timeout", "drain_timeout_s", values.seconds, "30", "SECONDS",
             "the longest that work in flight may take after SIGTERM"),
    ],
    "logging": [
        Flag("log-level", "log_level", values.log_level, "info", "LEVEL",
             "verbose, info, warning, error or fatal"),
    ],
    "as in ONNX Runtime Server": [
        Flag("model-path", "model_path", Path, None, "FILE",
             "a model to serve; alone and without --model-name, it answers to every name"),
        Flag("model-name", "model_name", str, None, "NAME",
             "the name of that model (default: default)"),
        Flag("model-version", "model_version", values.version, "1", "NUMBER",
             "the version of that model"),
        Flag("num-http-threads", "concurrency", values.positive_count, None, "COUNT",
             "runs at once for each model (default: the CPU budget)"),
    ],
}
# fmt: on


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="*", metavar="SOURCE", help="a model file, or NAME=FILE to name it"
    )
    add_flags(parser, FLAGS)


def run(arguments: argparse.Namespace) -> None:
    flags = [flag for group in FLAGS.values() for flag in group]
    settings = Settings(tuple(arguments.sources), **read_flags(flags, arguments, os.environ))
    if settings.model_name and not settings.model_path:
        raise StartupFailed("--model-name names the model of --model-path; or use NAME=FILE")
    configure_logging(settings.log_level)
    wanted = wanted_versions(settings)
    asyncio.run(Supervisor(settings, claim_ports(settings), wanted).run())
