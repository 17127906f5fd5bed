"""Finds the pictures among files and folders, and says what it passes over."""

import collections
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnxserve.cli.files.columns import counted
from onnxserve.cli.files.progress import say
from onnxserve.core.errors import CommandFailed, quoted_list

_READ = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_UNREAD = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".psd", ".dng", ".cr2", ".nef")
_FORMATS = "JPEG, PNG, WebP, GIF, BMP or TIFF"

# For each reason to skip: a noun to count, and what follows it.
_HIDDEN = ("hidden item", "")
_LINKED = ("link", " to a folder")
_FOREIGN = ("picture", f" to convert to {_FORMATS} first")
_OTHER = ("file", " of another kind")
_Skipped = dict[tuple[str, str], list[str]]


def are_pictures(sources: Sequence[Path]) -> bool:
    """Whether they are meant to be: only pictures come several at a time."""
    return any(each.is_dir() or each.suffix.lower() in _READ + _UNREAD for each in sources)


def find_pictures(sources: Sequence[Path]) -> list[Path]:
    """In the order given, and by name within a folder, whatever the locale and file system."""
    skipped: _Skipped = collections.defaultdict(list)
    found = [picture for source in sources for picture in _pictures_at(source, skipped)]
    notes = [
        f"skipped {counted(len(names), noun)}{rest}: {quoted_list(names)}"
        for (noun, rest), names in skipped.items()
    ]
    if not found:
        places = quoted_list(list(map(str, sources)))
        raise CommandFailed("; ".join([f"found no {_FORMATS} picture in {places}", *notes]))
    for note in notes:
        say(note)
    return found


def _pictures_at(source: Path, skipped: _Skipped) -> Iterator[Path]:
    """What the user has named is taken even if it is hidden, or a link to a folder."""
    source.stat()  # One that is missing is an error, whatever its name.
    left = [source]
    while left:
        path = left.pop()
        suffix = path.suffix.lower()
        if path is not source and path.name.startswith("."):
            skipped[_HIDDEN].append(str(path))
        elif path is not source and path.is_symlink() and path.is_dir():  # It may lead in a circle.
            skipped[_LINKED].append(str(path))
        elif path.is_dir():
            left += sorted(path.iterdir(), reverse=True)
        elif suffix in _READ and stat.S_ISREG(path.stat().st_mode):
            yield path
        else:
            skipped[_FOREIGN if suffix in _UNREAD else _OTHER].append(str(path))
