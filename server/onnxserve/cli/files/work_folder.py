"""The hidden folder beside an output in which one run at a time prepares it."""

import contextlib
import fcntl
import hashlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from onnxserve.core.errors import CommandFailed

JOURNAL = "journal"  # The one file that outlives an interrupted run.

_LOCK = "lock"
_PREFIX, _NAME_DIGITS = ".onnxserve-", 16
_JOURNAL_KEPT_S = 7 * 24 * 3600
_EMPTY_KEPT_S = 60  # A newer one may be that of a run which is about to lock it.


@contextlib.contextmanager
def work_folder(output: Path) -> Iterator[Path]:
    """Its name follows from the output's, so a run finds what a killed one has left."""
    _clear_abandoned(output.parent)
    digest = hashlib.sha256(os.fsencode(output.name)).hexdigest()
    folder = output.with_name(_PREFIX + digest[:_NAME_DIGITS])
    try:
        lock = _lock(folder)
    except BlockingIOError:
        raise CommandFailed(f"another run is writing {output}") from None
    try:
        _clear(folder, but=(_LOCK, JOURNAL))
        yield folder
    finally:
        _release(folder, lock)


def _lock(folder: Path) -> int:
    while True:
        # The run that holds the lock removes it, and the folder, when it ends.
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
            with contextlib.suppress(FileExistsError):
                folder.mkdir(0o700)
            if not _is_own(folder):
                raise CommandFailed(f"{folder} is in the way, and is no folder of this user's")
            lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(lock), (folder / _LOCK).stat()):
                stack.pop_all()
                return lock
        folder.parent.stat()


def _is_own(folder: Path) -> bool:
    """Some file systems show other owners, so that counts only where anyone may have made it."""
    own, parent = folder.lstat(), folder.parent.stat()
    is_foreign = parent.st_mode & stat.S_IWOTH and own.st_uid not in (os.geteuid(), parent.st_uid)
    return stat.S_ISDIR(own.st_mode) and not is_foreign


def _release(folder: Path, lock: int) -> None:
    (folder / _LOCK).unlink(missing_ok=True)
    os.close(lock)
    with contextlib.suppress(OSError):  # It stays if it has a journal, or the next run's lock.
        folder.rmdir()


def _clear(folder: Path, but: tuple[str, ...]) -> None:
    for path in folder.iterdir():
        if path.name not in but:
            path.unlink()


def _clear_abandoned(parent: Path) -> None:
    """A job whose output is named by the date never comes back for its own.

    The prefix alone does not make a folder a job's: the server's have it too, and a user's may.
    """
    for folder in parent.glob(_PREFIX + "[0-9a-f]" * _NAME_DIGITS):
        with contextlib.suppress(OSError, CommandFailed):
            changed = max(each.lstat().st_mtime for each in (folder, *folder.iterdir()))
            kept_s = _JOURNAL_KEPT_S if (folder / JOURNAL).exists() else _EMPTY_KEPT_S
            if changed < time.time() - kept_s:
                lock = _lock(folder)
                try:
                    _clear(folder, but=(_LOCK,))
                finally:
                    _release(folder, lock)
