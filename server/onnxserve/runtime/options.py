"""Session options, and the state of the onnxruntime installation."""

from importlib import metadata
from pathlib import Path

import onnxruntime

_FATAL_ONLY = 4

# Some failures of a run go to the process-wide logger too, where any caller could make a flood.
onnxruntime.set_default_logger_severity(_FATAL_ONLY)


def session_options(threads: int, weights_folder: Path | None) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    # The default count ignores the affinity mask and the cgroup quota, and pins its threads.
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    # Spinning on between runs burns half a core at twenty small requests a second.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    # Failures arrive as exceptions. Below this level, a loosely declared output warns on each run.
    options.log_severity_level = _FATAL_ONLY
    if weights_folder is not None:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(weights_folder)
        )
    return options


def installation_warning() -> str | None:
    """Says so if the CPU and GPU wheels, which unpack into one folder, are both installed."""
    try:
        metadata.version("onnxruntime")
        metadata.version("onnxruntime-gpu")
    except metadata.PackageNotFoundError:
        return None
    return (
        "both onnxruntime and onnxruntime-gpu are installed, and each overwrites the other's "
        "files; run `pip uninstall -y onnxruntime onnxruntime-gpu`, then install only one"
    )
