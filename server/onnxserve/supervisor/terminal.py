"""Tells the SIGHUP of a closed terminal from one that asks for files to be read again."""

import contextlib
import os
import signal


class Terminal:
    def __init__(self) -> None:
        """Make it before SIGHUP gets a handler."""
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._depends_on_it = _has_terminal() and not is_under_nohup

    def has_closed(self) -> bool:
        return self._depends_on_it and not _has_terminal()


def _has_terminal() -> bool:
    with contextlib.suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
        return True
    return False
