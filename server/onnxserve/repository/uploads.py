"""Checks an uploaded model, and puts it into the repository in one step."""

import os
import shutil
from pathlib import Path

from onnxserve.core.errors import InvalidInput, LoadFailed, quoted
from onnxserve.core.model_config import ModelConfig
from onnxserve.core.scratch import remove_abandoned, scratch_folder
from onnxserve.repository import layout
from onnxserve.repository.catalog import Catalog
from onnxserve.repository.checks import ConfigError
from onnxserve.repository.layout import Place
from onnxserve.schemas.model_file import all_nodes, read_outline, weights_files


def check_upload(path: Path) -> None:
    try:
        outline = read_outline(path)
    except LoadFailed as error:
        raise InvalidInput(f"the upload cannot be used: {error}") from None
    # An EPContext node names a compiled engine on disk, or holds native code itself.
    if weights_files(outline) or any(node.op_type == "EPContext" for node in all_nodes(outline)):
        raise InvalidInput("an upload must be whole: it cannot name external weights or an engine")


def destination(catalog: Catalog, name: str, version: int) -> tuple[Path, ModelConfig]:
    """The file that the upload is to become, and the settings that it will be served with."""
    if listing := catalog.scan().get(name):
        place = listing.place
    elif name.lower().endswith((".onnx", ".yaml", ".yml")) or name == "onnx":
        raise InvalidInput(f"a folder named {quoted(name)} would be mistaken for something else")
    elif catalog.sources.repositories:
        place = Place(name, catalog.sources.repositories[0] / name, is_folder=True)
    else:
        raise InvalidInput("there is nowhere to put a new model: serve a repository folder")
    if not place.is_folder and place in catalog.sources.models:
        raise InvalidInput(f"model {quoted(name)} is a file of its own, not in a repository")
    try:
        config, _ = catalog.config_of(place)
    except ConfigError as error:
        raise InvalidInput(f"model {quoted(name)} cannot be loaded: {error}") from None
    found = layout.versions_of(place, config.file) if place.path.exists() else layout.Versions({})
    if version in found.files:
        return found.files[version], config
    if found.files and not found.is_numbered:
        raise InvalidInput(
            f"model {quoted(name)} has no numbered folders, so its only version is {place.version}"
        )
    return place.path / str(version) / (config.file or layout.MODEL_FILE), config


def publish(upload: Path, target: Path) -> None:
    """One rename, of the file or of its outermost new folder, so a kill leaves old or new."""
    parent = next(folder for folder in target.parents if folder.exists())
    inside = target.relative_to(parent)
    try:
        remove_abandoned(parent)
        with scratch_folder(parent) as scratch:
            (scratch / inside).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(upload, scratch / inside)
            for path in (inside, *inside.parents):
                _sync(scratch / path)
            (scratch / inside.parts[0]).replace(parent / inside.parts[0])
            _sync(parent)
    except OSError as error:
        raise InvalidInput(f"the repository cannot be written: {error.strerror}") from None


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
