"""How transformers, timm and Ultralytics prepare a picture, in the keys of `ImageConfig`."""

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

from onnxserve.config import model_config
from onnxserve.config.checks import ConfigError
from onnxserve.config.model_config import RESAMPLINGS
from onnxserve.config.task_files import ARCHITECTURE_FILE, PROCESSOR_FILE, TIMM_SECTION
from onnxserve.core.errors import quoted
from onnxserve.tasks.files import Found, TaskFiles, Unsuitable

_METADATA = "its metadata"
_BYTE_SCALE = 1 / 255


@dataclass(frozen=True, slots=True)
class Stated:
    """What one exporter's files say."""

    origin: str
    values: dict[str, Any]
    task: str | None = None
    labels: Found | None = None  # Unless config.json's id2label has them.
    floors_crop: bool = False  # transformers does, where torchvision rounds to the nearest.


class _Family(NamedTuple):
    """The defaults of one of transformers' image processors."""

    resample: str
    is_square: bool  # What a size of one number means; otherwise it is the shorter side.
    crops: bool = False
    boxes: str | None = None


_FAMILIES = {
    "vit": _Family("bilinear", True),
    "segformer": _Family("bilinear", True),
    "pvt": _Family("bicubic", True),
    "beit": _Family("bicubic", True),
    "siglip": _Family("bicubic", True),
    "deit": _Family("bicubic", True, crops=True),
    "convnext": _Family("bicubic", False),
    **dict.fromkeys(("bit", "clip", "levit", "mobilevit"), _Family("bicubic", False, crops=True)),
    **dict.fromkeys(("mobilenetv1", "mobilenetv2"), _Family("bilinear", False, crops=True)),
    **dict.fromkeys(("detr", "yolos"), _Family("bilinear", False, boxes="detr")),
    "conditionaldetr": _Family("bilinear", False, boxes="deformable-detr"),
    "deformabledetr": _Family("bilinear", False, boxes="deformable-detr"),
    "rtdetr": _Family("bilinear", False, boxes="rt-detr"),
}
# For a preprocessor_config.json that names no class.
_FAMILIES_OF_TYPES = {"swin": "vit", "dinov2": "bit", "resnet": "convnext", "regnet": "convnext"}
_CLASS_ENDINGS = ("fast", "pil", "imageprocessor", "featureextractor")
_CONVNEXT_UNCROPPED_SIDE = 384
_ULTRALYTICS_TASKS = {
    "detect": model_config.OBJECT_DETECTION,
    "classify": model_config.IMAGE_CLASSIFICATION,
}


def read_stated(
    files: TaskFiles, properties: Mapping[str, str], fixed_size: tuple[int, int] | None
) -> Stated | None:
    """`fixed_size` is the graph's. Raises Unsuitable."""
    origin = _METADATA
    try:
        if properties.keys() >= {"stride", "names"}:
            return _of_ultralytics(properties, fixed_size)
        if files.section(ARCHITECTURE_FILE, TIMM_SECTION):
            origin = f"its {ARCHITECTURE_FILE}"
            return _of_timm(files)
        origin = f"its {PROCESSOR_FILE}"
        return _of_transformers(files) if files.has(PROCESSOR_FILE) else None
    except KeyError as error:
        raise Unsuitable(f"{origin} lacks {error}") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, SyntaxError, ConfigError) as error:
        raise Unsuitable(f"{origin} does not have the usual form: {error}") from None


def _of_transformers(files: TaskFiles) -> Stated:
    given = {key: each for key, each in files.read(PROCESSOR_FILE).items() if each is not None}
    kind = str(given.get("image_processor_type") or given.get("feature_extractor_type") or "")
    name = kind.lower() or _FAMILIES_OF_TYPES.get(files.model_type(), files.model_type())
    for ending in _CLASS_ENDINGS:
        name = name.replace("_", "").removesuffix(ending)
    if (family := _FAMILIES.get(name)) is None or given.get("pad_size"):
        what = "pad_size" if family else quoted(kind or files.model_type())
        raise Unsuitable(f"its {PROCESSOR_FILE} is for {what}, whose steps are not known here")
    flips = name == "mobilevit" and given.get("do_flip_channel_order", True)
    values = {
        "layout": "nchw",
        "channels": "bgr" if flips else "rgb",
        **_transformers_geometry(name, family, given),
        "resample": RESAMPLINGS[given["resample"]] if "resample" in given else family.resample,
        "scale": given.get("rescale_factor", _BYTE_SCALE) if given.get("do_rescale", True) else 1,
        "boxes": family.boxes,
    }
    if name != "mobilevit" and given.get("do_normalize", name != "rtdetr"):
        values |= {"mean": given["image_mean"], "std": given["image_std"]}
    task = None
    if files.is_architecture("ForImageClassification"):
        task = model_config.IMAGE_CLASSIFICATION
    return Stated(PROCESSOR_FILE, _checked(values), task, floors_crop=True)


def _transformers_geometry(name: str, family: _Family, given: dict[str, Any]) -> dict[str, Any]:
    crop = _sides(given["crop_size"]) if given.get("do_center_crop", family.crops) else None
    if not given.get("do_resize", True):
        return {"fit": "none", "size": crop}
    size = given["size"]
    if type(size) is int and not family.is_square:
        longest = given.get("max_size", 1333) if family.boxes else None
        size = {"shortest_edge": size, "longest_edge": longest}
    if type(size) is not dict or size.get("height"):
        return {"fit": "stretch", "resize": _sides(size), "size": crop or _sides(size)}
    side = size["shortest_edge"]
    if name == "convnext":
        if side >= _CONVNEXT_UNCROPPED_SIDE:
            return {"fit": "stretch", "size": side}
        return {"fit": "crop", "resize": int(side / given.get("crop_pct", 0.875)), "size": side}
    if crop:
        side = int(256 / 224 * side) if name == "levit" else side
        return {"fit": "crop", "resize": side, "size": crop}
    values = {"fit": "keep", "resize": side, "max_side": size.get("longest_edge")}
    return values | {"multiple_of": 16 if name == "yolos" else None}


def _sides(size: Any) -> Any:
    return [size["height"], size["width"]] if type(size) is dict else size


def _of_timm(files: TaskFiles) -> Stated:
    whole = files.read(ARCHITECTURE_FILE)
    given = whole[TIMM_SECTION]
    channels, height, width = given["input_size"]
    mode, share = given.get("crop_mode") or "center", given.get("crop_pct") or 0.875
    if mode not in ("center", "squash") or (mode == "center" and height != width):
        raise Unsuitable(
            f"its {ARCHITECTURE_FILE} has the crop_mode {quoted(str(mode))} at {height} by "
            f"{width}, whose steps are not known here"
        )
    values = {
        "layout": "nchw",
        "channels": "grey" if channels == 1 else "rgb",
        "fit": "crop" if mode == "center" else "stretch",
        "resize": [math.floor(height / share), math.floor(width / share)],
        "size": [height, width],
        "resample": given.get("interpolation") or "bicubic",
        "scale": _BYTE_SCALE,
        "mean": given["mean"],
        "std": given["std"],
    }
    count, labels = whole.get("num_classes", given.get("num_classes")), None
    if names := whole.get("label_names") or given.get("label_names"):
        ordered = [names[str(at)] for at in range(len(names))] if type(names) is dict else names
        labels = tuple(map(str, ordered)), ARCHITECTURE_FILE
    elif count == 1000 and not whole.get("id2label"):  # timm takes that to mean ImageNet's.
        text = resources.files(__package__).joinpath("imagenet_classes.txt").read_text("utf-8")
        labels = tuple(text.splitlines()), "ImageNet-1k, as in timm"
    task = model_config.IMAGE_CLASSIFICATION if count else model_config.IMAGE_EMBEDDINGS
    return Stated(ARCHITECTURE_FILE, _checked(values), task, labels)


def _of_ultralytics(properties: Mapping[str, str], fixed_size: tuple[int, int] | None) -> Stated:
    """YOLOv5's own exporter writes only `stride` and `names`."""
    if "RTDETR" in properties.get("head", "") + properties.get("description", "").upper():
        raise Unsuitable("Ultralytics' RT-DETR has steps that are not known here")
    names, kind = ast.literal_eval(properties["names"]), properties.get("task")
    size = list(fixed_size or ast.literal_eval(properties.get("imgsz", "[640, 640]")))
    values = {"layout": "nchw", "channels": "rgb", "size": size, "scale": _BYTE_SCALE}
    if kind == "classify":
        values |= {"fit": "crop" if size[0] == size[1] else "stretch", "resample": "bilinear"}
    else:
        stride = None if fixed_size else properties["stride"]
        values |= {"fit": "letterbox", "resample": "opencv", "multiple_of": stride}
        arguments = ast.literal_eval(properties.get("args", "{}"))
        is_final = properties.get("end2end") == "True" or dict(arguments).get("nms") is True
        values["boxes"] = "corners" if is_final else "yolo" if kind else "yolov5"
    labels = tuple(str(names[at]) for at in range(len(names))), _METADATA
    task = _ULTRALYTICS_TASKS.get(kind or "detect", model_config.NO_TASK)
    return Stated(_METADATA, _checked(values), task, labels)


def _checked(values: dict[str, Any]) -> dict[str, Any]:
    """As if it had been written in a config."""
    from onnxserve.config.layers import check, layer_type  # pydantic takes a while to import.

    return dict(check(layer_type(model_config.ImageConfig), values))
