"""Finds what was put in a repository to be served, and lies where nothing reads it. Blocks."""

import contextlib
import itertools
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnxserve.core.errors import quoted
from onnxserve.core.names import parse_version
from onnxserve.repository import layout
from onnxserve.repository.layout import Origin, Place
from onnxserve.repository.listing import Listing

# This runs at every look, and a repository may also hold a data set or a virtual environment.
_MAX_SEARCHED_FOLDERS = 16
_MAX_SEARCHED_ENTRIES = 256
_LAYOUTS = "NAME.onnx, NAME/model.onnx or NAME/1/model.onnx"
_ARCHIVE = re.compile(r".*\.(onnx\.(gz|bz2|xz|zst|zip)|tar\.gz|tgz)")
_RELEASE = re.compile(r"releases?\.(ya?ml|json)(\.txt)?")
_LABELS = re.compile(r"(.*labels?|classes|synset)\.txt|.*\.names")


def in_model(listing: Listing) -> Iterator[str]:
    """Of a model that has versions."""
    place, versions = listing.place, listing.versions
    missing = [number for number in listing.policy.specific if number not in versions]
    if missing and len(missing) < len(listing.policy.specific):  # Otherwise the model fails.
        yield f"its config asks for versions {missing}, which do not exist"
    if listing.release.is_foreign and listing.release.path:
        yield f"{listing.release.path.name} is not read: its keys are not those of a release"
    if not place.is_folder or place.origin is Origin.SUPPLIED or listing.has_code():
        return
    used = {path for version in versions.values() for path in version.files.sources().values()}
    used_names = {os.path.relpath(path, place.path).partition(os.sep)[0] for path in used}
    ensembles = [number for number, each in versions.items() if each.config.ensemble]
    has_labels = any(version.config.labels for version in versions.values())
    for entry in _entries(place.path):
        if entry.name in used_names or parse_version(entry.name) in ensembles:
            continue
        if layout.is_folder(entry):
            if reason := _why_folder_is_unread(place.path / entry.name):
                yield reason
        elif _RELEASE.fullmatch(entry.name.lower()) and not listing.release.path:
            yield f"{entry.name} is not read; a release goes in release.yaml"
        elif not has_labels and _LABELS.fullmatch(entry.name.lower()):
            yield f"{entry.name} is not read; `labels: {entry.name}` in its config would use it"


def in_folder_without_model(place: Place) -> Iterator[str]:
    if found := _first_model_under(place.path):
        yield f"{found} is not served: a repository holds {_LAYOUTS}"
    elif os.path.lexists(place.path / layout.CODE_FILE):
        yield f"{place.path} is not served: {layout.NEEDS_SIGNATURE}"
    elif configs := [each.name for each in _entries(place.path) if each.name == "config.pbtxt"]:
        yield f"{place.path} is not served: it has a {configs[0]}, and no model file"


def in_repository(repository: Path) -> Iterator[str]:
    for entry in _entries(repository):
        if _RELEASE.fullmatch(entry.name) and not (repository / "release.onnx").exists():
            yield f"{repository / entry.name} is not read; a release goes in NAME/release.yaml"
        if _ARCHIVE.fullmatch(entry.name.lower()) and not layout.is_folder(entry):
            yield f"{repository / entry.name} is not served: it is an archive, so unpack it"


def may_have_misplaced_config(listing: Listing) -> bool:
    is_supplied = listing.place.origin is Origin.SUPPLIED
    return not (is_supplied or any(each.problem for each in listing.versions.values()))


def stems_by_folder(listings: Iterable[Listing]) -> dict[Path, set[str]]:
    """Where a config may have been put for each model, and what it may have been named for."""
    stems: dict[Path, set[str]] = defaultdict(set)
    for listing in listings:
        place = listing.place
        for version in listing.versions.values():
            file = version.files.path
            folders = [file.parent, *([place.path] if place.is_folder else [])]
            for folder in folders:
                stems[folder] |= {file.stem.lower(), place.name.lower()}
    return stems


def _why_folder_is_unread(folder: Path) -> str:
    """Of a folder inside a model's own, from which nothing is served."""
    name, found = folder.name, _first_model_under(folder)
    is_version = parse_version(name) is not None and not name.startswith("0")
    if found and found.parent == folder and (is_version or name == "onnx"):
        return ""  # The layout has seen it, and the catalog says that it is skipped.
    if found:
        path = os.path.relpath(found, folder.parent)
        if is_version:
            return f"{path} is not served: a version's model lies right in its folder"
        return f"{path} is not served: {quoted(name)} is no version, which is a number such as 2"
    if is_version and (entries := _entries(folder)):
        return (
            f"version {name} is not served: it holds {quoted(entries[0].name)}, and no .onnx file"
        )
    if name == "configs" and any(each.name.endswith(".pbtxt") for each in _entries(folder)):
        return "the folder configs is not read; copy the one that you want to config.pbtxt"
    return ""


def _first_model_under(top: Path) -> Path | None:
    waiting = deque([top])
    for _ in range(_MAX_SEARCHED_FOLDERS):
        if not waiting:
            break
        folder = waiting.popleft()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            some = itertools.islice(entries, _MAX_SEARCHED_ENTRIES)
            for entry in sorted(some, key=lambda entry: entry.name):
                if entry.name.startswith("."):
                    continue
                if entry.name.lower().endswith(".onnx"):
                    return folder / entry.name
                if layout.is_folder(entry):
                    waiting.append(folder / entry.name)
    return None


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return layout.visible_entries(folder)
    except OSError:
        return []
