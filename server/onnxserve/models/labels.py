"""Gives a config's labels to the output that they are for, if there is one for each class."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping

from onnxserve.config.model_config import OBJECT_DETECTION, UNNAMED, ModelConfig
from onnxserve.core.errors import LoadFailed, quoted, quoted_list
from onnxserve.core.signature import OutputSpec
from onnxserve.core.value_types import Dimension, TensorType

Labels = tuple[str | int, ...]


def with_labels(outputs: Mapping[str, OutputSpec], config: ModelConfig) -> dict[str, OutputSpec]:
    """Raises LoadFailed. The names in `config.labels` must be those of outputs."""
    labelled = dict(outputs)
    for name, written in _labels_of_outputs(config).items():
        spec = _only_output_for(written, outputs) if name == UNNAMED else outputs[name]
        labels = _one_for_each_class(written, spec)
        if labels is None and (_has_open_width(spec) or (name and _holds_no_scores(spec))):
            labels = without_blank_end(written)
        if labels is None:
            if spec.from_zipmap or name not in config.triton_outputs:
                raise LoadFailed(
                    f"{_miscounted(written, spec)}; give one for each class, with no title"
                )
            continue  # Triton takes any number, and its callers who want only tensors lose nothing.
        if spec.from_zipmap:
            _require_different(labels, spec)
        labelled[spec.name] = dataclasses.replace(spec, labels=labels)
    return labelled


def unused_labels(served: Mapping[str, OutputSpec], config: ModelConfig) -> Iterator[str]:
    """Warnings of the labels that `with_labels` let pass, and that no served output has."""
    for name, written in _labels_of_outputs(config).items():
        if name in served:
            if not served[name].labels:
                problem = _miscounted(written, served[name])
                yield f"{problem}; V2 requests to classify that output are refused"
        elif name != UNNAMED or (written and not any(each.labels for each in served.values())):
            yield "its labels are for an output that config.pbtxt does not list"


def _labels_of_outputs(config: ModelConfig) -> Mapping[str, Labels]:
    """A detector's outputs hold more than its classes, so its task takes the labels itself."""
    is_detector = config.task == OBJECT_DETECTION or config.image.boxes
    return {name: each for name, each in config.labels.items() if name or not is_detector}


def _miscounted(written: Labels, spec: OutputSpec) -> str:
    return f"{_described(written)}, and {quoted(spec.name)} is {spec.type}"


def _one_for_each_class(written: Labels, spec: OutputSpec) -> Labels | None:
    """A blank line is a class without a label, unless only the other lines add up."""
    filled = tuple(label for label in written if str(label).strip())
    readings = (written, without_blank_end(written), filled)
    return next((each for each in readings if len(each) in _class_counts(spec)), None)


def without_blank_end(labels: Labels) -> Labels:
    """A space stays: that is a class to a model that reads text."""
    return labels[: max((at + 1 for at, label in enumerate(labels) if label != ""), default=0)]


def _shape(spec: OutputSpec) -> tuple[Dimension, ...] | None:
    return spec.type.shape if isinstance(spec.type, TensorType) else ()


def _class_counts(spec: OutputSpec) -> set[int]:
    """Classes lie along one axis, as in [N, 3, 1, 1], or are all of a row's elements."""
    shape = _shape(spec) or ()
    counts = {size for size in shape[1:] if isinstance(size, int) and size > 1}
    for axes in (shape, shape[1:]):
        sizes = [size for size in axes if isinstance(size, int)]
        if sizes and len(sizes) == len(axes):
            counts.add(math.prod(sizes))
    return counts


def _has_open_width(spec: OutputSpec) -> bool:
    shape = _shape(spec)
    if shape is None:
        return True
    return not isinstance(next((size for size in (shape[1:] or shape)[::-1] if size != 1), 1), int)


def _holds_no_scores(spec: OutputSpec) -> bool:
    """Callers look up the number of the winning class in the labels of such an output."""
    return not isinstance(spec.type, TensorType) or (
        spec.type.element.name in ("int32", "int64") and _class_counts(spec) <= {1}
    )


def _only_output_for(written: Labels, outputs: Mapping[str, OutputSpec]) -> OutputSpec:
    def has_them_as_columns(spec: OutputSpec) -> bool:
        labels = _one_for_each_class(written, spec)
        return labels is not None and (_shape(spec) or ())[-1:] == (len(labels),)

    # Beside a table of scores, an output of one axis holds the winners.
    tables = [spec for spec in outputs.values() if (at := _shape(spec)) is None or len(at) > 1]
    fitting = (
        list(filter(has_them_as_columns, outputs.values()))
        or [spec for spec in outputs.values() if _one_for_each_class(written, spec)]
        or list(filter(_has_open_width, tables or outputs.values()))
        or list(outputs.values())
    )
    if len(fitting) != 1:
        shapes = ", ".join(f"{quoted(name)} {spec.type}" for name, spec in outputs.items())
        raise LoadFailed(f"{_described(written)}, which fit no single one of {shapes}")
    return fitting[0]


def _described(written: Labels) -> str:
    labels = [str(label) for label in without_blank_end(written)]
    ends = f", from {quoted(labels[0])} to {quoted(labels[-1])}" if labels else ""
    return f"labels lists {len(labels)} classes{ends}"


def _require_different(labels: Labels, spec: OutputSpec) -> None:
    if repeated := [label for label, count in Counter(map(str, labels)).items() if count > 1]:
        raise LoadFailed(
            f"labels repeats {quoted_list(repeated)}, and they are the keys of {quoted(spec.name)}"
        )
