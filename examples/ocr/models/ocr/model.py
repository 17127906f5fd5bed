"""A picture to its lines of text. RapidOCR does the glue, and the server runs its three graphs."""

import io

from PIL import Image
from rapidocr_onnxruntime import RapidOCR

import onnxserve

MAX_PIXELS = 40_000_000
# The library enlarges the shorter side to 736 pixels, so a sliver would take gigabytes.
MAX_ASPECT_RATIO = 20


def load(folder):
    global reader
    reader = RapidOCR(intra_op_num_threads=1, inter_op_num_threads=1)


def predict(inputs, models):
    def served(name):
        return lambda pixels: list(models[name]({"x": pixels}).values())

    reader.text_det.infer = served("detector")
    reader.text_cls.infer = served("orientation")
    reader.text_rec.session = served("recognizer")
    lines = reader(picture_of(inputs["image"][0]))[0] or []
    return {
        "text": [text for _, text, _ in lines],
        "score": [score for _, _, score in lines],
        "corners": [corners for corners, _, _ in lines],
    }


def picture_of(file):
    try:
        picture = Image.open(io.BytesIO(file))
        short, long = sorted(picture.size)
        if short * long > MAX_PIXELS or long > short * MAX_ASPECT_RATIO:
            raise onnxserve.InvalidInput(f"a picture of {picture.size} is too large or too narrow")
        picture.load()
    except (OSError, ValueError, Image.DecompressionBombError):
        raise onnxserve.InvalidInput("input 'image' is no picture that can be read") from None
    return picture if picture.mode in ("L", "LA", "RGB", "RGBA") else picture.convert("RGB")
