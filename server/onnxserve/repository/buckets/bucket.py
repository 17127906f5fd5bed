"""One source in a bucket: what it holds now, and the settings that must be read to know that."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onnxserve.config.task_files import ARCHITECTURE_FILE, IMAGE_FILES, TEXT_FILES
from onnxserve.control.scratch import scratch_folder
from onnxserve.core.errors import quoted, quoted_list
from onnxserve.repository import layout
from onnxserve.repository.buckets.address import Address, Object, Objects, inside, is_path
from onnxserve.repository.buckets.client import Client, Contents
from onnxserve.repository.buckets.downloads import Downloads
from onnxserve.repository.buckets.failures import BucketFailed
from onnxserve.repository.buckets.mirror import Mirror, is_folder_marker
from onnxserve.repository.buckets.settling import MARKER, Settling, held_back
from onnxserve.repository.config_files import MAX_FILE_BYTES, read_model_config

_CONFIG_SUFFIXES = (".yaml", ".yml", ".pbtxt")
_SETTINGS_AT_ONCE = 16
_MAX_FAILURES = 16
_DELETIONS_CHECKED = 4


class Bucket:
    """Blocks. `fetch` is for any thread, and the rest for one at a time."""

    def __init__(
        self, address: Address, downloads: Downloads, quiet_s: float, checks_digests: bool
    ) -> None:
        self.address = address
        self.mirror = Mirror(address, downloads)
        self.settling = Settling(self.mirror, quiet_s)
        self.settings_keys: set[str] = set()  # Those that are downloaded without being asked for.
        self.remarks: list[str] = []
        self.seeks_more = False  # Than the last listing looked for, as that of a lone file may.
        self.failures: list[BucketFailed] = []  # Each held one model back at the last look.
        self._client = Client(address, checks_digests)
        self._downloads = downloads
        self._sought: set[str] = set()  # For a lone file, the keys around it that may be its own.
        self._named: dict[str, tuple[Object, dict[str, Object | None]]] = {}  # By each config.

    def find(self, may_be_file: bool) -> Objects:
        """The first listing, which also tells a file from a folder. Raises BucketFailed."""
        found, key, mirror = self.list_objects(), self.address.key, self.mirror
        if not (found or mirror.is_file) and may_be_file and "." in posixpath.basename(key):
            self._sought, mirror.is_file, mirror.is_one_model = set(_keys_around(key)), True, True
            found = self.list_objects()
        return {} if mirror.is_file and key not in found else found

    def look(self, trusted_name: str | None, is_alone: bool) -> Objects:
        """What the mirror should hold now. Raises BucketFailed or OSError.

        If the trusted model `is_alone`, all others stay as they are.
        """
        before, model_of = self.mirror.objects, self.mirror.model_of
        own = self.mirror.model_named(trusted_name or "")
        while True:
            chosen = self.settling.choose(before, self.list_objects(), trusted_name)
            if is_alone:
                chosen = held_back(before, chosen, lambda key: model_of(key) != own)
            chosen = self.with_settings(before, chosen)
            if not self.seeks_more:
                return chosen

    def list_objects(self) -> Objects:
        """Raises BucketFailed."""
        self._client.connect()
        self.seeks_more = False
        contents = self._whole_contents()
        self.remarks = []
        if bad_keys := contents.bad_keys:
            self.remarks.append(
                f"{self.address} has keys that are no paths, and changes beside them may be "
                f"missed; delete {quoted_list(sorted(bad_keys))}"
            )
        hidden = f"{inside(self.address.key)}."
        folders = {key.rpartition("/")[0] for key in contents.objects}
        for folder in list(folders):
            while (folder := folder.rpartition("/")[0]) not in folders:
                folders.add(folder)
        found = {
            key: each
            for key, each in contents.objects.items()
            if key not in folders and not (key.startswith(hidden) and "/" in key[len(hidden) :])
        }
        return held_back(self.mirror.objects, found, contents.may_lack)

    def seek(self, keys: Iterable[str]) -> bool:
        """Whether the next listing will look for any of these that the last did not."""
        more = set(filter(is_path, keys)) - self._sought if self._sought else set()
        self._sought = self._sought | more
        self.seeks_more |= bool(more)
        return bool(more)

    def fetch(self, key: str, listed: Object) -> Path:
        """Raises BucketFailed or OSError."""
        return self._downloads.fetch(self._client, self.address, key, listed)

    def with_settings(self, before: Objects, chosen: Objects) -> Objects:
        """Downloads the configs and the files that they name. `before` stands in for each model
        for which that fails. Raises BucketFailed if many do, or OSError."""
        configs = [key for key in chosen if key.endswith(_CONFIG_SUFFIXES)]
        # Whether a model takes pictures, and so which files are its own, hangs on these.
        keys = {*configs, *(k for k in chosen if posixpath.basename(k) == ARCHITECTURE_FILE)}
        keys = {key for key in keys if chosen[key].size_bytes <= MAX_FILE_BYTES}
        failed: dict[str, BucketFailed] = {}

        def fetch(key: str) -> None:
            try:
                if len(failed) < _MAX_FAILURES:
                    self.fetch(key, chosen[key])
            except BucketFailed as failure:
                failed[key] = failure

        if absent := [k for k in keys if not self._downloads.has(self.address, k, chosen[k])]:
            with ThreadPoolExecutor(_SETTINGS_AT_ONCE, "settings") as pool:
                list(pool.map(fetch, absent))
        if len(failed) >= _MAX_FAILURES:
            raise next(iter(failed.values()))
        self._named = {key: each for key, each in self._named.items() if key in chosen}
        for config in sorted(self._that_may_name(keys.intersection(configs), chosen) - set(failed)):
            try:
                keys |= self._fetch_named(config, chosen)
            except BucketFailed as failure:
                failed[config] = failure
        self.settings_keys, self.failures = keys, list(failed.values())
        models = set(map(self.mirror.model_of, failed))
        return held_back(before, chosen, lambda key: self.mirror.model_of(key) in models)

    def _whole_contents(self) -> Contents:
        """A server that is stopping, or a proxy before it, may leave objects out and answer 200."""
        before, key = self.mirror.objects, self.address.key
        for _ in range(2):  # An object may have been deleted and uploaded again meanwhile.
            contents = self._around_file() if self._sought else self._client.list_all(key)
            gone = sorted(
                each
                for each in before.keys() - contents.objects.keys()
                if not (is_folder_marker(each, before[each]) or contents.may_lack(each))
            )
            # From the last, which a listing that ends early loses first.
            sample = gone[:: -1 - len(gone) // _DELETIONS_CHECKED]
            if not (left_out := next(filter(self._client.may_have, sample), "")):
                return contents
        raise BucketFailed(
            f"cannot list {self.address}: the listing is not complete, as it lacks "
            f"{quoted(left_out)}, which the server does not say is deleted",
            may_pass=True,
        )

    def _that_may_name(self, configs: set[str], objects: Objects) -> set[str]:
        """Reading a config takes milliseconds, and most have only models beside them."""
        folders = set()
        for key, listed in objects.items():
            if not (key in configs or key.endswith(".onnx") or is_folder_marker(key, listed)):
                while key:
                    folders.add(key := key.rpartition("/")[0])
        return {key for key in configs if self._sought or key.rpartition("/")[0] in folders}

    def _fetch_named(self, config: str, objects: Objects) -> set[str]:
        """Reads it in a folder of its own, adding each file that it misses until it misses none."""
        listed, named = self._named.get(config, (None, {}))
        if listed != objects[config] or any(objects.get(k) != each for k, each in named.items()):
            self._downloads.claim()
            with scratch_folder(self._downloads.own_folder) as draft:
                named, due = {}, {config}
                while due:
                    for key in due:
                        named[key] = objects.get(key)
                        if key in objects and objects[key].size_bytes <= MAX_FILE_BYTES:
                            (draft / key).parent.mkdir(parents=True, exist_ok=True)
                            (draft / key).symlink_to(self.fetch(key, objects[key]))
                    paths = (os.path.relpath(each, draft) for each in _named_by(draft / config))
                    due = set(filter(is_path, paths)) - named.keys()
            self._named[config] = objects[config], named
            self.seek(named)
        present = {key for key in named if key in objects}
        for key in present:
            self.fetch(key, objects[key])
        return present

    def _around_file(self) -> Contents:
        """Level by level, since the folder of a lone file may be the top of a vast bucket."""
        contents, sought = Contents(), self._sought
        homes = _folders_around(self.address.key)
        for folder in (*homes, *sorted(set(map(posixpath.dirname, sought)) - set(homes))):
            if folder in homes or inside(folder).startswith(tuple(map(inside, contents.folders))):
                level = self._client.list_level(folder)
                contents.objects |= {k: each for k, each in level.objects.items() if k in sought}
                contents.folders |= level.folders - set(homes)
        return contents


def _named_by(config: Path) -> Iterator[Path]:
    file = read_model_config(config)
    yield from file.stamps
    yield from map(Path, file.layer.get("session", {}).get("custom_op_libraries", ()))
    for sample in file.layer.get("triton_warmups", ()):
        yield from filter(None, (each.data_path for each in sample.inputs.values()))


def _folders_around(key: str) -> list[str]:
    folders = layout.folders_around(Path("/", key))
    return [str(folder).removeprefix("/") for folder in folders]


def _keys_around(key: str) -> Iterator[str]:
    """The file, and all that the catalog would look for beside it."""
    stem = posixpath.splitext(key)[0]
    yield from (key, f"{stem}.yaml", f"{stem}.yml")
    configs = [layout.CONFIG_STEM + suffix for suffix in (*_CONFIG_SUFFIXES, ".onnx")]
    for folder in _folders_around(key):
        for name in (*configs, layout.MODEL_FILE, MARKER, *TEXT_FILES, *IMAGE_FILES):
            yield inside(folder) + name
