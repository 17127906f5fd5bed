"""What a worker and a model process do alike, from their start by the supervisor to their end."""

import asyncio
import contextlib
import ctypes
import faulthandler
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import uvloop

from onnxserve.control import messages as control
from onnxserve.control.channel import Channel
from onnxserve.control.run_board import map_board
from onnxserve.core.errors import StartupFailed
from onnxserve.runtime.memory import RunMemory, keep_freed_memory
from onnxserve.runtime.options import set_runtime_log
from onnxserve.telemetry.logs import configure_logging, flush_logs

log = logging.getLogger(__name__)

# Takes the channel, the run board, and the supervisor's message of what to be.
Life = Callable[[Channel, memoryview, Any], Awaitable[None]]

_HEARTBEAT_S = 0.25
_HEARTBEATS_BETWEEN_MEMORY_CHECKS = 4
_SWITCH_INTERVAL_S = 0.001
_SWITCH_INTERVAL_BESIDE_LOADS_S = 0.0002
_OBJECTS_BETWEEN_COLLECTIONS = 10_000
_PR_SET_PDEATHSIG = 1


def run(life: Life) -> None:
    """The one argument of the command line is the control channel."""
    uvloop.run(_main(life, int(sys.argv[1])))


async def beat(channel: Channel, memory: RunMemory, each_second: Callable[[], None]) -> None:
    giving_back: asyncio.Task[None] | None = None
    while True:
        for _ in range(_HEARTBEATS_BETWEEN_MEMORY_CHECKS):
            channel.send(control.Heartbeat())
            await asyncio.sleep(_HEARTBEAT_S)
        each_second()
        if (giving_back is None or giving_back.done()) and memory.has_much_to_give_back():
            giving_back = asyncio.create_task(asyncio.to_thread(memory.give_back))


def tune_interpreter(loads_often: bool = False) -> None:
    """Call it once everything is imported and wired."""
    # Imported modules never become garbage; without this, each full collection walks them.
    gc.freeze()
    # Requests in flight alone pass the usual 700, and are freed without the collector.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
    keep_freed_memory()
    # Beside a thread that decodes, the loop waits this long each time that it needs the lock.
    sys.setswitchinterval(_SWITCH_INTERVAL_BESIDE_LOADS_S if loads_often else _SWITCH_INTERVAL_S)


async def _main(life: Life, control_fd: int) -> None:
    channel = await Channel.open(socket.socket(fileno=control_fd))
    setup = await channel.receive()
    if not isinstance(setup, control.Setup):
        return
    with contextlib.suppress(AttributeError):
        # A process that is stuck would not notice the closed channel.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != setup.supervisor_pid:
        return
    channel.file_socket = socket.socket(fileno=setup.file_socket_fd)
    faulthandler.enable(setup.fault_fd)  # Its dump tells the supervisor which thread crashed.
    configure_logging(setup.log_level, setup.log_format)
    set_runtime_log(is_verbose=setup.log_level == "verbose")
    status = 0
    try:
        await life(channel, map_board(setup.run_board_fd), setup.start)
    except* StartupFailed as failures:
        channel.send(control.CannotStart(str(failures.exceptions[0])))
        status = 1
    except* Exception:
        log.exception("process %d failed", os.getpid())
        status = 1
    flush_logs()
    # A normal exit would wait for any load or run that cannot be interrupted.
    os._exit(status)
