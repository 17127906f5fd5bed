"""Makes a version's folder of an uploaded archive, and refuses what could run as code. Blocks."""

import os
import re
import shutil
from pathlib import Path

from onnxserve.config import task_files
from onnxserve.config.layers import Layer
from onnxserve.core.errors import DiskFull, InvalidInput, Unavailable, is_disk_full, quoted
from onnxserve.repository import archives, layout
from onnxserve.repository.config_files import read_model_config
from onnxserve.repository.model_files import examine
from onnxserve.repository.other_formats import explain

_CODE_NAME = re.compile(r".*\.(py[cdowz]?|pyx|so(\.\d+)*|dll|dylib|exe|sh|whl|egg)", re.I)
_ENGINE_NAME = re.compile(r".*\.(engine|plan|trt)", re.I)
# Of ELF and Mach-O, since a library may have any name.
_NATIVE_STARTS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
# They hold for all of a model's versions, and would be ignored in the folder of one.
_MODEL_WIDE_FILES = ("config.pbtxt", "release.yaml", "release.yml")
_PIPELINE_KEYS = ("inputs", "outputs", "ensemble")
# Any other may name a file to write or a library to load, and so may one that is added later.
_SESSION_KEYS = {
    *("execution_providers", "intra_op_num_threads", "inter_op_num_threads", "execution_mode"),
    *("graph_optimization_level", "enable_cpu_mem_arena", "enable_mem_pattern", "io_binding"),
    *("log_id", "log_severity_level"),
}


def unpacked(upload: Path, version: int, max_bytes: int) -> Path:
    """A folder beside it in place of an archive, and anything else as it is."""
    work, folder = upload.with_name("unpacking"), upload.with_name(str(version))
    try:
        if not archives.is_archive(upload):
            return upload
        work.mkdir()
        archives.unpack(upload, work, max_bytes)
        if (_content_of(work) / "data.pkl").exists():  # PyTorch's own format is a zip file.
            raise InvalidInput(f"the upload cannot be used: {explain(upload)}")
        _content_of(work).rename(folder)
        upload.unlink()
        for path in files_in(folder):
            _refuse_code(folder, path)
    except OSError as error:
        raise cache_cannot_take(error) from None
    finally:
        shutil.rmtree(work, ignore_errors=True)
    return folder


def cache_cannot_take(error: OSError) -> DiskFull | Unavailable:
    if is_disk_full(error):
        return DiskFull("the disk of the cache (--cache-dir) is full")
    return Unavailable(f"the cache cannot take the upload: {error.strerror}")


def files_in(folder: Path) -> list[Path]:
    """From the folder, in order, and less what a repository ignores."""
    found = []
    for entry in layout.visible_entries(folder):
        inner = files_in(folder / entry.name) if entry.is_dir(follow_symlinks=False) else [Path()]
        found += [entry.name / each for each in inner]
    return found


def link_task_files(model: Path, folder: Path, model_folder: Path) -> None:
    """Links the files of its task to where a private copy has them.

    `model_folder` is in the repository, and may have such files for all its versions.
    """
    for name in {name.partition("/")[0] for name in task_files.TEXT_FILES + task_files.IMAGE_FILES}:
        if (model_folder / name).exists() and not os.path.lexists(folder.with_name(name)):
            folder.with_name(name).symlink_to((model_folder / name).absolute())
    for name, source, _ in examine(model).task_files:
        (model.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (model.parent / name).symlink_to(source)


def move_into_subfolder(folder: Path, file: Path) -> None:
    """Where the config's `file:` is `onnx/model.onnx`, say, and that folder has been taken off."""
    is_at_top = (folder / file.name).is_file() and not (folder / file.parts[0]).exists()
    if is_at_top and not layout.config_paths(folder):
        try:
            entries = layout.visible_entries(folder)
            (folder / file.parent).mkdir(parents=True)
            for entry in entries:
                (folder / entry.name).rename(folder / file.parent / entry.name)
        except OSError as error:
            raise cache_cannot_take(error) from None


def _content_of(folder: Path) -> Path:
    """People pack a folder as often as the files in it."""
    while len(entries := list(folder.iterdir())) == 1 and entries[0].is_dir():
        folder = entries[0]
    return folder


def _refuse_code(folder: Path, path: Path) -> None:
    named = f"the archive's {quoted(str(path))}"
    with (folder / path).open("rb") as file:
        is_native = file.read(4) in _NATIVE_STARTS
    if is_native or _CODE_NAME.fullmatch(path.name) or _ENGINE_NAME.fullmatch(path.name):
        raise InvalidInput(f"{named} is code, which no upload may hold; leave it out")
    if path.name in _MODEL_WIDE_FILES:
        raise InvalidInput(
            f"{named} belongs to the whole model; pack one version's folder, with any settings "
            "of its own in a config.yaml"
        )
    # Every one, since a change to `file:` would bring another into effect.
    if path.suffix not in layout.YAML_SUFFIXES:
        return
    config = read_model_config(folder / path)
    if config.is_machine_fault:  # It would pass unread, and hold once it can be read.
        raise Unavailable(f"the upload cannot be checked now: {config.problem}")
    if key := _unsafe_key(config.layer):
        raise InvalidInput(
            f"{named} sets {key}, and an upload's settings may name no code, library or path; "
            "that belongs in the config of the model's own folder"
        )


def _unsafe_key(layer: Layer) -> str:
    session = layer.get("session", {})
    keys = [key for key in _PIPELINE_KEYS if layer.get(key)]
    keys += [f"session.{key}" for key in session if key not in _SESSION_KEYS]
    if any(provider.options for provider in session.get("execution_providers", ())):
        keys.append("a provider's options")
    if (layer.get("file") or "").endswith(".py"):  # Even a folder of that name makes it Python.
        keys.append("file to Python code")
    return next(iter(keys), "")
