"""`onnxserve serve` as the child of a program, for `onnxserve.Server`.

It runs as `python -m onnxserve.cli.attached FD`. On the socket FD it reads a line of JSON with the
sources and flags, and writes one with its addresses or the reason why it cannot start.
"""

import gc

if __name__ == "__main__":
    gc.disable()  # Imports make no garbage, and looking for it takes a tenth of their time.

import argparse
import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time

from onnxserve.cli import serve
from onnxserve.config.flags import flags_of
from onnxserve.config.settings import Settings
from onnxserve.core.errors import CommandFailed, printable

_PARENT_CHECK_S = 0.5
_BETWEEN_SIGNALS_S = 1.0


def main(lifeline: socket.socket) -> None:
    lifeline.set_inheritable(False)
    lifeline.settimeout(None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The parent's thread may have blocked some.
    with lifeline.makefile("rb") as lines:
        if not (line := lines.readline()):
            return
    order = json.loads(line)
    threading.Thread(target=_end_with, args=(order["parent_pid"], lifeline), daemon=True).start()

    def reply(**message: str) -> None:
        with contextlib.suppress(ConnectionError):
            lifeline.sendall(json.dumps(message).encode() + b"\n")

    flags = {flag.keyword: order["flags"].get(flag.keyword) or None for flag in flags_of(Settings)}
    try:
        serve.run(
            argparse.Namespace(sources=order["sources"], **flags),
            lambda url, grpc_target: reply(url=url, grpc_target=grpc_target),
        )
    except CommandFailed as error:
        reply(error=printable(str(error)))
        sys.exit(1)


def _end_with(parent_pid: int, lifeline: socket.socket) -> None:
    """Linux's own signal for a parent's death would come when the starting *thread* ends."""
    lifeline.settimeout(_PARENT_CHECK_S)
    while os.getppid() == parent_pid:  # A fork of the parent may keep the socket open.
        with contextlib.suppress(TimeoutError):
            with contextlib.suppress(ConnectionError):
                lifeline.recv(1)
            break
    # The first drains, and the second cuts that short.
    for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGKILL):
        os.kill(os.getpid(), number)
        time.sleep(_BETWEEN_SIGNALS_S)


if __name__ == "__main__":
    gc.enable()
    main(socket.socket(fileno=int(sys.argv[1])))
