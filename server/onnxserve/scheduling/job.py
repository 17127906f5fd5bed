"""What waits for a run: one request, or several alike whose tensors are joined already."""

import asyncio
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from onnxserve.core.sequences import SequenceKey, SequenceStep
from onnxserve.core.tensors import Array, Value
from onnxserve.runtime.session import RunControl
from onnxserve.scheduling.merging import Extent, Merger
from onnxserve.telemetry.statistics import ModelStatistics


class Deadline(NamedTuple):
    at_ns: int  # On the monotonic clock.
    timeout_s: float  # What it was set by, for messages.

    @classmethod
    def after(cls, start_ns: int, timeout_s: float) -> "Deadline":
        return cls(start_ns + int(timeout_s * 1e9), timeout_s)


class RunResult(NamedTuple):
    outputs: dict[str, Value]
    started_ns: int
    run_ns: int
    step_numbers: Sequence[int] = ()  # With state: each member's place in its sequence, from 1.


class Queue(Protocol):
    """What a request needs of a scheduler, in this process or in another. See `Scheduler`."""

    statistics: ModelStatistics
    slot_count: int

    @property
    def after_pause(self) -> list[Callable[[], None]] | None: ...

    def add(
        self,
        members: Sequence[Any],
        inputs: Mapping[str, Value],
        stacks: Mapping[str, Array] | None,
        output_names: Sequence[str],
        rows: int,
        deadline: Deadline,
        on_done: Callable[[list["Job"]], None],
        is_admitted: bool = False,
        *,
        sequence_steps: Sequence[SequenceStep] = (),
    ) -> list["Job"]: ...

    def leave(self, job: "Job", place: int) -> None: ...
    def check_room(self, deadline: Deadline, may_be_brief: bool = False) -> None: ...
    def depth(self) -> int: ...


class SequenceQueue(Queue, Protocol):
    """That of a build which holds sequences. See `SequenceTable`."""

    def find_sequences(
        self, keys: Sequence[SequenceKey], on_found: Callable[[Sequence[int]], None]
    ) -> None:
        """`on_found` gets when each began there, or 0. It may be called at once."""

    def note_start_elsewhere(self, key: SequenceKey, at_ns: int) -> None: ...


class HostedQueue(Protocol):
    """What a model process needs of the queue that a worker's requests go to. See `Scheduler`."""

    def add(
        self,
        members: Sequence[Any],
        inputs: Mapping[str, Value],
        stacks: Mapping[str, Array] | None,
        output_names: Sequence[str],
        rows: int,
        deadline: Deadline,
        on_done: Callable[[list["Job"]], None],
        is_admitted: bool = False,
        runs_alone: bool = False,
        *,
        sequence_steps: Sequence[SequenceStep] = (),
    ) -> list["Job"]: ...

    def leave(self, job: "Job", place: int) -> None: ...
    def cancel(self, job: "Job") -> None: ...


class Run:
    """One call of a session, for one job or several."""

    __slots__ = ("control", "is_over", "started_ns", "wanted_by")

    def __init__(self, job_count: int, started_ns: int) -> None:
        self.control = RunControl()
        self.wanted_by = job_count
        self.started_ns = started_ns
        self.is_over = False


class Job:
    __slots__ = (
        *("brief_key", "count", "deadline", "expected", "extent", "inputs", "is_own", "is_taken"),
        *("measured_by", "members", "on_done", "outcome", "output_names", "queued_ns", "rows"),
        *("run", "runs_alone", "sequence_steps", "size_bytes", "timer", "waiting_count"),
    )

    def __init__(
        self,
        members: Sequence[Any],
        inputs: Mapping[str, Value],
        output_names: Sequence[str],
        rows: int,
        size_bytes: int,
        deadline: Deadline,
        on_done: Callable[[list["Job"]], None],
    ) -> None:
        """`rows` and `size_bytes` are each member's. `on_done` gets jobs that end together."""
        self.members = members  # Whatever stands for the requests; the scheduler only counts them.
        self.count = self.waiting_count = len(members)
        self.inputs = inputs
        self.output_names = output_names
        self.rows = rows
        self.size_bytes = size_bytes
        self.deadline = deadline
        self.on_done: Callable[[list[Job]], None] | None = on_done  # None once the job is over.
        self.outcome: RunResult | Exception | None = None
        self.is_own = False  # The server's own runs are neither merged nor counted.
        self.runs_alone = False
        self.sequence_steps: Sequence[SequenceStep] = ()  # One for each member, or none.
        self.brief_key: Hashable = None
        self.queued_ns = 0
        self.expected = (0, 0)  # In nanoseconds: its share of a run, and the whole of that run.
        self.timer: asyncio.TimerHandle | None = None  # Only while it is admitted to the lanes.
        self.is_taken = False  # By a lane, or given up: either way it no longer waits.
        self.run: Run | None = None
        self.extent: Extent | None = None
        self.measured_by: Merger | None = None

    def extent_from(self, merger: Merger) -> Extent | None:
        """Worked out only once others are waiting too, so a lone caller never pays for it."""
        if self.measured_by is not merger and not self.runs_alone:
            self.extent, self.measured_by = merger.extent(self.inputs, self.output_names), merger
        return self.extent

    def part(self, start: int, stop: int, outcome: RunResult | Exception) -> "Job":
        """The members in those places, which have ended apart from the others."""
        assert self.on_done
        members = self.members[start:stop]
        job = Job(members, {}, self.output_names, self.rows, 0, self.deadline, self.on_done)
        job.outcome, job.on_done = outcome, None
        return job

    def forget(self) -> None:
        """A job may lie in the queue for a while yet, and must not keep tensors alive there."""
        self.members, self.inputs, self.outcome = (), {}, None
