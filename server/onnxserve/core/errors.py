"""Errors say what happened; each transport picks the status. Messages are shown to callers."""

import errno
import re
from collections.abc import Collection, Iterable
from itertools import islice
from typing import TypeVar

Failure = TypeVar("Failure", bound=Exception)

_MAX_QUOTED_CHARACTERS = 80
_MAX_LISTED_NAMES = 12
# Native code reports these only in words.
_SHORTAGE = re.compile(
    "Too many open files|No space left|Input/output error|Cannot allocate memory|Stale file handle"
    r"|system error number (5|12|23|24|116)\b|bad_alloc|Failed to allocate memory|out of memory"
    "|can't start new thread|pthread_create failed|Resource temporarily unavailable"
)


class ServeError(Exception):
    """A request's failure, with a message that is safe to send back."""


class InvalidInput(ServeError):
    """The request is malformed, does not fit the model, or holds a value that the graph rejects."""


class Unauthenticated(ServeError):
    """The request has no key, or an unknown one."""


class Forbidden(ServeError):
    """Management is off, or the key is not the admin token."""


class NotFound(ServeError):
    """The thing that the request names does not exist."""


class ModelNotFound(NotFound):
    """No such model or version is served."""


class Conflict(ServeError):
    """What the server holds is not what the request takes it to be."""


class Outdated(Conflict):
    """The request's If-Match is not the current tag."""


class TooLarge(ServeError):
    """The request, its reply or its run is over a size or memory limit."""


class OutOfRunMemory(TooLarge):
    """The cap on runs is shared, so this run may yet fit when it is alone."""

    needed_bytes = 0  # Of the one allocation that failed, where the runtime said.


class Unavailable(ServeError):
    """Trying again later may work: the server is overloaded, loading or draining."""


class TooBusy(Unavailable):
    """There is room for the request, but its time would run out."""


class DiskFull(ServeError):
    """There is no room for what the request would have stored."""


class DeadlineExceeded(ServeError):
    """The request's time ran out."""


class ModelProcessEnded(ServeError):
    """The request was running when the process of its model crashed or was killed."""


class ModelFailed(ServeError):
    """A model's own code has raised, or has broken the promise of its signature."""


class CodeUnknown(ModelFailed):
    """This and the next two keep the code of a TritonError, for a model that has called it."""


class CodeUnsupported(ModelFailed):
    pass


class CodeCancelled(ModelFailed):
    pass


class GpuFailed(ServeError):
    """The GPU cannot run the model, whatever the request: a library is missing, for one."""


class GpuLost(GpuFailed):
    """An error has left the GPU unusable until the process is replaced."""


class LoadFailed(Exception):
    """A model cannot be served. The message is one line, for the operator."""


class HeldBack(LoadFailed):
    """It loads, but would break the callers of the version that it replaces."""


class MachineFault(LoadFailed):
    """The model is not to blame, so its load is tried again."""


class CacheFull(MachineFault):
    """There is no room for the model's private copy."""


class CommandFailed(Exception):
    """The message is one line, for whoever ran the command."""


class StartupFailed(CommandFailed):
    """The server cannot start."""


_OUTCOMES: dict[type, str] = {
    InvalidInput: "invalid",
    Unauthenticated: "unauthenticated",
    Forbidden: "unauthenticated",
    NotFound: "not_found",
    Conflict: "invalid",
    TooLarge: "too_large",
    Unavailable: "overloaded",
    DeadlineExceeded: "deadline",
    Exception: "error",
    BaseException: "cancelled",
}


def outcome_of(error: BaseException) -> str:
    """The word for it in metrics, logs and traces."""
    return next(_OUTCOMES[kind] for kind in type(error).__mro__ if kind in _OUTCOMES)


def without_frames(error: Failure) -> Failure:
    """Its frames hold tensors, and often the error itself. Our own faults keep them for the log."""
    if isinstance(error, ServeError):
        for each in _with_causes(error):
            each.__traceback__ = None
    return error


def is_machine_fault(error: BaseException | None) -> bool:
    """Whether it came of a lack of memory, files or threads, or of a failing disk."""
    chain = _with_causes(error)
    return any(isinstance(each, MemoryError) or _SHORTAGE.search(str(each)) for each in chain)


def _with_causes(error: BaseException | None) -> Iterable[BaseException]:
    chain: dict[int, BaseException] = {}
    while error is not None and id(error) not in chain:  # A model's code may `raise e from e`.
        chain[id(error)] = error
        error = error.__cause__ or error.__context__
    return chain.values()


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def deadline_passed(timeout_s: float) -> DeadlineExceeded:
    return DeadlineExceeded(f"no answer within {timeout_s:.3g} seconds")


def request_too_large(max_bytes: int, flag: str) -> TooLarge:
    return TooLarge(f"the request is over the limit of {max_bytes} bytes ({flag})")


def too_many_values(limit: int) -> TooLarge:
    return TooLarge(
        f"the request has more than {limit} values (--max-request-values); "
        "send large tensors as raw bytes"
    )


def quoted(text: str) -> str:
    """Outside text for a message: bounded, with control characters escaped."""
    if len(text) > _MAX_QUOTED_CHARACTERS:
        return repr(text[:_MAX_QUOTED_CHARACTERS]) + "..."
    return repr(text)


def quoted_list(names: Collection[str]) -> str:
    listed = ", ".join(quoted(name) for name in islice(names, _MAX_LISTED_NAMES))
    if len(names) > _MAX_LISTED_NAMES:
        return f"{listed} and {len(names) - _MAX_LISTED_NAMES} more"
    return listed or "none"


def printable(text: str) -> str:
    """The text as one line that cannot steer a terminal or forge a log entry."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
