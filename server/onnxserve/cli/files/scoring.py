"""Takes a job of many rows or pictures from its first answer to its output."""

import contextlib
import dataclasses
import hashlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from onnxserve import __version__
from onnxserve.cli.files import task_answers
from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.journal import Score, journaled
from onnxserve.cli.files.progress import progress_bar, say
from onnxserve.cli.files.rejects import Rejects
from onnxserve.cli.files.results import Heading, Reject, Results
from onnxserve.cli.files.saving import Output, output_to
from onnxserve.cli.files.source import format_of
from onnxserve.cli.files.table_outputs import WRITERS
from onnxserve.cli.files.work_folder import JOURNAL
from onnxserve.core.errors import CommandFailed

_REJECT_FORMATS = (".json", ".jsonl", ".parquet")  # Any other name gets CSV.


class Work(NamedTuple):
    job: PredictJob
    score: Score
    row_count: int
    unit: str  # "rows" or "pictures".
    names: list[str]  # Of the input's columns, as a reject has them.
    types: list[str | None]
    kept: dict[str, int]
    digest: Callable[[], str]  # Of the input.


def carry_out(prepare: Callable[[], Work], target: Path | None, rejects_path: Path | None) -> None:
    """The outputs are claimed before `prepare` reads the input, which may take a while."""
    with output_to(target) as output:
        with contextlib.ExitStack() as stack:
            rejects_output = rejects_path and stack.enter_context(output_to(rejects_path))
            work = prepare()
            scratch = stack.enter_context(tempfile.TemporaryFile(dir=output.folder))
            rejects = Rejects(scratch, work.names, work.types)
            _write_results(work, output, rejects)
            if rejects_path and rejects_output:
                suffix = format_of(rejects_path)
                write = WRITERS[suffix if suffix in _REJECT_FORMATS else ".csv"]
                write(rejects_output, rejects.heading(), rejects.results())
        if rejects.count and rejects.count == work.row_count:
            if output.folder:
                (output.folder / JOURNAL).unlink()
            raise CommandFailed(
                f"none of the {work.unit} fits, and all are in {rejects_path}; "
                f"{rejects.first_reason}"
            )
    if rejects.count:
        say(
            f"{rejects.count:,} of {work.row_count:,} {work.unit} did not fit; they are in "
            f"{rejects_path}, and have no row in the output"
        )


def _write_results(work: Work, output: Output, rejects: Rejects) -> None:
    job = work.job
    kept = {name: work.types[at] for name, at in work.kept.items()}
    with (
        journaled(output.folder, lambda: _identity(work), work.score, work.unit) as results,
        progress_bar(work.row_count, work.unit, output.file.isatty()) as bar,
    ):

        def scored() -> Iterator[Results]:
            for each in results:
                if each.rejects and not job.takes_rejects:  # An earlier run had the flag.
                    raise CommandFailed(Reject(*each.rejects[0]).reason)
                for reject in each.rejects:
                    rejects.add(reject)
                bar.update(each.row_count)
                if each.numbers:
                    yield each

        heading = Heading(kept, task_answers.declared_outputs(job))
        WRITERS[job.output_suffix](output, heading, task_answers.laid_out(job, scored()))


def _identity(work: Work) -> dict[str, str]:
    job = work.job
    flags = dataclasses.astuple(job.table), sorted(job.parameters.items()), job.output_suffix
    return {
        "input": work.digest(),
        "model": f"{job.model[0]} {job.fingerprint}",
        "set of flags": hashlib.sha256(ascii(flags).encode()).hexdigest(),
        "version of onnxserve": __version__,
    }
