"""Where the outputs go."""

import codecs
import contextlib
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from onnxserve.core.errors import CommandFailed

_BLOCK_BYTES = 2**20


@contextlib.contextmanager
def output_to(target: Path | None) -> Iterator[BinaryIO]:
    """A file appears whole or not at all, so a failure costs no earlier result."""
    if target is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if not target.parent.is_dir():
        raise CommandFailed(f"the folder of {target} does not exist")
    # By default SIGTERM would skip the tidying up.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix=".onnxserve-", dir=target.parent) as scratch:
            written = Path(scratch, "output")
            with written.open("wb") as file:
                yield file
            (_for_excel(written) if target.suffix.lower() == ".csv" else written).replace(target)
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _for_excel(table: Path) -> Path:
    """Without a byte order mark, Excel garbles all but ASCII."""
    marked = table.with_name("marked")
    with table.open("rb") as file:
        if all(map(bytes.isascii, iter(lambda: file.read(_BLOCK_BYTES), b""))):
            return table
        file.seek(0)
        with marked.open("wb") as copy:
            copy.write(codecs.BOM_UTF8)
            shutil.copyfileobj(file, copy)
    return marked
