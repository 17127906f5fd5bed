"""Has `predict`'s own code read a file, and keeps the requests that the server took."""

import argparse
import contextlib
import dataclasses
import io
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter as now
from typing import Any, cast

from onnxserve.cli import predict
from onnxserve.cli.files.job import PredictJob, TableOptions
from onnxserve.cli.flags import add_flags
from onnxserve.cli.remote import JSON, Remote, Reply
from onnxserve.cli.sizing.clock import Clock
from onnxserve.cli.sizing.requests import MAX_BYTES, MAX_REQUESTS, Model, Request, Workload
from onnxserve.config.flags import read_flags
from onnxserve.core.errors import CommandFailed
from onnxserve.core.names import FINGERPRINT_HEADER

_RECORDING_S = 2.0


class _Enough(BaseException):
    """Nothing on the way may take it for a failure."""


class _Recorder:
    """Stands in for a `Remote`."""

    def __init__(self, remote: Remote, label: str, seconds: float) -> None:
        self._remote, self._label, self._seconds = remote, label, seconds
        self._first_at, self._size_bytes = 0.0, 0
        self.requests: list[Request] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._remote, name)

    def post(self, path: str, body: bytes, headers: Mapping[str, str] = JSON) -> Reply:
        self._first_at = self._first_at or now()
        reply = self._remote.post(path, body, headers)
        # Other settings give the model another fingerprint.
        kept = {name: text for name, text in headers.items() if name != FINGERPRINT_HEADER.decode()}
        self.requests.append(Request(path, body, self._label, kept))
        self._size_bytes += len(body)
        is_full = len(self.requests) >= MAX_REQUESTS or self._size_bytes >= MAX_BYTES
        if is_full or now() > self._first_at + self._seconds:
            raise _Enough
        return reply


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, TableOptions, shown=("none",))


def recorded(
    path: Path, arguments: argparse.Namespace, model: Model, remote: Remote, clock: Clock
) -> Workload:
    table = TableOptions(**read_flags(TableOptions, vars(arguments)))
    table = dataclasses.replace(table, chunk_rows=table.chunk_rows or 1)
    recorder = _Recorder(remote, f"a request from {path}", _RECORDING_S * clock.scale)
    send, suffixes = predict._kind_of([path])
    metadata = model.metadata
    signature = metadata["signature"] | {key: metadata[key] for key in predict._ABOUT_INPUTS}
    about = (cast(Remote, recorder), (model.name, model.version), metadata["fingerprint"])
    job = PredictJob(
        *about, signature, metadata["text"]["task"], {}, path, io.BytesIO(), suffixes[0], table
    )
    with contextlib.suppress(_Enough):
        send(job)
    if not recorder.requests:
        raise CommandFailed(f"{path} has no rows to send")
    return Workload(recorder.requests, f"{len(recorder.requests):,} from {path}")
