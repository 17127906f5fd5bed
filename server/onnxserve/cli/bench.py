"""`onnxserve bench`."""

import argparse
import contextlib
import ipaddress
import json
import os
import re
import signal
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter as now
from typing import Annotated, Any

import httpx
import psutil

from onnxserve.cli.flags import add_flag, add_flags
from onnxserve.cli.remote import Remote, model_path
from onnxserve.cli.sizing import request_files, requests
from onnxserve.cli.sizing.clock import DEFAULT_LIMIT_S, Clock
from onnxserve.cli.sizing.comparison import Bench
from onnxserve.cli.sizing.generator import Address, Generator
from onnxserve.cli.sizing.own_server import OwnServer, chosen_name, ignore_deployment_variables
from onnxserve.cli.sizing.report import Report
from onnxserve.cli.sizing.requests import Model, Workload
from onnxserve.config.checks import Expected
from onnxserve.config.flags import flag_group, flags_of, read_flags
from onnxserve.config.settings import Count, File, Secret, Settings, Switch, Timeout
from onnxserve.control.open_files import raise_open_file_limit
from onnxserve.core.errors import CommandFailed
from onnxserve.supervisor.resources import cpu_budget

USAGE = "MODEL [--p99 50ms] [flags]\n       %(prog)s URL NAME [--p99 50ms] [flags]"
EPILOG = """\
MODEL is any source that `serve` takes; after a folder of several models, put the NAME of one.
It takes `serve`'s --workers, --allow-python, and flags for defaults and sizes; a setting that a
flag gives is not varied. It also takes `predict`'s flags for tables, such as --column. With URL, a
running server is measured as it is. The exit status is 1 if no rate keeps within the bound.

examples:
  onnxserve bench --demo
  onnxserve bench model.onnx --p99 20ms --requests rows.csv
  onnxserve bench ./models fraud --requests payloads/
  onnxserve bench localhost:8001 fraud
"""

_SPARE_FILES = 64
_ADDRESS = re.compile(r"https?://.*|localhost|[\w.-]+:\d+(/.*)?|\[.*", re.IGNORECASE)
_OTHER_SERVE_FLAGS = (
    "demo",
    "allow_python",
    "cache_dir",
    "workers",
    "log_level",
    "request_timeout",
)
_SERVE_FLAGS = [
    flag
    for flag in flags_of(Settings)
    if flag.group.startswith(("defaults", "limits on size")) or flag.keyword in _OTHER_SERVE_FLAGS
]
_measuring, _running = flag_group("measuring"), flag_group("a running server")


def _latency_s(text: Any) -> float | None:
    """The unit is needed: 50 could be meant as milliseconds, and other flags take seconds."""
    found = re.fullmatch(r"([\d.]+) *(ms|s)", str(text).strip().lower())
    return float(found[1]) / (1000 if found[2] == "ms" else 1) if found else None


# fmt: off
_Latency = Annotated[float, Expected(
    "a time with its unit, such as 50ms or 2s", _latency_s, {"gt": 0, "lt": 1e6}, metavar="TIME")]


@dataclass(frozen=True, slots=True)
class BenchOptions:
    p99_s: _Latency | None = _measuring(
        None, "99 of 100 requests must be answered within this time (default: 50ms)")
    time_limit_s: Timeout = _measuring(
        DEFAULT_LIMIT_S, "for the whole command; with more, its runs are longer")
    connections: Count = _measuring(1000, "the most that the load generator opens")
    is_json: Switch = _measuring(False, "print every figure as JSON")
    api_key: Secret | None = _running(None, "the server's key", is_secret=True)
    tls_ca: File | None = _running(None, "a CA certificate to trust for https://")
# fmt: on

    @property
    def bound_s(self) -> float:
        return self.p99_s or 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL", nargs="?", help="or a running server's URL")
    parser.add_argument(
        "name", metavar="NAME", nargs="?", default="", help="NAME, NAME:VERSION or NAME:LABEL"
    )
    request_files.add_arguments(parser)
    add_flags(parser, BenchOptions)
    for flag in _SERVE_FLAGS:
        add_flag(parser, flag, is_shown=False)


def run(arguments: argparse.Namespace) -> None:
    options = BenchOptions(**read_flags(BenchOptions, vars(arguments)))
    if "." in arguments.name and Path(arguments.name).is_file():
        raise CommandFailed(f"a file of requests goes after its flag: --requests {arguments.name}")
    request_files.check_arguments(arguments)
    # Each of these must unwind, so that the server stops and its files go.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    source = arguments.source or ""
    is_running = _ADDRESS.fullmatch(source) and not os.path.lexists(source)
    with Clock(options.time_limit_s) as clock:
        report = (_call_running if is_running else _serve)(arguments, options, clock)
    print(json.dumps(report.document(), indent=2) if options.is_json else report.text(), flush=True)
    sys.exit(0 if report.comparison.chosen.best else 1)


def _call_running(arguments: argparse.Namespace, options: BenchOptions, clock: Clock) -> Report:
    for flag in _SERVE_FLAGS:
        if vars(arguments)[flag.keyword]:
            raise CommandFailed(f"--{flag.name} cannot change a server that is running already")
    if re.search(r"/v[12]/", arguments.source):
        raise CommandFailed("URL is the server's address alone, such as localhost:8001")
    address = Address(arguments.source, options.api_key, options.tls_ca)
    with _remote(address, clock) as remote:
        model = _model(remote, arguments.name, clock)
        workload = _workload(arguments, model, remote, None, clock)
        with _generator(address, model, workload, options, clock) as generator:
            comparison = Bench(clock, options.bound_s, generator).without_changes()
    cores = cpu_budget() if _is_this_machine(address.url) else 0
    return Report(model.name, options.bound_s, workload, comparison, _connections(options), cores)


def _serve(arguments: argparse.Namespace, options: BenchOptions, clock: Clock) -> Report:
    if arguments.api_key or arguments.tls_ca:
        raise CommandFailed("--api-key and --tls-ca go with a running server's URL, not a model")
    ignore_deployment_variables()
    given = {each.keyword: vars(arguments)[each.keyword] for each in _SERVE_FLAGS}
    settings = Settings(tuple(filter(None, [arguments.source])), **read_flags(Settings, given))
    if bool(settings.sources) == settings.demo:
        raise CommandFailed("name one model, or a server's address and a model; or try --demo")
    flags = {keyword: values[-1] for keyword, values in given.items() if values}
    fixed = {each.key for each in _SERVE_FLAGS if getattr(settings, each.setting) is not None}
    fixed |= {"workers"} if "workers" in flags or settings.workers != 1 else set()
    name, colon, version = arguments.name.partition(":")
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxserve-bench-")))
        with clock.limiting("loading the model"):
            server = OwnServer(settings, flags, name, scratch)
            stack.callback(server.stop)
            began_at, address = now(), server.start()
        start_s = now() - began_at
        remote = stack.enter_context(_remote(address, clock))
        model = _model(remote, server.name + colon + version, clock)
        server.version_number = int(model.metadata["model_spec"]["version"])
        workload = _workload(arguments, model, remote, server.samples(), clock)
        generator = stack.enter_context(
            _generator(address, model, workload, options, clock)
        )
        bench = Bench(clock, options.bound_s, generator)
        comparison = bench.compare(model, fixed, server.start, start_s)
    chosen = comparison.chosen
    config = server.advice(chosen.candidate, _command(settings, flags)) if chosen.best else ""
    figures = (workload, comparison, _connections(options), cpu_budget(), config)
    return Report(model.name, options.bound_s, *figures)


def _command(settings: Settings, flags: dict[str, str]) -> list[str]:
    words = ["onnxserve", "serve", *settings.sources]
    for flag in filter(lambda each: each.keyword in flags, _SERVE_FLAGS):
        words += [f"--{flag.name}", flags[flag.keyword]] if flag.metavar else [f"--{flag.name}"]
    return words


def _remote(address: Address, clock: Clock) -> contextlib.closing[Remote]:
    timeout_s = max(clock.left_s, 1)
    return contextlib.closing(Remote(address.url, address.api_key, timeout_s, address.tls_ca))


def _model(remote: Remote, text: str, clock: Clock) -> Model:
    name, _, version = text.partition(":")
    with clock.limiting("reading the model's metadata"):
        name = name or chosen_name(remote.get_json("/v1/models").get("models", []), "")
        metadata = remote.get_json(model_path("/v1", name, version) + "/metadata")
    if "takes" not in metadata:
        raise CommandFailed("that server is not onnxserve, or is older than this command")
    return Model(name, version, metadata)


def _workload(
    arguments: argparse.Namespace,
    model: Model,
    remote: Remote,
    samples: tuple[Any, ...] | None,
    clock: Clock,
) -> Workload:
    """`samples` is None where the model's config is not on this machine."""
    with clock.limiting("preparing the requests"):
        if arguments.requests:
            return request_files.read(arguments, model, remote)
        if samples:
            return requests.from_samples(model, samples)
        return requests.made_up(model, remote, may_have_samples=samples is None)


def _generator(
    address: Address, model: Model, workload: Workload, options: BenchOptions, clock: Clock
) -> Generator:
    has_state = model.metadata["has_state"]
    return Generator(address, workload.requests, has_state, _connections(options), clock.tick)


def _connections(options: BenchOptions) -> int:
    return max(min(options.connections, raise_open_file_limit() - _SPARE_FILES), 1)


def _is_this_machine(url: str) -> bool:
    host = httpx.URL(url if "://" in url else f"http://{url}").host
    own = {each.address for listed in psutil.net_if_addrs().values() for each in listed}
    found = {str(each[4][0]) for each in socket.getaddrinfo(host, None)}
    return any(each in own or ipaddress.ip_address(each).is_loopback for each in found)
