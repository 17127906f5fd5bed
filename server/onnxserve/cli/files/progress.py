"""What the user sees while a job runs: notes, and a progress bar."""

import sys
import threading
from typing import NoReturn

from tqdm import tqdm

from onnxserve.core.errors import printable

tqdm.set_lock(threading.RLock())  # Its own is a named semaphore, which a killed run would leave.
tqdm.monitor_interval = 0


def say(note: str) -> None:
    """Of a choice that was made for the user."""
    tqdm.write(printable(f"note: {note}"), file=sys.stderr)


def progress_bar(count: int, unit: str, is_printing: bool) -> "tqdm[NoReturn]":
    """It is drawn on a terminal, unless the outputs go there."""
    return tqdm(total=count, unit=f" {unit}", disable=is_printing or None, miniters=1)
