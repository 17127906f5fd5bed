"""Pictures in, vectors out."""

import numpy as np

from onnxserve.core.tensors import Array
from onnxserve.tasks.image.work import ImageWork
from onnxserve.tasks.outputs import POOLINGS, lengths


class ImageEmbedding(ImageWork):
    def vectors(self, normalize: bool | None) -> Array:
        vectors: Array = np.stack([vector for (vector,) in self._results()])
        if self.model.settings["normalize"] if normalize is None else normalize:
            return np.asarray(vectors / lengths(vectors), np.float32)
        return vectors

    def _reduced(self, outputs: list[Array]) -> list[Array]:
        (states,), settings = outputs, self.model.settings
        if pool := POOLINGS.get(settings["pooling"]):
            if states.ndim == 3:  # A map of features, laid out as the picture is.
                states = np.moveaxis(states, 0, -1) if settings["layout"] == "nchw" else states
            with np.errstate(all="ignore"):  # What is not finite is refused afterwards.
                states = pool(states.reshape(1, -1, states.shape[-1]))
        return [states.flatten()]
