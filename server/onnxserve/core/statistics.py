"""Counts and times: of one model version in one worker, and summed for the whole server."""

from dataclasses import dataclass, field

_EXACT_ROWS = 256


@dataclass(slots=True)
class Tally:
    count: int = 0
    total_ns: int = 0

    def add(self, duration_ns: int, count: int = 1) -> None:
        self.count += count
        self.total_ns += duration_ns * count

    def include(self, other: "Tally") -> None:
        self.count += other.count
        self.total_ns += other.total_ns


@dataclass(slots=True)
class ModelStatistics:
    succeeded: Tally = field(default_factory=Tally)  # Whole requests, from lease to reply.
    failed: Tally = field(default_factory=Tally)
    # The stages of the requests that succeeded.
    decoding: Tally = field(default_factory=Tally)
    queueing: Tally = field(default_factory=Tally)
    running: Tally = field(default_factory=Tally)
    encoding: Tally = field(default_factory=Tally)
    row_count: int = 0
    last_request_epoch_s: float = 0.0
    runs_by_rows: dict[int, Tally] = field(default_factory=dict)

    def add_run(self, rows: int, duration_ns: int) -> None:
        if rows > _EXACT_ROWS:
            # Callers choose the row count, so large ones are rounded up to keep the table small.
            rows = 1 << (rows - 1).bit_length()
        if rows not in self.runs_by_rows:
            self.runs_by_rows[rows] = Tally()
        self.runs_by_rows[rows].add(duration_ns)

    def include(self, other: "ModelStatistics") -> None:
        for stage in ("succeeded", "failed", "decoding", "queueing", "running", "encoding"):
            getattr(self, stage).include(getattr(other, stage))
        self.row_count += other.row_count
        self.last_request_epoch_s = max(self.last_request_epoch_s, other.last_request_epoch_s)
        for rows, runs in other.runs_by_rows.items():
            self.runs_by_rows.setdefault(rows, Tally()).include(runs)


StatisticsByVersion = dict[tuple[str, int], ModelStatistics]


@dataclass(frozen=True, slots=True)
class ServerStatistics:
    models: StatisticsByVersion
    restarts: dict[str, int]  # Of workers, by cause: a signal's name, or what the watchdog saw.
    interrupted: dict[tuple[str, str], int]  # The same, by cause and by a model that was running.


def add_statistics(total: StatisticsByVersion, more: StatisticsByVersion) -> None:
    for version, statistics in more.items():
        total.setdefault(version, ModelStatistics()).include(statistics)
