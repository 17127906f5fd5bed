"""Says what a file is that holds a model in another format, and how to get ONNX from it.

Only its name and first bytes are looked at. Nothing is unpickled or unpacked.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from onnxserve.core.names import parse_version

_HEAD_BYTES = 4096
_MAX_EXAMINED_ENTRIES = 256


class _Format(NamedTuple):
    what: str
    advice: str
    start: bytes = b""  # A pattern for its first bytes.
    suffixes: tuple[str, ...] = ()  # For a file whose first bytes match no format's.


EXPORT_WITH_OPTIMUM = "export it with `optimum-cli export onnx`"
_PICKLE = rb"\x80[\x02-\x05]"
# The first that fits counts.
_FORMATS = (
    _Format(
        "a model in onnxruntime's own .ort format",
        "it lacks the ONNX graph from which signatures and safe batching are read, so serve "
        "the .onnx file that it was converted from",
        rb"....ORTM",
    ),
    _Format(
        "an XGBoost model",
        "convert it with onnxmltools' `convert_xgboost`",
        rb'(\xef\xbb\xbf)?\s*\{\s*"learner"|\{L\0{7}\x07learner|binf|' + _PICKLE + rb".*xgboost\.",
        (".ubj", ".bst"),
    ),
    _Format(
        "a LightGBM model",
        "convert it with onnxmltools' `convert_lightgbm`",
        rb"tree\r?\nversion=|" + _PICKLE + rb".*lightgbm\.",
    ),
    _Format(
        "a CatBoost model",
        'save it with `save_model(path, format="onnx")`',
        rb"CBM1|" + _PICKLE + rb".*catboost\.",
    ),
    _Format(
        "a PyTorch model",
        "export it with `torch.onnx.export`",
        rb"PK\x03\x04.*/data(\.pkl|/0)|" + _PICKLE + rb".*torch[.\n]",
        (".pt", ".pth", ".pt2", ".ckpt"),
    ),
    _Format(
        "a pickled or saved Python model",
        "convert a scikit-learn model with skl2onnx's `to_onnx`, and XGBoost's or LightGBM's "
        "with onnxmltools",
        _PICKLE + rb".*sklearn\.",
        (".joblib", ".pkl", ".pickle", ".sav", ".skops"),
    ),
    _Format(
        "weights with no graph (safetensors)",
        f"{EXPORT_WITH_OPTIMUM} or `torch.onnx.export`",
        rb'....\0{4}\{".*"data_offsets"',
        (".safetensors",),
    ),
    _Format(
        "a GGUF model", f"take the model that it was made from, and {EXPORT_WITH_OPTIMUM}", b"GGUF"
    ),
    _Format(
        "a TensorFlow Lite model",
        "convert it with `python -m tf2onnx.convert --tflite`",
        b"....TFL3",
    ),
    _Format("a Keras model", "convert it with tf2onnx", suffixes=(".keras", ".h5", ".hdf5")),
    _Format(
        "a TensorFlow model",
        "convert it with `python -m tf2onnx.convert`",
        suffixes=("saved_model.pb", ".graphdef"),
    ),
    _Format(
        "a Core ML model", "convert it with onnxmltools' `convert_coreml`", suffixes=(".mlmodel",)
    ),
    _Format("a Paddle model", "convert it with paddle2onnx", suffixes=(".pdmodel",)),
    _Format(
        "a TensorRT engine",
        "serve the .onnx file that it was built from, with `--execution-providers tensorrt`",
        suffixes=(".plan", ".engine", ".trt"),
    ),
)
# These explain a file that was given as a model. One that only lies in a folder may be anything.
_WRAPPERS = (
    _Format("a Python pickle", "convert its model, as with skl2onnx for scikit-learn's", _PICKLE),
    _Format(
        "an archive", "unpack it", rb"PK\x03\x04|\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar"
    ),
    _Format(
        "a web page",
        "download the file itself, and not the page that shows it",
        rb"(?i)\s*<(!doctype html|html)",
    ),
)


def explain(path: Path) -> str:
    """For a file that does not read as ONNX. Empty if its format is unknown."""
    found = _format_of(path, (*_FORMATS, *_WRAPPERS))
    return f"the file is not an ONNX model but {found.what}; {found.advice}" if found else ""


def unconverted_in(folder: Path) -> Iterator[str]:
    """A remark on each such model with no ONNX twin: in the folder, its versions and its models."""
    paths = _some_entries(folder)
    inner_folders = [each for each in paths if _is_folder(each)]
    for inner in inner_folders:
        entries = _some_entries(inner)
        if parse_version(inner.name):
            paths += entries
        elif not any(_may_be_served(each.name) for each in entries):
            paths += [each for each in entries if each.stem == "model"]
    converted = {each.with_suffix("") for each in paths if each.suffix.lower() == ".onnx"}
    converted.update(inner_folders)
    for path in paths[: 2 * _MAX_EXAMINED_ENTRIES]:
        if path.with_suffix("") not in converted and (found := _format_of(path, _FORMATS)):
            yield f"{path.relative_to(folder)} is {found.what}; {found.advice}"


def _is_folder(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.is_dir()
    return False


def _may_be_served(name: str) -> bool:
    return name.lower().endswith("onnx") or bool(parse_version(name))


def _some_entries(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        names = [each.name for each in itertools.islice(entries, _MAX_EXAMINED_ENTRIES)]
        return [folder / name for name in sorted(names) if not name.startswith(".")]
    return []


def _format_of(path: Path, formats: tuple[_Format, ...]) -> _Format | None:
    try:
        if not path.is_file():  # Reading a pipe would wait.
            return None
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return None
    by_start = [each for each in formats if each.start and re.match(each.start, head, re.S)]
    by_name = [each for each in formats if path.name.lower().endswith(each.suffixes)]
    return min(by_start + by_name, key=lambda each: each in _WRAPPERS, default=None)
