"""A model's sessions, and how many runs they take at once."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnxruntime

from onnxserve.config.model_config import ModelConfig, Provider, SessionConfig
from onnxserve.core.errors import LoadFailed
from onnxserve.runtime import providers
from onnxserve.runtime.failures import load_failure
from onnxserve.runtime.locales import with_available_locales
from onnxserve.runtime.options import options_in_effect, session_options
from onnxserve.runtime.partial_graphs import PartialGraphs, Pruner
from onnxserve.runtime.prepacked import prepacked_copy
from onnxserve.runtime.session import Session
from onnxserve.runtime.zipmaps import without_zipmaps
from onnxserve.schemas.model_file import read_outline, weights_files
from onnxserve.schemas.onnx_messages import onnx_pb

log = logging.getLogger(__name__)

# A model this small rarely gains from splitting one run, and a folder may hold hundreds of them.
_SINGLE_THREAD_MODEL_BYTES = 256 * 1024
# From this size, sessions that have the same weights map them from one pre-packed file.
_SHARED_WEIGHTS_FROM_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class Pool:
    sessions: Sequence[Session]
    concurrency: int
    description: dict[str, Any]  # What is in effect, for metadata.
    crowded_from: int = 2  # With so many runs under way, each does best with one thread.

    def slots(self) -> list[Session]:
        """One entry for each run that may be under way, spread evenly over the sessions."""
        return [self.sessions[index % len(self.sessions)] for index in range(self.concurrency)]

    def close(self) -> None:
        for session in self.sessions:
            session.close()


@dataclass(frozen=True, slots=True)
class PoolOpener:
    cpu_budget: int
    shares_weights: bool = False  # With other workers.

    def open(
        self, source: Path | bytes, outline: onnx_pb.ModelProto, config: ModelConfig, prune: Pruner
    ) -> Pool:
        """Blocks. Raises LoadFailed."""
        asked = config.session.execution_providers
        providers.require_available(asked)
        size_bytes = _size_bytes(source, outline)
        threads = 1 if size_bytes < _SINGLE_THREAD_MODEL_BYTES else self.cpu_budget
        weights_folder = source.parent if isinstance(source, Path) else None
        source = _as_run(source, outline)
        is_on_cpu = [each.name for each in asked] == [providers.CPU_PROVIDER]
        # Threads that share a run wait for each other, and with no core to spare they wait long.
        wants_twin = is_on_cpu and threads > 1 and _leaves_threads_open(config)
        is_large = size_bytes >= _SHARED_WEIGHTS_FROM_BYTES
        should_prepack = is_on_cpu and is_large and (self.shares_weights or wants_twin)

        session_config = config.session
        if session_config.enable_mem_pattern is None:
            # The runtime keeps every plan for good, so callers' shapes would make it grow.
            session_config = replace(session_config, enable_mem_pattern=_has_fixed_shapes(outline))

        sessions, description = [], {}
        for chosen in providers.providers_per_session(
            asked, config.pool, providers.count_gpus(asked)
        ):
            opener = _SessionOpener(session_config, chosen, threads, weights_folder)
            packed = opener.open_prepacked(source) if should_prepack else None
            native = packed or opener.open(source)
            twin, alone = None, replace(opener, threads=1)
            if wants_twin and (packed or not is_large):
                twin = alone.open_prepacked(source) if packed else alone.open(source)
            description = options_in_effect(native, config.session) | {
                "prepacked": bool(packed),
                "one_thread_when_busy": bool(twin),
            }
            # Other providers can take minutes to compile a graph, which no request should wait for.
            parts = PartialGraphs(prune, opener.open_part) if is_on_cpu else None
            sessions.append(Session(native, parts, twin))
        least = len(sessions) if is_on_cpu else 2 * len(sessions)
        concurrency = config.pool.concurrency or max(self.cpu_budget, least)
        return Pool(
            sessions,
            concurrency,
            description | {"sessions": len(sessions), "concurrency": concurrency},
            crowded_from=self.cpu_budget // 2 + 1,
        )


@dataclass(frozen=True, slots=True)
class _SessionOpener:
    config: SessionConfig
    chosen: Sequence[Provider]
    threads: int
    weights_folder: Path | None

    def open(self, source: Path | bytes) -> onnxruntime.InferenceSession:
        entries = {"session.use_env_allocators": "1"} if self.config.enable_cpu_mem_arena else {}
        try:
            native = self._create(source, session_options(self.config, self.threads, entries))
        except Exception as error:  # The runtime's exceptions share no narrower base.
            raise load_failure(error) from None
        providers.require_in_effect(self.chosen, native.get_providers())
        return native

    def open_part(self, model: bytes) -> onnxruntime.InferenceSession:
        return self.open(_as_run(model, read_outline(model)))

    def open_prepacked(self, source: Path | bytes) -> onnxruntime.InferenceSession | None:
        if self.weights_folder:
            save = functools.partial(self._create, source)
            try:
                return self.open(
                    prepacked_copy(self.weights_folder, self.config, self.threads, save)
                )
            except Exception as error:  # A plain load follows, and says so if it fails too.
                log.debug("no pre-packed form of the model: %s", error)
        return None

    def _create(
        self, source: Path | bytes, options: onnxruntime.SessionOptions
    ) -> onnxruntime.InferenceSession:
        if isinstance(source, bytes) and self.weights_folder:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(self.weights_folder))
        chosen = [(each.name, dict(each.options)) for each in self.chosen]
        return onnxruntime.InferenceSession(source, options, chosen, enable_fallback=0)


def _as_run(source: Path | bytes, outline: onnx_pb.ModelProto) -> Path | bytes:
    return without_zipmaps(with_available_locales(source, outline), outline)


def _leaves_threads_open(config: ModelConfig) -> bool:
    """Some sums round by the number of threads, and `batching: off` is bit for bit."""
    return (
        not config.session.intra_op_num_threads
        and config.session.execution_mode == "sequential"
        and config.pool.concurrency != 1
        and config.batching.mode != "off"
    )


def _has_fixed_shapes(outline: onnx_pb.ModelProto) -> bool:
    tensors = (value.type.tensor_type for value in outline.graph.input)
    return all(
        each.HasField("shape") and all(size.dim_value > 0 for size in each.shape.dim)
        for each in tensors
    )


def _size_bytes(source: Path | bytes, outline: onnx_pb.ModelProto) -> int:
    locations = weights_files(outline)
    if isinstance(source, Path):
        return sum(
            path.stat().st_size for path in (source, *map(source.parent.joinpath, locations))
        )
    if locations:  # The runtime would look for them in the working directory.
        raise LoadFailed("a model given as bytes cannot name external weights files")
    return len(source)
