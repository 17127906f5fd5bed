"""Checks an upload, and puts it into the repository in one step.

An upload is a model's file, or a version's folder that came as an archive.
"""

import contextlib
import filecmp
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from onnxserve.config.checks import ConfigError
from onnxserve.config.model_config import ModelConfig
from onnxserve.control.scratch import locked, remove_abandoned, scratch_folder
from onnxserve.core.errors import (
    Conflict,
    DiskFull,
    InvalidInput,
    LoadFailed,
    is_disk_full,
    quoted,
    quoted_list,
)
from onnxserve.repository import layout, uploaded_folders
from onnxserve.repository.catalog import Catalog
from onnxserve.repository.config_layers import Layers
from onnxserve.repository.layout import Origin, Place
from onnxserve.repository.model_files import examine
from onnxserve.repository.other_formats import explain
from onnxserve.repository.uploaded_folders import files_in
from onnxserve.schemas.model_file import all_nodes, read_outline, weights_files


class Destination(NamedTuple):
    target: Path  # The file or folder that the upload is to become.
    config: ModelConfig  # What it will be served with.
    model: Path  # The upload itself, or the file in it that is the model.


def check_upload(upload: Path) -> None:
    if not upload.is_dir():
        _check_graph(upload, "the upload", is_alone=True)
        return
    # Not only the one that is served, since another takes its place if `file:` says so.
    for path in files_in(upload):
        if path.suffix.lower() == ".onnx":
            _check_graph(upload / path, f"the archive's {quoted(str(path))}", is_alone=False)


def _check_graph(path: Path, named: str, is_alone: bool) -> None:
    try:
        outline = read_outline(path)
    except LoadFailed as error:
        raise InvalidInput(f"{named} cannot be used: {explain(path) or error}") from None
    # An EPContext node names a compiled engine on disk, or holds native code itself.
    if any(node.op_type == "EPContext" for node in all_nodes(outline)):
        raise InvalidInput(f"{named} cannot name external code or hold a compiled engine")
    if is_alone and (weights := weights_files(outline)):
        raise InvalidInput(
            f"{named} is one file, which cannot name external weights; send a tar or zip archive "
            f"of the model and {quoted_list(sorted(weights))}"
        )
    if not is_alone and (problem := examine(path).problem):
        raise InvalidInput(f"{named} cannot be used: {problem}")


def destination(catalog: Catalog, name: str, version: int, upload: Path) -> Destination:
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
    catalog.sources.require_writable(place.path)
    if not place.is_folder and place.origin is not Origin.REPOSITORY:
        raise InvalidInput(f"model {quoted(name)} is a file of its own, not in a repository")
    try:
        return _target_in(catalog, place, version, upload)
    except ConfigError as error:
        raise InvalidInput(f"model {quoted(name)} cannot be loaded: {error}") from None


def _target_in(catalog: Catalog, place: Place, version: int, upload: Path) -> Destination:
    configs = catalog.configs
    layers = configs.of_model(place)
    found = (
        catalog.lister.versions_of(place, layers) if place.path.exists() else layout.Versions({})
    )
    new_folder = place.path / str(version)
    sought = configs.sought_in(place, layers, new_folder)
    if found.kinds or sought.is_python or sought.ensemble_path:  # No upload may become code.
        raise InvalidInput(
            f"model {quoted(place.name)} is code or an ensemble, and only graphs are uploaded"
        )
    if version in found.files and upload.is_dir() and found.folders[version] != new_folder:
        raise _exists()
    if version in found.files:
        folder, target = found.folders[version], found.files[version]
    elif found.files and not found.is_numbered:
        raise InvalidInput(
            f"model {quoted(place.name)} has no numbered folders, "
            f"so its only version is {place.version}; "
            f"to add another, first move it to NAME/{place.version}/model.onnx"
        )
    else:
        folder, target = new_folder, new_folder / (sought.file or layout.MODEL_FILE)
    if upload.is_dir():
        model = _model_in(upload, catalog, place, layers)
        return Destination(folder, configs.of_version(place, layers, upload, model).config(), model)
    return Destination(target, configs.of_version(place, layers, folder, target).config(), upload)


def _model_in(upload: Path, catalog: Catalog, place: Place, layers: Layers) -> Path:
    """The file that the catalog will take for the model, once the folder is in the repository."""
    file = catalog.configs.of_version(place, layers, upload, None).model_file()
    if file:
        uploaded_folders.move_into_subfolder(upload, Path(file))
    model, _ = layout.pick_model_file(upload, file)
    if model is None or not model.is_file():
        held = quoted_list([str(path) for path in files_in(upload)])
        wanted = (
            f"{quoted(file)}, which the config names"
            if file
            else f"{layout.MODEL_FILE} or a single .onnx file at its top, or else a config.yaml "
            "whose `file:` picks one"
        )
        raise InvalidInput(
            f"the archive must hold {wanted}; its files are {held}, leaving out any whose name or "
            "folder starts with a dot"
        )
    _check_graph(model, f"the archive's {quoted(model.name)}", is_alone=False)
    return model


def prepare_trial(upload: Path, model: Path, target: Path) -> None:
    try:
        if upload.is_dir():
            uploaded_folders.link_task_files(model, upload, target.parent)
    except OSError as error:
        raise uploaded_folders.cache_cannot_take(error) from None


def discard(upload: Path) -> None:
    if upload.is_dir():
        shutil.rmtree(upload, ignore_errors=True)
    else:
        upload.unlink(missing_ok=True)


def is_in_place(upload: Path, target: Path) -> bool:
    """Raises Conflict if something else is there."""
    if not os.path.lexists(target):
        return False
    with contextlib.suppress(OSError):
        if upload.is_dir() and not target.is_symlink() and not any(target.iterdir()):
            return False
        paths = _files_of(upload)
        if paths == _files_of(target) and all(
            filecmp.cmp(upload / path, target / path, shallow=False) for path in paths
        ):
            return True
    raise _exists()


def _exists() -> Conflict:
    return Conflict("that version exists with other content; upload a new one, or DELETE it first")


def _files_of(upload: Path) -> list[Path]:
    """Joined to it, each is the path of a file."""
    return files_in(upload) if upload.is_dir() else [Path()]


def publish(catalog: Catalog, name: str, version: int, upload: Path) -> None:
    """One rename, of the file or of its outermost new folder, so a kill leaves all or nothing."""
    try:
        # The version may have come while this upload was tried out, or from another server.
        while not is_in_place(upload, target := destination(catalog, name, version, upload)[0]):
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
        paths = _files_of(upload)
        for path in paths:
            (scratch / inside / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(upload / path, scratch / inside / path)
        written = [inside / path for path in paths]
        for path in {*written, *(folder for each in written for folder in each.parents)}:
            _sync(scratch / path)
        with locked(parent):
            if upload.is_dir() and target.is_dir() and not any(target.iterdir()):
                target.rmdir()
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
