"""Takes a wanted version from its file to a warmed-up model."""

import asyncio
import functools
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from onnxserve.analysis.pruning import prune
from onnxserve.analysis.signature import read_properties, read_signature
from onnxserve.core.control import WantedVersion
from onnxserve.core.errors import LoadFailed, ServeError
from onnxserve.core.made_up_inputs import made_up_inputs
from onnxserve.core.model_info import ModelInfo
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Value
from onnxserve.models.model import Model
from onnxserve.runtime.pool import Pool, open_pool
from onnxserve.scheduling.scheduler import Scheduler
from onnxserve.schemas.model_file import read_outline

log = logging.getLogger(__name__)

# Reads inputs as a config file gives them: nested lists by name. Raises InvalidInput.
SampleReader = Callable[[Mapping[str, Any], Signature], dict[str, Value]]

# Threads start only when needed, and each pool bounds its own, so no model waits for another's.
_MAX_RUN_THREADS = 4096
_MADE_UP_TIMEOUT_S = 2.0
_SAMPLE_TIMEOUT_S = 600.0


class Loader:
    def __init__(self, cpu_budget: int, read_sample: SampleReader) -> None:
        self._cpu_budget = cpu_budget
        self._read_sample = read_sample
        self._run_threads = ThreadPoolExecutor(_MAX_RUN_THREADS, thread_name_prefix="run")

    async def load(self, wanted: WantedVersion) -> Model:
        """Raises LoadFailed."""
        info, pool = await asyncio.to_thread(self._open, wanted)
        model = Model(info, pool, Scheduler(pool, self._run_threads, asyncio.get_running_loop()))
        try:
            await self._warm_up(model, wanted)
        except Exception:
            await model.close()
            raise
        return model

    def _open(self, wanted: WantedVersion) -> tuple[ModelInfo, Pool]:
        outline = read_outline(wanted.path)
        pruner = functools.partial(prune, wanted.path)
        pool = open_pool(wanted.path, outline, wanted.config, self._cpu_budget, pruner)
        signature = read_signature(outline, pool.sessions[0].inferred_outputs())
        for session in pool.sessions:
            session.bind(signature)
        session_info = pool.sessions[0].describe() | {"concurrency": pool.concurrency}
        properties = read_properties(outline)
        return ModelInfo(wanted.name, wanted.version, signature, properties, session_info), pool

    async def _warm_up(self, model: Model, wanted: WantedVersion) -> None:
        signature = model.info.signature
        for number, sample in enumerate(wanted.config.samples, 1):
            try:
                await _try_run(model, self._read_sample(sample, signature), _SAMPLE_TIMEOUT_S)
            except ServeError as error:
                raise LoadFailed(f"sample {number} failed: {error}") from None
        if not wanted.config.samples:
            try:
                await _try_run(model, made_up_inputs(signature), _MADE_UP_TIMEOUT_S)
            except Exception as error:  # Whatever it is, real input may still work.
                log.debug("model '%s' was not warmed up: %s", wanted.name, error)


async def _try_run(model: Model, inputs: dict[str, Value], timeout_s: float) -> None:
    signature = model.info.signature
    signature.check_inputs(inputs)
    await model.scheduler.run(inputs, signature.select_outputs(()), timeout_s)
    if model.working_inputs is None:
        model.working_inputs = inputs
