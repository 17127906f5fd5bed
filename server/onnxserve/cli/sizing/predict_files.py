"""Requests from the files that `onnxserve predict` reads, made by its own code."""

import argparse
import io
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn, cast

from onnxserve.cli.files import arrays, bodies
from onnxserve.cli.files.job import PredictJob, TableOptions
from onnxserve.cli.files.picture_search import are_pictures, find_pictures
from onnxserve.cli.files.samples import requests_from
from onnxserve.cli.files.source import open_source
from onnxserve.cli.flags import add_flags
from onnxserve.cli.remote import Remote
from onnxserve.cli.sizing.requests import MAX_REQUESTS, Model, Request, Workload, within_limits
from onnxserve.cli.sizing.wording import counted
from onnxserve.config.flags import read_flags
from onnxserve.core.errors import CommandFailed
from onnxserve.core.names import FINGERPRINT_HEADER

_ONE_REQUEST = {
    **dict.fromkeys((".npy", ".npz"), arrays.predict),
    ".json": bodies.predict_json,
    ".pb": bodies.predict_protobuf,
}


class _Intercepted(Exception):
    """Its arguments are the path, the body and the headers."""


class _Interceptor:
    """Stands in for a `Remote`."""

    def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> NoReturn:
        raise _Intercepted(path, body, dict(headers))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, TableOptions, shown=("none",))


def read(path: Path, arguments: argparse.Namespace, model: Model, remote: Remote) -> Workload:
    options = TableOptions(**read_flags(TableOptions, vars(arguments)))
    if options.chunk_rows:
        raise CommandFailed("each row is one request; for larger ones, give JSON lines of bodies")
    if are_pictures([path]):
        return _pictures(path, model, remote)
    if request := _as_one_request(path, model, options):
        return Workload([request], f"the one in {path}")
    made = requests_from(path, remote, model.name, model.metadata, MAX_REQUESTS, options)
    requests = within_limits(
        Request(each.path, each.body, f"request {number} from {path}", each.headers)
        for number, each in enumerate(made, 1)
    )
    return Workload(requests, f"{counted(len(requests), 'row')} of {path}")


def _pictures(path: Path, model: Model, remote: Remote) -> Workload:
    """One at a time, so that no more are read than are kept."""
    requests = within_limits(
        Request(each.path, each.body, str(picture), each.headers)
        for picture in find_pictures([path])
        for each in requests_from(picture, remote, model.name, model.metadata, limit=1)
    )
    return Workload(requests, f"{counted(len(requests), 'picture')} from {path}")


def _as_one_request(path: Path, model: Model, options: TableOptions) -> Request | None:
    metadata, remote = model.metadata, cast(Remote, _Interceptor())
    job = PredictJob.of(
        remote,
        model.name,
        metadata,
        task=metadata["task"],
        parameters={},
        table=options,
        output_suffix=".npz",
    )
    try:
        with open_source(path) as source:
            if send := _ONE_REQUEST.get(source.format):
                send(job, source, io.BytesIO())
    except _Intercepted as intercepted:
        route, body, headers = intercepted.args
        del headers[FINGERPRINT_HEADER.decode()]  # Other settings give the model another.
        return Request(route, body, str(path), headers)
    return None
