"""Refuses a request that is for another task than its model's, and says where to send it."""

from urllib.parse import quote

from onnxserve.config import model_config as tasks
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.models.info import ModelInfo

_DOINGS = {
    tasks.EMBEDDINGS: "gives embeddings",
    tasks.RERANK: "gives one score for each pair of texts",
    tasks.TEXT_CLASSIFICATION: "classifies texts",
    tasks.TOKEN_CLASSIFICATION: "finds entities in texts",
    tasks.IMAGE_CLASSIFICATION: "classifies pictures",
    tasks.IMAGE_EMBEDDINGS: "gives embeddings of pictures",
    tasks.OBJECT_DETECTION: "finds objects in pictures",
}


def task_path(model_name: str) -> str:
    return f"/models/{quote(model_name, safe='')}"


def require_task(info: ModelInfo, *wanted: str) -> None:
    """With none wanted, any task will do."""
    task, model = info.task, f"model {quoted(info.name)}"
    if task.name is None:
        reason = task.described()["reason"]
        if wanted or (task.takes and not task.picture_input):
            raise InvalidInput(f"{model} cannot take text: {_text_reason(info, reason)}")
        tensors = f"POST /v1{task_path(info.name)}:predict"
        raise InvalidInput(f"{model} has no task, and takes tensors at {tensors}: {reason}")
    if wanted and task.name not in wanted:
        has_route = task.name in (tasks.EMBEDDINGS, tasks.RERANK)
        route = f"/v1/{task.name}" if has_route else task_path(info.name)
        raise InvalidInput(f"{model} {_DOINGS[task.name]}; use {route}")


def _text_reason(info: ModelInfo, reason: str) -> str:
    return "its input is a picture" if info.task.picture_input else reason
