"""What a model that takes pictures does with them, and how its outputs are read."""

from onnxserve.config.model_config import (
    IMAGE_CLASSIFICATION,
    IMAGE_EMBEDDINGS,
    IMAGE_TASKS,
    NO_TASK,
    OBJECT_DETECTION,
    UNNAMED,
    ModelConfig,
)
from onnxserve.config.task_files import ARCHITECTURE_FILE
from onnxserve.core.errors import quoted, quoted_list
from onnxserve.core.signature import Signature
from onnxserve.core.value_types import Dimension
from onnxserve.models.labels import without_blank_end
from onnxserve.tasks.classes import read_activation, read_labels, require_labels_fit
from onnxserve.tasks.files import Found, TaskFiles, Unsuitable
from onnxserve.tasks.image.exporters import Stated
from onnxserve.tasks.outputs import float_shape

DETR_OUTPUTS = ("logits", "pred_boxes")
_STATES = "last_hidden_state"
_VECTOR_NAMES = ("image_embeds", "pooler_output", _STATES)
# Their first token stands for the picture, and their pooler is often untrained.
_CLASS_TOKEN_TYPES = ("vit", "deit", "dinov2", "dinov2_with_registers")
# The threshold and the overlap of each one's own library.
_BOX_DEFAULTS = {"yolo": (0.25, 0.7), "yolov5": (0.25, 0.45), "corners": (0.25, None)}


def read_answer_settings(
    files: TaskFiles,
    signature: Signature,
    own: dict[str, Found],
    stated: Stated | None,
    config: ModelConfig,
) -> tuple[str, dict[str, Found]]:
    """The task, and its settings. Raises Unsuitable."""
    given = {key: (value, stated.origin) for key, value in stated.values.items()} if stated else {}
    given |= own
    task = config.task or _found_task(files, signature, given, stated, config)
    if task == IMAGE_EMBEDDINGS:
        return task, _embedding(files, signature, given)
    if task == OBJECT_DETECTION:
        return task, _detecting(files, signature, given, stated, config)
    output = _output(signature, given, ("logits",), (1, 2, 4))
    spec, count = signature.outputs[output[0]], _class_count(signature, output[0])
    labels = stated.labels if stated and not spec.labels else None
    labels = labels or read_labels(files, spec.labels)
    require_labels_fit(labels, count, spec)
    if not (activation := given.get("activation") or read_activation(files, spec, count)):
        raise Unsuitable(
            f"nothing says whether its output {quoted(spec.name)} holds logits or scores; put "
            "`image: {activation: softmax}` in its config, or `none` if the graph has applied it"
        )
    return task, {"output": output, "labels": labels, "activation": activation}


def _found_task(
    files: TaskFiles,
    signature: Signature,
    given: dict[str, Found],
    stated: Stated | None,
    config: ModelConfig,
) -> str:
    outputs, named = signature.outputs.keys(), stated and stated.task
    if named == NO_TASK:
        raise Unsuitable("its metadata names a task other than detect and classify")
    if "pred_boxes" in outputs or ("boxes" in given and not outputs & set(_VECTOR_NAMES)):
        return OBJECT_DETECTION
    is_headless = "logits" not in outputs and bool(outputs & set(_VECTOR_NAMES))
    if is_headless or given.keys() & {"pooling", "normalize"}:
        return IMAGE_EMBEDDINGS
    if named and len(outputs) == 1:  # timm's files are the same for an export without its head.
        width, whole = _class_count(signature, next(iter(outputs))), files.read(ARCHITECTURE_FILE)
        if width == whole.get("num_features", 0) != whole.get("num_classes"):
            return IMAGE_EMBEDDINGS
    if named or config.labels:
        return named or IMAGE_CLASSIFICATION
    raise Unsuitable(
        f"nothing says what it does; put `task:` in its config: one of {', '.join(IMAGE_TASKS)}"
    )


def _output(
    signature: Signature, given: dict[str, Found], names: tuple[str, ...], ranks: tuple[int, ...]
) -> Found:
    usable = [name for name in signature.outputs if len(float_shape(signature, name)) in ranks]
    if "output" in given and given["output"][0] in usable:
        return given["output"]
    labelled = [name for name in usable if signature.outputs[name].labels]
    likely = [name for name in (*labelled, *names) if name in usable] or usable * (len(usable) == 1)
    if "output" in given or not likely:
        raise Unsuitable(
            f"image.output must name a float output of rank {' or '.join(map(str, ranks))}; "
            f"it has {quoted_list(usable)}"
        )
    return likely[0], "the graph"


def _class_count(signature: Signature, output: str) -> Dimension:
    shape = float_shape(signature, output)
    sizes = [size for size in (shape[1:] or shape) if size != 1] or [1]
    if len(sizes) > 1 and len(shape) == 4:
        declared = signature.outputs[output].type
        raise Unsuitable(f"its output {quoted(output)} is {declared}, and not a row of scores")
    return sizes[-1]


def _embedding(files: TaskFiles, signature: Signature, given: dict[str, Found]) -> dict[str, Found]:
    has_class_token = files.model_type() in _CLASS_TOKEN_TYPES
    prefers_states = has_class_token or given.get("pooling", ("none",))[0] != "none"
    names = ("image_embeds", _STATES, "pooler_output") if prefers_states else _VECTOR_NAMES
    output = _output(signature, given, names, (1, 2, 3, 4))
    shape, pooling = float_shape(signature, output[0]), given.get("pooling")
    is_pooled = len(shape) < 3 or shape[2:] == (1, 1)
    if not pooling and is_pooled:
        pooling = "none", "the graph"
    elif not pooling and has_class_token and output[0] == _STATES:
        pooling = "first", ARCHITECTURE_FILE
    if not pooling or (pooling[0] == "none") != is_pooled:
        raise Unsuitable(
            f"its output {quoted(output[0])} is {signature.outputs[output[0]].type}; put "
            f"`image: {{pooling: {'none' if is_pooled else 'mean'}}}` in its config"
            + ("" if is_pooled else ", or first, last or max, as its model card says")
        )
    normalize = given.get("normalize", (False, "default"))
    return {"output": output, "pooling": pooling, "normalize": normalize}


def _detecting(
    files: TaskFiles,
    signature: Signature,
    given: dict[str, Found],
    stated: Stated | None,
    config: ModelConfig,
) -> dict[str, Found]:
    if "boxes" not in given:
        raise Unsuitable(
            "nothing says how its boxes are written; put `image: {boxes: yolo}` in its config, or "
            "yolov5, corners, detr, deformable-detr or rt-detr"
        )
    form, found = given["boxes"][0], {"boxes": given["boxes"]}
    if form not in _BOX_DEFAULTS:
        if any(len(float_shape(signature, n)) != 3 for n in DETR_OUTPUTS if n in signature.outputs):
            raise Unsuitable(f"its outputs {quoted_list(DETR_OUTPUTS)} must be floats of rank 3")
        if not signature.outputs.keys() >= set(DETR_OUTPUTS):
            raise Unsuitable(f"boxes in the form {form} need the outputs 'logits' and 'pred_boxes'")
    else:
        found["output"] = _output(signature, given, ("output0",), (3,))
    spec = signature.outputs[found.get("output", ("logits",))[0]]
    configured = without_blank_end(config.labels.get(UNNAMED, ())) or spec.labels
    labels = stated.labels if stated and not configured else None
    found["labels"] = labels or read_labels(files, configured)
    size = float_shape(signature, spec.name)[1 if form == "yolo" else 2]
    if form == "corners":
        if isinstance(size, int) and size != 6:
            raise Unsuitable(
                f"its output {quoted(spec.name)} is {spec.type}, not [batch, boxes, 6]"
            )
    elif isinstance(size, int):
        count = size - {"yolo": 4, "yolov5": 5, "detr": 1}.get(form, 0)
        if form == "detr" and len(found["labels"][0]) == size:  # The last is for "no object".
            found["labels"] = found["labels"][0][:-1], found["labels"][1]
        require_labels_fit(found["labels"], count, spec)
    threshold, iou = _BOX_DEFAULTS.get(form, (0.5, None))
    found["threshold"] = given.get("threshold", (threshold, "default"))
    return found | ({"iou": given.get("iou", (iou, "default"))} if iou else {})
