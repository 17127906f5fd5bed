"""Texts or pairs of texts in, labels out."""

from typing import Any

from onnxserve.config.model_config import RERANK, TEXT_CLASSIFICATION
from onnxserve.tasks.text.work import TextWork


class TextClassification(TextWork):
    tasks = (TEXT_CLASSIFICATION, RERANK)  # A cross-encoder is a classifier with one label.
    answer_cost = 40

    def ranked(self, top_k: int | None, activation: str | None) -> list[list[dict[str, Any]]]:
        return [self.model.classes.ranked(logits, top_k, activation) for logits in self.rows()]
