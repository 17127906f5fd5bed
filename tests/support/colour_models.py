"""A tiny model for each task, whose answers can be read off the input: a colour, or a word."""

import io

import numpy as np
from PIL import Image

from support import zoo
from support.folders import write
from support.reference import run_directly
from support.text_models import BARE_EXPORT, TABLE, WORDS, put_text_model

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
MOODS = ["calm", "cross", "glad", "sad", "shy", "tired"]

MEANS = zoo.from_text("""g (float[n, 3, 8, 8] pixels) => (float[n, 3] logits) {
    axes = Constant<value = int64[2] {2, 3}>()
    logits = ReduceMean<keepdims = 0>(pixels, axes)
}""")
# Two boxes, whose scores are how red and how green the picture is.
_BOXES = zoo.from_text("""g (float[1, 3, 8, 8] pixels) => (float[1, 2, 6] boxes) {
    axes = Constant<value = int64[2] {2, 3}>()
    means = ReduceMean<keepdims = 0>(pixels, axes)
    spread = Constant<value = float[2, 3, 6] {
        0,0,0,0,1,0, 0,0,0,0,0,0, 0,0,0,0,0,0,  0,0,0,0,0,0, 0,0,0,0,1,0, 0,0,0,0,0,0}>()
    scores = MatMul(means, spread)
    rows = Transpose<perm = [1, 0, 2]>(scores)
    rest = Constant<value = float[1, 2, 6] {0,0,4,4,0,0, 4,2,8,8,0,1}>()
    boxes = Add(rows, rest)
}""")
_SUM = """(float[n, 6] logits) {{
    each = Gather(table, input_ids)
    last = Constant<value = int64[1] {{2}}>()
    column = Unsqueeze(attention_mask, last)
    mask = Cast<to = 1>(column)
    masked = Mul(each, mask)
    axes = Constant<value = int64[1] {{1}}>()
    logits = ReduceSum<keepdims = 0>(masked, axes)
}}"""
# `a` is a person, and `b` a place.
_TAGS = """(float[n, {0}, 3] logits) {{
    tags = Constant<value = float[9, 3] {{
        9,0,0, 9,0,0, 9,0,0, 9,0,0, 0,9,0, 0,0,9, 9,0,0, 9,0,0, 9,0,0}}>()
    logits = Gather(tags, input_ids)
}}"""
_IDS_ALONE = zoo.from_text("""g (int64[n, length] input_ids) => (float[n, 2] logits) {
    table = Constant<value = float[9, 2] {0,0, 1,0, 2,0, 3,0, 4,0, 5,0, 6,0, 7,0, 8,0}>()
    each = Gather(table, input_ids)
    axes = Constant<value = int64[1] {1}>()
    logits = ReduceSum<keepdims = 0>(each, axes)
}""")


def put_task_models(folder):
    """`colours`, `tints`, `boxes` and `means` take pictures; `moods`, `names` and `ids` text."""
    scale = "image: {scale: 1/255}"
    for name, model, config in [
        ("colours", MEANS, f"task: image-classification\nlabels: [red, green, blue]\n{scale}"),
        ("tints", MEANS, "task: image-embeddings\nimage: {scale: 1/255, normalize: false}"),
        ("means", MEANS, scale),
        (
            "boxes",
            _BOXES,
            "task: object-detection\nlabels: [red, green]\n"
            "image: {scale: 1/255, boxes: corners, fit: stretch, threshold: 0.25}",
        ),
    ]:
        zoo.save(model, folder / name / "model.onnx")
        write(folder / name / "config.yaml", config)
    for name, body, task, labels in [
        ("moods", _SUM, "text-classification", MOODS),
        ("names", _TAGS, "token-classification", ["O", "B-PER", "B-LOC"]),
        ("ids", _SUM, "text-classification", ["long", "short"]),
    ]:
        put_text_model(folder / name, body, files=BARE_EXPORT)
        write(folder / name / "config.yaml", f"task: {task}\nlabels: [{', '.join(labels)}]")
    zoo.save(_IDS_ALONE, folder / "ids/onnx/model.onnx")
    return folder


def picture(colour, form="PNG", size=(16, 16)):
    file = io.BytesIO()
    Image.new("RGB", size, COLOURS.get(colour, colour)).save(file, form)
    return file.getvalue()


def colour_scores(colour):
    """Those of `colours`, the best first."""
    pixels = np.broadcast_to(np.float32(COLOURS[colour])[:, None, None] / 255, (1, 3, 8, 8))
    return _ranked(COLOURS, run_directly(MEANS, {"pixels": pixels.copy()})["logits"][0])


def mood_scores(*texts):
    """Those of `moods` for a text or a pair, the best first."""
    ids = [2, *(each for text in texts for each in [*map(WORDS.index, text.split()), 3])]
    return _ranked(MOODS, TABLE[ids].sum(axis=0))


def _ranked(labels, logits):
    scores = (np.exp(logits) / np.exp(logits).sum()).tolist()
    return dict(sorted(zip(labels, scores, strict=True), key=lambda each: -each[1]))
