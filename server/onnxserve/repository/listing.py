"""One model as it lies on disk."""

import dataclasses
import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from onnxserve.config.model_config import ModelConfig, VersionPolicy
from onnxserve.config.pipelines import PYTHON
from onnxserve.repository.config_files import LabelFile
from onnxserve.repository.layout import Place
from onnxserve.repository.model_files import ModelFiles
from onnxserve.repository.release_files import NO_FILE, ReleaseFile


@dataclass(frozen=True, slots=True)
class Version:
    files: ModelFiles
    config: ModelConfig
    config_paths: tuple[Path, ...] = ()  # With the label files that they name.
    label_files: tuple[LabelFile, ...] = ()  # Those whose labels are in `config`.
    problem: str = ""  # Why it cannot be loaded.

    def key(self) -> str:
        """A text that changes whenever it must be loaded again."""
        settings = dataclasses.replace(
            self.config, versions=VersionPolicy(), allow_shadow=False, pinned=False
        )
        digest = hashlib.sha256(repr(settings).encode(errors="replace")).hexdigest()
        label_stamps = [each.stamp for each in self.label_files]
        return f"{digest} {self.files.stamps()} {label_stamps} {self.problem}"

    def paths(self) -> list[Path]:
        return [*self.files.sources().values(), *self.config_paths]


@dataclass(frozen=True, slots=True)
class Listing:
    place: Place
    policy: VersionPolicy = field(default_factory=VersionPolicy)
    versions: dict[int, Version] = field(default_factory=dict)
    problem: str = ""  # Why no version of it can be loaded.
    config_paths: tuple[Path, ...] = ()  # Those that hold for all its versions.
    is_disputed: bool = False  # Another place has the same name.
    release: ReleaseFile = NO_FILE
    unread_versions: tuple[int, ...] = ()  # Until its files are read, those that it seems to have.

    def is_pinned(self) -> bool:
        return any(each.config.pinned for each in self.versions.values())

    def has_code(self) -> bool:
        """Its code may then read any file in its folder."""
        return any(each.config.kind == PYTHON for each in self.versions.values())
