"""OpenCV's bilinear resizing, which YOLO is trained with. Unlike Pillow's, it does not smooth."""

import numpy as np

from onnxserve.core.tensors import Array

_WEIGHT_OF_ONE = 2048


def resized(pixels: Array, width: int, height: int) -> Array:
    """Of uint8 [height, width, channels]. The shifts are OpenCV's, so the bytes are the same."""
    left, right, left_weight, right_weight = _neighbours(pixels.shape[1], width, is_across=True)
    upper, lower, upper_weight, lower_weight = _neighbours(len(pixels), height, is_across=False)

    def weighted(rows: Array, weight: Array) -> Array:
        taken = pixels[rows]
        across = taken[:, left] * left_weight[:, None] + taken[:, right] * right_weight[:, None]
        return np.asarray((across >> 4) * weight[:, None, None] >> 16)

    total = weighted(upper, upper_weight) + weighted(lower, lower_weight)
    return np.asarray(total + 2 >> 2, np.uint8)


def _neighbours(old: int, new: int, is_across: bool) -> list[Array]:
    """For each new place, the two old ones around it, and their weights."""
    centres = ((np.arange(new) + 0.5) * (old / new) - 0.5).astype(np.float32)
    first = np.floor(centres)
    share = centres - first
    if is_across:
        share[(first < 0) | (first >= old - 1)] = 0
    places = [each.clip(0, old - 1).astype(np.intp) for each in (first, first + 1)]
    return places + [np.rint(each * _WEIGHT_OF_ONE).astype(np.int32) for each in (1 - share, share)]
