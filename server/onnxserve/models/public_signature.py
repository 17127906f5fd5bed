"""The signature that callers see: the graph's, with the config's names, labels and shapes."""

import dataclasses
from collections.abc import Collection, Mapping

from onnxserve.config.model_config import UNNAMED, ModelConfig
from onnxserve.core.errors import LoadFailed, quoted, quoted_list
from onnxserve.core.signature import InputSpec, Signature
from onnxserve.core.value_types import TensorType, ValueType
from onnxserve.models.info import Task
from onnxserve.models.labels import with_labels
from onnxserve.models.triton_tensors import public_type, require_fit


def public_signature(graph: Signature, config: ModelConfig) -> Signature:
    """Raises LoadFailed where the config does not fit the graph."""
    _require_names("config.pbtxt's input", config.triton_inputs, graph.inputs)
    _require_names("config.pbtxt's output", config.triton_outputs, graph.outputs)
    require_fit(graph, config)
    inputs = {
        name: dataclasses.replace(spec, type=public_type(spec, config))
        for name, spec in graph.inputs.items()
    }
    outputs = {
        name: dataclasses.replace(spec, type=public_type(spec, config))
        for name, spec in graph.outputs.items()
    }
    for name, features in config.features.items():
        spec = _feature_input(name, len(features), inputs)
        inputs[spec.name] = dataclasses.replace(spec, features=features)
    _require_names("labels", config.labels.keys() - {UNNAMED}, outputs)
    outputs = with_labels(outputs, config)

    aliases = dict(_alias(*pair, inputs) for pair in config.aliases.items())
    named = Signature(inputs.values(), (), aliases)
    all_features = [feature for spec in inputs.values() for feature in spec.features]
    defaults = {(named.find_input(key) or key): value for key, value in config.defaults.items()}
    _require_names("defaults", defaults, [*inputs, *all_features])
    for name in defaults.keys() & inputs:
        inputs[name] = dataclasses.replace(inputs[name], optional=True)
    return Signature(inputs.values(), outputs.values(), aliases, defaults)


def served_signature(public: Signature, config: ModelConfig, task: Task) -> Signature:
    """With only the outputs that config.pbtxt lists, in its order, and those of its task."""
    names = dict.fromkeys([*(config.triton_outputs or public.outputs), *task.output_names])
    outputs = [public.outputs[name] for name in names]
    return Signature(
        public.inputs.values(), outputs, public.aliases, public.defaults, task.picture_input
    )


def _require_names(where: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise LoadFailed(f"{where} names {quoted(name)}; the model has {quoted_list(known)}")


def _alias(first: str, second: str, inputs: Mapping[str, InputSpec]) -> tuple[str, str]:
    """The caller's name and the model's, whichever way round they were written."""
    alias, name = (second, first) if first in inputs else (first, second)
    _require_names("aliases", [name], inputs)
    if alias in inputs and alias != name:
        raise LoadFailed(f"aliases: {quoted(alias)} is already the name of an input")
    return alias, name


def _width(declared: ValueType) -> int | None:
    """The size of the last axis: 0 if it is not fixed, and None if there is none."""
    if not isinstance(declared, TensorType) or declared.shape == ():
        return None
    return declared.shape[-1] if declared.shape and isinstance(declared.shape[-1], int) else 0


def _feature_input(name: str, count: int, inputs: Mapping[str, InputSpec]) -> InputSpec:
    if name == UNNAMED:
        fitting = [each for each, spec in inputs.items() if _width(spec.type) == count]
        if len(inputs) != 1 and len(fitting) != 1:
            raise LoadFailed(f"features must name their input, one of {quoted_list(inputs)}")
        name = (fitting or list(inputs))[0]
    _require_names("features", [name], inputs)
    declared = inputs[name].type
    if not (
        isinstance(declared, TensorType)
        and (declared.admits((1, count)) or declared.admits((2, count)))
    ):
        raise LoadFailed(f"features lists {count} columns, and {inputs[name].label} is {declared}")
    return inputs[name]
