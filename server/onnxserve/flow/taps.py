"""Keeps what a group's requests were answered with, for a shadow's comparison."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

from onnxserve.core.tensors import Stack
from onnxserve.flow.request import Reply, Request
from onnxserve.scheduling.job import Job, RunResult


class Answered(NamedTuple):
    """Requests that were answered together."""

    replies: Sequence[tuple[Request, Reply]]
    # For each: the outputs, its place in them, and its number in its sequence if it has one.
    # Requests of many runs have none, and only their replies can be compared.
    outputs: Mapping[Request, tuple[Mapping[str, Stack], int, int]]
    waited_ns: int
    run_ns: int


class Tap:
    def __init__(self, on_answered: Callable[[Answered], None]) -> None:
        self._on_answered = on_answered
        self._outputs: dict[Request, tuple[Mapping[str, Stack], int, int]] = {}

    def note_outputs(self, jobs: Sequence[Job], outputs: Mapping[str, Stack]) -> None:
        place = 0
        for job in jobs:
            numbers = cast(RunResult, job.outcome).step_numbers or [0] * job.count
            for request, number in zip(job.members, numbers, strict=True):
                self._outputs[request] = outputs, place, number
                place += 1

    def note_answers(self, due: Sequence[tuple[Request, Reply]], times_ns: Sequence[int]) -> None:
        """`times_ns` are the bounds of the four stages."""
        _, decoded_ns, started_ns, ran_ns, _ = times_ns
        outputs = {each: self._outputs.pop(each) for each, _ in due if each in self._outputs}
        self._on_answered(Answered(due, outputs, started_ns - decoded_ns, ran_ns - started_ns))
