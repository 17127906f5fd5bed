"""Pictures: sent as they are, a few in each request, and answered in a row each."""

import base64
import functools
import hashlib
import itertools
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import orjson

from onnxserve.cli.files import task_answers
from onnxserve.cli.files.job import PredictJob, Request
from onnxserve.cli.files.progress import say
from onnxserve.cli.files.results import Reject, Results
from onnxserve.cli.files.scoring import Work
from onnxserve.cli.files.task_parameters import blame_parameters
from onnxserve.cli.remote import Refused
from onnxserve.core.errors import CommandFailed, quoted

_BAD_REQUEST, _TOO_LARGE = 400, 413
_DEFAULT_CHUNK_PICTURES = 8  # The server merges no more of one request into a run.
_MAX_CHUNK_BYTES = 2 * 2**20  # Well under a server's usual limit. A larger picture goes alone.
_UPLOAD_NAME = "picture"


def picture_input(name: str, metadata: dict[str, Any]) -> str:
    if "input" not in (image := metadata["image"]):
        raise CommandFailed(f"model {quoted(name)} cannot take pictures: {image['reason']}")
    return str(image["input"])


def prepare(pictures: Sequence[Path], input_name: str, job: PredictJob) -> Work:
    if job.task:
        job = job.with_signature({"outputs": [task_answers.output_spec(job.task)]})
    elif any(spec["name"] == "file" for spec in job.signature["outputs"]):
        raise CommandFailed("the model has an output 'file', which is the pictures' own column")
    else:  # Its outputs need not have a row for each picture, so their shapes say nothing here.
        specs = [spec | {"unknown_rank": True} for spec in job.signature["outputs"]]
        job = job.with_signature(job.signature | {"outputs": specs})
    if job.output_suffix == ".npy" and pictures[1:]:
        say("an .npy holds no names; its rows are in the order of those in a .csv or .json")
    score = functools.partial(_score, job, pictures, input_name)
    kept = {} if job.output_suffix == ".npy" else {"file": 0}
    digest = functools.partial(_digest, pictures)
    return Work(job, score, len(pictures), "pictures", ["file"], ["VARCHAR"], kept, digest)


def picture_request(job: PredictJob, pictures: Sequence[Path], input_name: str) -> Request:
    if not job.task:  # Not as instances, since the outputs need not have a row for each.
        values = [{"b64": base64.b64encode(path.read_bytes()).decode()} for path in pictures]
        return Request(job.predict_path, orjson.dumps({"inputs": {input_name: values}}))
    # As a form even if it is one: a bare body that is no picture might be read as a request.
    boundary = secrets.token_hex(16)
    disposition = f'Content-Disposition: form-data; name="inputs"; filename="{_UPLOAD_NAME}"'
    head = f"--{boundary}\r\n{disposition}\r\n\r\n".encode()
    parts = [part for path in pictures for part in (head, path.read_bytes(), b"\r\n")]
    query = urlencode({name: orjson.dumps(value) for name, value in job.parameters.items()})
    return Request(
        f"{job.task_path}?{query}" if query else job.task_path,
        b"".join([*parts, f"--{boundary}--\r\n".encode()]),
        {"content-type": f"multipart/form-data; boundary={boundary}"},
    )


def _digest(pictures: Sequence[Path]) -> str:
    """Of their names, sizes and times: to read them all would take as long as to send them."""
    digest = hashlib.sha256()
    for path in pictures:
        status = path.stat()
        digest.update(ascii((str(path), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def _score(
    job: PredictJob, pictures: Sequence[Path], input_name: str, skipped_chunks: int, _: object
) -> Iterator[Results]:
    # As tensors, pictures of different sizes may not fit into one request.
    most = (job.table.chunk_rows or _DEFAULT_CHUNK_PICTURES) if job.task else 1
    for chunk in itertools.islice(_chunks(pictures, most), skipped_chunks, None):
        outputs = {spec["name"]: list[Any]() for spec in job.signature["outputs"]}
        results = Results([], {"file": []}, outputs, [], {})
        answers = _send(job, list(chunk.values()), input_name)
        for (number, path), answer in zip(chunk.items(), answers, strict=True):
            if isinstance(answer, str):
                results.rejects.append(tuple(Reject(number, answer, [_as_text(path)])))
                continue
            results.numbers.append(number)
            results.kept["file"].append(_as_text(path))
            for name, column in outputs.items():
                column.append(answer[name])
        yield results


def _chunks(pictures: Sequence[Path], most: int) -> Iterator[dict[int, Path]]:
    """Each picture with its number."""
    chunk, chunk_bytes = dict[int, Path](), 0
    for number, path in enumerate(pictures, 1):
        size_bytes = path.stat().st_size
        if chunk and (len(chunk) == most or chunk_bytes + size_bytes > _MAX_CHUNK_BYTES):
            yield chunk
            chunk, chunk_bytes = {}, 0
        chunk[number] = path
        chunk_bytes += size_bytes
    yield chunk


def _send(job: PredictJob, chunk: Sequence[Path], input_name: str) -> list[dict[str, Any] | str]:
    """Each one's outputs, or why it has none. A chunk that is refused is halved."""
    try:
        reply = orjson.loads(job.post(*picture_request(job, chunk, input_name)))
    except Refused as refusal:
        if refusal.status not in (_BAD_REQUEST, _TOO_LARGE):
            raise
        blame_parameters(job.parameters, refusal)
        if half := len(chunk) // 2:
            return _send(job, chunk[:half], input_name) + _send(job, chunk[half:], input_name)
        reason = refusal.reason.replace(f"the file {quoted(_UPLOAD_NAME)}", "it")
        fault = f"{_as_text(chunk[0])} was refused: {reason}"
        if not job.takes_rejects:
            raise CommandFailed(fault) from None
        return [fault]
    first, *others = (spec["name"] for spec in job.signature["outputs"])
    if job.task:
        return [{first: each} for each in (reply if chunk[1:] else [reply])]
    outputs = reply["outputs"] if others else {first: reply["outputs"]}
    return [
        {
            name: each[0] if type(each) is list and len(each) == 1 else each
            for name, each in outputs.items()
        }
    ]


def _as_text(path: Path) -> str:
    """A name need not be UTF-8, and the output must."""
    return os.fsencode(path).decode(errors="backslashreplace")
