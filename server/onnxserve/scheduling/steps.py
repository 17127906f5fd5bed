"""Warms up the few sizes that a model's batches are rounded to. For the event loop only."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping, Sequence

from onnxserve.config.model_config import ModelConfig
from onnxserve.core.errors import Unavailable
from onnxserve.core.tensors import Value, total_bytes
from onnxserve.runtime.pool import Pool
from onnxserve.scheduling.merging import Merger, Steps
from onnxserve.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)

_TIMEOUT_S = 60.0
# Runs that start together take different lanes, unless one is over before the next has begun.
_MAX_TRIES = 4


def wanted_steps(config: ModelConfig) -> list[int]:
    max_rows, given = config.batching.max_rows, config.batching.steps
    if given is None:
        powers = [2**power for power in range(max_rows.bit_length())]
        given = (*powers, max_rows) if config.is_on_gpu else ()
    return sorted({rows for rows in given if rows <= max_rows})


async def warm_up_steps(
    name: str,
    config: ModelConfig,
    pool: Pool,
    scheduler: Scheduler,
    output_names: Sequence[str],
    merger: Merger,
    request: Mapping[str, Value],
) -> None:
    """Gives `merger`, whose merging has proved safe, the steps that such a request can take."""
    if not (wanted := wanted_steps(config)) or not (extent := merger.extent(request, ())):
        return
    max_bytes, row_bytes = config.batching.max_bytes, total_bytes(request) / extent.rows
    steps = []
    # The largest first, so that the buffers, the arena and TensorRT's profile grow only once.
    for rows in reversed(wanted):
        try:
            if rows * row_bytes <= max_bytes:  # Otherwise it is for smaller requests alone.
                await asyncio.to_thread(pool.open_sessions_for, rows)
                inputs = merger.with_rows(request, rows)
                # A probe may come under load. A full queue says nothing against the step, and
                # leaving it out would limit the batches for good.
                with contextlib.suppress(Unavailable):
                    await _run_on_each_lane(pool, scheduler, inputs, output_names, rows)
            steps.append(rows)
        except Exception as error:  # Whatever it is, the model serves without this step.
            log.warning("model '%s': batches are not rounded to %d rows: %s", name, rows, error)
            await asyncio.to_thread(pool.drop_sessions_for, rows)
    pool.description["batch_steps"] = sorted(steps)
    merger.steps = Steps(sorted(steps), max_bytes) if steps else None


async def _run_on_each_lane(
    pool: Pool,
    scheduler: Scheduler,
    inputs: Mapping[str, Value],
    output_names: Sequence[str],
    rows: int,
) -> None:
    for _ in range(_MAX_TRIES):
        runs = (scheduler.run_own(inputs, output_names, _TIMEOUT_S, rows) for _ in pool.lanes)
        for outcome in await asyncio.gather(*runs, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        if all(rows in lane.warm_rows for lane in pool.lanes):
            return
