"""`.npy` and `.npz`, sent as raw TensorProtos."""

import json
import zipfile

import numpy as np

from onnxserve.cli.files.job import PredictJob, say
from onnxserve.core import tensors
from onnxserve.core.element_types import BY_NAME, BY_NUMBER, STRING, ElementType
from onnxserve.core.errors import CommandFailed, quoted, quoted_list
from onnxserve.core.tensors import Array
from onnxserve.schemas.generated import prediction_service_pb2 as pb

_PROTOBUF = {"content-type": "application/x-protobuf"}


def predict(job: PredictJob) -> None:
    request, specs = pb.PredictRequest(), {spec["name"]: spec for spec in job.signature["inputs"]}
    for name, array in _read(job).items():
        spec = specs.get(job.signature["aliases"].get(name, name), {})
        if spec.get("kind") not in ("tensor", "optional"):
            raise CommandFailed(f"{quoted(name)} is none of the tensor inputs {quoted_list(specs)}")
        element, tensor = BY_NAME[spec["element_type"]], request.inputs[name]
        array = _converted(array, element, name)
        if array.ndim + 1 == len(spec["shape"]) and spec["shape"][0]["size"] in (-1, 1):
            array = array[None]
            say(f"{quoted(name)} lacks the batch axis, and is sent as {list(array.shape)}")
        tensor.dims.extend(array.shape)
        if element is STRING:
            tensor.string_data.extend(text.encode() for text in array.ravel().tolist())
        else:
            tensor.raw_data = tensors.to_raw(array)
    reply = pb.PredictResponse.FromString(
        job.remote.post(job.predict_path, request.SerializeToString(), _PROTOBUF).body
    )
    if reply.values:
        raise CommandFailed(f"{quoted_list(list(reply.values))} is no array; send a .json file")
    names = [spec["name"] for spec in job.signature["outputs"]]
    _write(job, {name: _to_array(reply.outputs[name], name) for name in names})


def _read(job: PredictJob) -> dict[str, Array]:
    try:
        loaded = np.load(job.source, allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise CommandFailed(
            f"{job.source} is damaged, or holds Python objects, which are not safe to load; "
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
        if element.family == "float"
        else converted == array
    )
    if not is_kept.all():
        at = int(is_kept.argmin())
        place = tensors.position(at, array.shape)
        raise CommandFailed(
            f"{quoted(name)}{place} is {array.flat[at]}, which is no {element.name}"
        )
    if array.dtype.name != element.name:
        say(f"{quoted(name)} is {array.dtype.name}, and is sent as {element.name}")
    return converted


def _to_array(tensor: pb.TensorProto, name: str) -> Array:
    element, shape = BY_NUMBER[tensor.data_type], list(tensor.dims)
    if element is STRING:
        return np.array([text.decode() for text in tensor.string_data], str).reshape(shape)
    if not element.in_numpy:
        raise CommandFailed(
            f"{quoted(name)} is {element.name}, which numpy lacks; send a .json file"
        )
    if tensor.HasField("raw_data"):
        return tensors.from_raw(tensor.raw_data, element, shape, name)
    entries = list(getattr(tensor, element.typed_field))  # As for a request with text in it.
    if element.name == "float16":
        return np.array(entries, np.uint16).view(np.float16).reshape(shape)
    return np.array(entries, element.dtype).reshape(shape)


def _write(job: PredictJob, outputs: dict[str, Array]) -> None:
    if job.output_suffix == ".npz":
        # Not `np.savez`, whose own arguments an output could be named after.
        with zipfile.ZipFile(job.output, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    elif job.output_suffix == ".npy":
        if len(outputs) > 1:
            raise CommandFailed(f"the model gives {quoted_list(outputs)}; save them as .npz")
        np.save(job.output, outputs.popitem()[1])
    else:
        # Through text, a float32 gets its own few digits.
        shown = {
            name: (array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist()
            for name, array in outputs.items()
        }
        job.output.write(json.dumps(shown, ensure_ascii=False).encode() + b"\n")
