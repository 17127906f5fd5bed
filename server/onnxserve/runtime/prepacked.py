"""A model's optimised, pre-packed form, whose weights every worker maps from one file."""

import hashlib
import platform
import re
from collections.abc import Callable
from pathlib import Path

import onnxruntime

from onnxserve.config.model_config import SessionConfig
from onnxserve.control.scratch import locked, remove_abandoned, scratch_folder
from onnxserve.runtime.options import session_options

_MODEL_FILE = "model.onnx"
_SAVING_ENTRIES = {
    "session.optimized_model_external_initializers_file_name": "weights.bin",
    "session.optimized_model_external_initializers_min_size_in_bytes": "1024",
    "session.save_external_prepacked_constant_initializers": "1",
}


def prepacked_copy(
    model_folder: Path,
    config: SessionConfig,
    threads: int,
    open_native: Callable[[onnxruntime.SessionOptions], object],
) -> Path:
    """Writes it in the folder of a model's private copy, unless another worker already has."""
    identity = f"{onnxruntime.__version__} {_cpu_features()} {config}".encode(errors="replace")
    folder = model_folder / f".prepacked-{hashlib.sha256(identity).hexdigest()[:16]}"
    # Not the model's folder itself: an upload holds the lock of that while it is tried out.
    (lock := model_folder / ".prepacking").mkdir(exist_ok=True)
    with locked(lock):
        if not folder.exists():
            remove_abandoned(model_folder)
            with scratch_folder(model_folder) as scratch:
                options = session_options(config, threads, _SAVING_ENTRIES)
                options.optimized_model_filepath = str(scratch / _MODEL_FILE)
                open_native(options)
                scratch.rename(folder)
    return folder / _MODEL_FILE


def _cpu_features() -> str:
    """The packed layout depends on the instruction set."""
    info = Path("/proc/cpuinfo")
    flags = info.exists() and re.search(r"^(?:flags|Features)\s*:.*", info.read_text(), re.M)
    return flags[0] if flags else platform.machine()
