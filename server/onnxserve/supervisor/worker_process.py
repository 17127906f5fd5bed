"""The supervisor's handle on one worker."""

import asyncio
import contextlib
import dataclasses
import os
import signal
import socket
import sys
import time
from typing import Self

from onnxserve.control import messages as control
from onnxserve.control.channel import Channel
from onnxserve.control.run_board import map_board, new_board_fd
from onnxserve.telemetry.logs import open_relay

_WORKER_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    # numpy's BLAS would start a thread for each core, and the server never calls it.
    "OPENBLAS_NUM_THREADS": "1",
}


class WorkerProcess:
    def __init__(
        self, process: asyncio.subprocess.Process, channel: Channel, board: memoryview
    ) -> None:
        self.pid = process.pid
        self.channel = channel
        self.started_at = time.monotonic()
        self.last_heard_at: float | None = None  # None while it is still importing.
        self.is_accepting = False
        self.is_leaving = False  # It is being replaced, or has been told to drain.
        self.loaded: dict[int, control.Loaded] = {}
        self.loading_serial: int | None = None
        self.killed_for = ""  # Why the supervisor killed it, if it did.
        self._process = process
        self._board = board

    @classmethod
    async def spawn(cls, start: control.Start) -> Self:
        # Settings, and so secrets, reach a worker only through the channel.
        inherited = {
            key: each for key, each in os.environ.items() if not key.startswith("ONNXSERVE_")
        }
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as fds:
            fds.callback(os.close, board_fd := new_board_fd())
            fds.callback(os.close, log_fd := open_relay())
            board = map_board(board_fd)
            process = await asyncio.create_subprocess_exec(
                # With -P, a file in the working directory cannot stand in for a module.
                *(sys.executable, "-P", "-m", "onnxserve.worker", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log_fd,
                stderr=log_fd,
                pass_fds=(theirs.fileno(), start.http_socket_fd, start.grpc_socket_fd, board_fd),
                env={"GRPC_VERBOSITY": "NONE"} | inherited | _WORKER_ENVIRONMENT,
                # Ctrl+C then reaches only the supervisor, which decides what follows.
                process_group=0,
            )
        channel = await Channel.open(ours)
        channel.send(dataclasses.replace(start, run_board_fd=board_fd))
        return cls(process, channel, board)

    def running_serials(self) -> set[int]:
        return set(self._board) - {0}

    def kill(self, reason: str = "") -> None:
        self.killed_for = self.killed_for or reason
        # Not `Process.kill`, which may reap the child behind asyncio's back and lose its status.
        with contextlib.suppress(ProcessLookupError):
            if self._process.returncode is None:
                os.kill(self.pid, signal.SIGKILL)

    async def ended(self) -> str:
        """Waits for the process to end, and gives its signal's name or its exit status."""
        code = await self._process.wait()
        with contextlib.suppress(ValueError):
            return signal.Signals(-code).name
        return f"exit status {code}"
