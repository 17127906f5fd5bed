"""The one way of a request, up to its model: receive, gather, decode. For the event loop only.

The cost of a small request is the number of calls made for it alone. So the requests of one turn
of the loop that have the same form are decoded, run, encoded and recorded as a group. If a step
fails for a group, each member starts again alone, and gets its own answer or its own exact error.
"""

import asyncio
import functools
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from onnxserve.config.settings import Settings
from onnxserve.core.errors import (
    Conflict,
    Unavailable,
    deadline_passed,
    outcome_of,
    quoted,
    without_frames,
)
from onnxserve.core.names import FINGERPRINT_HEADER
from onnxserve.core.sequences import ID_HEADER
from onnxserve.core.tensors import INLINE_BYTES, total_bytes
from onnxserve.flow.codec import Decoded
from onnxserve.flow.decoders import Decoders
from onnxserve.flow.group import Group
from onnxserve.flow.offload import run_sized
from onnxserve.flow.request import Request
from onnxserve.flow.sequences import Sequences, require_fit
from onnxserve.flow.splits import divide
from onnxserve.flow.taps import Tap
from onnxserve.flow.turns import Turns
from onnxserve.models.load_waits import NotLoadedYet
from onnxserve.models.model import Model
from onnxserve.models.registry import Registry
from onnxserve.scheduling.job import Deadline
from onnxserve.telemetry.observer import Observer

# Past this, a request's own values cost far more than the calls that a group shares.
_MAX_GROUPED_BYTES = 8192
# A group has one deadline, so its members' timeouts may differ by only a twentieth.
_TIMEOUT_STEPS = 20
_ENOUGH_FOR_A_TURN = 32


class Flow:
    def __init__(
        self,
        registry: Registry,
        turns: Turns,
        observer: Observer,
        settings: Settings,
        decoders: Decoders,
        owner_of: Callable[[Mapping[bytes, bytes]], bytes],
        tap_for: Callable[[Model, Sequence[Request]], Tap | None],
    ) -> None:
        """`owner_of` tells from a request's headers whose sequences it may use."""
        self._sequences = Sequences(registry, turns, owner_of, self._resume, self._drop)
        self._registry = registry
        self._tap_for = tap_for
        self._turns = turns
        self._decoders = decoders
        self._observer = observer
        self._timeout_s = settings.request_timeout_s
        self._max_output_bytes = settings.max_reply_bytes
        # No body has two values for each of its bytes, so these need not have theirs counted.
        self._max_grouped_bytes = min(_MAX_GROUPED_BYTES, settings.max_request_values // 2)
        self._arrived: list[Request] = []
        self._count_at_last_look = 0
        self._sizeable: deque[Request] = deque()  # Too large for a group, too small for a thread.

    def submit(self, request: Request) -> None:
        """Takes a request that has its codec and its whole body, which its permit holds."""
        request.received_ns, request.route_codec = time.monotonic_ns(), request.codec
        if len(request.body) > self._max_grouped_bytes:
            # A step joins its line with the small ones, so that neither overtakes the other.
            request.is_peeked = self._registry.has_state and request.codec.peek(request)
            if not request.is_peeked:
                self._take_ungrouped(request)
                return
        if not self._arrived:
            self._turns.at_end(self._gather)
        self._arrived.append(request)

    def _resume(self, request: Request) -> None:
        """For one that was held back, and perhaps parsed already."""
        request.codec = request.route_codec
        request.is_peeked = len(request.body) > self._max_grouped_bytes
        if not self._arrived:
            self._turns.at_end(self._gather)
        self._arrived.append(request)

    def _take_peeked(self, request: Request) -> None:
        request.is_peeked = False
        try:
            if request.is_over:
                self._drop(request)
            elif self._sequences.lets_pass(request):
                self._take_ungrouped(request)
        except Exception as error:
            self._fail([request], None, error)

    def _take_ungrouped(self, request: Request) -> None:
        if (
            len(request.body) > request.codec.inline_bytes
            and (work := request.codec.work_bytes(request)) > INLINE_BYTES
        ):
            task = asyncio.ensure_future(self._take_large(request, work))
            request.on_abandon = functools.partial(self._drop, task=task)
        else:
            if not self._sizeable:
                self._turns.at_end(self._take_sizeable)
            self._sizeable.append(request)

    def _take_sizeable(self) -> None:
        """One in each step: it is quick, but hundreds at once would hold the others up."""
        request = self._sizeable.popleft()
        if self._sizeable:
            self._turns.at_end(self._take_sizeable)
        self._take_alone([request])

    def _gather(self) -> None:
        count = len(self._arrived)
        if self._count_at_last_look < count and 1 < count < _ENOUGH_FOR_A_TURN:
            # While these were being read, more may have come. Nothing waits if none have.
            self._count_at_last_look = count
            self._turns.at_end_of_next(self._gather)
            return
        arrived, self._arrived, self._count_at_last_look = self._arrived, [], 0
        if len(arrived) == 1 and not arrived[0].is_peeked:
            self._take_alone(arrived)
            return
        groups: dict[tuple[Any, ...], list[Request]] = defaultdict(list)
        others = []
        lets_pass = self._sequences.lets_pass
        for request in arrived:
            if request.is_peeked:
                self._take_peeked(request)
                continue
            try:
                if not request.is_over:
                    request.codec.parse(request, True)
                    is_step = bool(request.sequence_fields) or ID_HEADER in request.headers
                    if is_step and not lets_pass(request):
                        continue
                    if form := request.codec.split(request):
                        groups[
                            form,
                            request.codec,
                            request.model_name,
                            request.model_version,
                            is_step and request.sequence_step and (request.sequence_holder or True),
                            request.headers.get(FINGERPRINT_HEADER),
                            request.timeout_s and int(math.log(request.timeout_s) * _TIMEOUT_STEPS),
                        ].append(request)
                        request.message = None
                        continue
            except Exception:  # Alone, it gets the error that it deserves.
                pass
            request.message = None
            others.append(request)
        for key, requests in groups.items():
            self._take(requests, key[0])
        self._take_alone(others)

    def _take_alone(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request.is_over:
                self._drop(request)
            else:
                self._take([request])

    def _drop(self, request: Request, task: asyncio.Future[None] | None = None) -> None:
        """For a request whose caller left before it reached a model."""
        self._observer.refused["cancelled"] += 1
        self._sequences.end(request, None)
        if task:
            task.cancel()

    def _take(self, requests: list[Request], form: Hashable = None) -> None:
        first, group = requests[0], None
        first.codec = first.route_codec
        try:
            if form and self._registry.routings and (parts := divide(requests, self._registry))[1:]:
                for part in parts:
                    self._take(part, form)
                return
            first.codec.parse(first)
            if form is None and not self._may_go_on(first):
                return
            model = self._model_for(first)
            if (later := model.scheduler.after_pause) is not None and not first.has_paused:
                first.message, first.has_paused = None, True
                later.append(functools.partial(self._take_after_pause, requests, form))
                return
            group = self._lease(model, requests)
            decoded = group.decode(first)
            group.run(requests, decoded, form)
        except Exception as error:
            self._fail(requests, group, error)

    def _may_go_on(self, request: Request) -> bool:
        is_step = request.sequence_fields or ID_HEADER in request.headers
        return not is_step or self._sequences.lets_pass(request)

    def _model_for(self, request: Request) -> Model:
        if holder := request.sequence_holder:
            return holder
        version = request.pinned_version or request.model_version
        if not version and self._registry.routings:
            divide([request], self._registry)
            version = request.drawn_version
        return self._registry.find(request.model_name, version)

    def _take_after_pause(self, requests: list[Request], form: Hashable) -> None:
        """Under a backlog they would wait anyway, and taken together they cost the runs less."""
        if any(each.is_over for each in requests):
            self._take_alone(requests)
        else:
            self._take(requests, form)

    async def _take_large(self, request: Request, work_bytes: int) -> None:
        """The same steps, in a thread."""
        group, deadline = None, self._deadline([request])
        try:
            if request.model_name and not self._registry.has_rivals:
                self._model_for(request).scheduler.check_room(deadline)
            async with request.permit.turn_to_parse(work_bytes):
                if time.monotonic_ns() > deadline.at_ns:
                    raise deadline_passed(deadline.timeout_s)
                await run_sized(work_bytes, request.codec.parse, request)
                if not self._may_go_on(request):
                    return
                group = self._lease(self._model_for(request), [request])
                group.hold(asyncio.current_task())
                decoded = await run_sized(work_bytes, group.decode, request)
            if isinstance(decoded, Decoded) and not decoded.decoding:
                request.body = b""
                request.permit.exchange(total_bytes(decoded.inputs))
            group.run([request], decoded)
        except Exception as error:
            self._fail([request], group, error)

    def _lease(self, model: Model, requests: list[Request], is_refused: bool = False) -> Group:
        first, deadline = requests[0], self._deadline(requests)
        if not is_refused:
            expected = first.headers.get(FINGERPRINT_HEADER, b"").decode("latin-1")
            if expected and expected != model.info.fingerprint:
                raise Conflict(
                    f"model {quoted(model.info.name)} has been replaced: its fingerprint is "
                    f"{model.info.fingerprint}, and the request expects {quoted(expected)}"
                )
            if model.info.has_state or first.sequence_step:
                require_fit(first, model.info)
            # No time goes into decoding what would be refused.
            model.scheduler.check_room(deadline, may_be_brief=True)
        group = Group(
            *(model, requests, deadline, self._max_output_bytes),
            *(self._decoders, self._take_alone, self._sequences, self._observer.payloads),
        )
        if self._registry.routings:
            group.tap = self._tap_for(model, requests)
        return group

    def _deadline(self, requests: Sequence[Request]) -> Deadline:
        timeout_s = self._timeout_s
        if requests[0].timeout_s is not None:
            timeout_s = min(timeout_s, max([each.timeout_s or 0 for each in requests]))
        return Deadline.after(requests[-1].received_ns, timeout_s)

    def _fail(self, requests: list[Request], group: Group | None, error: Exception) -> None:
        """It counts against the model that the requests name, if there is one."""
        first = requests[0]
        if group is None and isinstance(error, NotLoadedYet):
            self._wait_for_load(requests, error)
            return
        first.message = None
        if group is None and (first.model_name or isinstance(error, Conflict | Unavailable)):
            try:
                group = self._lease(self._model_for(first), requests, is_refused=True)
            except NotLoadedYet:  # No model is loaded for a request that is refused anyway.
                pass
            except Exception as not_found:
                error = not_found if first.model_name else error
        if group is not None:
            group.fail(requests, error)
        elif len(requests) > 1:
            self._take_alone(requests)
        else:
            self._refuse(first, error)

    def _refuse(self, request: Request, error: Exception) -> None:
        request.is_over, request.on_abandon = True, None
        self._observer.refused[outcome_of(error)] += 1
        self._sequences.end(request, None)
        request.refuse(without_frames(error))

    def _wait_for_load(self, requests: list[Request], cold: NotLoadedYet) -> None:
        """Each keeps only its body, and then starts again."""
        first = requests[0]
        own_timeout_s = first.message is not None and first.codec.timeout_in_body_s(first)
        for request in requests:
            request.message = request.values = None
            if request.is_over:
                self._drop(request)
                continue
            timeout_s = min(self._deadline([request]).timeout_s, own_timeout_s or math.inf)
            deadline = Deadline.after(request.received_ns, timeout_s)
            leave = cold.wait(deadline, functools.partial(self._after_load, request))
            request.on_abandon = functools.partial(self._leave_wait, leave)

    def _after_load(self, request: Request, error: Exception | None) -> None:
        request.on_abandon = None
        if error:
            self._refuse(request, error)
        else:
            self._resume(request)

    def _leave_wait(self, leave: Callable[[], None], request: Request) -> None:
        leave()
        self._drop(request)
