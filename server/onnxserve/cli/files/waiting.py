"""Waits out a server's restart."""

import time
from collections.abc import Callable
from typing import TypeVar

from onnxserve.cli.files.progress import say
from onnxserve.cli.remote import Refused, Unreachable
from onnxserve.core.errors import CommandFailed

_Answer = TypeVar("_Answer")
_NOT_FOUND = 404
_PASSING = (429, 502, 503)  # Of a server that is busy, loading or stopping, or of its proxy.
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.1, 2.0


class ServerAway(CommandFailed):
    """The job itself is sound, and can go on later."""


def patiently(call: Callable[[], _Answer], wait_s: float) -> _Answer:
    """`call` must be safe to repeat."""
    deadline, pause_s = None, _FIRST_PAUSE_S
    while True:
        try:
            answer = call()
        except (Unreachable, Refused) as error:
            # A server that has just started may not have found the model yet.
            passing = _PASSING if deadline is None else (*_PASSING, _NOT_FOUND)
            if isinstance(error, Refused) and error.status not in passing:
                raise
            if not wait_s:
                raise ServerAway(str(error)) from None
            if deadline is None:
                deadline = time.monotonic() + wait_s
                say(f"{error}; waiting up to {wait_s:g} seconds for it (--wait)")
            if (left_s := deadline - time.monotonic()) <= 0:
                raise ServerAway(f"{error}, after a wait of {wait_s:g} seconds (--wait)") from None
            time.sleep(min(pause_s, left_s))
            pause_s = min(2 * pause_s, _MAX_PAUSE_S)
        else:
            if deadline is not None:
                say("the server answers again")
            return answer
