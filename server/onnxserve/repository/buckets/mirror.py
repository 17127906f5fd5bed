"""A folder with an entry for each object of a source, which the catalog reads like any other.

An object that has been downloaded is a link to that file. Any other is a placeholder, which holds
no data. So a repository's layout is known from its listing, and only what is loaded is downloaded.
"""

import contextlib
import errno
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from onnxserve.repository.buckets.address import Address, Object, Objects, inside
from onnxserve.repository.buckets.downloads import Downloads
from onnxserve.repository.config_files import MAX_FILE_BYTES


class Mirror:
    """It is changed only in the catalog's thread, so that no look sees half of a change."""

    def __init__(self, address: Address, downloads: Downloads) -> None:
        self.address = address
        self.objects: Objects = {}  # Replaced, and never changed, so any thread may read it.
        self.is_one_model = False
        self.is_file = False
        self.problems: list[str] = []  # Why some of the bucket's changes are not being followed.
        self.warnings: list[str] = []
        self._downloads = downloads
        self._bucket_folder = downloads.new_mirror_folder(address)
        self._start = inside(address.key)
        self._linked: set[str] = set()
        self._unwritten: set[str] = set()  # Keys whose entries are not yet as `objects` has them.
        self._keys_by_model: dict[str, list[str]] = {}

    @property
    def top(self) -> Path:
        return self.path_of(self.address.key)

    def path_of(self, key: str) -> Path:
        return self._bucket_folder / key

    def key_of(self, path: Path) -> str | None:
        """None for a path outside it."""
        text, start = os.path.normpath(path), f"{self._bucket_folder}/"
        return text.removeprefix(start) if f"{text}/".startswith(start) else None

    def shown(self, text: str) -> str:
        """With addresses in place of its paths."""
        return text.replace(str(self._bucket_folder), self.address.of(""))

    def model_of(self, key: str) -> str:
        """The same text for the keys that change together: `m/...`, `m.onnx` and `m.yaml`."""
        if self.is_one_model:
            return ""
        return key.removeprefix(self._start).partition("/")[0].partition(".")[0]

    def model_named(self, name: str) -> str:
        return self.model_of(self._start + name)

    def is_downloaded(self, key: str) -> bool:
        return key in self._linked

    def is_whole(self, name: str) -> bool:
        """Whether that model's entries are as they were written. The cache may be deleted."""
        return all(map(self._is_intact, self._keys_by_model.get(self.model_named(name), ())))

    def write(self, objects: Objects, settings_keys: Iterable[str] = ()) -> set[str]:
        """Also mends what has been deleted. Returns the models that changed. Raises OSError.

        Settings are read without being asked for, and a placeholder would pass for empty ones.
        """
        self._downloads.claim()
        before, arrived = self.objects, set()
        for key in filter(objects.__contains__, settings_keys):
            is_new = before.get(key) != (listed := objects[key])
            if (is_new or key not in self._linked) and not is_folder_marker(key, listed):
                if self._downloads.has(self.address, key, listed):
                    arrived.add(key)
                elif is_new:
                    raise OSError(errno.ENOENT, "a download was deleted before it was read")
        self.objects = objects
        gone = before.keys() - objects.keys()
        due = [
            key
            for key, each in objects.items()
            if before.get(key) != each or key in arrived or not self._is_intact(key)
        ]
        self._unwritten.update(due)
        self._linked -= gone
        self._keys_by_model = defaultdict(list)
        for key in objects:
            self._keys_by_model[self.model_of(key)].append(key)
        for key in gone:
            self._remove(key)
        for key in due:
            self._write_entry(key, objects[key])
        (self.top.parent if self.is_file else self.top).mkdir(parents=True, exist_ok=True)
        return set(map(self.model_of, (*gone, *due)))

    def link(self, objects: Objects) -> None:
        """Puts downloads in the place of their placeholders. Raises OSError."""
        for key, listed in objects.items():
            if self.objects.get(key) == listed and not (
                key in self._linked and self._is_intact(key)
            ):
                self._write_entry(key, listed)

    def downloads_of(self, keys: Iterable[str]) -> Iterable[Path]:
        objects = self.objects
        return (self._downloads.path_of(self.address, k, objects[k]) for k in keys if k in objects)

    def _is_intact(self, key: str) -> bool:
        # Not through `Path`, which takes longer than the system does.
        return key not in self._unwritten and os.access(f"{self._bucket_folder}/{key}", os.F_OK)

    def _write_entry(self, key: str, listed: Object) -> None:
        path, draft = self.path_of(key), self._downloads.own_folder / "draft"
        self._linked.discard(key)
        for folder in path.parents if not path.parent.is_dir() else ():
            if folder.is_file():  # An object has become a folder.
                folder.unlink()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        if is_folder_marker(key, listed):
            if not path.is_dir():
                path.unlink(missing_ok=True)
                path.mkdir()
        else:
            if is_linked := self._downloads.has(self.address, key, listed):
                download = self._downloads.path_of(self.address, key, listed)
                # Uploading the same bytes again is a bucket's `touch`.
                if download.stat().st_mtime_ns != listed.modified_ns:
                    os.utime(download, ns=(listed.modified_ns, listed.modified_ns))
                draft.symlink_to(download)
            else:
                with draft.open("wb") as file:  # A config that is too large must not look empty.
                    file.truncate(MAX_FILE_BYTES + 1 if listed.size_bytes > MAX_FILE_BYTES else 0)
            if path.is_dir():
                shutil.rmtree(path)
            draft.replace(path)
            if is_linked:
                self._linked.add(key)
        self._unwritten.discard(key)

    def _remove(self, key: str) -> None:
        """With the folders that it leaves empty, which a bucket does not have."""
        with contextlib.suppress(FileNotFoundError, IsADirectoryError, PermissionError):
            self.path_of(key).unlink()
        while key.startswith(self._start) and key and key not in self.objects:
            with contextlib.suppress(OSError):
                self.path_of(key).rmdir()
            key = key.rpartition("/")[0]


def is_folder_marker(key: str, listed: Object) -> bool:
    """Consoles make an empty object `1/` for a folder, and obstore drops its slash."""
    return not listed.size_bytes and "." not in key.rpartition("/")[2]
