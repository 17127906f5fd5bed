"""Takes a wanted version from its file to a warmed-up model."""

import asyncio
import functools
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from onnxserve.analysis.pruning import prune
from onnxserve.analysis.signature import read_properties, read_signature
from onnxserve.core.control import WantedVersion
from onnxserve.core.errors import LoadFailed, ServeError
from onnxserve.core.made_up_inputs import made_up_inputs
from onnxserve.core.model_info import ModelInfo
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Value
from onnxserve.models.model import Model
from onnxserve.runtime.failures import plain_reason
from onnxserve.runtime.pool import Pool, open_pool
from onnxserve.scheduling.scheduler import Scheduler
from onnxserve.schemas.model_file import read_outline

log = logging.getLogger(__name__)


class SampleCodec(NamedTuple):
    """A dialect's way with samples, which the worker hands down."""

    # From a config's nested lists to inputs. Raises InvalidInput.
    read: Callable[[Any, Signature], dict[str, Value]]
    # From inputs and their outputs to a request that a person can paste, if it is short.
    write: Callable[[Signature, Mapping[str, Value], Mapping[str, Value]], str | None]


# Threads start only when needed, and each pool bounds its own, so no model waits for another's.
_MAX_RUN_THREADS = 4096
_MADE_UP_TIMEOUT_S = 2.0
_SAMPLE_TIMEOUT_S = 600.0


class Loader:
    def __init__(self, cpu_budget: int, samples: SampleCodec) -> None:
        self._cpu_budget = cpu_budget
        self._samples = samples
        self._run_threads = ThreadPoolExecutor(_MAX_RUN_THREADS, thread_name_prefix="run")

    async def load(self, wanted: WantedVersion) -> Model:
        """Raises LoadFailed."""
        try:
            info, pool = await asyncio.to_thread(self._open, wanted)
        except LoadFailed:
            raise
        except Exception as error:  # No model file may take the other models down.
            log.debug("model '%s' did not load", wanted.name, exc_info=True)
            raise LoadFailed(plain_reason(f"{type(error).__name__}: {error}")) from None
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
                await self._try_run(model, self._samples.read(sample, signature), _SAMPLE_TIMEOUT_S)
            except ServeError as error:
                raise LoadFailed(f"sample {number} failed: {error}") from None
        if not wanted.config.samples:
            try:
                await self._try_run(model, made_up_inputs(signature), _MADE_UP_TIMEOUT_S)
            except Exception as error:  # Whatever it is, real input may still work.
                log.debug("model '%s' was not warmed up: %s", wanted.name, error)

    async def _try_run(self, model: Model, inputs: dict[str, Value], timeout_s: float) -> None:
        signature = model.info.signature
        signature.check_inputs(inputs)
        result = await model.scheduler.run(inputs, signature.select_outputs(()), timeout_s)
        if model.example_body is None:
            model.example_body = self._samples.write(signature, inputs, result.outputs)
