"""Saves a PredictResponse's tensors as `.npy`, `.npz` or plain `.json`."""

import zipfile
from typing import Any, BinaryIO

import numpy as np
import orjson

from onnxserve.cli.files.csv_numbers import NON_FINITE_NAMES
from onnxserve.cli.files.job import PredictJob
from onnxserve.core import tensors
from onnxserve.core.element_types import BY_NAME, BY_NUMBER, STRING
from onnxserve.core.errors import CommandFailed, quoted, quoted_list
from onnxserve.core.tensors import Array
from onnxserve.schemas.generated import prediction_service_pb2 as pb

PROTOBUF = {"content-type": "application/x-protobuf"}


def is_array(spec: dict[str, Any]) -> bool:
    return bool(spec["kind"] == "tensor" and BY_NAME[spec["element_type"]].in_numpy)


def post_and_save(job: PredictJob, request: bytes, output: BinaryIO) -> None:
    specs = job.signature["outputs"]
    if other := next((spec for spec in specs if not is_array(spec)), None):
        raise CommandFailed(
            f"output {quoted(other['name'])} is {other['type']}, which is no numpy array; "
            "send a .json file"
        )
    reply = pb.PredictResponse.FromString(job.post(job.predict_path, request, PROTOBUF))
    names = [spec["name"] for spec in specs if spec["name"] in reply.outputs]
    outputs = {name: _to_array(reply.outputs[name], name) for name in names}
    if job.output_suffix == ".npz":
        # Not `np.savez`, whose own arguments an output could be named after.
        with zipfile.ZipFile(output, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    elif job.output_suffix == ".npy":
        if len(outputs) > 1:
            raise CommandFailed(f"the model gives {quoted_list(outputs)}; save them as .npz")
        np.save(output, outputs.popitem()[1])
    else:
        output.write(orjson.dumps({name: _lists(each) for name, each in outputs.items()}))
        output.write(b"\n")


def _to_array(tensor: pb.TensorProto, name: str) -> Array:
    element, shape = BY_NUMBER[tensor.data_type], list(tensor.dims)
    if element is STRING:
        return np.array([text.decode() for text in tensor.string_data], str).reshape(shape)
    if tensor.HasField("raw_data"):
        return tensors.from_raw(tensor.raw_data, element, shape, name)
    entries = list(getattr(tensor, element.typed_field))  # As for a request with text in it.
    if element.name == "float16":
        return np.array(entries, np.uint16).view(np.float16).reshape(shape)
    return np.array(entries, element.dtype).reshape(shape)


def _lists(array: Array) -> Any:
    """Through text, a float32 gets its own few digits. JSON has no NaN, so that stays text."""
    if array.dtype.kind != "f":
        return array.tolist()
    numbers = [NON_FINITE_NAMES.get(text) or float(text) for text in array.astype(str).flat]
    return np.array(numbers, object).reshape(array.shape).tolist()
