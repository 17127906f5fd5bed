"""The worked examples give what their libraries give locally."""

import base64
import json
import os
import shutil
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from support.programs import run, uv
from support.server import ROOT

OCR_PACKAGES = ("rapidocr-onnxruntime==1.4.4", "opencv-python-headless", "pyclipper", "shapely")
LOCAL_OCR = """import json, sys
from rapidocr_onnxruntime import RapidOCR
print(json.dumps(RapidOCR()(sys.argv[1])[0]))"""
LOCAL_SPEECH = """import sys, wave, numpy, transformers
frames = wave.open(sys.argv[1]).readframes(10**6)
hear = transformers.pipeline("automatic-speech-recognition", "facebook/wav2vec2-base-960h")
print(hear(numpy.frombuffer(frames, "<i2").astype("float32") / 32768)["text"])"""


def send(server, model, content):
    body = {"inputs": [{"b64": base64.b64encode(content).decode()}]}
    return server.http.post(f"/v1/models/{model}:predict", json=body)


@pytest.mark.full
def test_ocr_reads_a_picture_in_one_call(start_server, tmp_path):
    example, packages = shutil.copytree(ROOT / "examples/ocr", tmp_path / "ocr"), tmp_path / "lib"
    uv(
        "pip",
        "install",
        "--python",
        sys.executable,
        "--no-deps",
        "--target",
        packages,
        *OCR_PACKAGES,
    )
    paths = filter(None, [str(packages), os.environ.get("PYTHONPATH")])
    env = {"PYTHONPATH": os.pathsep.join(paths)}
    run(sys.executable, example / "prepare.py", env=os.environ | env)
    picture = Image.new("RGB", (480, 400), "white")
    ImageDraw.Draw(picture).text((20, 20), "Platform 9\n\nTotal 42.50", "black", font_size=40)
    picture.save(file := tmp_path / "picture.png")
    expected = json.loads(run(sys.executable, "-c", LOCAL_OCR, file, env=os.environ | env))
    corners, texts, scores = zip(*expected, strict=True)

    server = start_server(example / "models", "--allow-python", env=env)
    found = send(server, "ocr", file.read_bytes()).json()["outputs"]
    assert (found["text"], found["corners"]) == (list(texts), list(corners))
    assert "42.50" in texts[-1]
    np.testing.assert_allclose(found["score"], scores, atol=1e-4)
    assert send(server, "ocr", b"no picture").status_code == 400


def babble():
    """Syllables of made-up vowels, in which the model hears some letters."""
    time_s, syllables = np.arange(4800) / 16000, []
    for formants in [(730, 1090), (270, 2290), (570, 840), (660, 1720), (300, 870)] * 2:
        harmonics_hz = 120 * np.arange(1, 30)[:, None]
        gains = sum(1 / (1 + ((harmonics_hz - each) / 90) ** 2) for each in formants)
        voice = (gains * np.sin(2 * np.pi * harmonics_hz * (time_s - 0.3 * time_s**2))).sum(0)
        syllables.append(voice * np.hanning(len(voice)))
    return (np.concatenate(syllables) * 3000).astype("<i2").tobytes()


@pytest.mark.reference
def test_wav2vec2_hears_a_wav_file(start_server, tmp_path):
    python = Path(os.environ.get("REFERENCE_PYTHON", ROOT / "build/reference/bin/python"))
    own = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    example = shutil.copytree(ROOT / "examples/wav2vec2", tmp_path / "wav2vec2")
    run(python, example / "prepare.py", env=own)
    with wave.open(str(file := tmp_path / "sound.wav"), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(babble())
    expected = run(python, "-c", LOCAL_SPEECH, file, env=own).strip()
    assert expected

    server = start_server(example / "models", "--allow-python")
    assert send(server, "transcribe", file.read_bytes()).json() == {"outputs": [expected]}
    assert "step 1 (model 'samples')" in send(server, "transcribe", b"no sound").json()["error"]
