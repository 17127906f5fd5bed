"""Counts and times: of one model version in one worker, and summed for the whole server."""

import time
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from onnxserve.control.messages import Placement, VersionStatus
from onnxserve.telemetry.histograms import Histogram, Tally
from onnxserve.telemetry.shadow_statistics import ShadowKey, ShadowStatistics

# What becomes of a line of the payload log.
PAYLOAD_OUTCOMES = ("written", "too_large", "backlog", "error")

_EXACT_ROWS = 256
_STAGES = ("succeeded", "failed", "decoding", "queueing", "running", "encoding")

Version = tuple[str, int]  # A model's name, and the number.


@dataclass(slots=True)
class Runs(Tally):
    rows: int = 0  # Of them all.

    def include(self, other: Tally) -> None:
        assert isinstance(other, Runs)
        Tally.include(self, other)
        self.rows += other.rows


@dataclass(slots=True)
class SequenceStatistics:
    started: int = 0
    closed: Counter[str] = field(default_factory=Counter)  # By cause.
    state_bytes: int = 0

    @property
    def open_count(self) -> int:
        return self.started - self.closed.total()

    def note_start(self, is_restart: bool) -> None:
        self.started += 1
        self.closed["restarted"] += is_restart

    def change_count(self) -> int:
        """A number that differs whenever any of these has changed."""
        return self.started + self.closed.total() + (self.state_bytes << 64)

    def lose_all(self) -> None:
        """Their process has ended."""
        if self.started:
            self.closed["lost"] += self.open_count
            self.state_bytes = 0

    def include(self, other: "SequenceStatistics") -> None:
        self.started += other.started
        self.closed.update(other.closed)
        self.state_bytes += other.state_bytes


@dataclass(slots=True)
class ModelStatistics:
    requests: Counter[tuple[str, str]] = field(default_factory=Counter)  # By dialect and outcome.
    succeeded: Histogram = field(
        default_factory=Histogram
    )  # Whole requests, from receipt to reply.
    failed: Tally = field(default_factory=Tally)
    # The stages of the requests that succeeded.
    decoding: Tally = field(default_factory=Tally)
    queueing: Histogram = field(default_factory=Histogram)
    running: Histogram = field(default_factory=Histogram)
    encoding: Tally = field(default_factory=Tally)
    row_count: int = 0
    last_request_epoch_s: float = 0.0
    runs_by_rows: dict[int, Runs] = field(default_factory=dict)
    sequences: SequenceStatistics = field(default_factory=SequenceStatistics)

    def add_successes(self, dialect: str, count: int, rows: int, times_ns: Sequence[int]) -> None:
        """`times_ns` are the bounds of the four stages."""
        began_ns, decoded_ns, started_ns, ran_ns, ended_ns = times_ns
        self.requests[dialect, "success"] += count
        self.succeeded.add(ended_ns - began_ns, count)
        self.decoding.add(decoded_ns - began_ns, count)
        self.queueing.add(started_ns - decoded_ns, count)
        self.running.add(ran_ns - started_ns, count)
        self.encoding.add(ended_ns - ran_ns, count)
        self.row_count += rows * count
        self.last_request_epoch_s = time.time()

    def add_failure(self, dialect: str, outcome: str, duration_ns: int) -> None:
        self.requests[dialect, outcome] += 1
        self.failed.add(duration_ns)
        self.last_request_epoch_s = time.time()

    def add_run(self, rows: int, duration_ns: int) -> None:
        # Callers choose the row count, so large ones share the entry of the next power of two.
        size = rows if rows <= _EXACT_ROWS else 1 << (rows - 1).bit_length()
        if size not in self.runs_by_rows:
            self.runs_by_rows[size] = Runs()
        runs = self.runs_by_rows[size]
        runs.add(duration_ns)
        runs.rows += rows

    def include(self, other: "ModelStatistics") -> None:
        for stage in _STAGES:
            getattr(self, stage).include(getattr(other, stage))
        self.requests.update(other.requests)
        self.sequences.include(other.sequences)
        self.row_count += other.row_count
        self.last_request_epoch_s = max(self.last_request_epoch_s, other.last_request_epoch_s)
        for rows, runs in other.runs_by_rows.items():
            self.runs_by_rows.setdefault(rows, Runs()).include(runs)


StatisticsByVersion = dict[Version, ModelStatistics]


@dataclass(slots=True)
class WorkerStatistics:
    models: StatisticsByVersion = field(default_factory=dict)
    refused: Counter[str] = field(default_factory=Counter)  # Before any model, by outcome.
    queue_depths: Counter[Version] = field(default_factory=Counter)
    cpu_s: float = 0.0
    dropped_log_lines: int = 0
    payload_lines: Counter[str] = field(default_factory=Counter)  # Empty while that log is off.
    shadows: dict[ShadowKey, ShadowStatistics] = field(default_factory=dict)
    # Where models are loaded on demand. The worker forgets the counts of those that it has evicted.
    evicted: StatisticsByVersion = field(default_factory=dict)
    load_waits: Histogram = field(default_factory=Histogram)
    eviction_count: int = 0
    model_memory_bytes: int = 0

    def include(self, other: "WorkerStatistics", names: Container[str] | None = None) -> None:
        """With `names`, the counts of other models are left out."""
        for key, compared in other.shadows.items():
            if names is None or key[0] in names:
                self.shadows.setdefault(key, ShadowStatistics()).include(compared)
        for version, statistics in other.models.items():
            if names is None or version[0] in names:
                self.models.setdefault(version, ModelStatistics()).include(statistics)
        self.load_waits.include(other.load_waits)
        self.eviction_count += other.eviction_count
        self.model_memory_bytes += other.model_memory_bytes
        self.refused.update(other.refused)
        self.queue_depths.update(other.queue_depths)
        self.cpu_s += other.cpu_s
        self.dropped_log_lines += other.dropped_log_lines
        self.payload_lines.update(other.payload_lines)


@dataclass(frozen=True, slots=True)
class DemandStatistics:
    loaded_count: int  # Of models.
    standby_count: int
    limit_bytes: int


@dataclass(frozen=True, slots=True)
class ServerStatistics:
    totals: WorkerStatistics  # Its CPU time and dropped lines include the supervisor's.
    restarts: dict[str, int]  # Of workers, by cause: a signal's name, or what the watchdog saw.
    interrupted: dict[tuple[str, str], int]  # The same, by cause and by a model that was running.
    statuses: list[VersionStatus]
    load_times_s: dict[Version, float]
    worker_count: int
    resident_bytes: int
    updates: dict[Version, str]  # Of each ready version: `failed`, `waiting`, or nothing.
    removed_models: list[str]  # They served until their files went, and nobody had asked for that.
    unusable_source_count: int  # Of those for which an earlier reading stands in.
    unusable_credentials: dict[str, bool]  # By kind, for those that come from files.
    placements: dict[Version, Placement]
    model_process_count: int
    model_process_restarts: dict[tuple[str, str], int]  # By cause, and by a model that it held.
    shared_tensor_bytes: int
    demand: DemandStatistics | None = None  # Where models are loaded on demand.
