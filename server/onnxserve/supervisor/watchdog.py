"""Kills a process whose event loop has stopped, or whose memory has run away."""

import asyncio
import time
from typing import NamedTuple

from onnxserve.supervisor.blame import MEMORY_LIMIT, STUCK_LOOP
from onnxserve.supervisor.child_process import ChildProcess
from onnxserve.supervisor.fleet import Fleet
from onnxserve.supervisor.ledger import Ledger
from onnxserve.telemetry.process_memory import private_memory_bytes

# Memory can be filled at some gigabytes a second.
_INTERVAL_S = 0.1
_TICKS_BETWEEN_REPORTS = 20
_IMPORT_ALLOWANCE_S = 120.0


class MemoryLimits(NamedTuple):
    worker_bytes: int
    model_process_bytes: int  # With the tensors that it shares with workers.
    total_bytes: int  # Workers' limits add up to this, so it matters only with model processes.


async def watch(fleet: Fleet, ledger: Ledger, limits: MemoryLimits, stuck_timeout_s: float) -> None:
    awake_since = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        while True:
            for _ in range(_TICKS_BETWEEN_REPORTS):
                before = time.monotonic()
                await asyncio.sleep(_INTERVAL_S)
                now = time.monotonic()
                if now - before > stuck_timeout_s / 2:
                    # It was the supervisor, or the whole container, that stood still.
                    awake_since = now
                model_processes = fleet.model_processes.processes()
                held_bytes = {
                    each: private_memory_bytes(each.pid) + each.shared_memory_bytes()
                    for each in (*fleet.workers, *model_processes)
                    if not each.is_in_this_process
                }
                for process in over_limits(held_bytes, model_processes, limits):
                    process.kill(MEMORY_LIMIT)
                for process in held_bytes:
                    heard_at = process.last_heard_at or process.started_at + _IMPORT_ALLOWANCE_S
                    if now - max(heard_at, awake_since) > stuck_timeout_s:
                        process.kill(STUCK_LOOP)
            # So that a crash loses no more than the last moments' statistics.
            tasks.create_task(ledger.refresh(fleet.children()))


def over_limits(
    held_bytes: dict[ChildProcess, int], model_processes: list[ChildProcess], limits: MemoryLimits
) -> list[ChildProcess]:
    over = [
        each
        for each, held in held_bytes.items()
        if held > (limits.model_process_bytes if each in model_processes else limits.worker_bytes)
    ]
    if over or not model_processes or sum(held_bytes.values()) <= limits.total_bytes:
        return over
    # The largest may only have large weights. One that was killed a moment ago is chosen again.
    return [
        max(
            held_bytes,
            key=lambda it: (bool(it.killed_for), held_bytes[it] - it.loaded_memory_bytes),
        )
    ]
