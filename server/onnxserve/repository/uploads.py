"""Checks an uploaded model, and puts it into the repository in one step."""

import contextlib
import filecmp
import os
import shutil
from pathlib import Path

from onnxserve.config.checks import ConfigError
from onnxserve.config.model_config import ModelConfig
from onnxserve.control.scratch import locked, remove_abandoned, scratch_folder
from onnxserve.core.errors import Conflict, DiskFull, InvalidInput, LoadFailed, is_disk_full, quoted
from onnxserve.repository import layout
from onnxserve.repository.catalog import Catalog
from onnxserve.repository.layout import Origin, Place
from onnxserve.repository.other_formats import explain
from onnxserve.schemas.model_file import all_nodes, read_outline, weights_files


def check_upload(path: Path) -> None:
    try:
        outline = read_outline(path)
    except LoadFailed as error:
        raise InvalidInput(f"the upload cannot be used: {explain(path) or error}") from None
    # An EPContext node names a compiled engine on disk, or holds native code itself.
    if weights_files(outline) or any(node.op_type == "EPContext" for node in all_nodes(outline)):
        raise InvalidInput("an upload must be whole: it cannot name external weights or an engine")


def destination(catalog: Catalog, name: str, version: int) -> tuple[Path, ModelConfig]:
    """The file that the upload is to become, and the settings that it will be served with."""
    if listing := catalog.find(name):
        if listing.is_disputed:
            raise Conflict(f"model {quoted(name)} takes no upload: {listing.problem}")
        place = listing.place
    elif name.lower().endswith((".onnx", ".yaml", ".yml")) or name == "onnx":
        raise InvalidInput(f"a folder named {quoted(name)} would be mistaken for something else")
    elif catalog.sources.repositories:
        place = Place(name, catalog.sources.repositories[0] / name, is_folder=True)
    else:
        raise InvalidInput("there is nowhere to put a new model: serve a repository folder")
    if not place.is_folder and place.origin is not Origin.REPOSITORY:
        raise InvalidInput(f"model {quoted(name)} is a file of its own, not in a repository")
    try:
        return _target_in(catalog, place, version)
    except ConfigError as error:
        raise InvalidInput(f"model {quoted(name)} cannot be loaded: {error}") from None


def _target_in(catalog: Catalog, place: Place, version: int) -> tuple[Path, ModelConfig]:
    configs = catalog.configs
    layers = configs.of_model(place)
    found = catalog.versions_of(place, layers) if place.path.exists() else layout.Versions({})
    new_folder = place.path / str(version)
    sought = configs.sought_in(place, layers, new_folder)
    if found.kinds or sought.is_python or sought.ensemble_path:  # No upload may become code.
        raise InvalidInput(
            f"model {quoted(place.name)} is code or an ensemble, and only graphs are uploaded"
        )
    if version in found.files:
        folder, target = found.folders[version], found.files[version]
    elif found.files and not found.is_numbered:
        raise InvalidInput(
            f"model {quoted(place.name)} has no numbered folders, "
            f"so its only version is {place.version}"
        )
    else:
        folder, target = new_folder, new_folder / (sought.file or layout.MODEL_FILE)
    return target, configs.of_version(place, layers, folder, target).config()


def is_in_place(upload: Path, target: Path) -> bool:
    """Raises Conflict if something else is there."""
    if not os.path.lexists(target):
        return False
    with contextlib.suppress(OSError):
        if filecmp.cmp(upload, target, shallow=False):
            return True
    raise Conflict("that version exists with other content; upload a new one, or DELETE it first")


def publish(catalog: Catalog, name: str, version: int, upload: Path) -> None:
    """One rename, of the file or of its outermost new folder, so a kill leaves all or nothing."""
    try:
        # The version may have come while this upload was tried out, or from another server.
        while not is_in_place(upload, target := destination(catalog, name, version)[0]):
            if _add(upload, target):
                return
    except OSError as error:
        raise cannot_write(error) from None


def cannot_write(error: OSError) -> DiskFull | InvalidInput:
    if is_disk_full(error):
        return DiskFull("the disk of the repository is full")
    return InvalidInput(f"the repository cannot be written: {error.strerror}")


def _add(upload: Path, target: Path) -> bool:
    """False if another was first to make the file or its folder."""
    parent = next(folder for folder in target.parents if os.path.lexists(folder))
    inside = target.relative_to(parent)
    remove_abandoned(parent)
    with scratch_folder(parent) as scratch:
        (scratch / inside).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(upload, scratch / inside)
        for path in (inside, *inside.parents):
            _sync(scratch / path)
        with locked(parent):
            if os.path.lexists(parent / inside.parts[0]):
                return False
            (scratch / inside.parts[0]).rename(parent / inside.parts[0])
        _sync(parent)
    return True


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
