"""Which of a graph's inputs takes a picture, and what its shape says."""

from onnxserve.config.model_config import ImageConfig
from onnxserve.config.task_files import IMAGE_FILES
from onnxserve.core.errors import quoted_list
from onnxserve.core.signature import InputSpec, Signature
from onnxserve.core.value_types import Dimension, TensorType
from onnxserve.tasks.files import Found, TaskFiles, Unsuitable

MASK = "pixel_mask"
_CHANNEL_COUNTS = (1, 3)


def shape_of(spec: InputSpec) -> tuple[Dimension, ...]:
    """Empty unless it could hold a picture, or a batch of them."""
    declared = spec.type
    if not isinstance(declared, TensorType) or len(declared.shape or ()) not in (3, 4):
        return ()
    is_usable = declared.element.dtype.kind == "f" or declared.element.name == "uint8"
    return (declared.shape or ()) if is_usable and spec.name != MASK else ()


def find_picture_input(
    signature: Signature, own: ImageConfig, files: TaskFiles, is_wanted: bool
) -> str:
    """Empty if none looks like one."""
    shapes = {spec.name: shape for spec in signature.required_inputs if (shape := shape_of(spec))}
    if own.input in shapes or (is_wanted and not own.input and len(shapes) == 1):
        return own.input or next(iter(shapes))
    is_described = any(map(files.has, IMAGE_FILES))
    likely = [
        name
        for name, shape in shapes.items()
        if len(shape) == 4
        and (_layouts(shape) or (is_described and not isinstance(shape[1], int)))
        and not {shape[2], shape[3] if shape[1] in _CHANNEL_COUNTS else shape[1]} & {1, 2}
    ]
    if is_wanted and (own.input or len(likely) != 1):
        raise Unsuitable(
            "image.input must name a float or uint8 input of rank 3 or 4; "
            f"it has {quoted_list(shapes)}"
        )
    return likely[0] if len(likely) == 1 else ""


def stated_by_shape(spec: InputSpec, layout: str | None) -> dict[str, Found]:
    """`layout` is that of the config or the files, which only an ambiguous shape needs."""
    shape, found = shape_of(spec), {}
    if len(shape) == 4 and isinstance(shape[0], int) and shape[0] != 1:
        raise Unsuitable(f"its {spec.label} is {spec.type}, and takes no picture alone")
    if len(layouts := _layouts(shape)) == 1:
        layout, found["layout"] = layouts[0], (layouts[0], "the graph")
    if layout:
        channels, *sides = shape[-3:] if layout == "nchw" else (shape[-1], *shape[-3:-1])
        if isinstance(channels, int) and channels not in _CHANNEL_COUNTS:
            raise Unsuitable(f"its {spec.label} is {spec.type}, with neither 1 channel nor 3")
        found |= {"channels": ("grey", "the graph")} if channels == 1 else {}
        if all(isinstance(side, int) for side in sides):
            return {**found, "size": (tuple(sides), "the graph")}
    return {**found}


def _layouts(shape: tuple[Dimension, ...]) -> list[str]:
    return [name for name, at in (("nchw", -3), ("nhwc", -1)) if shape[at] in _CHANNEL_COUNTS]
