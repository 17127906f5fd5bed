"""Reads config and label files, again only when one of them has changed."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxserve.repository import config_schema
from onnxserve.repository.checks import ConfigError
from onnxserve.repository.config_schema import Layer
from onnxserve.repository.model_files import Stamp, stamp_or_none
from onnxserve.repository.triton_config import read_triton_config

_MAX_FILE_BYTES = 16 * 2**20
# YAML's aliases let a short file stand for an enormous value.
_MAX_VALUES = 2_000_000


@dataclass(frozen=True, slots=True)
class ConfigFile:
    """What was read, or why it could not be."""

    stamps: dict[Path, Stamp | None]  # Of the file itself and of the label files that it names.
    layer: Layer
    warning: str = ""
    problem: str = ""

    def is_current(self) -> bool:
        return all(stamp_or_none(path) == stamp for path, stamp in self.stamps.items())


def read_model_config(path: Path) -> ConfigFile:
    def parse(content: str, read_lines: config_schema.LineReader) -> tuple[Layer, str]:
        if path.suffix == ".pbtxt":
            return read_triton_config(content, path.parent, read_lines)
        return config_schema.check_model_layer(_parse_yaml(content), path.parent, read_lines), ""

    return _read(path, parse)


def read_defaults(path: Path) -> ConfigFile:
    return _read(
        path,
        lambda content, _: (config_schema.check_defaults(_parse_yaml(content), path.parent), ""),
    )


def _read(
    path: Path, parse: Callable[[str, config_schema.LineReader], tuple[Layer, str]]
) -> ConfigFile:
    stamps: dict[Path, Stamp | None] = {}

    def read_text(file: Path) -> str:
        stamps[file] = stamp = stamp_or_none(file)
        if stamp is not None and stamp.size_bytes > _MAX_FILE_BYTES:
            raise ConfigError(f"{file.name} is over the limit of {_MAX_FILE_BYTES} bytes")
        try:
            content = file.read_bytes()
            # It tells UTF-8 from UTF-16 by the first bytes, which holds for any text.
            return content.decode(json.detect_encoding(content))
        except OSError as error:
            raise ConfigError(f"{file.name} cannot be read: {error.strerror}") from None
        except UnicodeError:
            raise ConfigError(f"{file.name} is not UTF-8 or UTF-16 text") from None

    def read_lines(name: str) -> tuple[str, ...]:
        return tuple(read_text(path.parent / name).rstrip("\r\n").splitlines())

    try:
        layer, warning = parse(read_text(path), read_lines)
    except ConfigError as error:
        named = str(error).startswith(f"{path.name} ")
        return ConfigFile(stamps, {}, problem=str(error) if named else f"{path.name}: {error}")
    return ConfigFile(stamps, layer, warning and f"{path.name}: {warning}")


def _parse_yaml(content: str) -> Any:
    """As YAML 1.2, where `no` and `12:30` are text, and a repeated key is an error."""
    # Most servers have no config file, and need not spend the time to import this.
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    yaml = YAML(typ="safe", pure=True)
    yaml.constructor.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
    try:
        document = yaml.load(content)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise ConfigError(f"{where}{getattr(error, 'problem', None) or 'not valid YAML'}") from None
    except (RecursionError, ValueError, TypeError, AssertionError):
        raise ConfigError("not valid YAML, or nested too deeply") from None
    waiting, count = [document], 0
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict | list):
            count += len(item)
            if count > _MAX_VALUES:
                raise ConfigError(f"it stands for more than {_MAX_VALUES} values")
            waiting += item.values() if isinstance(item, dict) else item
    return document
