"""Whether axis 0 of a value counts examples, as far as the model's declarations tell."""

import re
from collections.abc import Collection, Iterable

from onnxserve.core.value_types import TensorType, ValueType, present_type

_BATCH_NAME = re.compile(r"(?i:.*batch.*)|N")
_MEANINGLESS_NAMES = {"?", "None", "-1", "unk"}


def leading_axis_names(input_types: Iterable[ValueType]) -> set[str]:
    leading = (
        declared.shape[0]
        for declared in map(present_type, input_types)
        if isinstance(declared, TensorType) and declared.shape
    )
    return {name for name in leading if isinstance(name, str)} - _MEANINGLESS_NAMES


def has_batch_axis(declared: ValueType, leading_names: Collection[str]) -> bool:
    """`leading_names` are those of axis 0 among the model's inputs."""
    declared = present_type(declared)
    if not isinstance(declared, TensorType) or declared.shape == ():
        return False
    if declared.shape is None:
        return True
    first, *others = declared.shape
    if isinstance(first, int):
        # A fixed 1 is a batch of one. Any other size means something else, as in [2, N, 128].
        return first == 1
    if first is not None and _BATCH_NAME.fullmatch(first):
        return True
    return not any(
        isinstance(name, str)
        and name != first
        and (name in leading_names or _BATCH_NAME.fullmatch(name))
        for name in others
    )
