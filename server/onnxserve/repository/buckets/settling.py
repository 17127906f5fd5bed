"""Which of a bucket's changes count yet. Objects appear whole, but one by one. Does no I/O."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from onnxserve.config.task_files import IMAGE_FILES, TEXT_FILES
from onnxserve.core.errors import quoted_list
from onnxserve.core.names import parse_version
from onnxserve.repository.buckets.address import Object, Objects, inside
from onnxserve.repository.buckets.mirror import Mirror

MARKER = "_UPLOADING"
_CONFIG, _OTHER_CONFIG = "config.yaml", "config.yml"
# A version loads without these, and then gives other answers.
_COMPANIONS = {_CONFIG, *TEXT_FILES, *IMAGE_FILES}


class Settling:
    def __init__(self, mirror: Mirror, quiet_s: float) -> None:
        self.is_starting = True
        self.waits: list[str] = []  # What the last choice held back for as long as it takes.
        self._mirror = mirror
        self._quiet_s = quiet_s
        self._changes: dict[str, tuple[Object | None, float]] = {}  # With when each is quiet.
        self._chosen_at = 0.0

    def choose(self, before: Objects, found: Objects, trusted_name: str | None = None) -> Objects:
        """`found`, but with `before` standing in for each model or version that is still arriving.

        An operator has asked for the model with the trusted name as it stands.
        """
        model_of = self._mirror.model_of
        trusted = None if trusted_name is None else self._mirror.model_named(trusted_name)
        waits = dict(self._marked(found))
        waits |= {f: why for f, why in self._lacking(before, found) if model_of(f) != trusted}
        self.waits = list(waits.values())
        starts = tuple(map(inside, waits))
        found = held_back(before, found, lambda key: key.startswith(starts))
        restless = [key for key in self._restless(before, found) if model_of(key) != trusted]
        if not restless:
            return found
        # A model that is new can begin with its finished versions.
        known = set(map(model_of, before))
        models = {model_of(k) for k in restless if model_of(k) in known or not self._version_of(k)}
        folders = set(map(self._version_of, restless)) - {""}
        return held_back(
            before, found, lambda k: model_of(k) in models or self._version_of(k) in folders
        )

    def wait_s(self) -> float | None:
        """Until the first change that the last choice found too recent could count, if any."""
        times = [at for _, at in self._changes.values() if at > self._chosen_at]
        if not times:
            return None
        # A start waits once, and for all. Later looks come no oftener than each half of the time.
        earliest = self._chosen_at + self._quiet_s / 2
        return max(
            (max(times) if self.is_starting else max(min(times), earliest)) - time.monotonic(), 0
        )

    def _restless(self, before: Objects, found: Objects) -> list[str]:
        now = self._chosen_at = time.monotonic()
        earlier, self._changes = self._changes, {}
        for key in before.keys() | found.keys() if before != found else ():
            if (listed := found.get(key)) == before.get(key):
                continue
            if key in earlier and earlier[key][0] == listed:
                self._changes[key] = earlier[key]
                continue
            # Only a start goes by the bucket's clock, which dates a long upload by its beginning.
            is_dated = self.is_starting and listed and key not in earlier
            age_s = max(time.time() - listed.modified_ns / 1e9, 0) if is_dated and listed else 0
            self._changes[key] = listed, now + self._quiet_s - age_s
        return [key for key, (_, quiet_at) in self._changes.items() if quiet_at > now]

    def _marked(self, found: Objects) -> Iterator[tuple[str, str]]:
        for key in found:
            if key == MARKER or key.endswith(f"/{MARKER}"):
                folder = key.rpartition("/")[0]
                yield folder, f"{self._mirror.address.of(folder)} waits until {MARKER} is deleted"

    def _lacking(self, before: Objects, found: Objects) -> Iterator[tuple[str, str]]:
        """New versions that do not yet have the companions of the version before."""
        new = set(map(self._version_of, found.keys() - before.keys())) if before else set()
        names: dict[str, set[str]] = defaultdict(set)
        latest: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for key in before if new - {""} else ():
            if folder := self._version_of(key):
                names[folder].add(key.removeprefix(f"{folder}/").replace(_OTHER_CONFIG, _CONFIG))
        for folder in names:
            model, _, number = folder.rpartition("/")
            latest[model].append((int(number), folder))
        for folder in sorted(new - names.keys() - {""}):
            model, _, number = folder.rpartition("/")
            _, previous = max((e for e in latest[model] if e[0] < int(number)), default=(0, ""))
            missing = []
            for name in sorted(names.get(previous, set()) & _COMPANIONS):
                other = f"{folder}/{_OTHER_CONFIG}" if name == _CONFIG else inside(model) + name
                if f"{folder}/{name}" not in found and other not in found:
                    missing.append(name)
            if missing:
                why = (
                    f"{self._mirror.address.of(folder)} waits for {quoted_list(missing)}, which "
                    "the version before it has; upload that, or load the model to do without"
                )
                yield folder, why

    def _version_of(self, key: str) -> str:
        """The key of the numbered folder that it is in, if any."""
        start = inside(self._mirror.address.key)
        parts, at = key.removeprefix(start).split("/"), 0 if self._mirror.is_one_model else 1
        if key.startswith(start) and len(parts) > at + 1 and parse_version(parts[at]):
            return start + "/".join(parts[: at + 1])
        return ""


def held_back(before: Objects, found: Objects, is_held: Callable[[str], bool]) -> Objects:
    kept = {key: each for key, each in before.items() if is_held(key)}
    return kept | {key: each for key, each in found.items() if not is_held(key)}
