"""examples/vad through tritonclient, against Silero's own library."""

import shutil
import sys
import wave

import numpy as np
import pytest

from support.programs import run, uv
from support.server import ROOT

pytestmark = pytest.mark.timeout(900)

LIBRARY = """
import sys, wave, numpy, torch, silero_vad
samples = numpy.frombuffer(wave.open(sys.argv[1]).readframes(-1), "<i2") / numpy.float32(32768)
model = silero_vad.load_silero_vad(onnx=True)
print(*model.audio_forward(torch.from_numpy(samples), 16000)[0].tolist())
"""
# The library needs PyTorch, which is too large for CI. This carries the state and context by hand.
BY_HAND = """
import sys, wave, numpy, onnxruntime
samples = numpy.frombuffer(wave.open(sys.argv[1]).readframes(-1), "<i2") / numpy.float32(32768)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession("silero_vad/data/silero_vad.onnx", options)
state, window = numpy.zeros((2, 1, 128), "f"), numpy.zeros((1, 64), "f")
for chunk in numpy.pad(samples, (0, -len(samples) % 512)).reshape(-1, 1, 512):
    window = numpy.hstack([window[:, -64:], chunk])
    output, state = session.run(None, {"input": window, "state": state, "sr": numpy.array(16000)})
    print(output.item())
"""


def write_voice(path):
    """A buzz that wavers and pauses, in noise."""
    seconds = np.arange(40_000) / 16000
    phase = 2 * np.pi * (130 * seconds + 3 * np.sin(7 * seconds))
    buzz = sum(np.sin(n * phase) / n for n in range(1, 25)) * (np.sin(9 * seconds) > 0)
    noise = np.random.default_rng(0).normal(size=len(seconds))
    with wave.open(str(path), "w") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((6000 * buzz + 50 * noise).astype("<i2").tobytes())


@pytest.fixture
def check_example(start_server, beside_tritonclient, tmp_path):
    python, sound = beside_tritonclient / "python", tmp_path / "voice.wav"
    options = ("--python", python, "--no-deps", "--target", tmp_path / "silero")
    uv("pip", "install", *options, "silero-vad==6.3")
    write_voice(sound)
    example = shutil.copytree(ROOT / "examples/vad", tmp_path / "vad")
    shutil.copy(tmp_path / "silero/silero_vad/data/silero_vad.onnx", example / "model.onnx")
    server = start_server(f"vad={example}")

    def check(other_python, program):
        printed = run(python, example / "detect.py", sound, server.grpc_address)
        expected = run(other_python, "-c", program, sound, cwd=tmp_path / "silero").split()
        assert printed.split()[1::2] == expected
        assert len(set(expected)) > 70
        assert server.http.get("/v1/models/vad/metadata").json()["batching"]["safe"]

    return check


@pytest.mark.full
def test_it_gives_the_bits_of_onnxruntime(check_example):
    check_example(sys.executable, BY_HAND)


@pytest.mark.reference
def test_it_gives_the_bits_of_the_library(check_example):
    check_example(ROOT / "build/reference/bin/python", LIBRARY)
