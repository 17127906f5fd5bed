"""Keeps work that would take over about a millisecond off the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from onnxserve.core.tensors import INLINE_BYTES

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_VAST_BYTES = 4 * 2**20
# Such work mostly holds the interpreter's lock, so more threads would only keep the loop from it.
# Each loop has one for vast pieces of work and one for the rest, which never waits behind them.
_threads: dict[tuple[asyncio.AbstractEventLoop, bool], ThreadPoolExecutor] = {}


def is_vast(work_bytes: int) -> bool:
    return work_bytes > _VAST_BYTES


async def joined(pieces: Sequence[bytes | memoryview]) -> bytes:
    """Joining lets go of the interpreter's lock, so a large body need not hold the loop."""
    if sum(map(len, pieces)) <= _VAST_BYTES:
        return b"".join(pieces)
    return await asyncio.to_thread(lambda: b"".join(list(map(bytes, pieces))))


async def run_sized(
    work_bytes: int, work: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """`work_bytes` is the size of a JSON body that would take as long."""
    if work_bytes <= INLINE_BYTES:
        return work(*arguments)
    return await run_in_thread(work_bytes, work, *arguments)


async def run_in_thread(
    work_bytes: int, work: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    loop = asyncio.get_running_loop()
    if (key := (loop, is_vast(work_bytes))) not in _threads:
        _threads[key] = ThreadPoolExecutor(1, "codec")
    return await loop.run_in_executor(_threads[key], work, *arguments)


def close_threads(loop: asyncio.AbstractEventLoop) -> None:
    """Blocks until the work that is under way has ended."""
    for for_vast in (False, True):
        if thread := _threads.pop((loop, for_vast), None):
            thread.shutdown(cancel_futures=True)
