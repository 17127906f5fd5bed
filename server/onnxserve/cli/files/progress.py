"""The progress bar."""

import sys
from collections.abc import Iterator
from typing import TypeVar

from onnxserve.cli.files.job import PredictJob

_Item = TypeVar("_Item")
_BAR_CHARACTERS = 30
_MAX_DRAWINGS = 1000


def with_progress(
    job: PredictJob, items: Iterator[_Item], count: int, unit: str
) -> Iterator[_Item]:
    """It is drawn on a terminal, unless the outputs go there."""
    if not sys.stderr.isatty() or job.output.isatty():
        yield from items
        return
    done, step = 0, 1 + count // _MAX_DRAWINGS
    try:
        for done, item in enumerate(items, 1):
            yield item
            if done % step == 0 or done == count:
                bar = "#" * (_BAR_CHARACTERS * done // count)
                sys.stderr.write(f"\r[{bar:{_BAR_CHARACTERS}}] {done:,} of {count:,} {unit}")
    finally:
        sys.stderr.write("\n" if done else "")
