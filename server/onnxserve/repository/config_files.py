"""Reads config and label files, again only when one of them has changed."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from onnxserve.config.checks import ConfigError
from onnxserve.config.layers import Layer, defaults_layer, model_layer
from onnxserve.config.model_config import Folder
from onnxserve.config.text_files import decode_text, why_not_text
from onnxserve.config.triton_config import read_triton_config
from onnxserve.config.yaml_config import has_foreign_keys, parse_yaml
from onnxserve.core.errors import is_machine_fault
from onnxserve.repository.model_files import Stamp, stamp_or_none

MAX_FILE_BYTES = 16 * 2**20


class LabelFile(NamedTuple):
    path: Path
    stamp: Stamp
    lines: tuple[str, ...]


class _ForeignFile(ConfigError):
    """It is not a config that has a mistake, but something else altogether."""


@dataclass(frozen=True, slots=True)
class ConfigFile:
    """What was read, or why it could not be."""

    stamps: dict[Path, Stamp | None]  # Of the file itself and of the label files that it names.
    layer: Layer
    warnings: tuple[str, ...] = ()
    problem: str = ""
    is_foreign: bool = False  # Its keys are mostly another program's.
    label_files: tuple[LabelFile, ...] = ()
    is_machine_fault: bool = False  # Reading the same files again may then work.

    def is_current(self) -> bool:
        return not self.is_machine_fault and all(
            stamp_or_none(path) == stamp for path, stamp in self.stamps.items()
        )


def read_model_config(path: Path) -> ConfigFile:
    def parse(content: str, folder: Folder) -> tuple[Layer, Sequence[str]]:
        if path.suffix == ".pbtxt":
            return read_triton_config(content, folder)
        try:
            return model_layer(parse_yaml(content), folder), ()
        except ConfigError as error:
            if has_foreign_keys(content):
                raise _ForeignFile(error) from None
            raise

    return _read(path, parse)


def read_defaults(path: Path) -> ConfigFile:
    return _read(path, lambda content, folder: (defaults_layer(parse_yaml(content), folder), ()))


def _read(path: Path, parse: Callable[[str, Folder], tuple[Layer, Sequence[str]]]) -> ConfigFile:
    stamps: dict[Path, Stamp | None] = {}
    label_files: list[LabelFile] = []

    def read_bytes(name: str) -> bytes:
        file = path.parent / name
        try:
            stamps[file] = stamp = stamp_or_none(file)
            if stamp is not None and stamp.size_bytes > MAX_FILE_BYTES:
                raise ConfigError(f"{file.name} is over the limit of {MAX_FILE_BYTES} bytes")
            return file.read_bytes()
        except OSError as error:
            raise ConfigError(f"{file.name} cannot be read: {error.strerror}") from None

    def read_text(file: Path) -> str:
        content = read_bytes(str(file.relative_to(path.parent)))
        try:
            return decode_text(content)
        except UnicodeDecodeError as error:
            raise ConfigError(f"{file.name} {why_not_text(error)}") from None

    def read_lines(name: str) -> tuple[str, ...]:
        file = path.parent / name
        # Not `splitlines`, which also splits at characters that can be a class.
        *ended, last = re.split(r"\r*\n|\r", read_text(file))
        lines = tuple(line.strip() or line for line in ([*ended, last] if last else ended))
        if stamp := stamps[file]:
            label_files.append(LabelFile(file, stamp, lines))
        return lines

    try:
        layer, warnings = parse(read_text(path), Folder(path.parent, read_lines, read_bytes))
    except ConfigError as error:
        named = str(error).startswith(f"{path.name} ")
        problem = str(error) if named else f"{path.name}: {error}"
        return ConfigFile(
            stamps,
            {},
            problem=problem,
            is_foreign=isinstance(error, _ForeignFile),
            is_machine_fault=is_machine_fault(error),
        )
    named_warnings = tuple(f"{path.name}: {each}" for each in warnings)
    return ConfigFile(stamps, layer, named_warnings, label_files=tuple(label_files))
