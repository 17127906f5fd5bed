"""One loaded version, lent to requests and closed after the last of them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, cast
from urllib.parse import quote

import numpy as np

from onnxserve.config.pipelines import step_label
from onnxserve.core.errors import printable
from onnxserve.core.sequences import SequenceStep
from onnxserve.core.tensors import INLINE_BYTES, Array, Stack, Value, total_bytes
from onnxserve.models.adapter import Adapter
from onnxserve.models.info import ModelInfo
from onnxserve.models.memory_estimate import BASE_BYTES
from onnxserve.models.state_text import state_lines
from onnxserve.scheduling.job import Deadline, Job, Queue, RunResult
from onnxserve.scheduling.long_work import LongWork
from onnxserve.scheduling.scheduler import Scheduler


class Model:
    """For the event loop only."""

    def __init__(
        self,
        info: ModelInfo,
        adapter: Adapter,
        scheduler: Queue,
        release: Callable[[], Awaitable[None]],
    ) -> None:
        self.info = info
        self.scheduler = scheduler
        self.adapter = adapter
        self.long_work = LongWork(info.config.queue.max_requests)
        self.example_body: str | None = None  # A request that warm-up saw work. It may be private.
        self.warm_up_doubt = "" if info.config.warmup else "warmup is off"
        self.warnings: list[str] = []  # For the operator: what its config says in vain.
        self.memory_bytes = BASE_BYTES  # An estimate of what it holds in this process.
        self.used_at = 0.0  # When its last lease began, on the monotonic clock.
        self._release = release
        self._lease_count = 0
        self._last_lease_ended: asyncio.Event | None = None

    def add(
        self,
        members: Sequence[Any],
        inputs: Mapping[str, Value],
        stacks: Mapping[str, Array] | None,
        output_names: Sequence[str],
        deadline: Deadline,
        on_done: Callable[[list[Job]], None],
        is_admitted: bool = False,
        *,
        sequence_steps: Sequence[SequenceStep] = (),
    ) -> list[Job]:
        """As `Scheduler.add`, for checked inputs as callers give them. No names means all.

        Only a model whose `info.has_state` takes `sequence_steps`. An ensemble hands each such
        member its requests' own, and decides none of them: the flow does, with the reply.
        """
        signature = self.info.signature
        selected, rows = signature.select_outputs(output_names), signature.row_count(inputs)
        if self.adapter.changes_inputs:
            inputs = self.adapter.to_graph(inputs)
            stacks = stacks and _shaped_like(inputs, stacks, len(members))
        return self.scheduler.add(
            members,
            inputs,
            stacks,
            selected,
            rows,
            deadline,
            on_done,
            is_admitted,
            sequence_steps=sequence_steps,
        )

    def outputs_of(self, jobs: Sequence[Job]) -> Mapping[str, Stack] | None:
        """For all the members of jobs that have run. None if those are best taken job by job."""
        each = list(map(_stacked_outputs, jobs))
        stacks = each[0]
        if len(each) > 1:
            if total_bytes(stacks) * len(each) > INLINE_BYTES or not self.info.signature.can_stack:
                return None
            if len(set(map(len, each))) > 1:
                return None
            try:
                stacks = {
                    name: np.concatenate([own[name] for own in each], casting="no")
                    for name in stacks
                }
            except (ValueError, TypeError, KeyError):  # Their shapes, types or names differ.
                return None
        if not self.adapter.changes_outputs:
            return stacks
        arrays = {name: stack for name, stack in stacks.items() if isinstance(stack, np.ndarray)}
        first = self.adapter.from_graph({name: stack[0, ...] for name, stack in arrays.items()})
        return stacks | _shaped_like(first, arrays, sum(job.count for job in jobs))

    async def run_own(self, inputs: Mapping[str, Value], timeout_s: float) -> dict[str, Value]:
        """For warming up. It is neither merged nor counted."""
        if not isinstance(self.scheduler, Scheduler):
            return await self._run_as_request(inputs, timeout_s)
        selected = self.info.signature.select_outputs(())
        result = await self.scheduler.run_own(self.adapter.to_graph(inputs), selected, timeout_s)
        return self.adapter.from_graph(result.outputs)

    async def _run_as_request(
        self, inputs: Mapping[str, Value], timeout_s: float
    ) -> dict[str, Value]:
        ended: asyncio.Queue[Any] = asyncio.Queue()
        deadline = Deadline.after(time.monotonic_ns(), timeout_s)
        self.add(range(1), inputs, None, (), deadline, lambda it: ended.put_nowait(it[0].outcome))
        if isinstance(outcome := await ended.get(), Exception):
            raise outcome
        return self.adapter.from_graph(outcome.outputs)

    def lines(self) -> list[str]:
        """For a person to read."""
        notes = [] if self.info.config.ensemble else [f"batching {self.info.batching}"]
        notes.append(self.info.task.summary())
        notes += [step_label(*each) for each in enumerate(self.info.config.ensemble, 1)]
        notes[:0] = state_lines(self.info.state) if self.info.state else ()
        if self.info.placement.processes:
            notes.append(f"in a model process: {self.info.placement.reason}")
        return [*self.info.signature.lines(), *(printable(note) for note in notes if note)]

    def example(self) -> tuple[str, str] | None:
        """The path and body of a short request that should work. For the operator alone."""
        return self.info.task.example(self.info.name) or self.public_example(self.example_body)

    def public_example(self, body: str | None) -> tuple[str, str] | None:
        """One that can be sent as it stands, which a picture's cannot."""
        task, name = self.info.task, self.info.name
        if task.name and task.takes == "text":
            return task.example(name)
        return (f"/v1/models/{quote(name, safe='')}:predict", body) if body else None

    @property
    def is_leased(self) -> bool:
        return self._lease_count > 0

    def begin_lease(self) -> None:
        self._lease_count += 1
        self.used_at = time.monotonic()

    def end_lease(self) -> None:
        self._lease_count -= 1
        if self._last_lease_ended is not None and not self._lease_count:
            self._last_lease_ended.set()

    async def close(self) -> None:
        """Call once no new request can find this model."""
        if self._lease_count:
            self._last_lease_ended = asyncio.Event()
            await self._last_lease_ended.wait()
        await self._release()


def _stacked_outputs(job: Job) -> dict[str, Any]:
    outputs = cast(RunResult, job.outcome).outputs.items()
    if job.count == 1:
        return {name: own[None] if type(own) is np.ndarray else [own] for name, own in outputs}
    arrays = cast(Iterable[tuple[str, Array]], outputs)
    return {name: a.reshape(job.count, len(a) // job.count, *a.shape[1:]) for name, a in arrays}


def _shaped_like(
    first: Mapping[str, Any], stacks: Mapping[str, Array], count: int
) -> dict[str, Array]:
    """The adapter only reshapes and fills in, so what it did to the first holds for them all."""
    return {
        name: stacks[name].reshape(count, *own.shape)
        if name in stacks
        else np.broadcast_to(own, (count, *own.shape))
        for name, own in first.items()
    }
