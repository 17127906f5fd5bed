"""Removes one version's own files from a repository. Blocks."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from onnxserve.control.scratch import locked, remove_abandoned, scratch_folder
from onnxserve.core.errors import Conflict, InvalidInput, ModelNotFound, quoted
from onnxserve.repository import layout
from onnxserve.repository.catalog import Catalog
from onnxserve.repository.layout import Origin
from onnxserve.repository.listing import Listing
from onnxserve.repository.uploads import cannot_write

# As many as Linux follows.
_MAX_LINKS = 40


def delete_version(catalog: Catalog, name: str, number: int) -> None:
    """A link is removed, and never what it leads to."""
    listings = catalog.scan()
    listing = listings.get(name)
    if listing is None:
        raise ModelNotFound(f"no source has a model {quoted(name)}")
    catalog.sources.require_writable(listing.place.path)
    named = f"model {quoted(name)} version {number}"
    if listing.problem:
        raise Conflict(f"{named} is not deleted, as its files are in doubt: {listing.problem}")
    if number not in listing.versions:
        raise ModelNotFound(f"model {quoted(name)} has no version {number}")
    place = listing.place
    if not place.is_folder and place.origin is not Origin.REPOSITORY:
        raise InvalidInput(f"model {quoted(name)} is a file of its own, not in a repository")
    first, *rest = own = _own_paths(listing, number)
    root = place.path.parent if place.origin is Origin.REPOSITORY else place.path
    for path in own:
        if path.parent.resolve() != root.resolve() / path.parent.relative_to(root):
            raise Conflict(f"{named} is not deleted, as it lies behind a link")
    if any(os.path.ismount(folder) for folder in _folders_in(first)):
        raise Conflict(f"{named} is not deleted, as a volume is mounted in its folder")
    users = _users(listings, name, number)
    if user := users.get(_real_entry(first)):
        raise Conflict(f"{named} is not deleted, as {user} uses its files")
    if listing.versions[number].config.ensemble and len(listing.versions) == 1:
        raise Conflict(f"{named} is not deleted, as its config alone would still be the ensemble")
    is_last = list(listing.versions) == [place.version]
    if place.is_folder and is_last and not listing.versions[number].config.file:
        for other in layout.unnumbered_files(place):
            if other != first:
                raise Conflict(f"{named} is not deleted, as {other.name} would take its place")
    try:
        with locked(first.parent):
            remove_abandoned(first.parent)
            # One rename takes the version away, so a kill leaves all of it or none.
            with scratch_folder(first.parent) as scratch:
                first.rename(scratch / first.name)
        for path in rest:
            if _real_entry(path) not in users:
                path.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(error) from None


def _own_paths(listing: Listing, number: int) -> list[Path]:
    """Its numbered folder; or else its model file, then its weights. Settings are the model's."""
    files, folder = listing.versions[number].files, listing.place.path / str(number)
    if folder in files.path.parents or (
        listing.versions[number].config.ensemble and folder.is_dir()
    ):
        return [folder]
    weights = [] if files.problem else [files.path.parent / name for name, _ in files.weights]
    return [files.path, *weights]


def _folders_in(path: Path) -> list[str]:
    return [] if path.is_symlink() else [folder for folder, _, _ in os.walk(path)]


def _users(listings: Mapping[str, Listing], name: str, number: int) -> dict[Path, str]:
    """Every folder, link and file by which anything but this version reaches its own files."""
    users: dict[Path, str] = {}
    for each, listing in listings.items():
        needs = {f"the config of model {quoted(each)}": list(listing.config_paths)}
        for other, version in listing.versions.items():
            if (each, other) != (name, number):
                needs[f"model {quoted(each)} version {other}"] = version.paths()
        for user, paths in needs.items():
            users |= {entry: user for path in paths for entry in _entries_on_the_way(path)}
    return users


def _entries_on_the_way(path: Path) -> Iterator[Path]:
    waiting = [path.absolute()]
    for _ in range(_MAX_LINKS):
        if not waiting:
            return
        target = waiting.pop()
        for entry in map(_real_entry, (target, *target.parents)):
            yield entry
            if entry.is_symlink():
                waiting.append(entry.parent / entry.readlink())


def _real_entry(path: Path) -> Path:
    """The same name for it however it is reached. If it is a link, that is not followed."""
    return Path(os.path.realpath(path.parent), path.name)
