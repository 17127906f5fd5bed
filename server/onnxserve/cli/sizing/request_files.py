"""Requests from files: whole bodies, a payload log, or what `predict` would send."""

import argparse
import contextlib
import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxserve.cli.files.job import TableOptions
from onnxserve.cli.remote import Remote
from onnxserve.cli.sizing import predict_files
from onnxserve.cli.sizing.payload_log import PayloadLog, is_log_line
from onnxserve.cli.sizing.requests import (
    MAX_BYTES,
    MAX_REQUESTS,
    Model,
    Request,
    Workload,
    within_limits,
)
from onnxserve.cli.sizing.wording import counted
from onnxserve.config.flags import flags_of
from onnxserve.core.errors import CommandFailed

_LINES_SUFFIXES = (".jsonl", ".ndjson")
_BODY_KEYS = {"instances", "inputs", "dataframe_split", "dataframe_records"}
# By a key that only their bodies have.
_TEXT_ROUTES = {"input": "/v1/embeddings", "documents": "/v1/rerank"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--requests",
        metavar="FILE",
        type=Path,
        action="append",
        help="a JSON body, JSON lines of bodies, a payload log, pictures, or any other file that "
        "`predict` reads; may be repeated (default: the model's samples, or made-up requests)",
    )
    predict_files.add_arguments(parser)


def check_arguments(arguments: argparse.Namespace) -> None:
    """A misspelt name need not wait for the model to load."""
    for flag in () if arguments.requests else flags_of(TableOptions):
        if vars(arguments)[flag.keyword]:
            raise CommandFailed(f"--{flag.name} is for a table; give one with --requests")
    for path in arguments.requests or ():
        with _reading(path):
            path.stat()


def read(arguments: argparse.Namespace, model: Model, remote: Remote) -> Workload:
    parts = []
    for path in arguments.requests:
        with _reading(path):
            workload = _as_it_stands(path, model)
            parts.append(workload or predict_files.read(path, arguments, model, remote))
    requests = [request for each in parts for request in each.requests]
    notes = tuple(dict.fromkeys(note for each in parts for note in each.notes))
    origin = parts[0].origin if len(parts) == 1 else f"{len(requests):,} from {len(parts)} files"
    return Workload(requests, origin, notes)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        place = getattr(error, "filename", None) or path
        raise CommandFailed(f"{place}: {getattr(error, 'strerror', None) or error}") from None


def _as_it_stands(path: Path, model: Model) -> Workload | None:
    """None for a file from which requests must first be made."""
    if logs := sorted(path.glob("payloads-*.jsonl*"), reverse=True):
        return _payload_log(logs, model)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in (".json", *_LINES_SUFFIXES) or path.is_dir():
        return None
    if suffix == ".json":
        with contextlib.suppress(ValueError, RecursionError):
            return _whole_bodies(json.loads(path.read_bytes()), path, model)
    try:
        label, first = next(_documents(path))
    except (StopIteration, CommandFailed):
        return None
    if is_log_line(first):
        return _payload_log([path], model)
    if not _from_body(first, label, model):
        return None
    requests = within_limits(_bodies(path, model))
    return Workload(requests, f"{counted(len(requests), 'line')} of {path}")


def _whole_bodies(document: Any, path: Path, model: Model) -> Workload | None:
    """One body, or a list of them."""
    if not isinstance(document, list):
        request = _from_body(document, str(path), model)
        return Workload([request], f"the body in {path}") if request else None
    numbered = enumerate(document[:MAX_REQUESTS], 1)
    found = [_from_body(each, f"item {number} of {path}", model) for number, each in numbered]
    requests = list(filter(None, found))
    origin = f"{counted(len(requests), 'item')} of {path}"
    return Workload(requests, origin) if found and all(found) else None


def _documents(path: Path, may_end_in_part: bool = False) -> Iterator[tuple[str, Any]]:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            label = f"line {number} of {path}"
            try:
                if line.strip():
                    yield label, json.loads(line)
            except (ValueError, RecursionError) as error:
                if line.endswith(b"\n") or not may_end_in_part:
                    reason = getattr(error, "msg", error)
                    raise CommandFailed(f"{label} is not valid JSON: {reason}") from None


def _bodies(path: Path, model: Model) -> Iterator[Request]:
    for label, document in _documents(path):
        if not (request := _from_body(document, label, model)):
            raise CommandFailed(f'{label} has no "instances" or "inputs", unlike the first')
        yield request


def _from_body(document: Any, label: str, model: Model) -> Request | None:
    """For the route whose form it has. None if it is no whole body."""
    if not isinstance(document, dict):
        return None
    keys, path = document.keys() - model.input_names, model.predict_path
    if model.metadata["text"]["task"] and (own := keys & _TEXT_ROUTES.keys()):
        path, document = _TEXT_ROUTES[min(own)], document | {"model": model.name}
    elif not document.keys() & _BODY_KEYS:
        return None
    first = document.get("inputs")
    while isinstance(first, list) and first:
        first = first[0]
    members = first.keys() - model.input_names if isinstance(first, dict) else set()
    if "datatype" in members:
        path = model.path("/v2", "/infer")
    elif model.metadata["task"] and (
        isinstance(first, str) or members & {"text", "query", "source_sentence"}
    ):
        path = model.path("")
    return Request(path, json.dumps(document, separators=(",", ":")).encode(), label)


def _payload_log(paths: Sequence[Path], model: Model) -> Workload:
    log, read_bytes = PayloadLog(model), 0
    lines = (each for path in paths for each in _documents(path, may_end_in_part=True))
    for label, line in lines:
        if not is_log_line(line):
            raise CommandFailed(f"{label} is not as a payload log writes it")
        log.add(line, label)
        read_bytes += len(str(line["request"]))
        if log.own_count >= MAX_REQUESTS or read_bytes > MAX_BYTES:
            break
    return log.workload()
