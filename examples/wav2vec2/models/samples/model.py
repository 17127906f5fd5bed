"""A WAV file to the normalised samples that wav2vec2 takes."""

import io
import wave

import numpy as np

import onnxserve

RATE_HZ = 16_000
MIN_SAMPLES, MAX_SAMPLES = 400, 60 * RATE_HZ


def predict(inputs, models):
    try:
        with wave.open(io.BytesIO(inputs["wav"][0])) as sound:
            form = sound.getnchannels(), sound.getsampwidth(), sound.getframerate()
            frames = sound.readframes(MAX_SAMPLES + 1)
    except (wave.Error, EOFError):
        raise onnxserve.InvalidInput("input 'wav' is no WAV file of PCM samples") from None
    if form != (1, 2, RATE_HZ):
        raise onnxserve.InvalidInput("the sound must be mono, of 16 bits, at 16,000 Hz")
    samples = np.frombuffer(frames, "<i2", len(frames) // 2).astype(np.float32) / 32768
    if not MIN_SAMPLES <= len(samples) <= MAX_SAMPLES:
        raise onnxserve.InvalidInput("the sound must last from 25 ms to a minute")
    return {"input_values": ((samples - samples.mean()) / np.sqrt(samples.var() + 1e-7))[None]}
