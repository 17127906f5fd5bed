"""Where a picture's pixels go in the graph's input, and the way back for boxes."""

from typing import NamedTuple

import numpy as np

from onnxserve.core.tensors import Array
from onnxserve.tasks.image.settings import ImageSettings

Size = tuple[int, int]  # Width first, as in Pillow.


class Geometry(NamedTuple):
    original: Size
    resized: Size
    corner: tuple[int, int]  # Of the input, in the resized picture. Negative where it is padded.
    final: Size

    def to_original(self, boxes: Array) -> Array:
        """From rows of [left, top, right, bottom] in the input's pixels."""
        scale = np.tile(np.divide(self.original, self.resized), 2)
        return np.asarray((boxes + np.tile(self.corner, 2)) * scale)


def geometry_of(original: Size, settings: ImageSettings) -> Geometry:
    """Each library's own rounding is kept: a shift by one pixel changes the scores."""
    fit, step = settings["fit"], settings["multiple_of"]
    size = settings["size"] and settings["size"][::-1]
    resize = settings["resize"][::-1] if settings["resize"] else size
    if fit == "letterbox":
        ratio = min(size[0] / original[0], size[1] / original[1])
        width, height = (max(round(side * ratio), 1) for side in original)
        spare = [(size[0] - width) % (step or size[0]), (size[1] - height) % (step or size[1])]
        corner, final = (-(spare[0] // 2), -(spare[1] // 2)), (width + spare[0], height + spare[1])
        return Geometry(original, (width, height), corner, final)
    if fit == "keep":
        width, height = _by_shorter_side(original, resize[0], settings["max_side"])
        step = step or 1
        kept = max(width - width % step, step), max(height - height % step, step)
        return Geometry(original, kept, (0, 0), kept)
    resized = resize if fit == "stretch" else original
    if fit == "crop":
        resized = _by_shorter_side(original, resize[0] if settings["resize"] else max(size), None)
    left, top = (
        int(spare / 2) if settings.floors_crop or spare < 0 else round(spare / 2)
        for spare in np.subtract(resized, size or resized).tolist()
    )
    return Geometry(original, resized, (left, top), size or resized)


def _by_shorter_side(original: Size, side: int, max_side: int | None) -> Size:
    shorter, longer = sorted(original)
    exact = max_side * shorter / longer if max_side and longer / shorter * side > max_side else side
    if round(exact) == shorter:
        return original
    sides = max(round(exact), 1), int(exact * longer / shorter)
    return sides if original[0] <= original[1] else (sides[1], sides[0])
