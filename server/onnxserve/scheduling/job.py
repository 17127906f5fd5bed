"""One request, from the queue to its reply."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxserve.core.errors import DeadlineExceeded
from onnxserve.core.tensors import Value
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
        *("_ticket", "_ticketed_by", "input_bytes", "inputs", "is_taken", "output_names"),
        *("queued_ns", "reply", "rows", "run"),
    )

    def __init__(
        self,
        inputs: Mapping[str, Value],
        input_bytes: int,
        output_names: Sequence[str],
        rows: int | None,
        reply: asyncio.Future[RunResult],
        queued_ns: int,
    ) -> None:
        self.inputs = inputs
        self.input_bytes = input_bytes
        self.output_names = output_names
        self.rows = rows  # None for the server's own runs, which are neither merged nor counted.
        self.reply: asyncio.Future[RunResult] | None = reply  # None once nobody waits.
        self.queued_ns = queued_ns
        self.is_taken = False  # By a lane, or abandoned: either way it no longer waits.
        self.run: Run | None = None
        self._ticketed_by: Merger | None = None
        self._ticket: Ticket | None = None

    def ticket(self, merger: Merger) -> Ticket | None:
        """Worked out only once others are waiting too, so a lone caller never pays for it."""
        if self._ticketed_by is not merger and self.rows is not None:
            self._ticket, self._ticketed_by = merger.ticket(self.inputs, self.output_names), merger
        return self._ticket

    def settle(self, outcome: RunResult | Exception) -> None:
        if self.reply is None or self.reply.done():
            return
        if isinstance(outcome, Exception):
            self.reply.set_exception(outcome)
        else:
            self.reply.set_result(outcome)

    def expire(self, timeout_s: float) -> None:
        self.settle(DeadlineExceeded(f"no answer within {timeout_s:.3g} seconds"))
