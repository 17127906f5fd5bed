"""A worker's side of a Python model: it sends requests, and serves the code's calls."""

import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from onnxserve.control import link as wire
from onnxserve.control.messages import ProcessEnded
from onnxserve.core.errors import InvalidInput, ModelFailed, ServeError, quoted, without_frames
from onnxserve.core.names import parse_version
from onnxserve.core.sequences import SequenceStep
from onnxserve.core.tensors import Array, Stack, Value, first_of
from onnxserve.core.value_types import TensorType, present_type
from onnxserve.models.calls import Call, Calling, Origin, Piece, named_error
from onnxserve.models.info import ModelInfo
from onnxserve.models.load_waits import NotLoadedYet
from onnxserve.models.model import Model
from onnxserve.models.python.values import with_element
from onnxserve.scheduling.admission import no_room
from onnxserve.scheduling.job import Deadline, Job
from onnxserve.scheduling.remote import ProcessLink, ProcessLinks, RemoteScheduler, SentGroup

_DIALECT = "python"
# Triton's code may ask for a request's id and parameters. They cross as an input of this name.
DETAILS = "\0details"


class CallOptions(NamedTuple):
    name: str
    version: str = ""
    output_names: Sequence[str] = ()
    id: str = ""
    parameters: Mapping[str, Any] | None = None


class PythonStandIn(RemoteScheduler):
    """A `Queue`. For the event loop only."""

    def __init__(
        self,
        links: ProcessLinks,
        process_names: Sequence[str],
        serial: int,
        info: ModelInfo,
        calling: Calling,
    ) -> None:
        super().__init__(links, process_names, serial, info.config.queue.max_requests)
        self._name, self._calling = info.name, calling
        self._sends_details = info.session["interface"] == "triton"
        self._takes_turns = info.session["concurrency"] == 1  # In each process.
        self._origins: dict[int, Origin] = {}  # By the number of the group.
        self._awaited: Counter[PythonStandIn] = Counter()  # The models that its code waits for.

    def add(
        self,
        members: Sequence[Any],
        inputs: Mapping[str, Value],
        stacks: Mapping[str, Array] | None,
        output_names: Sequence[str],
        rows: int,
        deadline: Deadline,
        on_done: Callable[[list[Job]], None],
        is_admitted: bool = False,
        *,
        sequence_steps: Sequence[SequenceStep] = (),
    ) -> list[Job]:
        """A group is shared out among the processes."""
        origin, count, jobs = self._calling.origin_of(members), len(members), []
        try:
            self._refuse_cycle(origin.waiting)
            if self._sends_details:
                details = _details(origin.requests)
                inputs = {**inputs, DETAILS: details[0, ...]}
                stacks = stacks and {**stacks, DETAILS: details}
            shares = min(len(self._process_names), count)
            for start, stop in itertools.pairwise(at * count // shares for at in range(shares + 1)):
                own = stacks
                if stacks and shares > 1:
                    inputs = {name: stack[start, ...] for name, stack in stacks.items()}
                    own = (
                        {n: s[start:stop] for n, s in stacks.items()} if stop - start > 1 else None
                    )
                self._open(self._links.next_number, origin, start, stop)
                jobs += super().add(
                    *(members[start:stop], inputs, own, output_names, rows),
                    *(deadline, on_done, is_admitted),
                )
        finally:
            origin.lineup.release()
        return jobs

    def check_room(self, deadline: Deadline, may_be_brief: bool = False) -> None:
        """A later step is never refused by the process, so an ensemble must learn of it here."""
        if self._open_count >= self._max_waiting * len(self._process_names) + self.slot_count:
            raise no_room("queue.max_requests", deadline.timeout_s)
        super().check_room(deadline, may_be_brief)

    def _open(self, number: int, origin: Origin, start: int, stop: int) -> None:
        origin.lineup.hold()
        self._origins[number] = Origin(origin.lineup, origin.requests[start:stop], origin.waiting)
        if origin.waiting:
            origin.waiting[-1]._awaited[self] += 1

    def _close(self, group: SentGroup, places: Iterable[int]) -> int:
        closed_count = super()._close(group, places)
        if closed_count and not group.open:
            origin = self._origins.pop(group.number)
            origin.lineup.release()
            if origin.waiting:
                origin.waiting[-1]._awaited -= Counter([self])
        return closed_count

    def _refuse_cycle(self, waiting: Sequence["PythonStandIn"]) -> None:
        """Also where another request's call closes it: code that takes turns would never go on."""
        paths = [[self]] if waiting else []
        while paths:
            path = paths.pop()
            if (last := path[-1]) in waiting and (last is self or last._takes_turns):
                cycle = [*waiting[waiting.index(last) :], *path]
                names = " calls ".join(quoted(each._name) for each in cycle)
                raise ModelFailed(f"the calls form a cycle: {names}")
            if last._takes_turns:
                paths += [[*path, each] for each in last._awaited if each not in path]

    def _may_have_ended(self, member: int, ended: ProcessEnded) -> bool:
        """Code that has begun is never run again. The board has each worker's last to begin."""
        worker = member >> wire.MEMBER_NUMBER_BITS
        return any(member <= it and it >> wire.MEMBER_NUMBER_BITS == worker for it in ended.running)

    def _send_part(self, link: ProcessLink, *arguments: Any) -> None:
        link.on_call = self._serve_call
        super()._send_part(link, *arguments)

    def _serve_call(self, link: ProcessLink, message: wire.Message) -> None:
        _, number, member, options, packed, plain_names, deadline = message
        inputs = cast(dict[str, Array], link.tensors.unpack(packed))
        self._begin_call(link, number, member, options, inputs, plain_names, deadline)

    def _begin_call(
        self,
        link: ProcessLink,
        number: int,
        member: int,
        options: CallOptions,
        inputs: Mapping[str, Array],
        plain_names: Sequence[str],
        deadline: Deadline,
    ) -> None:
        def after_load(error: ServeError | None) -> None:
            del link.calls[number]
            if error:
                link.send((wire.REPLY, number, error))
            else:
                self._begin_call(link, number, member, options, inputs, plain_names, deadline)

        origin = self._origin_of_call(link, member, options)
        label = f"model {quoted(options.name)}"
        try:
            model = self._find(origin, options)
            stacks = _stacks_for(model, inputs, plain_names, options.output_names)
        except NotLoadedYet as cold:
            link.calls[number] = cold.wait(deadline, after_load)
            return
        except ServeError as error:
            is_named = not isinstance(error, ModelFailed)
            error = without_frames(error)
            link.send((wire.REPLY, number, error if is_named else named_error(label, error)))
            return

        def on_pieces(pieces: list[Piece]) -> None:
            del link.calls[number]
            origin.lineup.release()
            link.send((wire.REPLY, number, _packed(link, label, pieces[0][2])))

        def drop(call: Call) -> None:
            call.leave(0)
            origin.lineup.release()

        origin.lineup.hold()
        what = (self._calling, model, range(1), stacks, options.output_names, deadline, origin)
        link.calls[number] = functools.partial(drop, Call(*what, _DIALECT, on_pieces, True))

    def _origin_of_call(self, link: ProcessLink, member: int, options: CallOptions) -> Origin:
        """The member's caller may just have left, while others of its batch still wait."""
        request = SimpleNamespace(id=options.id, parameters=options.parameters, watch=None)
        for number, group in link.groups.items():
            if number <= member < number + group.count:
                lineup, requests, waiting, _ = self._origins[number]
                request.watch = getattr(requests[member - number], "watch", None)
                return Origin(lineup, [request], (*waiting, self))
        return Origin(self._calling.registry.lineup, [request], (self,))

    def _find(self, origin: Origin, options: CallOptions) -> Model:
        version = parse_version(options.version)
        is_valid = version is not None or not options.version
        found = origin.lineup.get(options.name, version) if is_valid else None
        return found or self._calling.registry.find(options.name, options.version)


def _stacks_for(
    model: Model, inputs: Mapping[str, Array], plain_names: Sequence[str], wanted: Sequence[str]
) -> dict[str, Stack]:
    """Wrong names and types are the code's own fault, whatever its caller has sent."""
    signature, stacks = model.info.signature, dict[str, Stack]()
    if model.info.has_state:
        raise ModelFailed("it keeps state, and calls from Python code carry no sequence")
    try:
        signature.select_outputs(wanted)
        for name, array in inputs.items():
            spec = signature.input(name)
            if not isinstance(declared := present_type(spec.type), TensorType):
                raise InvalidInput(f"{spec.label} is {declared}, and calls carry only tensors")
            if not (spec.name == signature.picture_input and array.dtype.hasobject):
                array = with_element(array, name in plain_names, declared.element, spec.label)
            stacks[spec.name] = array[None]
        missing = [spec for spec in signature.required_inputs if spec.name not in stacks]
        if missing and not signature.has_pictures(stacks):
            raise InvalidInput(f"{missing[0].label} is missing")
    except InvalidInput as error:
        raise ModelFailed(str(error)) from None
    return stacks


def _packed(link: ProcessLink, label: str, outcome: Mapping[str, Stack] | Exception) -> Any:
    if isinstance(outcome, Exception):
        return named_error(label, outcome)
    try:
        return link.tensors.pack({name: first_of(stack) for name, stack in outcome.items()})
    except ServeError as error:
        return named_error(label, error)


def _details(requests: Sequence[Any]) -> Array:
    """Requests of one form have the same parameters, which are read from the first alone."""
    parameters = json.dumps(getattr(requests[0], "parameters", None) or {})
    return np.array([(getattr(each, "id", None) or "", parameters) for each in requests], object)
