"""Finds out, when a model loads, whether it can take text or pictures, and what it does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxserve.config.extras import missing_extra
from onnxserve.config.model_config import (
    IMAGE_TASKS,
    NO_TASK,
    TEXT_TASKS,
    ImageConfig,
    ModelConfig,
    TextConfig,
)
from onnxserve.config.task_files import COPIED_TASK_FOLDER, TOKENIZER_FILE
from onnxserve.core.errors import LoadFailed
from onnxserve.core.signature import Signature
from onnxserve.models.info import Task
from onnxserve.tasks.files import TaskFiles, Unsuitable
from onnxserve.tasks.image.graph import find_picture_input
from onnxserve.tasks.image.settings import read_image_settings
from onnxserve.tasks.text.files import TextFiles
from onnxserve.tasks.text.graph import IDS
from onnxserve.tasks.text.settings import read_settings


@dataclass(frozen=True, slots=True)
class NoTask:
    takes: str  # "text" or "pictures" if it looks as if it should, so its owner will want to know.
    reason: str
    picture_input: str = ""  # So that a picture which is sent to it gets the reason.
    name: None = None
    output_names: Sequence[str] = ()

    def described(self) -> dict[str, Any]:
        return {"task": None, "reason": self.reason}

    def summary(self) -> str:
        line = f"{self.takes} off: {self.reason}" if self.takes else ""
        # Spectrograms and grids have the shape of a picture too.
        return f"{line}. `task: {NO_TASK}` hides this line" if self.takes == "pictures" else line

    def example(self, model_name: str) -> None:
        return None


def load_task(
    model_path: Path, signature: Signature, properties: Mapping[str, str], config: ModelConfig
) -> Task:
    """Blocks. Only a model whose own config speaks of a task fails to load for want of it."""
    if config.task == NO_TASK:
        return NoTask("", f"its config says `task: {NO_TASK}`")
    if config.has_state and config.text == TextConfig() and config.image == ImageConfig():
        return NoTask("", "it keeps state")
    folder, picture_input = model_path.parent / COPIED_TASK_FOLDER, ""
    wants_text = config.task in TEXT_TASKS or config.text != TextConfig()
    wants_pictures = config.task in IMAGE_TASKS or config.image != ImageConfig()
    if wants_text and wants_pictures:
        raise LoadFailed("its config is for both text and pictures, and a model has one task")
    takes = "text" if wants_text or (IDS in signature.inputs and not wants_pictures) else "pictures"
    try:
        if takes == "text":
            return _text_model(TextFiles(folder), signature, config)
        files = TaskFiles(folder)
        picture_input = find_picture_input(signature, config.image, files, wants_pictures)
        if not picture_input:
            return NoTask("", f"it has no input '{IDS}', and none in the shape of a picture")
        settings = read_image_settings(files, signature, picture_input, properties, config)
        _require_extra("image", "PIL")
        from onnxserve.tasks.image.image_model import ImageModel

        return ImageModel(signature, settings)
    except (Unsuitable, ImportError) as error:
        if wants_text or wants_pictures:
            raise LoadFailed(f"it cannot take {takes}: {error}") from None
        return NoTask(takes, str(error), picture_input)


def _text_model(files: TextFiles, signature: Signature, config: ModelConfig) -> Task:
    if IDS in signature.inputs and not files.has(TOKENIZER_FILE):
        raise Unsuitable(f"it has no {TOKENIZER_FILE} beside it")
    settings = read_settings(files, signature, config)
    _require_extra("text", "tokenizers")
    from onnxserve.tasks.text.text_model import TextModel

    return TextModel(files, signature, settings)


def _require_extra(extra: str, module: str) -> None:
    if advice := missing_extra(extra, module):
        raise Unsuitable(f"that {advice}")
