"""DuckDB, which finds a table's separator, and reads and writes Parquet."""

import contextlib
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from onnxserve.core.errors import CommandFailed

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SETTINGS = {
    "autoinstall_known_extensions": "false",
    "autoload_known_extensions": "false",
    "python_enable_replacements": "false",
    "enable_external_file_cache": "false",  # It would hold all that has been read.
    "temp_directory": "",
    "threads": "1",  # Others would read ahead of the job.
}


@contextlib.contextmanager
def database(failure: str, writes: bool = False) -> Iterator["DuckDBPyConnection"]:
    """`failure` begins the message for any error of DuckDB's.

    One in writing, as to a full disk, is an OSError, so that the job can go on later.
    """
    import duckdb

    try:
        with duckdb.connect(config={**_SETTINGS}) as connection:
            connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            yield connection
    except duckdb.Error as error:
        kind = OSError if writes and isinstance(error, duckdb.IOException) else CommandFailed
        raise kind(f"{failure}: {str(error).splitlines()[0]}") from None
    except RuntimeError as error:  # It wraps what a signal's handler has raised.
        if isinstance(error.__cause__, KeyboardInterrupt | SystemExit):
            raise error.__cause__ from None
        raise


def path_of(file: IO[bytes]) -> str:
    """DuckDB never sees a user's file name, which it might take for a pattern or a URL."""
    file.flush()
    file.seek(0)
    return f"/dev/fd/{file.fileno()}"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
