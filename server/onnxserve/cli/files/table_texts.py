"""Tables for a model that takes text: their columns are texts, and not the graph's token ids."""

import contextlib
import dataclasses
import io
import itertools
import operator
import re
from collections.abc import Iterator
from typing import Any

import orjson

from onnxserve.cli.files.column_names import find_places
from onnxserve.cli.files.columns import Column
from onnxserve.cli.files.csv_layout import find_layout
from onnxserve.cli.files.csv_numbers import is_number
from onnxserve.cli.files.csv_rows import CsvFile
from onnxserve.cli.files.job import PredictJob, Request
from onnxserve.cli.files.progress import say
from onnxserve.cli.files.source import Source
from onnxserve.cli.files.task_answers import output_spec
from onnxserve.cli.files.task_parameters import blame_parameters
from onnxserve.cli.files.typed_table import TypedFile, TypedTable
from onnxserve.cli.remote import Refused
from onnxserve.config.model_config import (
    EMBEDDINGS,
    RERANK,
    TEXT_CLASSIFICATION,
    TOKEN_CLASSIFICATION,
)
from onnxserve.core.errors import CommandFailed

MAX_CHUNK_ROWS = 64  # A long text takes tens of milliseconds, and a request has a deadline.

_TEXT, _PAIR = "text", "text_pair"
_TEXT_ALIASES = ("input", "sentence")
# For each task, its columns and their other names.
_COLUMNS: dict[str, dict[str, tuple[str, ...]]] = {
    EMBEDDINGS: {_TEXT: _TEXT_ALIASES},
    RERANK: {"query": ("question",), "document": ("text", "passage")},
    TEXT_CLASSIFICATION: {
        _TEXT: (*_TEXT_ALIASES, "inputs", "sentence1", "text1", "question1", "premise"),
        _PAIR: ("sentence2", "text2", "question2", "hypothesis"),
    },
    TOKEN_CLASSIFICATION: {_TEXT: (*_TEXT_ALIASES, "inputs")},
}


def holds_token_ids(file: Source | TypedFile, job: PredictJob) -> bool:
    """For a classifier: the table fits the graph's own inputs, and most rows are numbers there."""
    if job.task not in (TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION):
        return False
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # Its notes may not come true.
            if not isinstance(file, Source):
                places = {column.place for column in TypedTable(file, job).columns}
                return bool(places) and places <= file.nested and _TEXT not in file.names
            csv_file = CsvFile(file, job.table)
            layout = find_layout(csv_file, job)
        sample = [row for row in csv_file.top_rows() if row.number >= layout.first_row]
    except CommandFailed:
        return False
    places = {column.place for column in layout.columns}
    header = layout.header.cells if layout.header else []
    if places & set(find_places([(_TEXT,)], header)[0]):
        return False
    sent = ([c for at, c in enumerate(row.cells) if at in places and c.strip()] for row in sample)
    return 2 * sum(bool(cells) and all(map(is_number, cells)) for cells in sent) > len(sample)


def for_texts(job: PredictJob) -> PredictJob:
    """With the task's columns in place of the graph's inputs, if there is a task."""
    if job.task is None:
        return job
    columns, table = dict(_COLUMNS[job.task]), job.table
    if table.columns and not any(each.partition("=")[0] in columns for each in _renames(job)):
        if len(table.columns) == 1:  # Then no other column joins it unasked.
            columns.pop(_PAIR, None)
        elif len(table.columns) == len(columns):
            in_order = tuple(map("{}={}".format, columns, table.columns))
            table = dataclasses.replace(table, columns=in_order)
    if job.task == TOKEN_CLASSIFICATION:  # Offsets count from the start of the cell.
        table = dataclasses.replace(table, spaces=table.spaces or "keep")
    spec = {
        "kind": "tensor",
        "element_type": "string",
        "shape": [{"size": -1}],
        "unknown_rank": False,
    }
    return dataclasses.replace(job, table=table).with_signature(
        {
            "inputs": [spec | {"name": name, "optional": name == _PAIR} for name in columns],
            "outputs": [output_spec(job.task)],
            "aliases": {alias: name for name, aliases in columns.items() for alias in aliases},
            "defaults": [],
            "categories": [],
        }
    )


def remark_on_pairs(columns: list[Column], job: PredictJob) -> None:
    if job.task == TEXT_CLASSIFICATION and columns[1:]:
        say(f"{' and '.join(column.label for column in columns)} are classified as a pair")


def requests_for(job: PredictJob, instances: list[Any]) -> Iterator[Request]:
    """One, but for a reranker, which takes one query at a time."""
    parameters = job.parameters | ({"truncate": True} if job.table.truncates else {})
    named = parameters | {"model": ":".join(job.model)}
    if job.task == RERANK:
        for query, pairs in itertools.groupby(instances, operator.itemgetter("query")):
            documents = [each["document"] for each in pairs]
            yield Request(
                "/v1/rerank", orjson.dumps(named | {"query": query, "documents": documents})
            )
        return
    texts = list(map(_text_or_pair, instances))
    if job.task == EMBEDDINGS:
        yield Request("/v1/embeddings", orjson.dumps(named | {"input": texts}))
    else:
        yield Request(job.task_path, orjson.dumps(parameters | {"inputs": texts}))


def post(job: PredictJob, instances: list[Any]) -> list[Any]:
    """An answer for each."""
    replies = [_call(job, request) for request in requests_for(job, instances)]
    if job.task == RERANK:
        ordered = (sorted(each["results"], key=operator.itemgetter("index")) for each in replies)
        return [each["relevance_score"] for results in ordered for each in results]
    if job.task == EMBEDDINGS:
        return [each["embedding"] for each in replies[0]["data"]]
    return list(replies[0])


def _renames(job: PredictJob) -> list[str]:
    return [each.casefold() for each in job.table.columns if "=" in each]


def _text_or_pair(instance: Any) -> Any:
    """As in transformers, a pair whose second text is empty is one text."""
    if type(instance) is tuple:
        return instance[0]
    return instance if instance.get(_PAIR) else instance[_TEXT]


def _call(job: PredictJob, request: Request) -> Any:
    try:
        return orjson.loads(job.post(*request))
    except Refused as refusal:
        blame_parameters(job.parameters, refusal)
        # The user has never seen the request, whose members the server speaks of.
        reason = re.sub(r"(?:inputs?|documents)\[0\]", "the text", refusal.reason)
        reason = reason.replace('a "stride"', "`--parameter stride=64`")
        refusal.reason = reason.replace('send "truncate": true', "add --truncate")
        raise
