"""The flags that become a task's parameters."""

import contextlib
import re
from dataclasses import dataclass
from typing import Annotated, Any

import orjson

from onnxserve.cli.remote import Refused
from onnxserve.config import model_config as tasks
from onnxserve.config.checks import Expected
from onnxserve.config.flags import flag_group
from onnxserve.config.settings import Count, Name
from onnxserve.core.errors import CommandFailed, quoted

_BAD_REQUEST = 400
_task = flag_group("tasks")
_Score = Annotated[
    float, Expected("a number from 0 to 1", bounds={"ge": 0, "le": 1}, metavar="SCORE")
]
# The tasks that take each. A reranker's would leave rows without an answer.
_TAKEN_BY = {
    "top_k": (tasks.TEXT_CLASSIFICATION, tasks.IMAGE_CLASSIFICATION),
    "top_n": (),
    "threshold": (tasks.OBJECT_DETECTION,),
}
_SET_BY_THE_COMMAND = ("model", "input", "inputs", "query", "documents", "encoding_format")


@dataclass(frozen=True, slots=True)
class TaskOptions:
    top_k: Count | None = _task(None, "labels for each (default: 5 for a picture, all for a text)")
    threshold: _Score | None = _task(None, "the score that a detected object must pass")
    parameters: tuple[Name, ...] = _task(
        (), "any other of the task's, such as stride=64", "parameter", metavar="NAME=VALUE"
    )


def read_parameters(options: TaskOptions) -> dict[str, Any]:
    named = {"top_k": options.top_k, "threshold": options.threshold}
    parameters: dict[str, Any] = {key: value for key, value in named.items() if value is not None}
    for setting in options.parameters:
        name, _, text = setting.partition("=")
        if not name or not text:
            raise CommandFailed(f"--parameter {quoted(setting)} must be NAME=VALUE")
        if name in parameters or name in _SET_BY_THE_COMMAND:
            raise CommandFailed(f"the parameter {quoted(name)} is set already")
        parameters[name] = {"True": True, "False": False}.get(text, text)
        with contextlib.suppress(orjson.JSONDecodeError):
            parameters[name] = orjson.loads(text)
    return parameters


def check_parameters(parameters: dict[str, Any], task: str | None) -> None:
    """`task` is None where tensors are sent or returned. The server checks all other names."""
    for name in parameters:
        if task is None:
            raise CommandFailed(
                f"the parameter {quoted(name)} is for pictures, or a table of texts, that go to "
                "a model with a task; here it would do nothing"
            )
        if task not in _TAKEN_BY.get(name, (task,)):
            raise CommandFailed(f"the model's task is {task}, which takes no {quoted(name)} here")


def blame_parameters(parameters: dict[str, Any], refusal: Refused) -> None:
    """Raises if the refusal is about one of them, so that no row or picture is blamed for it."""
    if refusal.status == _BAD_REQUEST and any(
        re.match(rf"{re.escape(name)}\b|the request has .*'{re.escape(name)}'", refusal.reason)
        for name in parameters
    ):
        raise CommandFailed(f"a parameter was refused: {refusal.reason}") from None
