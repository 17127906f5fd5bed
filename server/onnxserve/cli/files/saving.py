"""Where the outputs go. They get there whole or not at all, and only a file's content changes."""

import codecs
import contextlib
import errno
import fcntl
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from onnxserve.cli.files.source import STANDARD_INPUT
from onnxserve.cli.files.work_folder import JOURNAL, work_folder
from onnxserve.core.errors import CommandFailed

_BLOCK_BYTES = 2**20
_STDOUT, _STDERR = 1, 2


def is_stream(target: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor: written to, and never replaced."""
    is_special = target.exists() and not target.is_file() and not target.is_dir()
    return is_special or _descriptor_of(target) is not None


def check_is_not_input(target: Path | None, source: Path, flag: str = "--output") -> None:
    source = Path("/dev/stdin") if source == STANDARD_INPUT else source
    if target is None and source.is_file() and _is_open_as(_STDOUT, source):
        raise CommandFailed(f"standard output is {source}, which is being read")
    if target and target.is_file() and source.exists() and target.samefile(source):
        raise CommandFailed(f"{flag} would overwrite {source}")


class Output(NamedTuple):
    file: BinaryIO
    folder: Path | None = None  # For work in progress, where the output is a file in a folder.


@contextlib.contextmanager
def output_to(target: Path | None) -> Iterator[Output]:
    if target is None:
        yield Output(sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return
    with contextlib.ExitStack() as stack:
        # Opened now, so that a pipe's reader sees its end even if the job fails.
        stream = stack.enter_context(_open_stream(target)) if is_stream(target) else None
        real = Path(os.path.realpath(target))
        is_replaceable = not stream and _is_replaceable(target, real)
        folder = stack.enter_context(work_folder(real)) if is_replaceable else None
        file = stack.enter_context(_scratch_file(folder, "output"))
        yield Output(file, folder)
        # Without a byte order mark, Excel garbles all but ASCII.
        if target.suffix.lower() == ".csv" and not _is_ascii(file):
            unmarked, file = file, stack.enter_context(_scratch_file(folder, "marked"))
            file.write(codecs.BOM_UTF8)
            unmarked.seek(0)
            shutil.copyfileobj(unmarked, file)
        file.flush()
        file.seek(0)
        if stream:
            shutil.copyfileobj(file, stream)
        elif real.exists() and not (folder and _takes_identity(Path(file.name), real)):
            _overwrite(real, file)
        else:
            _replace(real, file)
        if folder:
            (folder / JOURNAL).unlink(missing_ok=True)


@contextlib.contextmanager
def _scratch_file(folder: Path | None, name: str) -> Iterator[BinaryIO]:
    if folder is None:
        with tempfile.TemporaryFile() as file:
            yield cast(BinaryIO, file)
        return
    try:
        with (folder / name).open("x+b") as file:
            yield file
    finally:
        (folder / name).unlink(missing_ok=True)


def _is_open_as(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _descriptor_of(target: Path) -> int | None:
    """As for /dev/fd/3 and /dev/stdout, behind which may be a file that the shell appends to."""
    if target.name.isdecimal() and os.path.realpath(target.parent) == os.path.realpath("/dev/fd"):
        return int(target.name)
    return next((each for each in (_STDOUT, _STDERR) if _is_open_as(each, target)), None)


def _open_stream(target: Path) -> BinaryIO:
    descriptor = _descriptor_of(target)
    return target.open("wb") if descriptor is None else open(descriptor, "wb", closefd=False)


def _is_replaceable(target: Path, real: Path) -> bool:
    """False where only the file itself may be written, and not its folder."""
    if real.is_dir():
        raise CommandFailed(f"{target} is a folder")
    if not real.parent.is_dir():
        raise CommandFailed(f"the folder of {target} does not exist")
    try:
        os.close(os.open(target, os.O_WRONLY))  # A rename would not ask the file's permission.
    except FileNotFoundError:
        if not os.access(real.parent, os.W_OK):
            raise CommandFailed(f"the folder of {target} may not be written to") from None
    return os.access(real.parent, os.W_OK)


def _takes_identity(new: Path, old: Path) -> bool:
    """Gives `new` the owner, mode and access list of `old`; False if it cannot stand in for it."""
    status = old.stat()
    if status.st_nlink > 1:
        return False
    try:
        os.chown(new, status.st_uid, status.st_gid)
        shutil.copystat(old, new)
        os.utime(new)
        return sys.platform == "linux" and set(os.listxattr(new)) == set(os.listxattr(old))
    except OSError:
        return False


def _replace(old: Path, new: BinaryIO) -> None:
    os.fsync(new.fileno())
    try:
        Path(new.name).replace(old)
    except OSError as error:
        if error.errno != errno.EBUSY:  # It is mounted by itself, as into a container.
            raise
        _overwrite(old, new)


def _overwrite(old: Path, new: BinaryIO) -> None:
    """What makes the file longer is written first, so a full disk costs no earlier result."""
    with os.fdopen(os.open(old, os.O_WRONLY), "wb") as whole:
        fcntl.flock(whole, fcntl.LOCK_EX)  # Another run may reach it by another name.
        endings = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, endings)
        try:
            old_bytes = old.stat().st_size
            try:
                with old.open("ab") as end:
                    new.seek(old_bytes)
                    shutil.copyfileobj(new, end)
            except OSError:
                os.truncate(old, old_bytes)
                raise
            new.seek(0)
            shutil.copyfileobj(new, whole)
            whole.truncate()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _is_ascii(file: BinaryIO) -> bool:
    file.seek(0)
    return all(map(bytes.isascii, iter(lambda: file.read(_BLOCK_BYTES), b"")))
