"""Downloaded objects, in a folder of the cache that outlasts a restart and that servers share.

Each appears whole and checked, by a rename, under a name that stands for its content. Each server
has a scratch folder of its own among them, for its mirrors and for what is still coming.
"""

import contextlib
import errno
import hashlib
import itertools
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from onnxserve.control.scratch import locked, remove_abandoned, scratch_folder
from onnxserve.repository.buckets.address import Address, Object
from onnxserve.repository.buckets.client import Client
from onnxserve.repository.cache import claim_folder

log = logging.getLogger(__name__)

_FOLDER = "onnxserve-downloads"
_NAME = re.compile("[0-9a-f]{40}")
_NOTABLE_BYTES = 10**7


class Downloads:
    """Blocks; for any thread. Its methods raise OSError."""

    def __init__(self, cache_folder: Path, max_bytes: int) -> None:
        self._folder = cache_folder / _FOLDER
        self._max_bytes = max_bytes
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._held = contextlib.ExitStack()
        self._may_hold_bytes = float("inf")  # Until they have been counted.
        claim_folder(cache_folder)
        self._folder.mkdir(0o700, exist_ok=True)
        self.own_folder = self._held.enter_context(scratch_folder(self._folder))

    def new_mirror_folder(self, address: Address) -> Path:
        """For the top of that bucket. Sources may overlap, so each has its own."""
        return self.own_folder / str(next(self._numbers)) / address.bucket

    def claim(self) -> None:
        """Before each use, since the cache may have been deleted."""
        with self._lock:
            if not self.own_folder.is_dir():
                claim_folder(self._folder.parent)
                self.own_folder.mkdir(0o700, parents=True)
                self._held.enter_context(locked(self.own_folder))

    def path_of(self, address: Address, key: str, listed: Object) -> Path:
        content = listed.etag or listed.modified_ns
        identity = repr((address.scheme, address.bucket, key, listed.size_bytes, content))
        return self._folder / hashlib.sha256(identity.encode()).hexdigest()[:40]

    def has(self, address: Address, key: str, listed: Object) -> bool:
        try:
            return self.path_of(address, key, listed).stat().st_size == listed.size_bytes
        except OSError:
            return False

    def fetch(self, client: Client, address: Address, key: str, listed: Object) -> Path:
        """Unless it is there already. Also raises BucketFailed."""
        path, began = self.path_of(address, key, listed), time.monotonic()
        if self.has(address, key, listed):
            return path
        self.claim()
        # Trying in vain would fill the disk for everyone else, at each retry.
        if self.free_bytes() < listed.size_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        level = logging.INFO if listed.size_bytes >= _NOTABLE_BYTES else logging.DEBUG
        log.log(level, "downloading %s (%.1f MB)", address.of(key), listed.size_bytes / 1e6)
        fd, partial = tempfile.mkstemp(dir=self.own_folder)
        try:
            with os.fdopen(fd, "wb") as file:
                if listed.size_bytes:
                    client.download(key, listed, file.write)
                file.flush()
                os.fsync(fd)  # It is trusted after a power cut too.
            if not self.has(address, key, listed):  # A new file would count as an update.
                Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)
        self._may_hold_bytes += listed.size_bytes
        log.log(level, "downloaded %s in %.1f s", address.of(key), time.monotonic() - began)
        return path

    def free_bytes(self) -> float:
        usage = shutil.disk_usage(self._folder)
        return usage.free if usage.total else float("inf")  # Some file systems do not say.

    def is_crowded(self) -> bool:
        """Whether `tidy` may have work to do. It does not block."""
        return self._may_hold_bytes > self._max_bytes

    def tidy(self, in_use: Collection[Path], needed_bytes: int = 0) -> bool:
        """Deletes the oldest unused ones while they are over the limit, or less is free than is
        needed. Says whether it deleted any."""
        remove_abandoned(self._folder)
        with os.scandir(self._folder) as entries:
            stats = {Path(each): each.stat() for each in entries if _NAME.fullmatch(each.name)}
        self._may_hold_bytes = before = sum(each.st_size for each in stats.values())
        excess_bytes = max(before - self._max_bytes, needed_bytes - self.free_bytes())
        unused = stats.keys() - in_use - set(self._linked_by_others()) if excess_bytes > 0 else ()
        for path in sorted(unused, key=lambda each: stats[each].st_ctime_ns):
            if excess_bytes > 0:
                path.unlink(missing_ok=True)
                excess_bytes -= stats[path].st_size
                self._may_hold_bytes -= stats[path].st_size
        return self._may_hold_bytes != before

    def _linked_by_others(self) -> Iterator[Path]:
        for top in self._folder.glob(".*"):
            for folder, _, names in os.walk(top) if top != self.own_folder else ():
                for name in names:
                    with contextlib.suppress(OSError):
                        yield self._folder / Path(folder, name).readlink().name
