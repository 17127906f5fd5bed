"""Tells a build from any other that could answer differently, on whichever replica it runs."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from onnxserve.config.task_files import COPIED_TASK_FOLDER
from onnxserve.control.messages import Build
from onnxserve.schemas.model_file import weights_files
from onnxserve.schemas.onnx_messages import onnx_pb

_KEYS_THAT_SHAPE_ANSWERS = (
    *("labels", "defaults", "aliases", "features", "task", "text", "default_text", "image"),
    *("max_batch_size", "triton_inputs", "triton_outputs"),
)


def fingerprint(build: Build, outline: onnx_pb.ModelProto) -> str:
    """Blocks. It reads the files' contents, since their times differ from one copy to the next."""
    folder = build.path.parent
    weights = [folder / location for location in sorted(weights_files(outline))]
    return _digest(build, (build.path, *weights, *sorted((folder / COPIED_TASK_FOLDER).rglob("*"))))


def folder_fingerprint(build: Build, folder: Path) -> str:
    """Blocks. Of an ensemble or a Python model, less the models that it runs."""
    config = build.config
    paths = sorted(each for each in folder.rglob("*") if "__pycache__" not in each.parts)
    return _digest(build, paths, config.inputs, config.outputs, config.ensemble)


def joined_fingerprint(parts: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def _digest(build: Build, paths: Iterable[Path], *more: object) -> str:
    settings = [*(getattr(build.config, key) for key in _KEYS_THAT_SHAPE_ANSWERS), *more]
    settings += filter(None, (build.config.state, build.config.triton_sequences))
    digest = hashlib.sha256(repr(settings).encode(errors="replace"))
    for path in paths:
        if path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
