"""A model's sessions, and how many runs they take at once."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from onnxserve.core.errors import LoadFailed
from onnxserve.core.model_config import ModelConfig
from onnxserve.runtime.failures import load_failure
from onnxserve.runtime.locales import with_available_locales
from onnxserve.runtime.options import session_options
from onnxserve.runtime.partial_graphs import PartialGraphs, Pruner
from onnxserve.runtime.session import Session
from onnxserve.schemas.model_file import read_outline, weights_files
from onnxserve.schemas.onnx_messages import onnx_pb

# A model this small rarely gains from splitting one run, and a folder may hold hundreds of them.
_SINGLE_THREAD_MODEL_BYTES = 256 * 1024


@dataclass(frozen=True, slots=True)
class Pool:
    sessions: Sequence[Session]
    concurrency: int

    def slots(self) -> list[Session]:
        """One entry for each run that may be under way, spread evenly over the sessions."""
        return [self.sessions[index % len(self.sessions)] for index in range(self.concurrency)]

    def close(self) -> None:
        for session in self.sessions:
            session.close()


def open_pool(
    source: Path | bytes,
    outline: onnx_pb.ModelProto,
    config: ModelConfig,
    cpu_budget: int,
    prune: Pruner,
) -> Pool:
    """Blocks. Raises LoadFailed."""
    has_weights_files = bool(weights_files(outline))
    if isinstance(source, bytes) and has_weights_files:
        # The runtime would look for them in the working directory.
        raise LoadFailed("a model given as bytes cannot name external weights files")
    size_bytes = len(source) if isinstance(source, bytes) else source.stat().st_size
    is_small = size_bytes < _SINGLE_THREAD_MODEL_BYTES and not has_weights_files
    weights_folder = source.parent if isinstance(source, Path) else None
    open_native = functools.partial(_open_native, 1 if is_small else cpu_budget, weights_folder)
    session = Session(open_native(source, outline), PartialGraphs(prune, open_native))
    return Pool([session], config.concurrency or cpu_budget)


def _open_native(
    threads: int,
    weights_folder: Path | None,
    source: Path | bytes,
    outline: onnx_pb.ModelProto | None = None,
) -> onnxruntime.InferenceSession:
    source = with_available_locales(source, outline or read_outline(source))
    options = session_options(threads, weights_folder if isinstance(source, bytes) else None)
    try:
        return onnxruntime.InferenceSession(
            source, options, ["CPUExecutionProvider"], enable_fallback=0
        )
    except Exception as error:  # The runtime's exceptions share no narrower base.
        raise load_failure(error) from None
