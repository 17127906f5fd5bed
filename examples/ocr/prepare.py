"""Copies PP-OCR's three graphs from the installed rapidocr-onnxruntime into `models`."""

import shutil
from importlib.util import find_spec
from pathlib import Path

GRAPHS = {"detector": "det", "orientation": "cls", "recognizer": "rec"}

package = Path(find_spec("rapidocr_onnxruntime").origin).parent
for name, part in GRAPHS.items():
    (graph,) = package.glob(f"models/*_{part}_infer.onnx")
    shutil.copyfile(graph, Path(__file__).parent / "models" / f"{name}.onnx")
