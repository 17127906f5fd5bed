"""A query and documents in, a score for each pair out."""

import numpy as np

from onnxserve.config.model_config import RERANK
from onnxserve.core.tensors import Array
from onnxserve.tasks.outputs import activated
from onnxserve.tasks.text.work import TextWork


class Reranking(TextWork):
    """Its texts are pairs, each with the query first."""

    tasks = (RERANK,)

    def ranked(self, activation: str | None = None) -> tuple[list[int], Array]:
        """The places, best first, and the scores by place. A sigmoid would make large ones tie."""
        logits = self.rows()[:, 0]
        scores = activated(logits, activation or self.model.settings["activation"])
        return np.argsort(-logits, kind="stable").tolist(), scores
