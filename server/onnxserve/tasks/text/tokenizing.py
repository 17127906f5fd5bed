"""Texts in, their tokens out. The model does not run."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from onnxserve.config.model_config import TEXT_TASKS
from onnxserve.flow.codec import Part
from onnxserve.models.info import ModelInfo
from onnxserve.tasks.text.options import TextOptions
from onnxserve.tasks.text.prompts import PromptChoice
from onnxserve.tasks.text.work import TextWork

if TYPE_CHECKING:  # It needs an extra.
    from tokenizers import Encoding


class Tokenizing(TextWork):
    tasks = TEXT_TASKS

    def __init__(
        self,
        info: ModelInfo,
        texts: Sequence[str],
        labels: Sequence[str],
        prompt: PromptChoice | None,
        adds_special: bool,
        write: Callable[[str, "Encoding"], bytes],
    ) -> None:
        super().__init__(info, texts, labels, TextOptions(prompt, None, None, None))
        self.size = 0  # It need not wait in line for the model.
        self.work_bytes *= 4
        self.written: list[bytes] = []
        self._plain_texts, self._adds_special, self._write = texts, adds_special, write

    def prepare(self, check_wanted: Callable[[], None]) -> list[Part]:
        for text, label in zip(self._plain_texts, self._labels, strict=True):
            check_wanted()
            whole = self._prefix + text
            encoding = self.model.tokenizer.encoding_of(whole, label, not self._adds_special)
            self.written.append(self._write(whole, encoding))
        return []
