"""The files of one model version, and whether they have changed."""

import contextlib
import errno
import fcntl
import functools
import os
import signal
import stat
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from onnxserve.config import task_files as names
from onnxserve.core.errors import LoadFailed, quoted
from onnxserve.repository import other_formats
from onnxserve.schemas.model_file import may_take_pictures, read_outline, weights_files


class Stamp(NamedTuple):
    """A symlink swap changes the inode, and a write changes ctime even if mtime is put back."""

    device: int
    inode: int
    size_bytes: int
    modified_ns: int
    changed_ns: int


@dataclass(frozen=True, slots=True)
class ModelFiles:
    path: Path
    stamp: Stamp
    weights: tuple[tuple[str, Stamp | None], ...] = ()  # By location; None if it is missing.
    problem: str = ""
    task_files: tuple[tuple[str, Path, Stamp], ...] = ()  # Each under its name in a copy.
    may_take_pictures: bool = False

    @property
    def name_in_copy(self) -> str:
        return self.path.name

    def stamps(self) -> dict[str, Stamp | None]:
        """Of every file, by its path from the folder of a copy."""
        task_stamps = {name: stamp for name, _, stamp in self.task_files}
        return {self.path.name: self.stamp, **dict(self.weights), **task_stamps}

    def sources(self) -> dict[str, Path]:
        """Where each of those files lies."""
        own = {name: self.path.parent / name for name in self.stamps()}
        return own | {name: path for name, path, _ in self.task_files}

    def is_current(self) -> bool:
        own = ((self.path.name, self.stamp), *self.weights)
        return all(stamp_or_none(self.path.parent / name) == each for name, each in own) and (
            bool(self.problem)
            or self.task_files == find_task_files(self.path, self.may_take_pictures)
        )


def find_task_files(model: Path, may_take_pictures: bool) -> tuple[tuple[str, Path, Stamp], ...]:
    """From the model's folder, or from above Hugging Face's `onnx` or a version's number."""
    folders = [model.parent]
    if model.parent.name == "onnx" or model.parent.name.isdigit():
        folders.append(model.parent.parent)
    wanted: list[str] = []
    if any(stamp_or_none(folder / names.TOKENIZER_FILE) for folder in folders):
        wanted += names.TEXT_FILES
    if may_take_pictures and any(map(_describes_pictures, folders)):
        wanted += names.IMAGE_FILES
    found = {
        name: (f"{names.COPIED_TASK_FOLDER}/{name}", folder / name, stamp)
        for name in wanted
        for folder in reversed(folders)
        if (stamp := stamp_or_none(folder / name))
    }
    return tuple(found.values())


def _describes_pictures(folder: Path) -> bool:
    """Any program may have left a config.json, and an update must not wait for a stranger's."""
    path = folder / names.ARCHITECTURE_FILE
    stamp = stamp_or_none(path)
    return bool(stamp_or_none(folder / names.PROCESSOR_FILE) or (stamp and _is_timms(path, stamp)))


@functools.lru_cache(maxsize=4096)
def _is_timms(path: Path, _stamp: Stamp) -> bool:
    with contextlib.suppress(PermissionError):  # Then it is a stranger's.
        return f'"{names.TIMM_SECTION}"'.encode() in path.read_bytes()
    return False


def stamp_or_none(path: Path) -> Stamp | None:
    """Follows links. None for anything but a regular file; other trouble raises OSError."""
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    return Stamp(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def examine(path: Path) -> ModelFiles:
    """Raises OSError if the model file cannot be read at all."""
    stamp = stamp_or_none(path)
    if stamp is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path.name)
    if path.suffix == ".py":
        return ModelFiles(path, stamp, problem="it is Python code, which is served with its folder")
    try:
        outline = read_outline(path)
        locations = sorted(weights_files(outline))
    except LoadFailed as error:
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None
        return ModelFiles(path, stamp, problem=other_formats.explain(path) or str(error))
    for location in locations:
        parts = PurePosixPath(location).parts
        if not parts or parts[0].startswith("/") or ".." in parts or "\0" in location:
            return ModelFiles(path, stamp, problem=_outside(location))
    weights = tuple((location, stamp_or_none(path.parent / location)) for location in locations)
    # In Hugging Face's cache, the model and its weights are links into one folder of blobs.
    homes = (path.parent.resolve(), path.resolve().parent)
    for location, found in weights:
        if found is None:
            return ModelFiles(
                path, stamp, weights, f"its weights file {quoted(location)} is missing"
            )
        if not any(map((path.parent / location).resolve().is_relative_to, homes)):
            return ModelFiles(path, stamp, weights, _outside(location))
    is_visual = may_take_pictures(outline)
    return ModelFiles(path, stamp, weights, "", find_task_files(path, is_visual), is_visual)


def size_with_weights(path: Path) -> int:
    """In bytes."""
    return sum(stamp.size_bytes for stamp in examine(path).stamps().values() if stamp)


def is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease on such a file. False where it will not say, as on NFS."""
    with contextlib.suppress(OSError, AttributeError), path.open("rb") as file:
        # If a writer comes during the lease, the default signal would end this process.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return not _is_on_network(path)
    return False


def _is_on_network(path: Path) -> bool:
    """NFS and SMB refuse leases in the same words for reasons of their own."""
    return file_system_of(path.stat().st_dev).startswith(("nfs", "cifs", "smb"))


def file_system_of(device: int) -> str:
    """Its type as `mount` shows it, or nothing. Raises OSError."""
    wanted = f"{os.major(device)}:{os.minor(device)}"
    for mount in Path("/proc/self/mountinfo").read_text().splitlines():
        if mount.split()[2] == wanted:
            return mount.partition(" - ")[2].partition(" ")[0]
    return ""


def _outside(location: str) -> str:
    return f"its weights location {quoted(location)} is outside the model's folder"
