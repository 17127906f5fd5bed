"""Pictures in, labels out."""

from typing import Any

from onnxserve.tasks.image.work import ImageWork

DEFAULT_TOP_K = 5


class ImageClassification(ImageWork):
    answer_cost = 20

    def ranked(self, top_k: int | None, activation: str | None) -> list[list[dict[str, Any]]]:
        classes = self.model.classes
        return [classes.ranked(logits.ravel(), top_k, activation) for (logits,) in self._results()]
