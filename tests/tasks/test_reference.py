"""Real exports, against the answers of transformers' pipelines and of Ultralytics."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from support import zoo
from support.pictures import send_tensor
from support.programs import run
from support.server import ROOT, Server

pytestmark = [pytest.mark.reference, pytest.mark.timeout(1800)]

FOLDER = Path(os.environ.get("REFERENCE_MODELS", ROOT / "build/reference/models"))
MODELS = "sentiment entities resnet18 resnet50 vit detr dinov2 yolo yolo-dynamic".split()
ECHO = "g (float[n, 3, h, w] pixel_values) => (float[n, 3, h, w] y) { y = Identity(pixel_values) }"


def answers(name):
    return json.loads((FOLDER / name / "answers.json").read_text())


@pytest.fixture(scope="module")
def real():
    if "REFERENCE_MODELS" not in os.environ:
        peer = Path(__file__).with_name("transformers_peer.py")
        run(ROOT / "build/reference/bin/python", peer, FOLDER)
    families = answers("processors")
    for family in families:
        zoo.save(zoo.from_text(ECHO), FOLDER / "processors" / family / "model.onnx")
    folders = [*(FOLDER / name for name in MODELS), *(FOLDER / "processors" / n for n in families)]
    with Server(*folders) as server:
        yield server


def picture(name):
    return (FOLDER / "pictures" / name).read_bytes()


def score_error(found, expected):
    """All else must be equal."""
    rest = [[each | {"score": 0} for each in answer] for answer in (found, expected)]
    assert rest[0] == rest[1]
    pairs = zip(found, expected, strict=True)
    return max((abs(ours["score"] - theirs["score"]) for ours, theirs in pairs), default=0)


@pytest.mark.parametrize("name", ["sentiment", "entities"])
def test_text(real, name):
    errors = []
    for body, expected in answers(name):
        found = real.http.post(f"/models/{name}", json=body).raise_for_status().json()
        errors.append(
            score_error(*(it[0] if name == "sentiment" else it for it in (found, expected)))
        )
    print(f"{name}: scores within {max(errors):.1e}")
    assert max(errors) < 1e-3


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "vit", "detr"])
def test_pictures(real, name):
    """The pipeline's two ways to resize differ from each other, and ours is Pillow's."""
    errors, gaps = [], [0]
    for file, *by_torchvision, by_pillow in answers(name):
        found = real.http.post(f"/models/{name}", content=picture(file)).raise_for_status().json()
        errors.append(score_error(found, by_pillow))
        for other in by_torchvision:
            gaps += [abs(a["score"] - b["score"]) for a, b in zip(found, other, strict=True)]
    print(f"{name}: scores within {max(errors):.1e}; of torchvision's, {max(gaps):.1e}")
    assert max(errors) < 1e-3


def test_image_embeddings(real):
    for file, _, expected in answers("dinov2"):
        found = real.http.post("/models/dinov2", content=picture(file)).raise_for_status().json()
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["yolo", "yolo-dynamic"])
def test_yolo(real, name):
    for file, expected in answers(name):
        reply = real.http.post(f"/models/{name}?threshold=0.0005", content=picture(file))
        found = reply.raise_for_status().json()
        assert len(expected) > 5 and score_error(found, expected) < 1e-4


def test_each_family_of_image_processors(real):
    for family in answers("processors"):
        for file, expected in np.load(FOLDER / "processors" / family / "tensors.npz").items():
            (found,) = send_tensor(real, "v2-grpc-raw", family, [picture(file)], "pixel_values")
            np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=family)
