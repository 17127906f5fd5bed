"""A model's sessions, and how many runs they take at once."""

import functools
import itertools
import logging
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from onnxserve.config.gpus import ask_driver_for_count, by_gpu
from onnxserve.config.model_config import GPU_PROVIDERS, ModelConfig, Provider, SessionConfig
from onnxserve.core.element_types import FLOAT32
from onnxserve.core.errors import LoadFailed
from onnxserve.core.value_types import TensorType
from onnxserve.runtime import providers
from onnxserve.runtime.cuda_driver import open_gpu
from onnxserve.runtime.failures import load_failure
from onnxserve.runtime.lane import Lane
from onnxserve.runtime.locales import with_available_locales
from onnxserve.runtime.options import options_in_effect, session_options
from onnxserve.runtime.partial_graphs import PartialGraphs, Pruner
from onnxserve.runtime.prepacked import prepacked_copy
from onnxserve.runtime.session import Session
from onnxserve.runtime.small_graphs import small_session
from onnxserve.runtime.staging import Staging
from onnxserve.runtime.zipmaps import without_zipmaps
from onnxserve.schemas.model_file import all_nodes, read_outline, weights_files
from onnxserve.schemas.onnx_messages import onnx_pb

log = logging.getLogger(__name__)

# Calls what makes a session, when the arena that it is to have is the registered one.
OpenSession = Callable[[Callable[[], onnxruntime.InferenceSession]], onnxruntime.InferenceSession]

# A model this small rarely gains from splitting one run, and a folder may hold hundreds of them.
_SINGLE_THREAD_MODEL_BYTES = 256 * 1024
# There a worker may hold a thousand of this size, and a caller waits for each load.
ON_DEMAND_SMALL_BYTES = 4 * 2**20
# From this size, sessions that have the same weights map them from one pre-packed file.
_SHARED_WEIGHTS_FROM_BYTES = 2**20
# Up to this size, a copy of the weights for each step is a small part of a GPU's memory.
_MAX_SESSION_PER_STEP_BYTES = 256 * 2**20
_CONVOLUTIONS = ("Conv", "ConvTranspose", "FusedConv", "NhwcConv")


@dataclass(frozen=True, slots=True)
class _StepSessions:
    """On CUDA, a convolution keeps its plan for the last shape alone. So each step has its own."""

    first: Session
    open_native: Callable[[], onnxruntime.InferenceSession]
    by_rows: dict[int, Session] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Pool:
    sessions: Sequence[Session]
    concurrency: int
    description: dict[str, Any]  # What is in effect, for metadata.
    crowded_from: int = 2  # With so many runs under way, each does best with one thread.
    lanes: Sequence[Lane] = ()  # For each slot; none where a session is all that a run needs.
    step_sessions: Sequence[_StepSessions] = ()

    def slots(self) -> Sequence[Session | Lane]:
        """One entry for each run that may be under way, spread evenly over the sessions."""
        sessions = self.sessions
        return self.lanes or [sessions[index % len(sessions)] for index in range(self.concurrency)]

    def open_sessions_for(self, rows: int) -> None:
        """Blocks. Raises LoadFailed. It does nothing unless the pool has a session per step."""
        for each in self.step_sessions:
            each.by_rows[rows] = each.first.with_native(each.open_native())

    def drop_sessions_for(self, rows: int) -> None:
        for each in self.step_sessions:
            each.by_rows.pop(rows, None)

    def require_no_gpu_fault(self) -> None:
        """For after warm-up, which lets other failures pass. Raises LoadFailed."""
        for lane in self.lanes:
            if lane.last_fault:
                raise LoadFailed(str(lane.last_fault))

    def close(self) -> None:
        for lane in self.lanes:
            lane.close()
        for each in self.step_sessions:
            each.by_rows.clear()
        for session in self.sessions:
            session.close()


@dataclass(frozen=True, slots=True)
class PoolOpener:
    cpu_budget: int
    shares_weights: bool = False  # With other workers.
    is_on_demand: bool = False
    open_session: OpenSession = operator.call

    def open(
        self, source: Path | bytes, outline: onnx_pb.ModelProto, config: ModelConfig, prune: Pruner
    ) -> Pool:
        """Blocks. Raises LoadFailed."""
        asked = config.session.execution_providers
        providers.require_available(asked)
        size_bytes = _size_bytes(source, outline)
        small_bytes = ON_DEMAND_SMALL_BYTES if self.is_on_demand else _SINGLE_THREAD_MODEL_BYTES
        threads = 1 if size_bytes < small_bytes else self.cpu_budget
        weights_folder = source.parent if isinstance(source, Path) else None
        source = _as_run(source, outline)
        is_on_cpu = [each.name for each in asked] == [providers.CPU_PROVIDER]
        # Threads that share a run wait for each other, and with no core to spare they wait long.
        wants_twin = is_on_cpu and threads > 1 and _leaves_threads_open(config)
        is_large = size_bytes >= max(_SHARED_WEIGHTS_FROM_BYTES, small_bytes)
        should_prepack = is_on_cpu and is_large and (self.shares_weights or wants_twin)

        session_config = config.session
        if session_config.enable_mem_pattern is None:
            # The runtime keeps every plan for good, so callers' shapes would make it grow.
            session_config = replace(session_config, enable_mem_pattern=_has_fixed_shapes(outline))

        on_gpus = by_gpu(config, ask_driver_for_count)
        placed: list[tuple[int | None, ModelConfig]] = [
            (gpu, own) for gpu, own in on_gpus.items() for _ in range(own.pool.sessions or 1)
        ]
        has_convolutions = any(node.op_type in _CONVOLUTIONS for node in all_nodes(outline))
        is_cnn_on_cuda = has_convolutions and asked[0].name == providers.CUDA_PROVIDER
        sessions, step_sessions, description = [], [], {}
        for gpu, own in placed or [(None, config)] * (config.pool.sessions or 1):
            chosen = providers.with_defaults(own.session.execution_providers)
            opener = _SessionOpener(
                session_config, chosen, threads, weights_folder, self.open_session
            )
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
            sessions.append(session := Session(native, parts, twin))
            step_sessions.append(_StepSessions(session, functools.partial(opener.open, source)))
            if gpu is not None:
                session.gpu = open_gpu(gpu)
                session.has_gpu_limit = any("gpu_mem_limit" in each.options for each in chosen)
            if is_cnn_on_cuda:
                _require_convolution(chosen[0])
        least = len(sessions) if is_on_cpu else 2 * len(sessions)
        runs = {gpu: own.pool.concurrency or 1 for gpu, own in on_gpus.items()}
        concurrency = sum(runs.values()) or config.pool.concurrency or max(self.cpu_budget, least)
        binds = _or_default(config.session.io_binding, bool(on_gpus))
        # `gpu_mem_limit` is for each session, so more sessions would multiply it.
        has_room = size_bytes <= _MAX_SESSION_PER_STEP_BYTES and not sessions[0].has_gpu_limit
        has_session_per_step = _or_default(
            config.pool.session_per_step, is_cnn_on_cuda and has_room
        )
        lanes = []
        if on_gpus or binds or config.batching.steps:
            for each in _spread(step_sessions, runs, concurrency):
                staging = Staging(each.first.gpu, config.batching.max_bytes) if binds else None
                lanes.append(Lane(each.first, staging, each.by_rows))
            description |= {"io_binding": binds, "session_per_step": has_session_per_step}
        if on_gpus:
            description["gpus"] = [{"device_id": gpu, "concurrency": runs[gpu]} for gpu in runs]
        return Pool(
            sessions,
            concurrency,
            description | {"sessions": len(sessions), "concurrency": concurrency},
            crowded_from=self.cpu_budget // 2 + 1,
            lanes=lanes,
            step_sessions=step_sessions if has_session_per_step else (),
        )


@dataclass(frozen=True, slots=True)
class _SessionOpener:
    config: SessionConfig
    chosen: Sequence[Provider]
    threads: int
    weights_folder: Path | None
    open_session: OpenSession

    def open(self, source: Path | bytes) -> onnxruntime.InferenceSession:
        entries = {"session.use_env_allocators": "1"} if self.config.enable_cpu_mem_arena else {}
        try:
            native = self._create(source, session_options(self.config, self.threads, entries))
        except Exception as error:  # The runtime's exceptions share no narrower base.
            is_on_gpu = any(each.name in GPU_PROVIDERS for each in self.chosen)
            raise load_failure(error, is_on_gpu) from None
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
        return self.open_session(
            lambda: onnxruntime.InferenceSession(source, options, chosen, enable_fallback=0)
        )


def _spread(
    sessions: Sequence[_StepSessions], runs_by_gpu: dict[int, int], concurrency: int
) -> list[_StepSessions]:
    """One for each lane. Neighbours are on different GPUs, so that few runs reach them all."""
    groups = [
        ([each for each in sessions if each.first.gpu and each.first.gpu.device_id == gpu], runs)
        for gpu, runs in runs_by_gpu.items()
    ] or [(list(sessions), concurrency)]
    lanes = (itertools.islice(itertools.cycle(own), runs) for own, runs in groups)
    return [each for turn in itertools.zip_longest(*lanes) for each in turn if each]


def _require_convolution(cuda: Provider) -> None:
    """The provider starts without cuDNN, and warm-up may be off, or fail before it needs that."""
    if "enable_cudnn" in cuda.options:  # The operator has seen to it.
        return
    node = onnx_pb.NodeProto(op_type="Conv", input=["x", "w"], output=["y"])
    feed = {"x": np.ones((1, 8, 8, 8), np.float32), "w": np.ones((8, 8, 3, 3), np.float32)}
    types = dict.fromkeys(feed, TensorType(FLOAT32, None))
    try:
        small_session([node], types, "y", provider=(cuda.name, dict(cuda.options))).run(None, feed)
    except Exception as error:
        raise load_failure(error, is_on_gpu=True) from None


def _or_default(switch: bool | None, default: bool) -> bool:
    return default if switch is None else switch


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
