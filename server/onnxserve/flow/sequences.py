"""Keeps the steps of each sequence in order, and finds the build that holds it.

Between its arrival and its model a request may be grouped, parsed in a thread or started again, so
only one step of a sequence goes that way at a time, and the others wait here. The model's own
queue orders the steps that come through different workers. For the event loop only.
"""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from onnxserve.core.errors import InvalidInput, ServeError, quoted
from onnxserve.core.sequences import (
    END_HEADER,
    ID_HEADER,
    NUMBER_HEADER,
    START_HEADER,
    SequenceFields,
    SequenceStep,
)
from onnxserve.flow.request import Request
from onnxserve.flow.turns import Turns
from onnxserve.models.info import ModelInfo
from onnxserve.models.model import Model
from onnxserve.models.registry import Registry
from onnxserve.models.state_holders import find_holders
from onnxserve.scheduling.job import SequenceQueue

_SWITCHES = {b"true": True, b"1": True, b"false": False, b"0": False}
_MAX_NUMBER_DIGITS = 18


class Sequences:
    def __init__(
        self,
        registry: Registry,
        turns: Turns,
        owner_of: Callable[[Mapping[bytes, bytes]], bytes],
        resume: Callable[[Request], None],
        drop: Callable[[Request], None],
    ) -> None:
        """`resume` gets each request that was held back, or `drop` does if its caller has left."""
        self._registry = registry
        self._turns = turns
        self._owner_of = owner_of
        self._resume, self._drop = resume, drop
        # Those that wait behind the step that is under way, in order.
        self._lines: dict[object, dict[Request, None]] = {}
        self._unlocated: dict[tuple[Model, ...], list[Request]] = {}

    def lets_pass(self, request: Request) -> bool:
        """For one that names a sequence, once it is known which model it is for."""
        if request.sequence_step is None:
            if (fields := _fields_of(request)) is None:
                return True
            text, is_start, is_end, number = fields
            key = self._owner_of(request.headers), text
            request.sequence_step = SequenceStep(key, is_start, is_end, number)
            request.sequence_line = line_key = request.model_name, key
            if (line := self._lines.get(line_key)) is not None:
                line[request], request.on_abandon, request.message = None, self._leave_line, None
                return False
            self._lines[line_key] = {}
        if request.is_located or request.sequence_step.is_start or not self._registry.has_rivals:
            return True
        if not (holders := self._holders(request)):
            return True
        if not self._unlocated:
            self._turns.at_end(self._locate)
        self._unlocated.setdefault(holders, []).append(request)
        request.on_abandon = request.message = None
        return False

    def end(self, request: Request, model: Model | None) -> None:
        """With the `model` that has answered it. Otherwise its step does not count."""
        step, line_key, request.sequence_line = request.sequence_step, request.sequence_line, None
        if step is None or line_key is None:
            return
        step.end(model is not None)
        if model and step.is_start and self._registry.has_rivals:
            for other in self._holders(request):
                if other is not model:
                    queue = cast(SequenceQueue, other.scheduler)
                    queue.note_start_elsewhere(step.key, time.monotonic_ns())
        if line := self._lines[line_key]:
            del line[following := next(iter(line))]
            following.on_abandon = None
            self._resume(following)
        else:
            del self._lines[line_key]

    def _leave_line(self, request: Request) -> None:
        del self._lines[request.sequence_line][request]
        request.sequence_line = None
        self._drop(request)

    def _holders(self, request: Request) -> tuple[Model, ...]:
        try:
            return self._registry.rival_holders(request.model_name, request.model_version)
        except ServeError:  # It is refused for that further on.
            return ()

    def _locate(self) -> None:
        unlocated, self._unlocated = self._unlocated, {}
        for holders, requests in unlocated.items():
            keys = [cast(SequenceStep, each.sequence_step).key for each in requests]
            find_holders(holders, keys, functools.partial(self._on_found, requests))

    def _on_found(self, requests: Sequence[Request], holders: Sequence[Model | None]) -> None:
        for request, holder in zip(requests, holders, strict=True):
            request.is_located, request.sequence_holder = True, holder
            self._resume(request)


def require_fit(request: Request, info: ModelInfo) -> None:
    """A sequence is needed by a model with state, and would be ignored by any other."""
    if info.has_state and request.sequence_step is None:
        raise InvalidInput(
            f"inference request to model {quoted(info.name)} must specify a non-zero or non-empty "
            "correlation ID: the model keeps state, so send the parameters sequence_id, "
            "sequence_start and sequence_end, or the headers x-sequence-id, x-sequence-start and "
            "x-sequence-end"
        )
    if request.sequence_step and not info.has_state:
        raise InvalidInput(
            f"the request names a sequence, and model {quoted(info.name)} keeps no state; "
            "give it `state` in its config, or send its state as inputs"
        )


def _fields_of(request: Request) -> SequenceFields | None:
    headers, fields = request.headers, request.sequence_fields
    if not (header := headers.get(ID_HEADER, b"").strip()):
        return fields
    try:
        text = header.decode()
    except UnicodeDecodeError:
        raise InvalidInput("the header x-sequence-id is not UTF-8") from None
    if fields is None:
        flags = _switch(headers, START_HEADER), _switch(headers, END_HEADER)
        return SequenceFields.checked(text, *flags, _number(headers))
    # The id alone is of use beside the parameters, since a load balancer can read it.
    if text != fields.id or not headers.keys().isdisjoint(
        (START_HEADER, END_HEADER, NUMBER_HEADER)
    ):
        raise InvalidInput(
            "the request has the parameter sequence_id, and x-sequence headers that say more than "
            "that same id; send one or the other"
        )
    return fields


def _switch(headers: Mapping[bytes, bytes], name: bytes) -> bool:
    given = headers.get(name, b"false")
    if (switch := _SWITCHES.get(given.strip().lower())) is None:
        found = quoted(given.decode("latin-1"))
        raise InvalidInput(f"the header {name.decode()} is {found}; expected true or false")
    return switch


def _number(headers: Mapping[bytes, bytes]) -> int:
    given = headers.get(NUMBER_HEADER, b"0").strip()
    if not given.isdigit() or len(given) > _MAX_NUMBER_DIGITS:
        found = quoted(given.decode("latin-1"))
        raise InvalidInput(f"the header x-sequence-step is {found}; expected a whole number")
    return int(given)
