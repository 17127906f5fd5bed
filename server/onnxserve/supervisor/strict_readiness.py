"""--strict-readiness: a server that has just started is not ready while any model fails to load.

Only the start counts. Replicas share their models, so were a later failure to count too, one bad
file would take them all out of service, although each still serves what it had.
"""

import asyncio
import logging

from onnxserve.config.settings import Settings
from onnxserve.core.errors import quoted_list
from onnxserve.supervisor.rollout import Rollout

log = logging.getLogger(__name__)

_INTERVAL_S = 0.25


def hold_until_loaded(rollout: Rollout, settings: Settings) -> asyncio.Task[None] | None:
    """Call it before serving begins, and keep the task."""
    # Such a server is ready with no model, since it is there to be told which to load.
    if _has_loaded_all(rollout) or (settings.is_explicit and not rollout.records):
        return None
    if failed := [name for name, record in rollout.records.items() if record.problems()]:
        log.warning(
            "not ready until these load or go (--strict-readiness): %s", quoted_list(failed)
        )
    rollout.is_held_back = True
    return asyncio.create_task(_release(rollout))


async def _release(rollout: Rollout) -> None:
    while not _has_loaded_all(rollout):
        await asyncio.sleep(_INTERVAL_S)
    log.info("no model fails to load, so the server is ready")
    rollout.is_held_back = False
    await rollout.begin_serving()


def _has_loaded_all(rollout: Rollout) -> bool:
    records = [record for record in rollout.records.values() if record.listing]
    return bool(records) and not any(each.next_step() or each.problems() for each in records)
