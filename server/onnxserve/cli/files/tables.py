"""Tables: CSV, JSON lines and Parquet, sent in chunks."""

import dataclasses

from onnxserve.cli.files import table_texts
from onnxserve.cli.files.csv_table import CsvTable
from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.json_lines import JsonLines
from onnxserve.cli.files.parquet_input import ParquetFile
from onnxserve.cli.files.progress import say
from onnxserve.cli.files.scoring import Work
from onnxserve.cli.files.source import Source
from onnxserve.cli.files.table import Table
from onnxserve.cli.files.table_requests import TableSender
from onnxserve.cli.files.task_parameters import check_parameters
from onnxserve.cli.files.typed_table import TypedFile, TypedTable
from onnxserve.core.errors import CommandFailed, quoted_list

CSV_FORMATS = (".csv", ".tsv", ".txt")
TYPED_FORMATS = (".jsonl", ".parquet")

_CSV_FLAGS = ("separator", "header_row", "footer_rows", "empty_rows", "spaces", "quotes")


def open_table(source: Source, job: PredictJob) -> tuple[Table, PredictJob]:
    """With the job as it is for this table, which decides whether texts or tensors are sent."""
    file: TypedFile | None = None
    if source.format in TYPED_FORMATS:
        for name in _CSV_FLAGS:
            if getattr(job.table, name) is not None:
                raise CommandFailed(
                    f"--{name.replace('_', '-')} is for CSV, and not {source.format}"
                )
        reader = JsonLines if source.format == ".jsonl" else ParquetFile
        file = reader(source, table_texts.for_texts(job))
    if job.task and table_texts.holds_token_ids(file or source, job):
        say("the table holds numbers, so they are sent as token ids; name a column 'text' for text")
        job = dataclasses.replace(job, task=None)
        check_parameters(job.parameters, None)
    job = table_texts.for_texts(job)
    table: Table = TypedTable(file, job) if file else CsvTable(source, job)
    table_texts.remark_on_pairs(table.columns, job)
    return table, job


def prepare(source: Source, job: PredictJob) -> Work:
    table, job = open_table(source, job)
    if shared := [spec["name"] for spec in job.signature["outputs"] if spec["name"] in table.kept]:
        raise CommandFailed(f"--keep {quoted_list(shared)} is the name of an output too")
    if not table.count:
        say(f"{source.name} has no rows, so the result is empty")
    about_columns = table.names, table.types, table.kept
    score = TableSender(job, table).score
    return Work(
        job, score, table.count, "rows", *about_columns, lambda: source.format + source.digest()
    )
