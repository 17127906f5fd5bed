"""A task's answers as rows. JSON keeps the server's lists, and CSV lays them out in columns."""

from collections.abc import Collection, Iterator
from typing import Any

from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.progress import say
from onnxserve.cli.files.results import Results
from onnxserve.config import model_config as tasks
from onnxserve.core.errors import CommandFailed, quoted_list

OUTPUT_NAMES = {
    tasks.EMBEDDINGS: "embedding",
    tasks.RERANK: "relevance_score",
    tasks.TEXT_CLASSIFICATION: "labels",
    tasks.TOKEN_CLASSIFICATION: "entities",
    tasks.IMAGE_CLASSIFICATION: "labels",
    tasks.IMAGE_EMBEDDINGS: "embedding",
    tasks.OBJECT_DETECTION: "objects",
}
_NUMBERS = (tasks.EMBEDDINGS, tasks.RERANK, tasks.IMAGE_EMBEDDINGS)
_OBJECT_COLUMNS = ("label", "score", "xmin", "ymin", "xmax", "ymax")
_ENTITY_COLUMNS = ("label", "score", "word", "start", "end")
_PREFIX = "predicted_"


def output_spec(task: str) -> dict[str, Any]:
    """In the form of a model's metadata."""
    if task not in _NUMBERS:
        return {"name": OUTPUT_NAMES[task], "kind": "sequence"}
    shape = [{"size": -1}] * (1 if task == tasks.RERANK else 2)
    tensor = {"kind": "tensor", "element_type": "float32", "unknown_rank": False}
    return tensor | {"name": OUTPUT_NAMES[task], "shape": shape}


def declared_outputs(job: PredictJob) -> list[dict[str, Any]]:
    """As far as they are known before the first answer."""
    if not _is_laid_out(job):
        return list(job.signature["outputs"])
    names = {
        tasks.OBJECT_DETECTION: _OBJECT_COLUMNS,
        tasks.TOKEN_CLASSIFICATION: ("row", *_ENTITY_COLUMNS),
    }.get(job.task or "", ("label", "score"))
    return [{"name": name} for name in names]


def laid_out(job: PredictJob, results: Iterator[Results]) -> Iterator[Results]:
    if not job.task or not _is_laid_out(job):
        yield from results
        return
    prefix = None
    for each in results:
        answers = zip(each.outputs[OUTPUT_NAMES[job.task]], each.numbers, strict=True)
        rows = [(at, cells) for at, one in enumerate(answers) for cells in _csv_rows(job, *one)]
        names = dict.fromkeys(name for _, cells in rows for name in cells)
        prefix = _prefix_beside(each.kept, names) if prefix is None else prefix
        yield each._replace(
            kept={name: [column[at] for at, _ in rows] for name, column in each.kept.items()},
            outputs={prefix + name: [cells.get(name) for _, cells in rows] for name in names},
        )


def _is_laid_out(job: PredictJob) -> bool:
    return job.task is not None and job.task not in _NUMBERS and job.output_suffix == ".csv"


def _csv_rows(job: PredictJob, found: list[Any], number: int) -> list[dict[str, Any]]:
    """What has no entity or object still gets a row, which shows that it was looked at."""
    if job.task == tasks.OBJECT_DETECTION:
        objects = [each | each["box"] for each in found]
        return [{key: each.get(key) for key in _OBJECT_COLUMNS} for each in objects or [{}]]
    if job.task == tasks.TOKEN_CLASSIFICATION:
        entities = [
            each | {"label": each.get("entity_group", each.get("entity"))} for each in found
        ]
        return [
            {"row": number} | {key: each.get(key) for key in _ENTITY_COLUMNS}
            for each in entities or [{}]
        ]
    cells, scores = dict(found[0]), {each["label"]: each["score"] for each in found}
    has_all = job.task == tasks.TEXT_CLASSIFICATION and "top_k" not in job.parameters
    if has_all and len(scores) == len(found):
        return [cells | {"scores": dict(sorted(scores.items()))} if found[1:] else cells]
    for rank, each in enumerate(found[1:], 2):
        cells |= {f"label_{rank}": each["label"], f"score_{rank}": each["score"]}
    return [cells]


def _prefix_beside(kept: Collection[str], outputs: Collection[str]) -> str:
    """A table that is scored to judge a model has a `label` of its own."""
    if not (shared := [name for name in kept if name.casefold() in outputs]):
        return ""
    if taken := [name for name in outputs if _PREFIX + name in kept]:
        raise CommandFailed(f"--keep '{_PREFIX}{taken[0]}' is the name of an output too")
    say(f"since {quoted_list(shared)} is kept, the model's columns start with '{_PREFIX}'")
    return _PREFIX
