"""Reads the samples and defaults of a model's config, which are written as plain JSON."""

from typing import Any

from onnxserve.analysis.made_up_inputs import Categories
from onnxserve.codecs.json_values.nulls import Nulls
from onnxserve.codecs.json_values.tensors import read_leaves, read_nested
from onnxserve.codecs.plain_json.reading import read_request, read_value
from onnxserve.codecs.plain_json.suggestions import example_body
from onnxserve.core.errors import quoted
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Value
from onnxserve.core.value_types import TensorType, present_type
from onnxserve.models.warm_up import ConfigValues


def read_sample(
    sample: Any, signature: Signature, categories: Categories | None = None
) -> dict[str, Value]:
    """A whole request body, or just what would stand under its `inputs`."""
    is_body = type(sample) is dict and any(
        form in sample and form not in signature.inputs for form in ("instances", "inputs")
    )
    return read_request(sample if is_body else {"inputs": sample}, signature, categories).inputs


def read_defaults(signature: Signature) -> dict[str, Value]:
    """By input. Those of features are only checked: they are filled in while rows are read."""
    defaults: dict[str, Value] = {}
    nulls = Nulls(signature, {})
    for spec in signature.inputs.values():
        declared = present_type(spec.type)
        if spec.name in signature.defaults:
            item = nulls.filled(signature.defaults[spec.name], spec)
            defaults[spec.name] = (
                read_nested(item, declared.element, spec.label)
                if isinstance(declared, TensorType)
                else read_value(item, declared, spec.label)
            )
        for feature in signature.defaults.keys() & spec.features:
            assert isinstance(declared, TensorType)
            if (item := signature.defaults[feature]) is not None:
                read_leaves([item], declared.element, [], f"feature {quoted(feature)}")
    return defaults


CONFIG_VALUES = ConfigValues(read_sample, read_defaults, example_body)
