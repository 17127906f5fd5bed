"""Keeps the answers that a job has had, so that after an interruption it need not ask again.

The first line says what the job is, and each other holds one chunk's results. The output is
written anew from those, so it is the same as that of a run which was never interrupted.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from onnxserve.cli.files.progress import say
from onnxserve.cli.files.results import Results
from onnxserve.cli.files.waiting import ServerAway
from onnxserve.cli.files.work_folder import JOURNAL
from onnxserve.cli.remote import Refused
from onnxserve.core.errors import CommandFailed

# Gives the results of all chunks but the first so many, with what the last of those had learnt.
Score = Callable[[int, dict[str, Any]], Iterator[Results]]


@contextlib.contextmanager
def journaled(
    folder: Path | None, identity: Callable[[], Mapping[str, str]], score: Score, unit: str
) -> Iterator[Iterator[Results]]:
    """`identity` gives all that the results depend on, each under the words that name it."""
    if folder is None:
        yield score(0, {})
        return
    path, has_results = folder / JOURNAL, False

    def results(file: BinaryIO) -> Iterator[Results]:
        nonlocal has_results
        chunk_count, row_count, learnt = 0, 0, dict[str, Any]()
        for earlier in _earlier_results(file):
            chunk_count, learnt = chunk_count + 1, earlier.learnt
            row_count += earlier.row_count
            yield earlier
        if chunk_count:
            say(f"going on after the {row_count:,} {unit} that an earlier run has scored")
        for new in score(chunk_count, learnt):
            file.write(orjson.dumps(tuple(new), option=orjson.OPT_APPEND_NEWLINE))
            file.flush()
            has_results = True
            yield new

    own = dict(identity())
    path.touch()
    try:
        with path.open("r+b") as file:
            has_results = _continues(file, own)
            yield results(file)
    except BaseException as error:
        # What the same command would run into again is not worth going on from.
        is_final = isinstance(error, CommandFailed) and not isinstance(error, ServerAway | Refused)
        if is_final or not has_results:
            path.unlink()
        else:
            say(f"the {unit} scored so far are kept; run the same command again to go on")
        raise


def _continues(file: BinaryIO, identity: dict[str, str]) -> bool:
    """Whether it is of this very job. If not, it starts again."""
    earlier = _parsed(file.readline())
    if earlier == identity:
        return True
    if isinstance(earlier, dict):
        changed = [name for name in identity if earlier.get(name) != identity[name]]
        say(f"an interrupted run had another {' and '.join(changed)}, so this one starts again")
    file.seek(0)
    file.truncate()
    file.write(orjson.dumps(identity, option=orjson.OPT_APPEND_NEWLINE))
    return False


def _earlier_results(file: BinaryIO) -> Iterator[Results]:
    """Up to a line that was not finished, which is cut off."""
    end = file.tell()
    while members := _parsed(file.readline()):
        end = file.tell()
        yield Results(*members)
    file.seek(end)
    file.truncate()


def _parsed(line: bytes) -> Any:
    try:
        return orjson.loads(line) if line.endswith(b"\n") else None
    except orjson.JSONDecodeError:
        return None
