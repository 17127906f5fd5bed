"""The model that a config describes where no graph does: an ensemble, or Python code."""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from onnxserve.analysis.batch_layout import BatchingVerdict
from onnxserve.config.model_config import ModelConfig, TritonTensor
from onnxserve.config.pipelines import Declared
from onnxserve.control.messages import Build
from onnxserve.core.element_types import BY_NAME, BYTES, STRING
from onnxserve.core.errors import InvalidInput, LoadFailed, quoted
from onnxserve.core.signature import InputSpec, OutputSpec, Signature
from onnxserve.core.value_types import Dimension, TensorType
from onnxserve.models.adapter import Adapter
from onnxserve.models.info import ModelInfo, Task
from onnxserve.models.model import Model
from onnxserve.models.public_signature import public_signature, served_signature
from onnxserve.models.warm_up import ConfigValues, run_samples
from onnxserve.scheduling.job import Queue


def declared_signature(config: ModelConfig) -> Signature:
    """As its steps or its code see it. Raises LoadFailed."""
    if (config.inputs and config.triton_inputs) or (config.outputs and config.triton_outputs):
        raise LoadFailed("both config.pbtxt and a YAML config give its signature; keep one")
    if config.has_state:
        raise LoadFailed("its config has `state`, and state is kept only for ONNX models")
    inputs = [InputSpec(name, _type(it), it.is_optional) for name, it in config.inputs.items()]
    outputs = [OutputSpec(name, _type(it)) for name, it in config.outputs.items()]
    for name, entry in config.triton_inputs.items():
        tensor = _triton_type(name, entry, config)
        if tensor.element is STRING:  # Triton's strings need not be text.
            tensor = TensorType(BYTES, tensor.shape)
        inputs.append(InputSpec(name, tensor, entry.is_optional))
    for name, entry in config.triton_outputs.items():
        outputs.append(OutputSpec(name, _triton_type(name, entry, config)))
    if not outputs:
        raise LoadFailed("its config must give its `inputs` and `outputs`, and has no outputs")
    return Signature(inputs, outputs)


def declared_model(
    build: Build,
    own: Signature,
    task: Task,
    values: ConfigValues,
    *,
    fingerprint: str,
    running: Mapping[str, Any],
    batching: BatchingVerdict,
    queue: Queue,
    release: Callable[[], Awaitable[None]],
) -> Model:
    """`running` is what the metadata shows in place of a session. Raises LoadFailed."""
    config = build.config
    signature = served_signature(public_signature(own, config), config, task)
    try:
        adapter = Adapter(signature, own, config, values.read_defaults(signature))
    except InvalidInput as error:
        raise LoadFailed(f"defaults: {error}") from None
    session = {"execution_providers": [], "concurrency": queue.slot_count, **running}
    what = (build.name, build.version, fingerprint, signature)
    info = ModelInfo(*what, {}, session, config, batching, build.placement, task, {})
    model = Model(info, adapter, queue, release)
    if config.warmup:
        model.warm_up_doubt = "give it `samples`"
    return model


async def warm_up_on_samples(model: Model, values: ConfigValues) -> None:
    """No input is made up, since code may do more than compute. Raises LoadFailed."""
    config = model.info.config
    if model.info.has_state:
        model.warm_up_doubt = "each of its requests is a step of a sequence"
    elif config.warmup and await run_samples(model, values, 1):
        model.warm_up_doubt = ""
    body = model.example_body if "samples" in config.publish else None
    model.info = dataclasses.replace(model.info, public_example=model.public_example(body))


def _type(declared: Declared) -> TensorType:
    name = declared.element_name
    return TensorType(BYTES if name == BYTES.name else BY_NAME[name], declared.shape)


def _triton_type(name: str, entry: TritonTensor, config: ModelConfig) -> TensorType:
    if not entry.element_name or (not entry.dims and entry.reshape is None):
        raise LoadFailed(f"config.pbtxt must give {quoted(name)} a data_type and dims")
    dims = entry.dims if entry.reshape is None else entry.reshape
    shape: list[Dimension] = ["batch"] if config.max_batch_size else []
    shape += [None if size < 0 else size for size in dims]
    return TensorType(BY_NAME[entry.element_name], tuple(shape))
