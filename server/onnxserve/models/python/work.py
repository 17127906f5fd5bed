"""What a Python model's queue and its code hand each other."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxserve.core.tensors import Array
from onnxserve.scheduling.job import Job

Outcome = dict[str, Array] | Exception


class Work(Job):
    """Requests that came as one. The event loop changes `open`, and the code's thread reads it."""

    __slots__ = ("executions", "open", "spent_ns", "stacks")

    stacks: Mapping[str, Array]
    open: set[int]  # The places of the members that wait for an answer.
    executions: dict[int, "Execution"]  # By place, for those whose code has begun.
    spent_ns: int

    def inputs_of(self, place: int) -> dict[str, Array]:
        """Copies, which the code may change or keep."""
        return {name: stack[place, ...].copy() for name, stack in self.stacks.items()}


class Execution:
    """One call of the model's code: for a request, or for a batch of Triton's."""

    __slots__ = ("drop_calls", "is_over", "members", "task")

    def __init__(self, members: Sequence[tuple[Work, int]]) -> None:
        self.members = members  # Each with its place.
        self.is_over = False
        self.task: asyncio.Task[Any] | None = None
        self.drop_calls: Callable[[Execution], None] | None = None  # Once it has made any.

    def wanted_members(self) -> list[tuple[Work, int]]:
        return [(work, place) for work, place in self.members if place in work.open]


class Code:
    """A loaded model.py. Its methods are for the code's own thread, and raise nothing."""

    interface: str
    max_rows = 0  # Of a batch. With 0, each request runs alone.
    is_async = False  # Then `run_async` is used, for many requests at once.

    def run(self, execution: Execution, inputs: list[dict[str, Array]]) -> Sequence[Outcome]:
        raise NotImplementedError

    async def run_async(self, execution: Execution, inputs: dict[str, Array]) -> Outcome:
        raise NotImplementedError

    def close(self) -> None:
        pass
