"""How a model takes pictures, from its config, its graph and its files. Scaling is no guess."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxserve.config.model_config import ModelConfig
from onnxserve.config.task_files import PROCESSOR_FILE
from onnxserve.core.errors import quoted_list
from onnxserve.core.signature import InputSpec, Signature
from onnxserve.core.value_types import TensorType
from onnxserve.tasks.files import Found, TaskFiles, Unsuitable
from onnxserve.tasks.image.answer_settings import DETR_OUTPUTS, read_answer_settings
from onnxserve.tasks.image.exporters import Stated, read_stated
from onnxserve.tasks.image.graph import MASK, shape_of, stated_by_shape

_DEFAULT_MAX_PIXELS = 60_000_000
_PREPARING_KEYS = (
    *("input", "layout", "channels", "size", "fit", "resize", "max_side", "multiple_of"),
    *("resample", "scale", "mean", "std", "max_pixels"),
)
_FITS_OF_KEYS = {
    "resize": ("stretch", "crop", "keep"),
    "max_side": ("keep",),
    "multiple_of": ("keep", "letterbox"),
}


@dataclass(frozen=True, slots=True)
class ImageSettings:
    task: str | None
    no_task_reason: str  # Its tensor routes take pictures all the same.
    found: dict[str, Found]  # By the keys of `ImageConfig` that apply, and "labels".
    floors_crop: bool

    def __getitem__(self, key: str) -> Any:
        return self.found.get(key, (None,))[0]


def read_image_settings(
    files: TaskFiles,
    signature: Signature,
    input_name: str,
    properties: Mapping[str, str],
    config: ModelConfig,
) -> ImageSettings:
    """Raises Unsuitable."""
    spec, given = signature.inputs[input_name], dataclasses.asdict(config.image).items()
    own = {key: (value, "config") for key, value in given if value is not None}
    graph = stated_by_shape(spec, config.image.layout or "nchw")
    try:
        stated = read_stated(files, properties, graph.get("size", (None,))[0])
    except Unsuitable as error:
        if "scale" not in own:
            raise Unsuitable(f"{error}. {_advice(own | graph, config)}") from None
        stated = None
    found = _preparing(spec, own, stated, config)
    try:
        if others := {each.name for each in signature.required_inputs} - {input_name, MASK}:
            raise Unsuitable(f"it also needs {quoted_list(sorted(others))}, which no picture gives")
        task, answering = read_answer_settings(files, signature, own, stated, config)
        _require_listed(answering, config)
    except Unsuitable as error:
        if config.task or own.keys() - set(_PREPARING_KEYS):
            raise
        return ImageSettings(None, str(error), found, bool(stated and stated.floors_crop))
    if unused := own.keys() - found.keys() - answering.keys():
        raise Unsuitable(f"image.{min(unused)} does not apply to its task, {task}")
    return ImageSettings(task, "", found | answering, bool(stated and stated.floors_crop))


def _require_listed(answering: dict[str, Found], config: ModelConfig) -> None:
    """A task that nobody asked for must not add an output to the replies of the tensor routes."""
    read = {answering["output"][0]} if "output" in answering else set(DETR_OUTPUTS)
    if config.triton_outputs and not config.task and (hidden := read - {*config.triton_outputs}):
        raise Unsuitable(f"its config.pbtxt does not list the output {quoted_list(sorted(hidden))}")


def _preparing(
    spec: InputSpec, own: dict[str, Found], stated: Stated | None, config: ModelConfig
) -> dict[str, Found]:
    found = {key: (value, stated.origin) for key, value in stated.values.items()} if stated else {}
    graph = stated_by_shape(spec, (found | own).get("layout", (None,))[0])
    for key in graph.keys() & own.keys():
        if own[key][0] != graph[key][0]:
            raise Unsuitable(f"image.{key} does not fit its {spec.label}, {spec.type}")
    if stated and (size := (graph | own).get("size")) and size[0] != stated.values.get("size"):
        found = _at_size(found, size)
    changed = {key: each for key, each in graph.items() if found.get(key, (0,))[0] != each[0]}
    found = {"input": (spec.name, "the graph")} | found | changed | own
    assert isinstance(spec.type, TensorType)
    if spec.type.element.name == "uint8":
        found.setdefault("scale", (1, "the graph"))
        if found["scale"][0] != 1 or found.keys() & {"mean", "std"}:
            raise Unsuitable(f"its {spec.label} is uint8, and cannot hold scaled values")
    is_boxed = str(found.get("boxes", ("",))[0]).startswith(("yolo", "corners"))
    fit = "letterbox" if is_boxed else "crop" if "resize" in found else "stretch"
    fit = found.setdefault("fit", (fit, "default"))[0]
    needed = ["layout", "scale", *{"keep": ["resize"], "none": []}.get(fit, ["size"])]
    if missing := [key for key in needed if key not in found]:
        what = f"nothing says its {' and '.join(missing)}"
        lack = what if stated or own else f"it has no {PROCESSOR_FILE} beside it, so {what}"
        raise Unsuitable(f"{lack}. {_advice(found, config)}")
    found.setdefault("channels", ("rgb", "default"))
    found.setdefault("resample", ("opencv" if fit == "letterbox" else "bilinear", "default"))
    found.setdefault("max_pixels", (_DEFAULT_MAX_PIXELS, "default"))
    _check(spec, found, own, has_fixed_size="size" in graph)
    _check_scaling(found, own)
    applies = (key for key in _PREPARING_KEYS if fit in _FITS_OF_KEYS.get(key, (fit,)))
    return {key: found[key] for key in applies if key in found}


def _at_size(found: dict[str, Found], size: Found) -> dict[str, Found]:
    """For a graph of another size than its files': the same share of the picture is cropped."""
    if "size" not in found:
        return found | {"fit": ("stretch", size[1]), "resize": size}
    if "resize" not in found:
        return found
    ratios = zip(found["resize"][0], size[0], found["size"][0], strict=True)
    return found | {"resize": (tuple(side * new // old for side, new, old in ratios), size[1])}


def _check(
    spec: InputSpec, found: dict[str, Found], own: dict[str, Found], has_fixed_size: bool
) -> None:
    fit, count = found["fit"][0], 1 if found["channels"][0] == "grey" else 3
    for key, fits in _FITS_OF_KEYS.items():
        if key in own and fit not in fits:
            raise Unsuitable(f"image.{key} does not apply to the fit {fit}")
    for key in ("mean", "std"):
        if key in found and len(found[key][0]) not in (1, count):
            raise Unsuitable(f"its {key} has {len(found[key][0])} numbers, for {count} channels")
    if count == 1 and shape_of(spec)[-3 if found["layout"][0] == "nchw" else -1] == 3:
        raise Unsuitable(f"image.channels does not fit its {spec.label}, {spec.type}")
    if fit in ("crop", "keep") and len(set(found.get("resize", ((0,),))[0])) > 1:
        raise Unsuitable(f"image.resize is the shorter side for the fit {fit}; give one number")
    if has_fixed_size and (fit == "keep" or (fit == "letterbox" and "multiple_of" in found)):
        raise Unsuitable(f"its {spec.label} is {spec.type}, and the fit {fit} gives other sizes")
    size, resize = (found.get(key, ((),))[0] for key in ("size", "resize"))
    sides = shape_of(spec)[-2:] if found["layout"][0] == "nchw" else shape_of(spec)[-3:-1]
    if any(isinstance(a, int) and a != b for a, b in zip(sides, size, strict=False)):
        raise Unsuitable(f"its size, as [height, width], does not fit {spec.label}, {spec.type}")
    if "resize" in own and fit != "keep" and size and min(resize) < min(size):
        raise Unsuitable("image.resize is less than the size that is then cropped from it")


def _check_scaling(found: dict[str, Found], own: dict[str, Found]) -> None:
    """Slips that would give wrong answers and no error."""
    scale, mean = found["scale"][0], max(found.get("mean", ((0,),))[0])
    if "scale" in own and 127 <= scale <= 256:
        raise Unsuitable(f"values are multiplied by image.scale; to divide, write 1/{scale:g}")
    if "scale" in own and scale == 1 and max(found.get("std", ((1,),))[0]) < 1:
        raise Unsuitable("its std is for values from 0 to 1; set image.scale to 1/255")
    if own.keys() & {"scale", "mean"} and 0 < scale < 1 and mean > 255 * scale + 1:
        raise Unsuitable("its mean is for values from 0 to 255; set image.scale to 1")


def _advice(found: dict[str, Found], config: ModelConfig) -> str:
    """The numbers are ImageNet's, as an example of the form."""
    keys = {"layout": "nchw", "size": "224", "scale": "1/255"}
    image = [f"{key}: {text}" for key, text in keys.items() if key not in found]
    if "scale" not in found and not found.keys() & {"mean", "std", "boxes"}:
        is_grey = found.get("channels", ("",))[0] == "grey"
        image += ["mean: 0.5, std: 0.5" if is_grey else "mean: [0.485, 0.456, 0.406]"]
        image += [] if is_grey else ["std: [0.229, 0.224, 0.225]"]
    lines = [f"`image: {{{', '.join(image)}}}`"]
    lines += [] if config.task else ["`task: image-classification`"]
    lines += [] if config.labels else ["`labels: labels.txt`"]
    return (
        f"Put these lines in its config, with the values that it was trained with: "
        f"{', '.join(lines)}"
    )
