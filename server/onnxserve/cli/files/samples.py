"""Turns a table or pictures into requests, for a command that sends them in its own way."""

import itertools
from pathlib import Path
from typing import Any

from onnxserve.cli.files import pictures, table_texts, tables
from onnxserve.cli.files.job import PredictJob, Request, TableOptions
from onnxserve.cli.files.picture_search import are_pictures, find_pictures
from onnxserve.cli.files.source import open_source
from onnxserve.cli.files.table_requests import instances_of, tensor_request
from onnxserve.cli.remote import Remote
from onnxserve.core.errors import CommandFailed


def requests_from(
    path: Path,
    remote: Remote,
    name: str,
    metadata: dict[str, Any],
    limit: int,
    options: TableOptions | None = None,
) -> list[Request]:
    """One for each of the first `limit` rows or pictures at `path`. Nothing is sent.

    `metadata` is the model's, from `/v1/models/NAME/metadata`. An empty cell is sent as null.
    """
    is_table = not are_pictures([path])
    task = metadata["text"]["task"] if is_table else metadata["task"]
    options = options or TableOptions()
    job = PredictJob.of(remote, name, metadata, task=task, parameters={}, table=options)
    if not is_table:
        input_name = pictures.picture_input(name, metadata)
        found = find_pictures([path])[:limit]
        return [pictures.picture_request(job, [each], input_name) for each in found]
    with open_source(path) as source:
        if source.format not in (formats := tables.CSV_FORMATS + tables.TYPED_FORMATS):
            raise CommandFailed(f"{path} is no picture, and none of {', '.join(formats)}")
        table, job = tables.open_table(source, job)
        chunks = list(itertools.islice(table.chunks(limit), 1))
    if not chunks:
        raise CommandFailed(f"{path} has no rows")
    if faults := chunks[0].faults:
        raise CommandFailed(faults[min(faults)])
    instances = instances_of(list(zip(*chunks[0].values, strict=True)), table.columns)
    if job.task:
        return [request for each in instances for request in table_texts.requests_for(job, [each])]
    return [tensor_request(job, [each]) for each in instances]
