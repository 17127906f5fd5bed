"""The real server, in child processes of a Python program. `cli/attached.py` is the other end."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from typing import NamedTuple, Self

from onnxserve.core.errors import StartupFailed
from onnxserve.library.keywords import Setting, Source, as_flags, as_sources, with_keywords


class _Running(NamedTuple):
    process: subprocess.Popen[bytes]
    lifeline: socket.socket  # The server ends when this closes.
    parent_pid: int
    url: str
    grpc_target: str


# A server runs until it is stopped, even if the program keeps nothing but its address.
_started: set["Server"] = set()


class Server:
    """`onnxserve serve`, started and stopped by a program.

        with onnxserve.Server("model.onnx", http_port=0, grpc_port=0) as server:
            httpx.get(f"{server.url}/v1/models")

    The keywords are the flags' names, with a list for a flag that may be repeated. The ONNXSERVE_
    variables apply as they do to the command. The server logs to this process's standard error.

    It ends with this process, however that ends. Ctrl+C alone does not reach it.
    """

    def __init__(self, *sources: Source, **settings: Setting) -> None:
        self._order: dict[str, object] = {
            "sources": as_sources(sources),
            "flags": as_flags(settings),
        }
        self._running: _Running | None = None
        self._lock = threading.Lock()

    @property
    def url(self) -> str:
        """Of the REST port, such as `http://127.0.0.1:8001`."""
        return self._require_running().url

    @property
    def grpc_target(self) -> str:
        """The host and port for a gRPC channel."""
        return self._require_running().grpc_target

    @property
    def pid(self) -> int:
        """Of the server's first process. The others are its children."""
        return self._require_running().process.pid

    def start(self) -> Self:
        """Blocks until the models are loaded and both ports answer. Raises StartupFailed."""
        with self._lock:
            if self._running:
                raise RuntimeError("the server has been started already")
            self._running = _launch(self._order)
            _started.add(self)
        return self

    def stop(self) -> None:
        """Lets requests in flight finish, and blocks until every process has ended.

        It does nothing to a server that is not running. One that has stopped can start again.
        """
        with self._lock:
            running, self._running = self._running, None
            _started.discard(self)
            if running:
                with running.lifeline:
                    if running.parent_pid == os.getpid():  # A fork's copy does not own it.
                        _end(running.process)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        running = self._running
        state = f"at {running.url}, gRPC {running.grpc_target}" if running else "not running"
        return f"<onnxserve.Server {state}>"

    def _require_running(self) -> _Running:
        if not (running := self._running):
            raise RuntimeError("the server is not running; use it in `with`, or call start()")
        return running


def _launch(order: dict[str, object]) -> _Running:
    with contextlib.ExitStack() as undo:
        ours, theirs = socket.socketpair()
        undo.enter_context(ours).settimeout(None)  # Whatever the program's default is.
        with theirs:
            try:
                process = subprocess.Popen(
                    # With -P, a file in the working directory cannot stand in for a module.
                    [sys.executable, "-P", "-m", "onnxserve.cli.attached", str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,  # Only the banner goes there.
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                raise StartupFailed(f"cannot start a process: {error.strerror}") from None
        undo.callback(_end, process)
        line = b""
        with contextlib.suppress(ConnectionError), ours.makefile("rb") as replies:
            # Any user of the machine can read a command line, so keys go this way.
            ours.sendall(json.dumps(order | {"parent_pid": os.getpid()}).encode() + b"\n")
            line = replies.readline()
        if not line:
            raise StartupFailed(
                f"the server ended with status {process.wait()} before it was ready; "
                "standard error may say why"
            )
        reply = json.loads(line)
        if "error" in reply:
            raise StartupFailed(with_keywords(reply["error"]))
        undo.pop_all()
    return _Running(process, ours, os.getpid(), **reply)


def _end(process: subprocess.Popen[bytes]) -> None:
    """The server bounds the time that it takes to drain. An interruption cuts that short."""
    try:
        process.terminate()
        process.wait()
    finally:
        process.kill()
        process.wait()
