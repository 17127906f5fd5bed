"""The supervisor's handle on one worker or model process."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol, Self

from onnxserve.config.settings import Settings
from onnxserve.control import messages as control
from onnxserve.control import run_board
from onnxserve.control.channel import Channel
from onnxserve.telemetry.logs import open_relay

_DEFAULT_ENVIRONMENT = {
    "GRPC_VERBOSITY": "NONE",
    # Each call has one text, so the library's pool of threads would only sit idle.
    "TOKENIZERS_PARALLELISM": "false",
}
_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    # numpy's BLAS would start a thread for each core, and the server never calls it.
    "OPENBLAS_NUM_THREADS": "1",
}
# In faulthandler's dump, with the first letters of its words for each signal.
_CRASHED_THREAD = re.compile(rb"error: (\w\w).*?Current thread 0x([0-9a-f]+) ", re.S)
_SIGNALS = {b"Ab": "SIGABRT", b"Bu": "SIGBUS", b"Fl": "SIGFPE", b"Il": "SIGILL", b"Se": "SIGSEGV"}
_DUMP_PIECE_BYTES = 2**16


class Process(Protocol):
    pid: int

    def kill(self) -> None:
        """Does nothing once it has ended."""

    async def wait(self) -> int:
        """Its exit status, or minus the number of its signal."""


class _Spawned:
    """asyncio's own class needs a child watcher from the event loop policy, which in an engine is
    another program's, and may have none.
    """

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.pid = process.pid
        self._process = process
        self._has_ended = asyncio.Event()
        self._waiter = threading.Thread(
            target=self._reap, args=(asyncio.get_running_loop(),), name="waiter", daemon=True
        )
        self._waiter.start()

    def kill(self) -> None:
        self._process.kill()

    async def wait(self) -> int:
        await self._has_ended.wait()
        self._waiter.join()
        return self._process.returncode

    def _reap(self, loop: asyncio.AbstractEventLoop) -> None:
        self._process.wait()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self._has_ended.set)


class ChildProcess:
    def __init__(
        self, process: Process, channel: Channel, board: memoryview, fault_fd: int | None = None
    ) -> None:
        self.pid = process.pid
        self.channel = channel
        self.started_at = time.monotonic()
        self.last_heard_at: float | None = None  # None while it is still importing.
        self.is_accepting = False
        self.is_leaving = False  # It is being replaced, or has been told to drain.
        self.loaded: dict[int, control.Loaded] = {}
        self.described: dict[int, tuple[bytes, ...]] = {}  # To a worker, until it releases them.
        self.loading_serial: int | None = None
        self.loaded_memory_bytes = 0  # What it held after its last load.
        self.shared_memory_fds: dict[int, int] = {}  # Of a model process's links, by worker's pid.
        self.killed_for = ""  # Why the supervisor killed it, if it did.
        # Where a fatal signal struck one of Python's threads, that thread.
        self.crashed_thread: int | None = None
        self.fatal_signal = ""
        self.is_explained = False  # It has said itself which model is the cause of its end.
        self.is_shadow = False  # It holds a shadow, and nothing else.
        self.on_crashed_thread: Callable[[], None] = lambda: None
        self._process = process
        self._board = board
        self._fault_fd = fault_fd
        self._dump = b""
        if fault_fd is not None:
            os.set_blocking(fault_fd, False)
            asyncio.get_running_loop().add_reader(fault_fd, self._read_dump)

    @property
    def is_in_this_process(self) -> bool:
        """As an engine's worker is."""
        return self.pid == os.getpid()

    @classmethod
    async def spawn(
        cls, module: str, settings: Settings, start: object, more_fds: Sequence[int] = ()
    ) -> Self:
        """Raises OSError."""
        # Settings, and so secrets, reach a child only through the channel.
        inherited = {
            key: each for key, each in os.environ.items() if not key.startswith("ONNXSERVE_")
        }
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            (control_end, their_control), (file_end, their_file) = (
                (ours.enter_context(own), theirs.enter_context(other).fileno())
                for own, other in (socket.socketpair() for _ in range(2))
            )
            fault_fd, their_fault = os.pipe()
            ours.callback(os.close, fault_fd)
            theirs.callback(os.close, their_fault)
            theirs.callback(os.close, board_fd := run_board.new_board_fd())
            theirs.callback(os.close, log_fd := open_relay())
            board = run_board.map_board(board_fd)
            channel = await Channel.open(control_end)
            ours.callback(channel.close)
            process = subprocess.Popen(
                # With -P, a file in the working directory cannot stand in for a module.
                (sys.executable, "-P", "-m", module, str(their_control)),
                stdin=subprocess.DEVNULL,
                stdout=log_fd,
                stderr=log_fd,
                pass_fds=(their_control, their_file, their_fault, board_fd, *more_fds),
                env=_DEFAULT_ENVIRONMENT | inherited | _ENVIRONMENT,
                # Ctrl+C then reaches only the supervisor, which decides what follows.
                process_group=0,
            )
            ours.pop_all()
        channel.file_socket = file_end
        file_end.setblocking(False)
        logging = (settings.log_level, settings.log_format)
        channel.send(control.Setup(os.getpid(), board_fd, their_fault, their_file, *logging, start))
        return cls(_Spawned(process), channel, board, fault_fd)

    def runs(self) -> list[run_board.Running]:
        return run_board.runs_on(self._board)

    def serials_in_use(self) -> set[int]:
        running = (run.serial for run in self.runs())
        return {*running, *self.described, self.loading_serial or 0}

    def loop_thread(self) -> int:
        return self._board[run_board.THREAD]

    def shared_memory_bytes(self) -> int:
        return sum(os.fstat(fd).st_blocks * 512 for fd in self.shared_memory_fds.values())

    def kill(self, reason: str = "") -> None:
        self.killed_for = self.killed_for or reason
        self._process.kill()

    def ask_to_end(self, limit_s: float) -> None:
        self.channel.send(control.Drain(is_shutdown=True))
        asyncio.get_running_loop().call_later(limit_s, self.kill)

    async def end_descendants(self) -> None:
        """Once it has ended. What its code has forked would hold its channel and its links open."""
        await self._process.wait()
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)

    async def ended(self) -> str:
        """Waits for the process to end, and gives its signal's name or its exit status."""
        code = await self._process.wait()
        while self._read_dump():
            pass
        self._close_dump()
        self.channel.close_file_socket()
        with contextlib.suppress(ValueError):
            return signal.Signals(-code).name
        return f"exit status {code}"

    def _read_dump(self) -> bool:
        """Whether there may be more."""
        try:
            piece = b"" if self._fault_fd is None else os.read(self._fault_fd, _DUMP_PIECE_BYTES)
        except BlockingIOError:
            return False
        if not piece:
            self._close_dump()
        self._dump += piece
        if self.crashed_thread is None and (found := _CRASHED_THREAD.search(self._dump)):
            self.fatal_signal = _SIGNALS.get(found[1], "SIGABRT")
            self.crashed_thread = int(found[2], 16)
            self.on_crashed_thread()
        return bool(piece)

    def _close_dump(self) -> None:
        if self._fault_fd is not None:
            asyncio.get_running_loop().remove_reader(self._fault_fd)
            os.close(self._fault_fd)
            self._fault_fd = None
