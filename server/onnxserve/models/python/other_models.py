"""Takes a Python model's calls of other models to the worker whose request it is running."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple

import numpy as np

from onnxserve.control import link as wire
from onnxserve.core.errors import DeadlineExceeded, ModelFailed, ServeError, Unavailable, quoted
from onnxserve.core.tensors import Array, Value
from onnxserve.models.python.stand_in import CallOptions
from onnxserve.models.python.values import tensor_of
from onnxserve.models.python.work import Execution
from onnxserve.scheduling.job import Deadline
from onnxserve.scheduling.worker_link import WorkerLink

Outputs = dict[str, Value]


class _Pending(NamedTuple):
    future: Future[Outputs]
    execution: Execution
    link: WorkerLink


class OtherModels:
    """`call` is for any thread, and the rest for the event loop."""

    def __init__(self) -> None:
        self.links: dict[int, WorkerLink] = {}  # By the worker's process id.
        self.was_called_in_warm_up = False
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._pending: dict[int, _Pending] = {}

    def call(
        self,
        execution: Execution | None,
        options: CallOptions,
        inputs: Any,
        timeout_s: float = 0,
    ) -> Future[Outputs]:
        """Cancelling the future cancels the call. Raises ModelFailed."""
        label = f"model {quoted(options.name)}"
        if execution is None or execution.is_over:
            raise ModelFailed(f"{label} can be called only while a request runs")
        if not isinstance(inputs, Mapping):
            raise ModelFailed(f"{label} takes a dict of its inputs by name")
        tensors = {
            str(name): tensor_of(value, f"{label}: input {quoted(str(name))}")
            for name, value in inputs.items()
        }
        future, execution.drop_calls = Future[Outputs](), self._drop_all
        self._loop.call_soon_threadsafe(self._send, future, execution, options, tensors, timeout_s)
        return future

    def add_link(self, worker_pid: int, link: WorkerLink) -> None:
        self.links[worker_pid], link.on_reply = link, self._hear

    def forget_lost_links(self) -> None:
        self.links = {pid: link for pid, link in self.links.items() if not link.is_lost.is_set()}
        for number, pending in list(self._pending.items()):
            if pending.link.is_lost.is_set():
                self._drop(number, Unavailable("the worker that served the call has ended"))

    def _send(
        self,
        future: Future[Outputs],
        execution: Execution,
        options: CallOptions,
        tensors: Mapping[str, tuple[Array, bool]],
        timeout_s: float,
    ) -> None:
        try:
            if execution.is_over or not (wanted := execution.wanted_members()):
                raise _unwanted()
            member = wanted[0][0].members[wanted[0][1]]
            if (link := self.links.get(member >> wire.MEMBER_NUMBER_BITS)) is None:
                self.was_called_in_warm_up = True
                raise Unavailable("other models cannot be called before this one serves")
            packed = link.tensors.pack({name: array for name, (array, _) in tensors.items()})
        except ServeError as error:
            _settle(future, error)
            return
        deadline = max(work.deadline for work, _ in wanted)
        if timeout_s:
            deadline = min(deadline, Deadline.after(time.monotonic_ns(), timeout_s))
        number = next(self._numbers)
        self._pending[number] = _Pending(future, execution, link)
        plain_names = [name for name, (_, is_plain) in tensors.items() if is_plain]
        link.send((wire.CALL, number, member, options, packed, plain_names, deadline))
        future.add_done_callback(functools.partial(self._on_end, number))

    def _on_end(self, number: int, future: Future[Outputs]) -> None:
        if future.cancelled():
            self._loop.call_soon_threadsafe(self._drop, number, _unwanted())

    def _hear(self, link: WorkerLink, message: wire.Message) -> None:
        _, number, outcome = message
        if not isinstance(outcome, Exception):
            outcome = {  # Copies, which the code may change or keep.
                name: value.copy() if isinstance(value, np.ndarray) else value
                for name, value in link.tensors.unpack(outcome).items()
            }
        if pending := self._pending.pop(number, None):
            _settle(pending.future, outcome)

    def _drop_all(self, execution: Execution) -> None:
        for number in [at for at, each in self._pending.items() if each.execution is execution]:
            self._drop(number, _unwanted())

    def _drop(self, number: int, error: ServeError) -> None:
        if pending := self._pending.pop(number, None):
            pending.link.send((wire.DROP, number))
            _settle(pending.future, error)


def _unwanted() -> ServeError:
    return DeadlineExceeded("the request's time has run out, or its caller has gone")


def _settle(future: Future[Outputs], outcome: Outputs | Exception) -> None:
    with contextlib.suppress(InvalidStateError):  # It has been cancelled.
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
