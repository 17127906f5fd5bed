"""Whether axis 0 of a value counts examples, as far as the model's declared shapes tell."""

import re
from collections.abc import Iterable

from onnxserve.core.value_types import Dimension, TensorType, ValueType, present_type

_BATCH_NAME = re.compile(r".*batch.*|n|b|bs|bsz", re.IGNORECASE)
# What exporters call a size that they know nothing about.
_MADE_UP_NAME = re.compile(r"\?|None|-1|unk.*|.*_dim_\d+|.*[Dd]ynamic.*|[su]\d+")


class BatchAxis:
    def __init__(self, input_types: Iterable[ValueType]) -> None:
        shapes = [
            each.shape for each in map(present_type, input_types) if isinstance(each, TensorType)
        ]
        leading = {shape[0] for shape in shapes if shape and _is_meaningful(shape[0])}
        self._names = set(filter(_is_batch_name, leading)) or leading

    def leads(self, declared: ValueType) -> bool:
        declared = present_type(declared)
        if not isinstance(declared, TensorType) or declared.shape == ():
            return False
        if declared.shape is None:
            return True
        first, *others = declared.shape
        if _is_batch_name(first):
            return True
        if any(each != first and (each in self._names or _is_batch_name(each)) for each in others):
            return False
        if isinstance(first, int):
            # A fixed 1 is a batch of one. Any other size means something else, as in [2, ?, 128].
            return first == 1
        return first in self._names or not (self._names and _is_meaningful(first))


def could_be_second(declared: ValueType) -> bool:
    """Whether it is shaped as a recurrent state, with no name to tell its first two axes apart."""
    declared = present_type(declared)
    shape = (declared.shape if isinstance(declared, TensorType) else None) or ()
    return len(shape) > 2 and not any(
        isinstance(size, int) or _is_meaningful(size) for size in shape[:2]
    )


def state_batch_axis(state: TensorType, sent_types: Iterable[ValueType]) -> int | None:
    """The axis of a state that counts examples, where the names of sizes leave no doubt."""
    sent = [each for each in sent_types if isinstance(each, TensorType) and each.shape]
    batch_axis = BatchAxis(sent)
    leading = {each.shape[0] for each in sent if each.shape and batch_axis.leads(each)}
    variable = {at: size for at, size in enumerate(state.shape or ()) if not isinstance(size, int)}
    found = [at for at, size in variable.items() if _is_batch_name(size)] or [
        at for at, size in variable.items() if size in leading and _is_meaningful(size)
    ]
    if not found and len(variable) == 1 and not all(isinstance(size, int) for size in leading):
        found = [at for at, size in variable.items() if not _is_meaningful(size)]
    return found[0] if len(found) == 1 else None


def _is_meaningful(size: Dimension) -> bool:
    return isinstance(size, str) and not _MADE_UP_NAME.fullmatch(size)


def _is_batch_name(size: Dimension) -> bool:
    return isinstance(size, str) and bool(_BATCH_NAME.fullmatch(size))
