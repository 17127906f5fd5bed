"""The supervisor's handle on one worker."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from dataclasses import dataclass
from typing import Self

from onnxserve.core import control

_WORKER_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    # numpy's BLAS would start a thread for each core, and the server never calls it.
    "OPENBLAS_NUM_THREADS": "1",
}


@dataclass(slots=True)
class WorkerProcess:
    channel: control.Channel
    _process: asyncio.subprocess.Process

    @classmethod
    async def spawn(cls, start: control.Start) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                # With -P, a file in the working directory cannot stand in for a module.
                *(sys.executable, "-P", "-m", "onnxserve.worker", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), start.http_socket_fd),
                env={"GRPC_VERBOSITY": "NONE"} | os.environ | _WORKER_ENVIRONMENT,
                # Ctrl+C then reaches only the supervisor, which decides what follows.
                process_group=0,
            )
        channel = await control.Channel.open(ours)
        channel.send(start)
        return cls(channel, process)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def ended(self) -> str:
        """Waits for the process to end, and says how it did."""
        code = await self._process.wait()
        self.channel.close()
        return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
