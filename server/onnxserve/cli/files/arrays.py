"""`.npy` and `.npz`, sent as raw TensorProtos."""

import zipfile
from typing import BinaryIO

import numpy as np

from onnxserve.cli.files.array_outputs import post_and_save
from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.progress import say
from onnxserve.cli.files.source import Source
from onnxserve.core import tensors
from onnxserve.core.element_types import BY_NAME, STRING, ElementType
from onnxserve.core.errors import CommandFailed, quoted, quoted_list
from onnxserve.core.names import as_skl2onnx_spells
from onnxserve.core.tensors import Array
from onnxserve.schemas.generated import prediction_service_pb2 as pb


def predict(job: PredictJob, source: Source, output: BinaryIO) -> None:
    request, specs = pb.PredictRequest(), {spec["name"]: spec for spec in job.signature["inputs"]}
    for name, array in _read(job, source).items():
        own = job.signature["aliases"].get(name, name)
        spec = specs.get(own) or specs.get(as_skl2onnx_spells(name), {})
        if spec.get("kind") not in ("tensor", "optional"):
            raise CommandFailed(f"{quoted(name)} is none of the tensor inputs {quoted_list(specs)}")
        element, tensor = BY_NAME[spec["element_type"]], request.inputs[name]
        sizes = [axis["size"] for axis in spec["shape"]]
        array = _with_implied_axis(_converted(array, element, name), sizes, name)
        tensor.dims.extend(array.shape)
        if element is STRING:
            tensor.string_data.extend(text.encode() for text in array.ravel().tolist())
        else:
            tensor.raw_data = tensors.to_raw(array)
    post_and_save(job, request.SerializeToString(), output)


def _with_implied_axis(array: Array, sizes: list[int], name: str) -> Array:
    if array.ndim + 1 != len(sizes):
        return array
    lacks_first = sizes[0] in (-1, 1) and _fits(array, sizes[1:])
    lacks_last = sizes[-1] == 1 and _fits(array, sizes[:-1])
    if lacks_first and lacks_last and array.size > 1:
        raise CommandFailed(
            f"{quoted(name)} lacks an axis, and may be {[1, *array.shape]} or "
            f"{[*array.shape, 1]}; save it in the shape that is meant"
        )
    if lacks_last:
        return array[..., None]
    if lacks_first:
        say(f"{quoted(name)} lacks the batch axis, and is sent as {[1, *array.shape]}")
        return array[None]
    return array


def _fits(array: Array, sizes: list[int]) -> bool:
    return all(size in (-1, own) for size, own in zip(sizes, array.shape, strict=True))


def _read(job: PredictJob, source: Source) -> dict[str, Array]:
    try:
        with source.binary() as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            if isinstance(loaded, np.ndarray) and file.read(1):
                raise CommandFailed(
                    f"{source.name} has more after its first array; save them as one"
                )
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise CommandFailed(
            f"{source.name} is damaged, or holds Python objects, which are not safe to load; "
            "save text with `.astype(str)`"
        ) from None
    names = [spec["name"] for spec in job.main_inputs()]
    if arrays.keys() - {"", "arr_0"}:
        return arrays
    if len(names) != 1:
        raise CommandFailed(f"the model takes {quoted_list(names)}; save them by name in an .npz")
    return dict(zip(names, arrays.values(), strict=False))


def _converted(array: Array, element: ElementType, name: str) -> Array:
    """Floats may be rounded, as their JSON would be. No other value may change."""
    if element is STRING and array.dtype.kind == "U":
        return array
    if element is STRING or array.dtype.kind not in "biuf" or not element.in_numpy:
        raise CommandFailed(f"{quoted(name)} is {array.dtype}; the model takes {element.name}")
    with np.errstate(all="ignore"):
        converted = array.astype(element.dtype)
        is_kept = (
            np.isfinite(converted) == np.isfinite(array)
            if element.family == "float" and array.dtype.kind == "f"
            # numpy compares an integer with a float as floats, so only the way back shows all.
            else (converted == array) & (converted.astype(array.dtype) == array)
        )
    if not is_kept.all():
        at = int(is_kept.argmin())
        place = tensors.position(at, array.shape)
        raise CommandFailed(
            f"{quoted(name)}{place} is {array.flat[at]}, which is no {element.name}; "
            "to have it changed, convert the array with `.astype`"
        )
    if array.dtype.name != element.name:
        say(f"{quoted(name)} is {array.dtype.name}, and is sent as {element.name}")
    return converted
