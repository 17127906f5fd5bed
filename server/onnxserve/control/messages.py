"""What the supervisor and its children say to each other."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from onnxserve.config.model_config import ModelConfig
from onnxserve.config.release import Release
from onnxserve.config.settings import Settings
from onnxserve.control.interface import Interface

STUCK_RUN = "stuck run"
GPU_LOST = "CUDA error"
SHADOW = "shadow"  # As the cause of a placement.


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a build runs, and why."""

    cause: str = "default"  # One word, for metrics.
    reason: str = ""
    # The names of its model processes, each with its GPU. With none, it runs in every worker.
    processes: Mapping[str, int | None] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return "process" if self.processes else "worker"


@dataclass(frozen=True, slots=True)
class Build:
    """One version's files and config, frozen. A change to either, or a move, makes a new build."""

    serial: int  # From 1, and never used again.
    name: str
    version: int
    path: Path  # A private copy, which nothing writes to.
    config: ModelConfig
    placement: Placement = Placement()
    # After a crash has moved it, the serial and the description of the build in its former place.
    # With them, workers hold its requests while it loads.
    moved_from: int = 0
    description: bytes = field(default=b"", repr=False)
    size_bytes: int = 0  # Of its files.


class State(enum.Enum):
    LOADING = "loading"
    READY = "ready"
    FAILED = "failed"
    UNLOADED = "unloaded"
    STANDBY = "standby"  # It loads at its next request.


AVAILABLE = (State.READY, State.STANDBY)


@dataclass(frozen=True, slots=True)
class Role:
    """What the release in force gives one version."""

    share: float = 0  # Of the requests that name no version, against the others' shares.
    labels: tuple[str, ...] = ()
    is_shadow: bool = False


@dataclass(frozen=True, slots=True)
class VersionStatus:
    name: str
    version: int
    state: State
    reason: str = ""  # A ready version has one if its update failed, or is waiting.
    role: Role | None = None  # Without a release, the highest ready version takes the traffic.
    warning: str = ""  # Of the requests that it cannot take, and the version before it could.


# From the supervisor.


@dataclass(frozen=True, slots=True)
class Resources:
    """One process's share of the machine."""

    cpu_budget: int
    memory_bytes: int
    run_memory_bytes: int
    shares_weights: bool
    model_memory_bytes: int | None = None  # Only where models are loaded on demand.
    is_guest: bool = (
        False  # The process is another program's, whose settings must stay as they are.
    )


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
class Setup:
    """First and once."""

    supervisor_pid: int
    run_board_fd: int
    fault_fd: int
    file_socket_fd: int
    log_level: str
    log_format: str
    start: object  # A Start, or a StartModels.


@dataclass(frozen=True, slots=True)
class StartModels:
    """What a model process is to be."""

    resources: Resources
    stuck_timeout_s: float
    default_queue_bytes: int
    shared_tensor_bytes: int  # The room of each link, in each direction.


@dataclass(frozen=True, slots=True)
class Start:
    """What a worker is to be."""

    settings: Settings
    credentials: Credentials
    port_fds: tuple[int, ...]  # The sockets for HTTP and for gRPC; an engine has none.
    cache_dir: Path
    resources: Resources
    is_replacement: bool  # It then takes no traffic until it has the current models.


class Entry(NamedTuple):
    """All that one process is told of one model. An empty one says that the model has gone."""

    serving: tuple[Build, ...] = ()
    staged: tuple[Build, ...] = ()  # To load and warm up, but not yet to serve.
    statuses: tuple[VersionStatus, ...] = ()
    draining: tuple[Build, ...] = ()  # They serve only the sequences that began on them.
    # The rest is for loading on demand. A worker gets the builds only of the models that it holds.
    is_held: bool = True
    is_pinned: bool = False
    is_starting: bool = False  # Its files are being looked at, or its first builds are to come.
    fault: str = ""  # Why nothing of it has loaded, if the model is not to blame.
    shared_bytes: int = 0  # Each worker's part of what it holds in model processes.

    @property
    def builds(self) -> tuple[Build, ...]:
        return (*self.serving, *self.staged, *self.draining)


NO_ENTRY = Entry()


@dataclass(frozen=True, slots=True)
class Changes:
    """The entries that have changed, or all of them for a new process. Answered once in effect."""

    entries: Mapping[str, Entry]  # By the model's name.
    is_ready: bool
    # Of builds in model processes, one from each. Only those that are new to this worker.
    descriptions: Mapping[int, tuple[bytes, ...]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class NewLink:
    """Between a worker and a model process. It comes with a socket and their shared memory."""

    process_name: str
    follows_crash: bool  # The process has just taken the place of one that ended unasked.
    worker_pid: int = 0


@dataclass(frozen=True, slots=True)
class ProcessEnded:
    process_name: str
    cause: str
    running: frozenset[int]  # The run board's members of the runs that may have ended it.


@dataclass(frozen=True, slots=True)
class Drain:
    """Finish the work in flight, then exit."""

    is_shutdown: bool  # Otherwise only this worker goes, and the server stays ready.


@dataclass(frozen=True, slots=True)
class ChangedStatistics:
    """Answered with WorkerStatistics, less the models that have not changed since the last time."""


# From a worker or a model process.


@dataclass(frozen=True, slots=True)
class CaughtUp:
    """From a replacement, before it takes traffic. Answered unless it is killed instead."""


@dataclass(frozen=True, slots=True)
class Accepting:
    """A worker's ports answer, or a model process has what it is to serve."""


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
    description: bytes = field(default=b"", repr=False)  # All that another process needs of it.
    memory_bytes: int = 0  # An estimate.
    interface: Interface = field(default_factory=Interface, repr=False)


@dataclass(frozen=True, slots=True)
class NotLoaded:
    serial: int
    reason: str
    is_machine_fault: bool = False


@dataclass(frozen=True, slots=True)
class Linked:
    """From a worker, whenever an ensemble that serves stops or starts to fit its members."""

    serial: int
    problem: str  # Empty if it fits.


@dataclass(frozen=True, slots=True)
class Hold:
    """From a worker that has a request for a model on standby."""

    name: str


@dataclass(frozen=True, slots=True)
class LetGo:
    """From a worker that evicts a model. Its entry comes again, and says whether it is held."""

    name: str


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """From the event loop itself, so that it stops when the loop does."""


@dataclass(frozen=True, slots=True)
class MustRestart:
    """A run of that build cannot be stopped, or has left its GPU unusable."""

    serial: int
    cause: str


@dataclass(frozen=True, slots=True)
class Described:
    """From a model process, when a batching verdict has changed."""

    serial: int
    description: bytes


@dataclass(frozen=True, slots=True)
class Drained:
    """From a model process: that build has no sequence left, or has waited long enough."""

    serial: int


@dataclass(frozen=True, slots=True)
class Released:
    """From a worker: it has no more requests for that build of a model process."""

    serial: int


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
    path: Path  # A model or an archive, alone in a scratch folder.
    max_bytes: int  # Once it is unpacked.


@dataclass(frozen=True, slots=True)
class MakeRoom:
    """The cache's disk is full. Answered once the copies that are not in use have gone."""


@dataclass(frozen=True, slots=True)
class DeleteVersion:
    """Answered with the version's status."""

    name: str
    version: int


@dataclass(frozen=True, slots=True)
class ShowRelease:
    """Answered with a ReleaseReport."""

    name: str


@dataclass(frozen=True, slots=True)
class SetRelease:
    """Answered likewise, once every worker follows it."""

    name: str
    release: Release
    tag: str  # Of the file that it is to replace; empty for any.


@dataclass(frozen=True, slots=True)
class ReleaseReport:
    written: Release  # The last good one, while the file is broken.
    tag: str
    in_force: Release
    problem: str
    statuses: tuple[VersionStatus, ...]


@dataclass(frozen=True, slots=True)
class ListRepository:
    """Answered with a list of statuses."""


@dataclass(frozen=True, slots=True)
class WholeStatistics:
    """Answered with the server's ServerStatistics."""

    also_of: str = ""  # A model whose counts are wanted even if it is on standby.
