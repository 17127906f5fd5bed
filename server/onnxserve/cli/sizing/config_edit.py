"""A config file with one setting changed, and a view of a folder in which it has been."""

import io
import os
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from onnxserve.cli.sizing.candidates import Candidate
from onnxserve.config.checks import snake_case
from onnxserve.config.text_files import decode_text


def edited(file: Path | None, candidate: Candidate, only_section: bool = False) -> str:
    """The file need not exist. Its other keys and its comments are kept."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 4096
    text = decode_text(file.read_bytes()) if file and file.exists() else ""
    document = yaml.load(text) or {}
    section_name, name = candidate.key.split(".")
    section_name = _as_written(document, section_name)
    section = document.get(section_name)
    if not isinstance(section, dict):  # `batching: off` is short for its mode.
        section = document[section_name] = {} if section is None else {"mode": section}
    section[_as_written(section, name)] = candidate.value
    yaml.dump({section_name: section} if only_section else document, output := io.StringIO())
    return output.getvalue()


def _as_written(mapping: dict[Any, Any], name: str) -> Any:
    return next((key for key in mapping if snake_case(str(key)) == name), name)


def link_all_but(file: Path, top: Path, copy_of_top: Path) -> Path:
    """Fills a new folder with links to what `top` holds. Gives the free place of `file` in it."""
    for step in file.relative_to(top).parts:
        copy_of_top.mkdir(parents=True)
        for name in set(os.listdir(top)) - {step}:  # noqa: PTH208
            (copy_of_top / name).symlink_to(top / name)
        top, copy_of_top = top / step, copy_of_top / step
    return copy_of_top
