"""Ensembles and Python steps against one model and pip Triton, and OCR against its library."""

import base64
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import calls
import harness
import load
import peers
import workloads
from calls import Call
from harness import Running, spread

_ROOT = Path(__file__).resolve().parents[1]
_CALLERS = 32
_TENSORS = """max_batch_size: 64
input {name: "x" data_type: TYPE_FP32 dims: [16]}
output {name: "y" data_type: TYPE_FP32 dims: [16]}
"""
_ENSEMBLE = """platform: "ensemble" ensemble_scheduling {
  step {model_name: "first" model_version: -1
    input_map {key: "x" value: "x"} output_map {key: "y" value: "between"}}
  step {model_name: "second" model_version: -1
    input_map {key: "x" value: "between"} output_map {key: "y" value: "y"}}}
"""
_TRITON_STEP = """import os, sys

if "PEER_PACKAGES" in os.environ:  # Triton's interpreter must find the numpy that it was built for.
    sys.path.insert(0, os.environ["PEER_PACKAGES"])
import numpy
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        rows = (triton.get_input_tensor_by_name(each, "x").as_numpy() for each in requests)
        return [triton.InferenceResponse([triton.Tensor("y", x * 2)]) for x in rows]
"""
_OWN_STEP = "def predict(inputs, models):\n    return {'y': inputs['x'] * 2}\n"
_OWN_SIGNATURE = "inputs:\n  x: float32[batch, 16]\noutputs:\n  y: float32[batch, 16]\n"
_OCR_PACKAGES = ("rapidocr-onnxruntime==1.4.4", "opencv-python-headless", "pyclipper", "shapely")
# For each line that it reads, it reads the picture for that many seconds.
_LOCAL_OCR = """import json, sys, time
from rapidocr_onnxruntime import RapidOCR
reader, picture = RapidOCR(intra_op_num_threads=1), open(sys.argv[1], "rb").read()
print(json.dumps([line[1] for line in reader(picture)[0]]), flush=True)
for seconds in sys.stdin:
    count, began = 0, time.monotonic()
    while time.monotonic() < began + float(seconds):
        count += bool(reader(picture))
    print(count / (time.monotonic() - began), flush=True)
"""


def _write(folder: Path, files: dict[str, str]) -> None:
    (folder / "1").mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def _calls(model: str, answer) -> list[Call]:
    inputs = [workloads.tiny_inputs(seed) for seed in range(64)]
    return [calls.v2_json(model, each).expecting([answer(each["x"])]) for each in inputs]


def _rates(cells: Sequence[tuple[Running, list[Call]]], rounds: int, seconds: float) -> np.ndarray:
    """A row for each cell. The first round only warms up."""
    return np.array(
        [
            [load.closed_loop(server, sent, _CALLERS, seconds).rate for server, sent in cells]
            for _ in range(rounds + 1)
        ]
    )[1:].T


def ensemble(scratch: Path, rounds: int, seconds: float) -> None:
    path, folder = workloads.model("tiny"), scratch / "triton/models/both"
    session, members = workloads.one_thread_session(path), {"first": path, "second": path}
    _write(folder, {"config.pbtxt": _TENSORS + _ENSEMBLE})

    def once(x: np.ndarray) -> np.ndarray:
        return session.run(None, {"x": x})[0]

    one, both = _calls("first", once), _calls("both", lambda x: once(once(x)))
    with (
        harness.onnxserve(folder, *harness.sources(members)) as ours,
        peers.pip_triton(members, scratch) as triton,
    ):
        rate, alone, theirs = _rates([(ours, both), (ours, one), (triton, both)], rounds, seconds)
    print(
        f"ensemble: {spread(rate)} a second; {spread(rate / alone, 2)} of one model's rate, "
        f"{spread(rate / theirs, 2)} times pip Triton's {spread(theirs)}"
    )


def python_step(scratch: Path, rounds: int, seconds: float) -> None:
    shared, own = scratch / "triton/models/step", scratch / "own"
    config = _TENSORS + 'backend: "python" dynamic_batching {} instance_group {kind: KIND_CPU}'
    _write(shared, {"config.pbtxt": config, "1/model.py": _TRITON_STEP})
    _write(own, {"config.yaml": _OWN_SIGNATURE, "1/model.py": _OWN_STEP})
    step, predict = _calls("step", lambda x: x * 2), _calls("own", lambda x: x * 2)
    with (
        harness.onnxserve(shared, own, "--allow-python") as ours,
        peers.pip_triton({}, scratch) as triton,
    ):
        *rates, theirs = _rates([(ours, predict), (ours, step), (triton, step)], rounds, seconds)
    for form, rate in zip(("predict", "TritonPythonModel"), rates, strict=True):
        print(
            f"python, as {form}: {spread(rate)} a second; "
            f"{spread(rate / theirs, 2)} times pip Triton's {spread(theirs)}"
        )


def ocr(scratch: Path, rounds: int, seconds: float) -> None:
    """One caller, and one core for each side. Its rounds are five times as long."""
    packages, example = (
        scratch / "packages",
        shutil.copytree(_ROOT / "examples/ocr", scratch / "ocr"),
    )
    install = ("pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target")
    uv = (sys.executable, _ROOT / "scripts/run_uv.py")
    subprocess.run([*uv, *install, packages, *_OCR_PACKAGES], check=True)
    paths = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": paths}
    subprocess.run([sys.executable, example / "prepare.py"], env=env, check=True)
    picture = Image.new("RGB", (640, 480), "white")
    lines = "\n\n".join(f"Item {at} costs {at * 7}.50 at platform 9" for at in range(6))
    ImageDraw.Draw(picture).text((20, 20), lines, "black", font_size=28)
    picture.save(file := io.BytesIO(), "PNG")
    (scratch / "picture.png").write_bytes(file.getvalue())
    command = ("taskset", "-c", str(harness.SERVER_CORE), sys.executable, "-c", _LOCAL_OCR)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": env}
    with (
        subprocess.Popen([*command, scratch / "picture.png"], **pipes) as local,
        harness.onnxserve(example / "models", "--allow-python", env={"PYTHONPATH": paths}) as ours,
    ):
        body = json.dumps({"inputs": [{"b64": base64.b64encode(file.getvalue()).decode()}]})
        call = Call(
            "/v1/models/ocr:predict", body.encode(), lambda it: [json.loads(it)["outputs"]["text"]]
        ).expecting([np.array(json.loads(local.stdout.readline()), object)])
        call.check(call.send(ours))
        pairs = []
        for _ in range(rounds):
            served = load.closed_loop(ours, [call], 1, 5 * seconds).rate
            print(5 * seconds, file=local.stdin, flush=True)
            pairs.append((served, float(local.stdout.readline())))
    served, direct = np.array(pairs).T
    print(f"ocr: {spread(served, 2)} a second; {spread(served / direct, 2)} of the library's rate")


_CELLS = {"ensemble": ensemble, "python": python_step, "ocr": ocr}

if __name__ == "__main__":
    arguments = harness.parser(__doc__, _CELLS, rounds=5, seconds=0.5).parse_args()
    harness.require_machine()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            _CELLS[name](Path(folder), arguments.rounds, arguments.seconds)
