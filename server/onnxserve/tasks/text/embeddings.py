"""Texts in, vectors out."""

from collections.abc import Sequence

import numpy as np

from onnxserve.config.model_config import EMBEDDINGS
from onnxserve.config.task_files import MODULES_FILE
from onnxserve.core.errors import InvalidInput
from onnxserve.core.tensors import Array
from onnxserve.models.info import ModelInfo
from onnxserve.tasks.outputs import POOLINGS, lengths
from onnxserve.tasks.text.options import TextOptions
from onnxserve.tasks.text.work import Text, TextWork

_WEIGHTS_PER_JSON_BYTE = 32  # Roughly, by the time that they take.


class Embedding(TextWork):
    tasks = (EMBEDDINGS,)

    def __init__(
        self, info: ModelInfo, texts: Sequence[Text], labels: Sequence[str], options: TextOptions
    ) -> None:
        super().__init__(info, texts, labels, options)
        if layers := self.model.dense_layers:
            weights, row_bytes = (
                sum(each.weight.size for each in layers),
                layers[0].weight[0].nbytes,
            )
            self.answer_cost += weights // (row_bytes * _WEIGHTS_PER_JSON_BYTE)

    def vectors(self, dimensions: int | None, normalize: bool | None) -> Array:
        """The arguments are the request's wishes, if it has any."""
        whole, settings = self.rows(), self.model.settings
        for layer in self.model.dense_layers:
            whole = layer(whole)
        if dimensions and dimensions > whole.shape[1]:
            raise InvalidInput(f"dimensions is {dimensions}; this model gives {whole.shape[1]}")
        kept = whole[:, : dimensions or settings.dimensions]
        if settings["normalize"] if normalize is None else normalize:
            # sentence-transformers cuts to its own `truncate_dim` after normalising.
            is_own = settings.found["normalize"][1] == MODULES_FILE
            kept = kept / lengths(whole if is_own and not (dimensions or normalize) else kept)
        return np.ascontiguousarray(kept, np.float32)

    def similarities(self, dimensions: int | None) -> Array:
        """The cosine of the first text with each of the others."""
        vectors = self.vectors(dimensions, normalize=True)
        return np.asarray(vectors[1:] @ vectors[0])

    def _reduced(self, output: Array, token_count: int) -> Array:
        if pool := POOLINGS.get(self.model.settings["pooling"]):
            with np.errstate(all="ignore"):  # What is not finite is refused afterwards.
                output = pool(output[:, :token_count])
        return output.reshape(len(output), -1)
