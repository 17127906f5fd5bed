"""A request's pictures as tensors, and as runs of a model."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from onnxserve.core.errors import InvalidInput, ServeError, TooLarge, quoted
from onnxserve.core.tensors import Array, Stack, Value, first_of
from onnxserve.flow.codec import Part
from onnxserve.models.info import ModelInfo
from onnxserve.tasks.image.geometry import Geometry, geometry_of
from onnxserve.tasks.outputs import require_finite

if TYPE_CHECKING:  # They need an extra.
    from onnxserve.tasks.image.decoding import Picture
    from onnxserve.tasks.image.image_model import ImageModel

MAX_PICTURES = 256
_MAX_TENSOR_BYTES = 256 * 2**20
_PICTURES_AT_THE_LIMIT = 4  # One request may have the pixels of so many.
_MAX_RUN_PICTURES = 8  # So that other callers get their turns.
_SIZE_PER_PICTURE = 1024  # In the unit of a `Work`.


class Pictures:
    """A `Decoding`."""

    def __init__(self, info: ModelInfo, files: Sequence[bytes], labels: Sequence[str]) -> None:
        described = info.task.described()
        if "input" not in described:
            reason = described["reason"]
            raise InvalidInput(f"model {quoted(info.name)} cannot take pictures: {reason}")
        if len(files) > MAX_PICTURES:
            raise TooLarge(f"the request has {len(files)} pictures; the limit is {MAX_PICTURES}")
        self.model = cast("ImageModel", info.task)
        self.labels, self._files = labels, files
        self._opened: list[Picture] = []
        self.tensors: list[Array] = []
        self.geometries: list[Geometry] = []
        self.tensor_bytes = 0

    def measure(self) -> int:
        settings, peak_bytes, pixel_count = self.model.settings, 0, 0
        for file, label in zip(self._files, self.labels, strict=True):
            self._opened.append(picture := self.model.open(file, label))
            pixel_count += math.prod(picture.size)
            # Whether it lies on its side is known only once it has been decoded.
            both = [geometry_of(size, settings) for size in (picture.size, picture.size[::-1])]
            self.tensor_bytes += max(map(self.model.tensor_bytes, both))
            # Pillow resizes the width first, and then the height.
            resized = max(each.resized[0] * (each.resized[1] + each.original[1]) for each in both)
            if math.prod(both[0].resized) > settings["max_pixels"]:
                raise TooLarge(
                    f"{label} is so narrow that resizing it would give more than "
                    f"{settings['max_pixels']} pixels (image.max_pixels)"
                )
            peak_bytes = max(peak_bytes, picture.peak_bytes + 4 * resized)
        if pixel_count > (most := settings["max_pixels"] * _PICTURES_AT_THE_LIMIT):
            raise TooLarge(f"the pictures have {pixel_count} pixels in all; the limit is {most}")
        if self.tensor_bytes > _MAX_TENSOR_BYTES:
            raise TooLarge(
                f"the pictures would take {self.tensor_bytes} bytes as tensors; "
                f"the limit is {_MAX_TENSOR_BYTES}"
            )
        self._files = ()
        return peak_bytes + 2 * self.tensor_bytes

    def decode(self, check_wanted: Callable[[], None]) -> None:
        while self._opened:
            check_wanted()
            tensor, geometry = self.model.tensor_of(self._opened.pop(0))
            self.tensors.append(tensor)
            self.geometries.append(geometry)


def pictures_among(inputs: dict[str, Value], info: ModelInfo) -> "_PicturesInTensor | None":
    signature = info.signature
    has_any = signature.picture_input and signature.has_pictures(inputs)
    return _PicturesInTensor(info, inputs) if has_any else None


class _PicturesInTensor(Pictures):
    """Those that a request to a tensor route has in place of an input's numbers."""

    def __init__(self, info: ModelInfo, inputs: dict[str, Value]) -> None:
        """Decoding them changes `inputs`."""
        self._inputs, self._signature = inputs, info.signature
        spec = info.signature.inputs[info.signature.picture_input]
        files = cast(Array, inputs[spec.name])
        if not files.size or files.size != len(np.atleast_1d(files)):
            raise InvalidInput(
                f"{spec.label} has encoded pictures in the shape {list(files.shape)}; "
                "expected one for each row, and at least one row"
            )
        places = range(min(files.size, MAX_PICTURES))
        labels = [f"{spec.label} at [{at}]" if files.size > 1 else spec.label for at in places]
        super().__init__(info, files.ravel().tolist(), labels)
        if files.size > 1 and not self.model.has_batch_axis:
            raise InvalidInput(f"{spec.label} is {spec.type}, which holds one picture")

    def decode(self, check_wanted: Callable[[], None]) -> None:
        super().decode(check_wanted)
        for tensor, label in zip(self.tensors, self.labels, strict=True):
            if tensor.shape != self.tensors[0].shape:
                raise InvalidInput(
                    f"{label} becomes {list(tensor.shape)}, and the first picture "
                    f"{list(self.tensors[0].shape)}; send them in requests of their own"
                )
        del self._inputs[self.model.picture_input]
        self._inputs |= self.model.inputs_for(self.tensors) | self._inputs
        self.tensors.clear()
        self._signature.check_inputs(self._inputs)


class ImageWork:
    """A `Work`, for pictures that have been decoded by the time that it is prepared."""

    answer_cost = 1

    def __init__(self, info: ModelInfo, pictures: Pictures) -> None:
        self.model, self.pictures, self._info = pictures.model, pictures, info
        self.size = len(pictures.labels) * _SIZE_PER_PICTURE
        self._runs: list[list[int]] = []  # The places of each one's pictures.
        self._kept: dict[int, list[Array]] = {}

    @property
    def work_bytes(self) -> int:
        """Several pictures are copied into one array."""
        return self.pictures.tensor_bytes if self.pictures.labels[1:] else 0

    def prepare(self, check_wanted: Callable[[], None]) -> list[Part]:
        """Pictures share a run only where other callers' requests would too."""
        tensors, self.pictures.tensors = self.pictures.tensors, []
        step = min(self._info.rows_per_run, _MAX_RUN_PICTURES) if self.model.has_batch_axis else 1
        by_shape = sorted((tensor.shape, place) for place, tensor in enumerate(tensors))
        for _, alike in itertools.groupby(by_shape, lambda each: each[0]):
            places = [place for _, place in alike]
            self._runs += [places[at : at + step] for at in range(0, len(places), step)]
        runs = (self.model.inputs_for([tensors[at] for at in places]) for places in self._runs)
        return [Part.of_one(inputs, self.model.output_names) for inputs in runs]

    def keep(self, index: int, members: range, outputs: Mapping[str, Stack]) -> int:
        arrays: list[Any] = [first_of(outputs[name]) for name in self.model.output_names]
        count = len(self._runs[index])
        arrays = [each if each.ndim > 1 else each.reshape(count, -1) for each in arrays]
        for name, each in zip(self.model.output_names, arrays, strict=True):
            if len(each) != count:
                raise InvalidInput(
                    f"the model's output {quoted(name)} has the shape {list(each.shape)}; "
                    f"its task needs one row for each picture, and the run had {count}"
                )
        for row, place in enumerate(self._runs[index]):
            self._kept[place] = self._reduced([each[row] for each in arrays])
        return sum(each.nbytes for place in self._runs[index] for each in self._kept[place])

    def blame(self, index: int, member: int, error: ServeError) -> ServeError:
        return error

    def _reduced(self, outputs: list[Array]) -> list[Array]:
        """What is kept of one picture's outputs. It runs on the event loop."""
        return outputs

    def _results(self) -> list[list[Array]]:
        """In the order of the pictures, as float32."""
        results = []
        for place, label in enumerate(self.pictures.labels):
            results.append([each.astype(np.float32, copy=False) for each in self._kept[place]])
            for each in results[-1]:
                require_finite(each, label)
        return results
