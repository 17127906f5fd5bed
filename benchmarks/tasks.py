"""Pictures and short texts to labels, against a loop that calls the same libraries directly."""

import io
import json
import time
from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime
from PIL import Image
from sklearn.datasets import load_sample_image

import harness
import load
import workloads
from calls import Call
from harness import spread

_MEAN, _STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
_TOP_K = 5

Direct = Callable[[onnxruntime.InferenceSession, bytes], np.ndarray]


def photographs() -> list[bytes]:
    """JPEGs of about 500 by 375 pixels, which is ImageNet's usual size."""
    files = []
    for name in ("china.jpg", "flower.jpg"):
        for shift in range(0, 40, 10):
            crop = Image.fromarray(load_sample_image(name)).crop((shift, shift, 500, 375 + shift))
            crop.save(file := io.BytesIO(), "JPEG")
            files.append(file.getvalue())
    return files


def short_texts() -> list[bytes]:
    return [json.dumps({"inputs": each}).encode() for each in workloads.sentences(38)]


def picture_scores(session: onnxruntime.InferenceSession, body: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(body)).convert("RGB")
    width = 256 * image.width // image.height
    left = round((width - 224) / 2)
    image = image.resize((width, 256), Image.Resampling.BILINEAR).crop((left, 16, left + 224, 240))
    pixels = (np.asarray(image, np.float32) / 255 - _MEAN) / _STD
    return _best(session.run(None, {"x": pixels.transpose(2, 0, 1)[None]})[0][0])


def text_scores(session: onnxruntime.InferenceSession, body: bytes) -> np.ndarray:
    return _best(session.run(None, workloads.text_inputs(json.loads(body)["inputs"]))[0][0])


def _best(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max())
    return np.sort(powers / powers.sum())[::-1][:_TOP_K]


def _read_scores(reply: bytes) -> list:
    return [[each["score"] for each in np.ravel(json.loads(reply))]]


def compare(name: str, rounds: int, seconds: float) -> None:
    model, make_bodies, direct, callers = _CELLS[name]
    session, bodies = workloads.one_thread_session(workloads.model(model)), make_bodies()
    sent = [
        Call(f"/models/{model}", each, _read_scores, {}).expecting([direct(session, each)])
        for each in bodies
    ]
    with harness.onnxserve(*harness.sources(workloads.models(model))) as server:
        load.closed_loop(server, sent, callers, seconds)
        pairs = [
            (
                load.closed_loop(server, sent, callers, seconds).rate,
                _direct_rate(direct, session, bodies, seconds),
            )
            for _ in range(rounds)
        ]
    served, alone = (spread(each) for each in zip(*pairs, strict=True))
    ratio = spread([ours / theirs for ours, theirs in pairs], 2)
    print(f"{name}: served {served}, direct {alone} a second; ratio {ratio}", flush=True)


def _direct_rate(
    direct: Direct, session: onnxruntime.InferenceSession, bodies: Sequence[bytes], seconds: float
) -> float:
    count, began = 0, time.monotonic()
    with harness.on_server_core():
        while time.monotonic() < began + seconds:
            for body in bodies:
                direct(session, body)
            count += len(bodies)
    return count / (time.monotonic() - began)


# Each has its model, its bodies, the direct way, and its callers.
_CELLS = {
    "jpeg": ("photos", photographs, picture_scores, 8),
    "text": ("sentiment", short_texts, text_scores, 32),
}

if __name__ == "__main__":
    arguments = harness.parser(__doc__, _CELLS, rounds=7, seconds=1).parse_args()
    harness.require_machine()
    for cell in arguments.only:
        compare(cell, arguments.rounds, arguments.seconds)
