"""What the supervisor and a worker say to each other."""

import enum
from dataclasses import dataclass, field
from pathlib import Path

from onnxserve.config.model_config import ModelConfig
from onnxserve.config.settings import Settings


@dataclass(frozen=True, slots=True)
class Build:
    """One version's files and config, frozen. A change to either makes a new build."""

    serial: int  # From 1, and never used again.
    name: str
    version: int
    path: Path  # A private copy, which nothing writes to.
    config: ModelConfig


class State(enum.Enum):
    LOADING = "loading"
    READY = "ready"
    FAILED = "failed"
    UNLOADED = "unloaded"


@dataclass(frozen=True, slots=True)
class VersionStatus:
    name: str
    version: int
    state: State
    reason: str = ""  # A ready version has one if its update failed, or is waiting.


# From the supervisor.


@dataclass(frozen=True, slots=True)
class Resources:
    """One worker's share of the machine."""

    cpu_budget: int
    memory_bytes: int
    run_memory_bytes: int
    shares_weights: bool


@dataclass(frozen=True, slots=True)
class TlsFiles:
    """Their content, as PEM."""

    cert: bytes
    key: bytes = field(repr=False)
    client_ca: bytes | None = None


@dataclass(frozen=True, slots=True)
class Credentials:
    """In Start, and again whenever one of their files has changed."""

    api_keys: tuple[str, ...] = field(repr=False)
    admin_tokens: tuple[str, ...] = field(repr=False)
    tls: TlsFiles | None


@dataclass(frozen=True, slots=True)
class Start:
    """First and once."""

    settings: Settings
    credentials: Credentials
    supervisor_pid: int
    http_socket_fd: int
    grpc_socket_fd: int
    run_board_fd: int
    cache_dir: Path
    resources: Resources
    is_replacement: bool  # It then takes no traffic until it has the current models.


@dataclass(frozen=True, slots=True)
class Wanted:
    """A whole snapshot, so that a new worker needs no history. Answered once it is in effect."""

    serving: tuple[Build, ...]
    staged: tuple[Build, ...]  # To load and warm up, but not yet to serve.
    statuses: tuple[VersionStatus, ...]
    is_ready: bool


@dataclass(frozen=True, slots=True)
class Drain:
    """Finish the work in flight, then exit."""

    is_shutdown: bool  # Otherwise only this worker goes, and the server stays ready.


@dataclass(frozen=True, slots=True)
class ChangedStatistics:
    """Answered with WorkerStatistics, less the models that have not changed since the last time."""


# From a worker.


@dataclass(frozen=True, slots=True)
class CaughtUp:
    """From a replacement, before it takes traffic. Answered unless it is killed instead."""


@dataclass(frozen=True, slots=True)
class Accepting:
    """Both ports answer."""


@dataclass(frozen=True, slots=True)
class Loading:
    """Sent first, so that a crash can be laid at the right build's door."""

    serial: int


@dataclass(frozen=True, slots=True)
class Loaded:
    serial: int
    signature_lines: tuple[str, ...]
    example: tuple[str, str] | None  # The path and body of a short request that should work.
    load_s: float
    warm_up_doubt: str  # Why it has not been seen to run, if it has not.
    warnings: tuple[str, ...] = ()  # Of what its config says in vain.


@dataclass(frozen=True, slots=True)
class NotLoaded:
    serial: int
    reason: str
    is_machine_fault: bool = False


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """From the event loop itself, so that it stops when the loop does."""


@dataclass(frozen=True, slots=True)
class RunIsStuck:
    model_name: str


@dataclass(frozen=True, slots=True)
class Leaving:
    """The worker itself was sent SIGTERM, and wants to be replaced."""


@dataclass(frozen=True, slots=True)
class CannotStart:
    reason: str


# A worker's questions, on a caller's behalf.


@dataclass(frozen=True, slots=True)
class LoadModel:
    name: str


@dataclass(frozen=True, slots=True)
class UnloadModel:
    name: str


@dataclass(frozen=True, slots=True)
class PublishUpload:
    """Answered with the version's status."""

    name: str
    version: int
    path: Path


@dataclass(frozen=True, slots=True)
class MakeRoom:
    """The cache's disk is full. Answered once the copies that are not in use have gone."""


@dataclass(frozen=True, slots=True)
class DeleteVersion:
    """Answered with the version's status."""

    name: str
    version: int


@dataclass(frozen=True, slots=True)
class ListRepository:
    """Answered with a list of statuses."""


@dataclass(frozen=True, slots=True)
class WholeStatistics:
    """Answered with the server's ServerStatistics."""
