"""A model's way with pictures: from their pixels to its inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array, Value
from onnxserve.core.value_types import TensorType
from onnxserve.tasks import settings as shown
from onnxserve.tasks.choosing import task_path
from onnxserve.tasks.classes import Classes
from onnxserve.tasks.image import opencv_resize
from onnxserve.tasks.image.answer_settings import DETR_OUTPUTS
from onnxserve.tasks.image.decoding import Picture
from onnxserve.tasks.image.geometry import Geometry, geometry_of
from onnxserve.tasks.image.graph import MASK, shape_of
from onnxserve.tasks.image.settings import ImageSettings

_LETTERBOX_GREY = 114


class ImageModel:
    """A `Task`. Any number of threads may use it at once."""

    takes = "pictures"

    def __init__(self, signature: Signature, settings: ImageSettings) -> None:
        self.settings, self.name, self.picture_input = settings, settings.task, settings["input"]
        self.output_names: Sequence[str] = ()
        if self.name:
            self.output_names = [settings["output"]] if settings["output"] else DETR_OUTPUTS
        self.classes = Classes(settings["labels"] or (), settings["activation"] or "none")
        spec, mask = signature.inputs[self.picture_input], signature.inputs.get(MASK)
        assert isinstance(spec.type, TensorType)
        self._dtype = spec.type.element.dtype
        self._mask = mask.type if mask and isinstance(mask.type, TensorType) else None
        self.has_batch_axis = len(shape_of(spec)) == 4
        self._mode = "L" if settings["channels"] == "grey" else "RGB"
        # For each channel, what each of its 256 values becomes.
        mean, std = (
            np.broadcast_to(settings[key] or neutral, len(self._mode))[:, None]
            for key, neutral in (("mean", 0), ("std", 1))
        )
        self._tables = ((np.arange(256) * settings["scale"] - mean) / std).astype(self._dtype)

    def described(self) -> dict[str, Any]:
        reason = {} if self.name else {"reason": self.settings.no_task_reason}
        return shown.described(self.name, self.settings.found) | reason

    def summary(self) -> str:
        line = (
            f"pictures {self.name or 'on the tensor routes'}: {shown.summary(self.settings.found)}"
        )
        return line if self.name else f"{line}. It has no task: {self.settings.no_task_reason}"

    def example(self, model_name: str) -> tuple[str, str] | None:
        return (task_path(model_name), "@picture.jpg") if self.name else None

    def open(self, data: bytes, label: str) -> Picture:
        return Picture(data, label, self.settings["max_pixels"])

    def tensor_bytes(self, geometry: Geometry) -> int:
        pixel_bytes = len(self._mode) * self._dtype.itemsize
        pixel_bytes += self._mask.element.dtype.itemsize if self._mask else 0
        return int(geometry.final[0] * geometry.final[1] * pixel_bytes)

    def tensor_of(self, picture: Picture) -> tuple[Array, Geometry]:
        """Blocks. Without a batch axis."""
        image = picture.decoded(self._mode)
        geometry = geometry_of(image.size, self.settings)
        bands = self._placed(image, geometry).split()
        bands = bands[::-1] if self.settings["channels"] == "bgr" else bands
        channels = [
            table.take(np.asarray(band)) for table, band in zip(self._tables, bands, strict=True)
        ]
        return np.stack(channels, 0 if self.settings["layout"] == "nchw" else -1), geometry

    def inputs_for(self, tensors: Sequence[Array]) -> dict[str, Value]:
        """They have one shape, so no pixel is masked."""
        batch = tensors[0][None] if len(tensors) == 1 else np.stack(tensors)
        inputs: dict[str, Value] = {self.picture_input: batch if self.has_batch_axis else batch[0]}
        if self._mask:
            sides = batch.shape[2:] if self.settings["layout"] == "nchw" else batch.shape[1:3]
            # Some exports fix the mask's size, and the graph scales it.
            declared = (self._mask.shape or (None,) * 3)[-2:]
            shape = [a if isinstance(a, int) else b for a, b in zip(declared, sides, strict=False)]
            inputs[MASK] = np.ones((len(batch), *shape), self._mask.element.dtype)
        return inputs

    def _placed(self, image: Image.Image, geometry: Geometry) -> Image.Image:
        (width, height), resample = geometry.resized, self.settings["resample"]
        if resample == "opencv":
            pixels = opencv_resize.resized(np.atleast_3d(np.asarray(image)), width, height)
            image = Image.fromarray(pixels[..., 0] if image.mode == "L" else pixels)
        else:
            image = image.resize((width, height), Image.Resampling[resample.upper()])
        if geometry.final == geometry.resized:
            return image
        grey = _LETTERBOX_GREY if self.settings["fit"] == "letterbox" else 0
        canvas = Image.new(image.mode, geometry.final, (grey,) * len(image.mode))
        canvas.paste(image, (-geometry.corner[0], -geometry.corner[1]))
        return canvas
