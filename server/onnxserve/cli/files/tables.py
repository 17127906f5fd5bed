"""`.csv`, `.tsv` and `.txt`: sent in chunks, with a progress bar."""

import dataclasses
from collections.abc import Iterator, Mapping

from onnxserve.cli.files import table_texts, task_answers
from onnxserve.cli.files.csv_examples import Examples
from onnxserve.cli.files.csv_instances import Instances
from onnxserve.cli.files.csv_layout import find_layout, kept_places
from onnxserve.cli.files.csv_rows import CsvFile
from onnxserve.cli.files.job import PredictJob, say
from onnxserve.cli.files.progress import with_progress
from onnxserve.cli.files.table_outputs import WRITERS, ScoredRow
from onnxserve.cli.files.table_requests import TableSender
from onnxserve.cli.files.task_parameters import check_parameters
from onnxserve.config.model_config import TOKEN_CLASSIFICATION
from onnxserve.core.errors import CommandFailed, quoted_list


def predict(job: PredictJob) -> None:
    file = CsvFile(job.source, job.table.encoding, job.table.quotes)
    if job.task and table_texts.holds_token_ids(file, job):
        say("the table holds numbers, so they are sent as token ids; name a column 'text' for text")
        job = dataclasses.replace(job, task=None)
        check_parameters(job.parameters, None)
    job = table_texts.for_texts(job)
    layout = find_layout(file, job)
    table_texts.remark_on_pairs(layout, job)
    names = layout.header.cells if layout.header else []
    kept = {names[at].strip(): at for at in kept_places(layout.header, job)}
    if shared := [spec["name"] for spec in job.signature["outputs"] if spec["name"] in kept]:
        raise CommandFailed(f"--keep {quoted_list(shared)} is the name of an output too")
    instances = Instances(Examples(file, layout, job), job.table, list(kept.values()))
    if not instances.count:
        raise CommandFailed(f"{job.source} has no rows under its header")
    rows = with_progress(job, _scored(job, instances, kept), instances.count, "rows")
    WRITERS[job.output_suffix](job, task_answers.laid_out(job, rows))


def _scored(job: PredictJob, instances: Instances, kept: Mapping[str, int]) -> Iterator[ScoredRow]:
    # An entity's offsets must fit the text that is kept beside it.
    keeps_spaces = job.task == TOKEN_CLASSIFICATION and job.table.spaces == "keep"
    for chunk in TableSender(job, instances).chunks():
        for row, outputs in chunk:
            cells = (keeps_spaces and row.spaced_cells) or row.cells
            yield ScoredRow({name: cells[at] for name, at in kept.items()}, outputs, row.number)
