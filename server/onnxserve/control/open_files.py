"""Shares the limit on open files between the two ports and the rest of a worker."""

import contextlib
import resource

# For the event loop, the channel, loads and uploads.
_RESERVED_FILES = 64
_MAX_SPARE_CONNECTIONS = 256
_MIN_FILES_PER_PORT = 4
# macOS calls its hard limit unlimited, and refuses more than this.
_PORTABLE_LIMIT = 10240


def raise_open_file_limit() -> int:
    """Gives the new limit, which child processes inherit."""
    current, highest = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (highest, max(current, _PORTABLE_LIMIT)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, highest))
            break
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def files_needed(max_connections: int) -> int:
    return _RESERVED_FILES + 2 * (max_connections + _MAX_SPARE_CONNECTIONS)


def possible_connections() -> int:
    """On each port, beside the spare ones."""
    return _files_per_port() - spare_connections()


def spare_connections() -> int:
    """How many may be open past --max-connections, so that health probes get through."""
    return min(_MAX_SPARE_CONNECTIONS, _files_per_port() // 4)


def _files_per_port() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    limit = 2**62 if limit == resource.RLIM_INFINITY else limit
    return max((limit - _RESERVED_FILES) // 2, _MIN_FILES_PER_PORT)
