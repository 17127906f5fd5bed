"""Prints the probability of speech in each 32 ms of a WAV file: mono, 16 bits, 16 kHz."""

import queue
import sys
import uuid
import wave
from collections.abc import Iterator

import numpy as np
import tritonclient.grpc as triton

RATE, CHUNK, CONTEXT = 16000, 512, 64


def read_wav(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            sys.exit(f"{path} is not mono, 16 bits and 16 kHz")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)


def probabilities(address: str, samples: np.ndarray) -> Iterator[float]:
    # The model wants each chunk after the 64 samples before it, which are silence at first.
    padded = np.pad(samples, (CONTEXT, -len(samples) % CHUNK))
    starts, replies, sequence_id = range(0, len(samples), CHUNK), queue.Queue(), str(uuid.uuid4())
    with triton.InferenceServerClient(address) as client:
        client.start_stream(lambda result, error: replies.put((result, error)))
        for start in starts:
            window = triton.InferInput("input", [1, CONTEXT + CHUNK], "FP32")
            window.set_data_from_numpy(padded[None, start : start + CONTEXT + CHUNK])
            client.async_stream_infer(
                "vad",
                [window],
                sequence_id=sequence_id,
                sequence_start=start == starts[0],
                sequence_end=start == starts[-1],
            )
        for _ in starts:
            result, error = replies.get()
            if error:
                raise error
            yield result.as_numpy("output").item()


if __name__ == "__main__":
    server = sys.argv[2] if len(sys.argv) > 2 else "localhost:50051"
    for number, probability in enumerate(probabilities(server, read_wav(sys.argv[1]))):
        print(f"{number * CHUNK / RATE:.3f} {probability}")
