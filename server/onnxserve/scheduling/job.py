"""One request, from the queue to its reply."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxserve.core.errors import deadline_passed
from onnxserve.core.signature import InputForm
from onnxserve.core.tensors import Value, size_bytes
from onnxserve.runtime.session import RunControl
from onnxserve.scheduling.merging import Merger, Ticket


class RunResult(NamedTuple):
    outputs: dict[str, Value]
    queue_ns: int
    run_ns: int


class Run:
    """One call of a session, for one job or several."""

    __slots__ = ("control", "is_over", "wanted_by")

    def __init__(self, job_count: int) -> None:
        self.control = RunControl()
        self.wanted_by = job_count
        self.is_over = False


class Job:
    __slots__ = (
        *("form", "input_bytes", "inputs", "is_taken", "output_names", "queued_ns", "reply"),
        *("run", "ticket", "ticketed_by", "timeout_s", "timer"),
    )

    def __init__(
        self,
        inputs: Mapping[str, Value],
        form: InputForm | None,
        output_names: Sequence[str],
        reply: asyncio.Future[RunResult],
        queued_ns: int,
        timeout_s: float,
    ) -> None:
        self.inputs = inputs
        self.form = form  # None for the server's own runs, which are neither merged nor counted.
        self.input_bytes = form.size_bytes if form else sum(map(size_bytes, inputs.values()))
        self.output_names = output_names
        self.reply: asyncio.Future[RunResult] | None = reply  # None once nobody waits.
        self.queued_ns = queued_ns
        self.timeout_s = timeout_s
        self.timer: asyncio.TimerHandle | None = None
        self.is_taken = False  # By a lane, or abandoned: either way it no longer waits.
        self.run: Run | None = None
        self.ticket: Ticket | None = None
        self.ticketed_by: Merger | None = None

    def ticket_from(self, merger: Merger) -> Ticket | None:
        """Worked out only once others are waiting too, so a lone caller never pays for it."""
        if self.ticketed_by is not merger and self.form is not None:
            self.ticket = merger.ticket(self.inputs, self.output_names, self.form.serial)
            self.ticketed_by = merger
        return self.ticket

    def settle(self, outcome: RunResult | Exception) -> None:
        if self.reply is None or self.reply.done():
            return
        if isinstance(outcome, Exception):
            self.reply.set_exception(outcome)
        else:
            self.reply.set_result(outcome)

    def expire(self) -> None:
        self.settle(deadline_passed(self.timeout_s))
