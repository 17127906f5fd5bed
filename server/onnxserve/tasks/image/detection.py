"""Pictures in, boxes out: in the pixels of the picture that was sent, seen upright."""

from typing import Any, NamedTuple

import numpy as np

from onnxserve.core.errors import InvalidInput
from onnxserve.core.tensors import Array
from onnxserve.tasks.image.geometry import Geometry
from onnxserve.tasks.image.work import ImageWork
from onnxserve.tasks.outputs import activated

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
# As in Ultralytics.
_MAX_CANDIDATES, _MAX_BOXES = 30_000, 300
_DEFORMABLE_BOXES = 100


class _Boxes(NamedTuple):
    corners: Array  # In the pixels of the graph's input.
    scores: Array
    classes: Array

    def at(self, places: Array) -> "_Boxes":
        return _Boxes(*(each[places] for each in self))


class ObjectDetection(ImageWork):
    answer_cost = 2

    def objects(self, threshold: float | None, iou: float | None) -> list[list[dict[str, Any]]]:
        """The arguments are the request's wishes, if it has any."""
        settings, found = self.model.settings, []
        threshold = settings["threshold"] if threshold is None else threshold
        for outputs, geometry in zip(self._results(), self.pictures.geometries, strict=True):
            is_detr = len(outputs) == 2
            boxes = (
                self._of_detr(*outputs, geometry=geometry) if is_detr else self._of_yolo(outputs[0])
            )
            boxes = boxes.at(boxes.scores > threshold)
            if settings["iou"] is not None:
                boxes = boxes.at(_unsuppressed(boxes, settings["iou"] if iou is None else iou))
            corners = geometry.to_original(boxes.corners)
            if not is_detr:  # transformers lets a box reach past the edge.
                corners = corners.clip(0, np.tile(geometry.original, 2))
            found.append(self._written(boxes._replace(corners=corners)))
        return found

    def _of_detr(self, logits: Array, centred: Array, *, geometry: Geometry) -> _Boxes:
        form, classes = self.model.settings["boxes"], self.model.classes
        corners = _corners(centred) * np.tile(geometry.final, 2)
        if form == "detr":
            scores = activated(logits, "softmax")[:, :-1]  # The last class is "no object".
            classes.require_count(scores.shape[1])
            return _Boxes(corners, scores.max(axis=1), scores.argmax(axis=1))
        count = len(logits) if form == "rt-detr" else _DEFORMABLE_BOXES
        best = np.argsort(-logits, axis=None, kind="stable")[:count]
        scores = classes.scores(logits, "sigmoid").ravel()
        return _Boxes(corners[best // logits.shape[1]], scores[best], best % logits.shape[1])

    def _of_yolo(self, output: Array) -> _Boxes:
        form, classes = self.model.settings["boxes"], self.model.classes
        if form == "corners":
            numbers = output[:, 5].astype(np.int64)
            if 0 < (count := len(classes.labels)) <= (highest := numbers.max(initial=0)):
                raise InvalidInput(f"the model gives the class {highest}, and has {count} labels")
            return _Boxes(output[:, :4], output[:, 4], numbers)
        rows = output.T if form == "yolo" else output
        scores = rows[:, 4:] if form == "yolo" else rows[:, 5:] * rows[:, 4:5]
        classes.require_count(scores.shape[1])
        return _Boxes(_corners(rows[:, :4]), scores.max(axis=1), scores.argmax(axis=1))

    def _written(self, boxes: _Boxes) -> list[dict[str, Any]]:
        label, corners = self.model.classes.label, boxes.corners.astype(np.int64).tolist()
        return [
            {"label": label(number), "score": score, "box": dict(zip(_CORNERS, box, strict=True))}
            for box, score, number in zip(
                corners, boxes.scores, boxes.classes.tolist(), strict=True
            )
        ]


def _corners(centred: Array) -> Array:
    centres, halves = centred[:, :2], centred[:, 2:] / 2
    return np.hstack([centres - halves, centres + halves])


def _unsuppressed(boxes: _Boxes, max_iou: float) -> Array:
    """The places, best first, of those that no better box of their class overlaps too much."""
    corners, kept = boxes.corners, list[int]()
    areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    left = np.argsort(-boxes.scores, kind="stable")[:_MAX_CANDIDATES]
    while left.size and len(kept) < _MAX_BOXES:
        best, left = left[0], left[1:]
        kept.append(best)
        is_rival = boxes.classes[left] == boxes.classes[best]
        own, rivals = corners[best], corners[left[is_rival]]
        sides = np.minimum(own[2:], rivals[:, 2:]) - np.maximum(own[:2], rivals[:, :2])
        shared = sides.clip(0).prod(axis=1)
        is_rival[is_rival] = shared > max_iou * (areas[best] + areas[left[is_rival]] - shared)
        left = left[~is_rival]
    return np.array(kept, np.int64)
