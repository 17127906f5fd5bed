"""Pictures: sent as they are, a few in each request, and answered in a row each."""

import base64
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import orjson

from onnxserve.cli.files import task_answers
from onnxserve.cli.files.job import PredictJob, say
from onnxserve.cli.files.progress import with_progress
from onnxserve.cli.files.table_outputs import WRITERS, ScoredRow
from onnxserve.cli.files.task_parameters import blame_parameters
from onnxserve.cli.remote import Refused
from onnxserve.core.errors import CommandFailed, quoted

_BAD_REQUEST, _TOO_LARGE = 400, 413
_DEFAULT_CHUNK_PICTURES = 8  # The server merges no more of one request into a run.
_MAX_CHUNK_BYTES = 2 * 2**20  # Well under a server's usual limit. A larger picture goes alone.
_UPLOAD_NAME = "picture"


def predict(pictures: Sequence[Path], input_name: str, job: PredictJob) -> None:
    if job.task:
        job = job.with_signature({"outputs": [task_answers.output_spec(job.task)]})
    elif any(spec["name"] == "file" for spec in job.signature["outputs"]):
        raise CommandFailed("the model has an output 'file', which is the pictures' own column")
    rows = with_progress(job, _scored(job, pictures, input_name), len(pictures), "pictures")
    WRITERS[job.output_suffix](job, task_answers.laid_out(job, rows))
    if job.output_suffix == ".npy" and pictures[1:]:
        say("an .npy holds no names; its rows are in the order of those in a .csv or .json")


def _scored(job: PredictJob, pictures: Sequence[Path], input_name: str) -> Iterator[ScoredRow]:
    # As tensors, pictures of different sizes may not fit into one request.
    most = (job.table.chunk_rows or _DEFAULT_CHUNK_PICTURES) if job.task else 1
    for chunk in _chunks(pictures, most):
        for path, outputs in zip(chunk, _send(job, chunk, input_name), strict=True):
            yield ScoredRow({"file": _as_text(path)}, outputs)


def _chunks(pictures: Sequence[Path], most: int) -> Iterator[list[Path]]:
    chunk, chunk_bytes = list[Path](), 0
    for path in pictures:
        size_bytes = path.stat().st_size
        if chunk and (len(chunk) == most or chunk_bytes + size_bytes > _MAX_CHUNK_BYTES):
            yield chunk
            chunk, chunk_bytes = [], 0
        chunk.append(path)
        chunk_bytes += size_bytes
    yield chunk


def _send(job: PredictJob, chunk: Sequence[Path], input_name: str) -> list[dict[str, Any]]:
    """One that is refused is halved, until it is small enough or the guilty picture is found."""
    try:
        if job.task:
            return [{task_answers.OUTPUT_NAMES[job.task]: each} for each in _upload(job, chunk)]
        return [_post_as_tensor(job, path, input_name) for path in chunk]
    except Refused as refusal:
        if refusal.status not in (_BAD_REQUEST, _TOO_LARGE):
            raise
        blame_parameters(job.parameters, refusal)
        if len(chunk) == 1:
            reason = refusal.reason.replace(f"the file {quoted(_UPLOAD_NAME)}", "it")
            raise CommandFailed(f"{_as_text(chunk[0])} was refused: {reason}") from None
    half = len(chunk) // 2
    return _send(job, chunk[:half], input_name) + _send(job, chunk[half:], input_name)


def _upload(job: PredictJob, chunk: Sequence[Path]) -> list[Any]:
    """As a form even if it is one: a bare body that is no picture might be read as a request."""
    boundary = secrets.token_hex(16)
    disposition = f'Content-Disposition: form-data; name="inputs"; filename="{_UPLOAD_NAME}"'
    head = f"--{boundary}\r\n{disposition}\r\n\r\n".encode()
    parts = [part for path in chunk for part in (head, path.read_bytes(), b"\r\n")]
    query = urlencode({name: orjson.dumps(value) for name, value in job.parameters.items()})
    reply = job.post(
        f"{job.task_path}?{query}",
        b"".join([*parts, f"--{boundary}--\r\n".encode()]),
        {"content-type": f"multipart/form-data; boundary={boundary}"},
    )
    answers: list[Any] = orjson.loads(reply)
    return answers if chunk[1:] else [answers]


def _post_as_tensor(job: PredictJob, path: Path, input_name: str) -> dict[str, Any]:
    """Not as an instance, since the outputs need not have a row for each."""
    inputs = {input_name: [{"b64": base64.b64encode(path.read_bytes()).decode()}]}
    reply = orjson.loads(job.post(job.predict_path, orjson.dumps({"inputs": inputs})))["outputs"]
    first, *others = job.signature["outputs"]
    outputs = reply if others else {first["name"]: reply}
    return {
        name: each[0] if type(each) is list and len(each) == 1 else each
        for name, each in outputs.items()
    }


def _as_text(path: Path) -> str:
    """A name need not be UTF-8, and the output must."""
    return os.fsencode(path).decode(errors="backslashreplace")
