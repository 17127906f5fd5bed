"""Runs the samples of config.pbtxt's `model_warmup`."""

import asyncio
import math
import time
from pathlib import Path

import numpy as np

from onnxserve.config.model_config import TritonWarmup, TritonWarmupInput
from onnxserve.core import tensors
from onnxserve.core.element_types import BY_NAME, ElementType
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.tensors import Array, Value
from onnxserve.core.value_types import TensorType, present_type
from onnxserve.models.info import ModelInfo
from onnxserve.models.model import Model

# For all the runs of one sample. Long enough for a provider that compiles its engine in the first.
_TIMEOUT_S = 600.0
_MAX_INPUT_BYTES = 2**30
_LENGTH_PREFIX_BYTES = 4


async def run_triton_warmups(model: Model, session_count: int) -> bool:
    """Whether any sample ran. One that fails becomes a warning, since real input may work."""
    has_run = False
    for sample in model.info.config.triton_warmups:
        try:
            inputs = await asyncio.to_thread(_inputs, sample, model.info)
            ends_at = time.monotonic() + _TIMEOUT_S
            for done in range(sample.count):
                if (left_s := ends_at - time.monotonic()) <= 0:
                    raise InvalidInput(f"only {done} runs fit in {_TIMEOUT_S:.0f} seconds")
                # Runs that start together take different slots, and so reach every session.
                await asyncio.gather(*(model.run_own(inputs, left_s) for _ in range(session_count)))
                has_run = True
        except Exception as error:  # Whatever it is, the model may serve without.
            model.warnings.append(f"config.pbtxt: {sample.label} failed: {error}")
    return has_run


def _inputs(sample: TritonWarmup, info: ModelInfo) -> dict[str, Value]:
    """As in Triton, the data is that of one row, and `batch_size` repeats it."""
    rows, max_rows = sample.batch_size, info.config.max_batch_size
    if rows > max_rows > 0:
        raise InvalidInput(f"its batch_size is {rows}; max_batch_size is {max_rows}")
    inputs: dict[str, Value] = {}
    for name, given in sample.inputs.items():
        spec = info.signature.input(name)
        declared = present_type(spec.type)
        if not isinstance(declared, TensorType):
            raise InvalidInput(f"{spec.label} is {declared}, which is no tensor")
        row = _row(given, declared, spec.label, rows)
        # Triton also finds a batch axis by itself, where the config says little else.
        is_row = max_rows or len(declared.shape or ()) == row.ndim + 1
        inputs[spec.name] = np.repeat(row[None], rows, axis=0) if is_row else row
    info.signature.check_inputs(inputs)
    return inputs


def _row(given: TritonWarmupInput, declared: TensorType, label: str, rows: int) -> Array:
    element, count = declared.element, tensors.element_count(given.dims, label)
    if (named := BY_NAME.get(given.element_name, element)).dtype != element.dtype:
        declared.require_element(named, label)
    if count * rows * element.dtype.itemsize > _MAX_INPUT_BYTES:
        raise InvalidInput(f"{label} would take more than {_MAX_INPUT_BYTES} bytes")
    if given.data_path:
        return _from_file(given.data_path, element, given.dims, label)
    if element.family == "string":
        return tensors.from_byte_strings([b""] * count, element, label).reshape(given.dims)
    if not (given.is_random and element.in_numpy):
        return np.zeros(given.dims, element.dtype)
    # Triton's random bytes make NaNs, and indices that no table has.
    uniform = np.random.default_rng(0).random(count, np.float32)
    values = uniform if element.family == "float" else uniform < 0.5
    return values.astype(element.dtype).reshape(given.dims)


def _from_file(path: Path, element: ElementType, dims: tuple[int, ...], label: str) -> Array:
    """Raw values, each string after its length. As in Triton, the file may be longer."""
    count, label = math.prod(dims), f"the file {quoted(path.name)} of {label}"
    try:
        if not path.is_file():
            raise InvalidInput(f"{label} is not in the folder warmup")
        needed_bytes = _MAX_INPUT_BYTES if not element.bits else element.raw_size_bytes(count)
        with path.open("rb") as file:
            raw = file.read(min(needed_bytes, path.stat().st_size))
    except OSError as error:
        raise InvalidInput(f"{label} cannot be read: {error.strerror}") from None
    return tensor_from_raw(raw, element, dims, label)


def tensor_from_raw(raw: bytes, element: ElementType, dims: tuple[int, ...], label: str) -> Array:
    count = math.prod(dims)
    if element.bits:
        return tensors.from_raw(raw[: element.raw_size_bytes(count)], element, dims, label)
    strings, end = [], 0
    for index in range(count):
        start = end + _LENGTH_PREFIX_BYTES
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise InvalidInput(f"{label} ends in string {index}; its dims need {count}")
        strings.append(raw[start:end])
    return tensors.from_byte_strings(strings, element, label).reshape(dims)
