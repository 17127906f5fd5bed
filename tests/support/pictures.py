"""Pictures, and small models that take them."""

import base64
import io
import json

import numpy as np
from PIL import Image

from support import zoo
from support.clients import CLIENTS
from support.folders import write

# The mean of each channel is the logit of a class, so a red picture is "red".
COLOURS = """g (float[n, 3, 8, 8] pixels) => (float[n, 3] logits) {
    pooled = GlobalAveragePool(pixels)
    logits = Flatten(pooled)
}"""
COLOURS_CONFIG = "{labels: [red, green, blue], image: {scale: 1/255}}"


def echo(declared="float[n, 3, h, w]"):
    return f"g ({declared} pixels) => ({declared} same) {{ same = Identity(pixels) }}"


def noise(width, height):
    values = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(values)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def plain(colour, size=(20, 10)):
    return encoded(Image.new("RGB", size, colour))


def b64(content):
    return base64.b64encode(content).decode()


def put_picture_model(folder, graph=COLOURS, config=None, files=None, properties=None):
    model = zoo.from_text(graph) if isinstance(graph, str) else graph
    for key, value in (properties or {}).items():
        model.metadata_props.add(key=key, value=str(value))
    zoo.save(model, folder / "model.onnx")
    for name, content in (files or {}).items():
        write(folder / name, json.dumps(content))
    if config:
        write(folder / "config.yaml", config)
    return folder


def send_tensor(server, dialect, model, files, input_name="pixels"):
    """The first output, for encoded pictures that are sent to a tensor route."""
    is_json = dialect in ("plain-json", "v2-rest-json")
    items = [{"b64": b64(each)} for each in files] if is_json else files
    outputs = CLIENTS[dialect](server).infer(model, {input_name: np.array(items, object)})
    return np.asarray(next(iter(outputs.values())))
