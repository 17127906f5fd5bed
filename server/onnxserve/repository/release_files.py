"""Reads and replaces a model's `release.yaml`. Blocks."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from onnxserve.config.checks import ConfigError
from onnxserve.config.release import NO_RELEASE, Release, is_foreign, read_release
from onnxserve.config.text_files import decode_text, why_not_text
from onnxserve.config.yaml_config import parse_yaml
from onnxserve.control.scratch import remove_abandoned, scratch_folder
from onnxserve.repository import layout
from onnxserve.repository.layout import Origin, Place
from onnxserve.repository.model_files import Stamp, stamp_or_none

STEM = "release"
_MAX_BYTES = 64 * 1024


@dataclass(frozen=True, slots=True)
class ReleaseFile:
    release: Release | None = NO_RELEASE  # None if the file is broken.
    problem: str = ""
    path: Path | None = None
    stamp: Stamp | None = None
    is_foreign: bool = False  # Another program's, which is neither followed nor replaced.

    def tag(self) -> str:
        """It changes with what the file says, and is the same on every replica."""
        return hashlib.sha256(repr((self.release, self.problem)).encode()).hexdigest()[:32]


NO_FILE = ReleaseFile()


def read_release_file(place: Place, earlier: ReleaseFile) -> ReleaseFile:
    """`earlier` stands while its file has not changed."""
    if not place.is_folder or place.origin is Origin.SUPPLIED:
        return NO_FILE
    try:
        paths = layout.yaml_paths(place.path / STEM)
    except ConfigError as error:
        return ReleaseFile(None, str(error))
    if not paths or os.path.lexists(place.path / f"{STEM}.onnx"):  # Then it is that file's config.
        return NO_FILE
    (path,) = paths
    try:
        stamp = stamp_or_none(path)
        if stamp and (path, stamp) == (earlier.path, earlier.stamp):
            return earlier
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        # What overwrites a release is a mistake, whatever it holds.
        was_release = earlier.path and not earlier.is_foreign
        if not was_release and is_foreign(decode_text(content, errors="replace")):
            return ReleaseFile(NO_RELEASE, "", path, stamp, is_foreign=True)
        if len(content) > _MAX_BYTES:
            raise ConfigError(f"it is over the limit of {_MAX_BYTES} bytes")
        if not (text := decode_text(content)).strip():  # As a failed write leaves it.
            raise ConfigError("it is empty; delete it to give the newest version all traffic")
        return ReleaseFile(read_release(parse_yaml(text)), "", path, stamp)
    except OSError as error:  # Without a stamp, so that it is read again.
        return ReleaseFile(None, f"{path.name} cannot be read: {error.strerror}", path)
    except UnicodeDecodeError as error:
        return ReleaseFile(None, f"{path.name} {why_not_text(error)}", path, stamp)
    except ConfigError as error:
        return ReleaseFile(None, f"{path.name}: {error}", path, stamp)


def write_release_file(place: Place, earlier: ReleaseFile, release: Release) -> None:
    """In one rename, so that no replica reads half of it. Raises OSError."""
    from ruamel.yaml import YAML  # Most servers never need it.

    target = earlier.path or place.path / f"{STEM}.yaml"
    document = release.as_json() | {"traffic": dict(release.traffic)}
    remove_abandoned(place.path)
    with scratch_folder(place.path) as scratch:
        with (scratch / target.name).open("wb") as file:
            YAML().dump({key: value for key, value in document.items() if value}, file)
            file.flush()
            os.fsync(file.fileno())
        (scratch / target.name).replace(target)
