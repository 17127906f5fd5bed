"""Takes a build from its file to a warmed-up model."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxserve.analysis.batch_layout import BatchLayout
from onnxserve.analysis.batchability import read_layout
from onnxserve.analysis.categories import known_categories
from onnxserve.analysis.precision import rounding_of
from onnxserve.analysis.pruning import pruner_of
from onnxserve.analysis.signature import read_properties, read_signature
from onnxserve.analysis.steady_cost import cost_follows_from_shapes
from onnxserve.config.model_config import ModelConfig
from onnxserve.control.messages import Build
from onnxserve.core.errors import InvalidInput, LoadFailed
from onnxserve.core.signature import Signature
from onnxserve.models.adapter import Adapter
from onnxserve.models.config_warnings import config_warnings
from onnxserve.models.fingerprint import fingerprint
from onnxserve.models.info import ModelInfo, Task
from onnxserve.models.memory_estimate import graph_bytes
from onnxserve.models.model import Model
from onnxserve.models.public_signature import public_signature, served_signature
from onnxserve.models.state import read_state
from onnxserve.models.state_text import described_state
from onnxserve.models.triton_tensors import completed
from onnxserve.models.warm_up import ConfigValues, public_example_body, warm_up
from onnxserve.runtime.failures import plain_reason
from onnxserve.runtime.memory import RunMemory
from onnxserve.runtime.pool import ON_DEMAND_SMALL_BYTES, Pool, PoolOpener
from onnxserve.runtime.providers import CPU_PROVIDER
from onnxserve.scheduling.admission import Admission
from onnxserve.scheduling.batcher import Batcher
from onnxserve.scheduling.brief_runs import BriefRuns
from onnxserve.scheduling.job import Job
from onnxserve.scheduling.run_threads import RunThreads
from onnxserve.scheduling.scheduler import Scheduler
from onnxserve.scheduling.sequence_scheduler import SequenceScheduler
from onnxserve.scheduling.sequence_table import SequenceTable
from onnxserve.scheduling.state_layout import StateLayout
from onnxserve.scheduling.steps import warm_up_steps
from onnxserve.schemas.model_file import read_outline
from onnxserve.schemas.onnx_messages import onnx_pb

log = logging.getLogger(__name__)

# Loading a file this large leaves freed memory behind that is worth returning.
_TIDY_AFTER_BYTES = 4 * 2**20

# It takes the model file's path, its signature and its properties.
LoadTask = Callable[[Path, Signature, Mapping[str, str], ModelConfig], Task]


@contextlib.contextmanager
def as_load_failure(build: Build) -> Iterator[None]:
    """Whatever goes wrong: no model may take the others down."""
    try:
        yield
    except LoadFailed:
        raise
    except Exception as error:
        log.debug("model '%s' did not load", build.name, exc_info=True)
        raise LoadFailed(plain_reason(f"{type(error).__name__}: {error}")) from None


@dataclass(frozen=True, slots=True)
class Loader:
    opener: PoolOpener
    threads: RunThreads
    memory: RunMemory
    at_end_of_turn: Callable[[Callable[[], None]], None]
    values: ConfigValues
    load_task: LoadTask
    default_queue_bytes: int
    on_gpu_lost: Callable[[int], None]  # Called by a lane's thread, with the build's serial.
    on_start: Callable[[Sequence[Job]], None] | None = None  # As the scheduler's.

    async def load(self, build: Build) -> Model:
        """Raises LoadFailed."""
        with as_load_failure(build):
            return await self._load(build)

    async def _load(self, build: Build) -> Model:
        outline, pool = await asyncio.to_thread(self._open, build)
        for lane in pool.lanes:
            lane.on_gpu_lost = functools.partial(self.on_gpu_lost, build.serial)
        queue = build.config.queue
        admission = Admission(
            queue.max_requests, queue.max_bytes or self.default_queue_bytes, pool.concurrency
        )
        start_thread = functools.partial(self.threads.start, build.serial)
        scheduler = (SequenceScheduler if build.config.has_state else Scheduler)(
            pool, admission, self.memory, start_thread, self.at_end_of_turn, on_start=self.on_start
        )
        try:
            model, batcher = await asyncio.to_thread(
                self._assemble, build, outline, pool, scheduler
            )
            if build.config.warmup:
                await warm_up(model, self.values, len(pool.sessions))
                if self.opener.is_on_demand and build.size_bytes < ON_DEMAND_SMALL_BYTES:
                    batcher.probe_once_busy(model.info.made_up_shapes)
                else:
                    await batcher.probe_with_synthetic_rows(model.info.made_up_shapes)
            public_example = model.public_example(await public_example_body(model, self.values))
            model.info = replace(model.info, public_example=public_example)
            pool.require_no_gpu_fault()
        except Exception:
            await scheduler.wait_until_idle()
            await asyncio.to_thread(pool.close)
            raise
        if build.path.stat().st_size > _TIDY_AFTER_BYTES:
            await asyncio.to_thread(self.memory.give_back)
        return model

    def _open(self, build: Build) -> tuple[onnx_pb.ModelProto, Pool]:
        outline = read_outline(build.path)
        pruner = pruner_of(build.path, outline)
        with self.memory.blocks_apart() if self.opener.is_on_demand else contextlib.nullcontext():
            return outline, self.opener.open(build.path, outline, build.config, pruner)

    def _assemble(
        self, build: Build, outline: onnx_pb.ModelProto, pool: Pool, scheduler: Scheduler
    ) -> tuple[Model, Batcher]:
        graph = read_signature(outline, pool.sessions[0].inferred_outputs())
        for session in pool.sessions:
            session.bind(graph)
        whole, swapped_axes, state = graph, None, None
        if isinstance(scheduler, SequenceScheduler):
            filled, graph, whole = read_state(graph, build.config)
            swapped_axes = filled.swapped_inputs | filled.swapped_outputs
            state = self._bind_state(build, scheduler, filled, has_lanes=bool(pool.lanes))
        config = completed(build.config, graph)
        signature, properties = public_signature(graph, config), read_properties(outline)
        task = self.load_task(build.path, signature, properties, config)
        signature = served_signature(signature, config, task)
        try:
            adapter = Adapter(signature, graph, config, self.values.read_defaults(signature))
        except InvalidInput as error:
            raise LoadFailed(f"defaults: {error}") from None
        layout = read_layout(outline, whole, config.batching, swapped_axes)
        layout = layout._replace(rounding=rounding_of(outline, config.session))
        batcher = Batcher(build.name, config.batching, layout, whole, scheduler)
        batcher.on_safe = functools.partial(
            warm_up_steps, build.name, config, pool, scheduler, whole.select_outputs(())
        )
        if not pool.lanes and _may_run_on_loop(config, outline, whole, layout):
            run_here = functools.partial(self.threads.run_here, build.serial)
            scheduler.brief_runs = BriefRuns(run_here)
        info = ModelInfo(
            build.name,
            build.version,
            fingerprint(build, outline),
            signature,
            properties,
            pool.description,
            config,
            batcher.verdict,
            build.placement,
            task,
            known_categories(outline, signature),
            has_state=config.has_state,
            state=state,
        )

        async def release() -> None:
            await batcher.wait_until_idle()
            await scheduler.wait_until_idle()
            await asyncio.to_thread(pool.close)
            scheduler.forget_hooks()

        model = Model(info, adapter, scheduler, release)
        model.memory_bytes = graph_bytes(build, outline, pool)
        model.warnings += config_warnings(info, graph, layout)
        return model, batcher

    def _bind_state(
        self, build: Build, scheduler: SequenceScheduler, layout: StateLayout, has_lanes: bool
    ) -> dict[str, Any]:
        """Gives its description."""
        limits = build.config.sequences
        max_bytes = limits.max_bytes or self.default_queue_bytes
        table = SequenceTable(build.name, limits, max_bytes, lambda: scheduler.statistics.sequences)
        scheduler.bind(layout, table, has_lanes)
        return described_state(layout, build.config, max_bytes)


def _may_run_on_loop(
    config: ModelConfig, outline: onnx_pb.ModelProto, graph: Signature, layout: BatchLayout
) -> bool:
    providers = [each.name for each in config.session.execution_providers]
    return (
        providers == [CPU_PROVIDER]
        and not config.session.custom_op_libraries
        and not config.batching.max_delay_ms
        # Where rows may mix, a merged run can cost far more than its members do alone.
        and not (config.batching.mode == "on" and layout.obstacle)
        and cost_follows_from_shapes(outline, graph)
    )
