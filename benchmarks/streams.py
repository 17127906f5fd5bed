"""Real-time Silero VAD streams on one core, each on a connection of its own."""

import asyncio
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import uvloop

import connections
import harness
import messages

_ROOT = Path(__file__).resolve().parents[1]
_METHOD = "/inference.GRPCInferenceService/ModelStreamInfer"
_CHUNK_S, _WINDOW_SAMPLES = 0.032, 576
_WINDOWS = np.random.default_rng(0).normal(0, 0.1, (16, 1, _WINDOW_SAMPLES)).astype(np.float32)
_UNCOUNTED_STEPS = 16


def write_model(folder: Path) -> Path:
    install = ("pip", "install", "-q", "--python", sys.executable, "--no-deps", "--target", folder)
    uv = _ROOT / "scripts/run_uv.py"
    subprocess.run([sys.executable, uv, *install, "silero-vad==6.3"], check=True)
    model = shutil.copytree(_ROOT / "examples/vad", folder / "vad")
    return shutil.copy(folder / "silero_vad/data/silero_vad.onnx", model / "model.onnx")


def last_answer(model: Path, step_count: int) -> float:
    session, state = onnxruntime.InferenceSession(model), np.zeros((2, 1, 128), np.float32)
    for step in range(step_count):
        feed = {"input": _WINDOWS[step % len(_WINDOWS)], "state": state, "sr": np.array(16000)}
        output, state = session.run(None, feed)
    return output.item()


def framed(stream: int, step: int, is_end: bool = False) -> tuple[str, bytes]:
    body = messages.ModelInferRequest(
        model_name="vad",
        inputs=[{"name": "input", "datatype": "FP32", "shape": [1, _WINDOW_SAMPLES]}],
        raw_input_contents=[_WINDOWS[step % len(_WINDOWS)].tobytes()],
        parameters={
            "sequence_id": {"int64_param": stream + 1},
            "sequence_start": {"bool_param": not step},
            "sequence_end": {"bool_param": is_end},
        },
    ).SerializeToString()
    return "", struct.pack(">BI", 0, len(body)) + body


async def measure(server: harness.Running, count: int, step_count: int, expected: float) -> str:
    """Streams are spread evenly over a chunk's length. Latency counts from when a chunk was due."""
    loop, now, (host, port) = (
        asyncio.get_running_loop(),
        time.perf_counter,
        server.grpc_address.split(":"),
    )
    opened = [connections.StreamConnection(server.grpc_address, _METHOD) for _ in range(count)]
    for each in opened:
        await loop.create_connection(lambda own=each: own, host, int(port))
    usual = [[framed(n, 16 + step) for step in range(len(_WINDOWS))] for n in range(count)]
    latencies_s, last_replies, ended = [], [], loop.create_future()

    def send(stream: int, step: int, due: float) -> None:
        def on_reply(status: str, reply: bytes) -> None:
            if ended.done():
                return
            if status != connections.OK:
                ended.set_exception(RuntimeError(status))
            if step >= _UNCOUNTED_STEPS:
                latencies_s.append(now() - due)
            if is_end:
                last_replies.append(reply)
                if len(last_replies) == count:
                    ended.set_result(None)

        is_end = step == step_count - 1
        is_usual = step and not is_end
        request = usual[stream][step % len(_WINDOWS)] if is_usual else framed(stream, step, is_end)
        opened[stream].send(request, on_reply)

    began, cpu_before_s = now(), server.cpu_s()
    for number in range(count * step_count):
        while (early_s := (due := began + number * _CHUNK_S / count) - now()) > 0:
            await asyncio.sleep(max(early_s, 0.001))
        send(number % count, number // count, due)
    await asyncio.wait_for(ended, 120)
    share = (server.cpu_s() - cpu_before_s) / (now() - began)
    for each in opened:
        each.transport.abort()
    for reply in last_replies:
        raw = messages.ModelStreamInferResponse.FromString(reply).infer_response.raw_output_contents
        np.testing.assert_allclose(np.frombuffer(raw[0], np.float32), expected, rtol=1e-3)
    p50_ms, p99_ms = np.percentile(latencies_s, [50, 99]) * 1e3
    return f"{count} streams: p50 {p50_ms:.1f} ms, p99 {p99_ms:.1f} of 32; {share:.0%} of the core"


if __name__ == "__main__":
    cells = ("50", "100", "150", "200")
    arguments = harness.parser(__doc__, cells, rounds=3, seconds=5).parse_args()
    harness.require_machine()
    steps = _UNCOUNTED_STEPS + int(arguments.seconds / _CHUNK_S)
    with tempfile.TemporaryDirectory() as scratch:
        path = write_model(Path(scratch))
        answer = last_answer(path, steps)
        with harness.onnxserve(f"vad={path.parent}") as running:
            for cell in arguments.only:
                for _ in range(arguments.rounds):
                    print(uvloop.run(measure(running, int(cell), steps, answer)), flush=True)
