"""Private copies of model files, which workers load in place of the operator's own.

Weights are memory-mapped: a write to a live file would change answers, and `cp` over it would
kill the process. An entry appears whole, by a rename, and is never written again. Deleting one
costs at most another copy, which is made from the deleted files themselves.
"""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnxserve.control.mapped_files import map_file
from onnxserve.control.scratch import remove_abandoned, scratch_folder
from onnxserve.core.errors import CacheFull, MachineFault, StartupFailed, is_disk_full
from onnxserve.repository.model_files import ModelFiles

# The folder may hold other things, and only what has such a name is ever deleted.
_ENTRY_PREFIX = "onnxserve-copy-"
_ENTRY_NAME = re.compile(_ENTRY_PREFIX + "[0-9a-f]{40}")
# Counting small entries as this much also bounds their number.
_MIN_ENTRY_BYTES = 256 * 1024
# So many are measured anew each time, which also shows what another server has done with them.
_FEW_ENTRIES = 64


class SourceChanged(Exception):
    """The files are no longer those that were listed. A later look will list the new ones."""


@dataclass(frozen=True, eq=False)
class Copy:
    """Its entry is in use for as long as this object lives."""

    entry: Path
    path: Path  # Of the model file.
    contents: Mapping[str, memoryview]  # Of every file, by its path in the entry.

    def is_whole(self) -> bool:
        return _holds(self.entry, self.sizes())

    def sizes(self) -> dict[str, int]:
        return {name: len(content) for name, content in self.contents.items()}


class Cache:
    """It blocks, and is for one thread."""

    def __init__(self, folder: Path | None, max_bytes: int) -> None:
        """Raises StartupFailed if there is nowhere to write."""
        self.folder = _usable_folder(folder)
        self._max_bytes = max_bytes
        self._in_use: weakref.WeakSet[Copy] = weakref.WeakSet()
        # By name, each entry's last use and its size, since thousands take long to measure.
        self._measured: dict[str, tuple[float, int]] = {}
        self._used_names: set[str] = set()  # Since they were last seen not to be in use.
        # Copies are not synced to disk, so one from before a power cut is not to be trusted.
        boot_id = Path("/proc/sys/kernel/random/boot_id")
        self._epoch = boot_id.read_text() if boot_id.exists() else os.urandom(16).hex()

    def copy_of(self, files: ModelFiles) -> Copy:
        """Raises SourceChanged or MachineFault."""
        identity = f"{self._epoch} {files.stamps()}".encode(errors="replace")
        entry = self.folder / (_ENTRY_PREFIX + hashlib.sha256(identity).hexdigest()[:40])
        sizes = {name: stamp.size_bytes for name, stamp in files.stamps().items() if stamp}

        def fill(scratch: Path) -> None:
            for name, source in files.sources().items():
                shutil.copyfile(source, scratch / name)
            if not files.is_current():
                raise SourceChanged

        try:
            claim_folder(self.folder)
            if _holds(entry, sizes):
                os.utime(entry)
            else:
                self._write(entry, sizes, fill)
            contents = {name: map_file(entry / name) for name in sizes}
            copy = Copy(entry, entry / files.name_in_copy, contents)
        except OSError as error:
            with contextlib.suppress(OSError):
                if not files.is_current():
                    raise SourceChanged from None
            if is_disk_full(error):
                raise CacheFull("the disk of the cache (--cache-dir) is full") from None
            raise MachineFault(f"it cannot be copied into the cache: {error.strerror}") from None
        self._in_use.add(copy)
        self._used_names.add(entry.name)
        return copy

    def restore(self, copy: Copy) -> None:
        """Writes it again if it was deleted, whatever has become of its source, and if it can."""

        def fill(scratch: Path) -> None:
            for name, content in copy.contents.items():
                (scratch / name).write_bytes(content)

        with contextlib.suppress(OSError):
            if not copy.is_whole():
                self._write(copy.entry, copy.sizes(), fill)

    def tidy(self) -> None:
        """Deletes unused entries while the cache is over its limit, or they take more of the disk
        than is free."""
        with contextlib.suppress(OSError):  # Somebody else is deleting too.
            remove_abandoned(self.folder)
            in_use = {copy.entry.name for copy in self._in_use}
            sizes = self._measure(in_use)
            unused_bytes = sum(sizes.values()) - sum(sizes.get(name, 0) for name in in_use)
            over_limit_bytes = sum(sizes.values()) - self._max_bytes
            excess_bytes = max(over_limit_bytes, (unused_bytes - self._free_bytes()) // 2)
            unused = sizes.keys() - in_use if excess_bytes > 0 else ()
            for name in sorted(unused, key=self._measured.__getitem__):
                if excess_bytes <= 0:
                    break
                shutil.rmtree(self.folder / name, ignore_errors=True)
                excess_bytes -= sizes[name]

    def _measure(self, in_use: set[str]) -> dict[str, int]:
        """The size of each entry. Workers add pre-packed weights to one while it is in use."""
        names = {name for name in os.listdir(self.folder) if name.startswith(_ENTRY_PREFIX)}  # noqa: PTH208
        known = self._measured.keys() & names
        stale = self._used_names - in_use if len(names) > _FEW_ENTRIES else names
        measured = {name: self._measured[name] for name in known - stale}
        for name in filter(_ENTRY_NAME.fullmatch, names - measured.keys()):
            entry = self.folder / name
            measured[name] = (entry.stat().st_mtime, _size_bytes(entry))
        self._measured = measured
        self._used_names &= in_use
        return {name: size_bytes for name, (_, size_bytes) in measured.items()}

    def make_room(self, needed_bytes: float = float("inf")) -> None:
        """Deletes unused entries until that much is free."""
        with contextlib.suppress(OSError):
            if self._free_bytes() < needed_bytes:
                remove_abandoned(self.folder)
                for entry in self._unused(list(_entries(self.folder))):
                    if self._free_bytes() < needed_bytes:
                        shutil.rmtree(entry, ignore_errors=True)

    def _unused(self, entries: Collection[Path]) -> list[Path]:
        """The least recently used comes first."""
        unused = set(entries) - {copy.entry for copy in self._in_use}
        return sorted(unused, key=lambda entry: entry.stat().st_mtime)

    def _free_bytes(self) -> float:
        usage = shutil.disk_usage(self.folder)
        return usage.free if usage.total else float("inf")  # Some file systems do not say.

    def _write(self, entry: Path, sizes: Mapping[str, int], fill: Callable[[Path], None]) -> None:
        claim_folder(self.folder)
        needed_bytes = sum(sizes.values())
        self.make_room(needed_bytes)
        # Trying in vain would fill the disk for everyone else, at each retry.
        if self._free_bytes() < needed_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        try:
            _write_entry(entry, sizes, fill)
        except OSError as error:
            if not is_disk_full(error):
                raise
            self.make_room()  # A quota, or a lack of inodes, does not show in the free bytes.
            _write_entry(entry, sizes, fill)


def _write_entry(entry: Path, sizes: Mapping[str, int], fill: Callable[[Path], None]) -> None:
    with scratch_folder(entry.parent) as scratch:
        for name in sizes:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        fill(scratch)
        if not _holds(entry, sizes):
            shutil.rmtree(entry, ignore_errors=True)
        try:
            scratch.rename(entry)
        except OSError:
            if not _holds(entry, sizes):  # Another server may have won.
                raise


def _holds(entry: Path, sizes: Mapping[str, int]) -> bool:
    try:
        return all(os.stat(f"{entry}/{name}").st_size == size for name, size in sizes.items())  # noqa: PTH116
    except OSError:
        return False


def _entries(folder: Path) -> Iterator[Path]:
    return (each for each in folder.iterdir() if _ENTRY_NAME.fullmatch(each.name))


def _size_bytes(entry: Path) -> int:
    sizes = (
        Path(folder, name).stat().st_size for folder, _, names in os.walk(entry) for name in names
    )
    return max(sum(sizes), _MIN_ENTRY_BYTES)


def _last_resort() -> Path:
    # Python's own look for the temporary folder fails when the disk is full.
    return Path(os.environ.get("TMPDIR") or "/tmp", f"onnxserve-{os.getuid()}").absolute()


def claim_folder(folder: Path) -> None:
    """Each time, since it may have been deleted. Raises OSError."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    # Whoever owns a folder in /tmp could put their own model under a copy's name.
    if folder == _last_resort() and folder.lstat().st_uid != os.getuid():
        raise PermissionError(errno.EPERM, "it belongs to another user")


def _usable_folder(chosen: Path | None) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    cause = "it is not an absolute path"
    for folder in [chosen.absolute()] if chosen else [home / "onnxserve", _last_resort()]:
        try:
            if folder.is_absolute():
                claim_folder(folder)
                with scratch_folder(folder):
                    return folder
        except OSError as error:
            if is_disk_full(error) and folder.is_dir() and any(_entries(folder)):
                return folder  # It has the copies that are needed, or some that can go.
            cause = str(error.strerror)
    raise StartupFailed(
        f"cannot write to the cache folder {folder}: {cause}; name one with --cache-dir"
    )
