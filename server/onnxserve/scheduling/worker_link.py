"""A model process's side of its link to one worker. For the event loop only."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

from onnxserve.control import link as wire
from onnxserve.control.link import Link, Message
from onnxserve.core.errors import ServeError, Unavailable, without_frames
from onnxserve.core.sequences import SequenceStep
from onnxserve.core.tensors import Array
from onnxserve.scheduling.job import Deadline, HostedQueue, Job, RunResult
from onnxserve.scheduling.sequence_scheduler import SequenceScheduler


class WorkerLink(Link):
    """The members of its jobs are ranges of the worker's numbers for them."""

    def __init__(
        self,
        memory_fd: int,
        at_end_of_turn: Callable[[Callable[[], None]], None],
        find_scheduler: Callable[[int], HostedQueue | None],
    ) -> None:
        super().__init__(memory_fd, False, at_end_of_turn)
        self.on_reply: Callable[[WorkerLink, Message], None] | None = None  # To Python's calls.
        self._find_scheduler = find_scheduler
        self._unanswered: dict[int, dict[Job, HostedQueue]] = {}  # By the number of their group.
        self._undecided: dict[int, SequenceStep] = {}  # By member.

    def hear(self, message: Message) -> None:
        if (kind := message[0]) == wire.RUN:
            self._run(message)
        elif kind == wire.LEAVE:
            self._leave(*message[1:])
        elif kind == wire.REPLY and self.on_reply:
            self.on_reply(self, message)
        elif kind == wire.KEEP:
            for member in message[1]:
                self._undecided.pop(member).end(True)
        elif kind == wire.UNDO:
            self._undecided.pop(message[1]).end(False)
        elif not isinstance(scheduler := self._find_scheduler(message[1]), SequenceScheduler):
            if kind == wire.FIND:
                self.send((wire.FOUND, ()))
        elif kind == wire.FIND:
            self.send((wire.FOUND, scheduler.sequences.start_times_ns(message[2])))
        else:
            scheduler.note_start_elsewhere(*message[2:])

    def _run(self, message: Message) -> None:
        _, number, start, count, serial, packed, output_names, rows, *rest = message
        at_ns, timeout_s, is_admitted, runs_alone, told = rest
        members = range(number + start, number + start + count)
        if steps := told and list(itertools.starmap(SequenceStep, told)):
            self._undecided.update(zip(members, steps, strict=True))
        inputs, stacks = self.tensors.unpack(packed), None
        if (scheduler := self._find_scheduler(serial)) is None:
            gone = Unavailable("the model is no longer loaded")
            self.send((wire.DONE, number, [(start, count, gone)]))
            return
        if count > 1:
            stacks = cast(dict[str, Array], inputs)
            inputs = {name: stack[0, ...] for name, stack in stacks.items()}
        jobs = scheduler.add(
            *(members, inputs, stacks, output_names, rows, Deadline(at_ns, timeout_s)),
            functools.partial(self._on_done, number),
            is_admitted,
            runs_alone,
            sequence_steps=steps,
        )
        self._unanswered.setdefault(number, {}).update(dict.fromkeys(jobs, scheduler))

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        unanswered, self._unanswered = self._unanswered, {}
        for jobs in unanswered.values():
            for job, scheduler in jobs.items():
                scheduler.cancel(job)
        for job in itertools.chain.from_iterable(unanswered.values()):
            for step in job.sequence_steps:
                step.end(False)
        # The worker had their answers, and may or may not have passed them on.
        undecided, self._undecided = self._undecided, {}
        for step in undecided.values():
            step.end(None)

    def _leave(self, number: int, place: int) -> None:
        for job, scheduler in list(self._unanswered.get(number, {}).items()):
            if number + place in job.members:
                scheduler.leave(job, job.members.index(number + place))
                if job.on_done is None:
                    self._forget(number, job)

    def _on_done(self, number: int, jobs: list[Job]) -> None:
        parts = []
        for job in jobs:
            parts.append((job.members[0] - number, job.count, self._packed(job.outcome)))
            self._forget(number, job)
        self.send((wire.DONE, number, parts))

    def _packed(self, outcome: RunResult | Exception | None) -> Any:
        if isinstance(outcome, RunResult):
            try:
                return self.tensors.pack(outcome.outputs), *outcome[1:]
            except ServeError as error:
                return without_frames(error)
        # The worker logs it under its request. The runtime's own classes may not cross.
        return outcome if isinstance(outcome, ServeError) else RuntimeError(repr(outcome))

    def _forget(self, number: int, job: Job) -> None:
        jobs = self._unanswered[number]
        jobs.pop(job, None)  # A part of one may end before the rest.
        if not jobs:
            del self._unanswered[number]
