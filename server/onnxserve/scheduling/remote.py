"""A worker's side of a model that runs in model processes. For the event loop only.

The real scheduler is over there. This side keeps each request's inputs until it is answered, so
that the end of a process fails only the requests that may have caused it.
"""

import asyncio
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from onnxserve.control import link as wire
from onnxserve.control.link import Link, Message
from onnxserve.control.messages import NewLink, ProcessEnded
from onnxserve.core.errors import (
    ModelProcessEnded,
    ServeError,
    Unavailable,
    deadline_passed,
    without_frames,
)
from onnxserve.core.sequences import SequenceKey, SequenceStep
from onnxserve.core.tensors import Array, Value
from onnxserve.scheduling.admission import no_room
from onnxserve.scheduling.job import Deadline, Job, RunResult
from onnxserve.telemetry.statistics import ModelStatistics

# A living process keeps deadlines itself. This side looks this often for those that it missed.
_DEADLINE_CHECK_S = 0.05
# The process refuses what its queue cannot take, but brief requests never count against that.
_MAX_UNANSWERED_BEYOND_QUEUE = 4096
# After a crash, the requests that it cut off go first. Otherwise a caller who keeps crashing the
# model would do so each time before they are answered. The first pause is also for other workers'.
_HEAD_START_PAUSE_S = 0.1
_MAX_HEAD_START_PAUSES = 10


class SentGroup(Job):
    """Requests that are alike, of which some have no outcome yet."""

    __slots__ = ("is_admitted", "is_retry", "link", "number", "open", "owner", "stacks")

    number: int
    owner: "RemoteScheduler"
    open: set[int]  # The places of those members.
    stacks: Mapping[str, Array] | None
    is_admitted: bool
    is_retry: bool
    link: "ProcessLink | None"  # None while it waits for a process.


class ProcessLink(Link):
    """To one model process, for as long as that lives."""

    def __init__(self, memory_fd: int, at_end_of_turn: Callable[..., None]) -> None:
        super().__init__(memory_fd, True, at_end_of_turn)
        self.groups: dict[int, SentGroup] = {}
        self.takes_only_retries = False
        self.searches: deque[Callable[[Sequence[int]], None]] = deque()
        # Of a Python model's calls to other models: who serves them, and what stops each.
        self.on_call: Callable[[ProcessLink, Message], None] | None = None
        self.calls: dict[int, Callable[[], None]] = {}
        self._kept: list[int] = []

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        while self.searches:
            self.searches.popleft()(())
        while self.calls:
            self.calls.popitem()[1]()

    def decide(self, member: int, _: SequenceStep, counts: bool | None) -> None:
        if not counts:
            self.send((wire.UNDO, member))
            return
        if not (self._unsent and self._unsent[0][0] == wire.KEEP):
            # Ahead of the turn's requests, among which the next steps may be.
            self._kept = []
            self.send((wire.KEEP, self._kept))
            self._unsent.insert(0, self._unsent.pop())
        self._kept.append(member)

    def hear(self, message: Message) -> None:
        if message[0] == wire.FOUND:
            self.searches.popleft()(message[1])
            return
        if message[0] == wire.CALL and self.on_call:
            self.on_call(self, message)
            return
        if message[0] == wire.DROP:
            self.calls.pop(message[1], lambda: None)()
            return
        _, number, parts = message
        outcomes = []
        for start, count, outcome in parts:
            if type(outcome) is tuple:
                outcome = RunResult(self.tensors.unpack(outcome[0]), *outcome[1:])
            outcomes.append((start, count, outcome))
        if group := self.groups.get(number):
            group.owner.settle(group, outcomes)


class ProcessLinks:
    """All of one worker's links, by the name of the process."""

    def __init__(self, at_end_of_turn: Callable[[Callable[[], None]], None]) -> None:
        self.at_end_of_turn = at_end_of_turn
        self.by_name: dict[str, ProcessLink] = {}
        self.schedulers: dict[str, set[RemoteScheduler]] = defaultdict(set)
        # A member's number tells it from those of every other worker on a crashed process's board.
        self.next_number = os.getpid() << wire.MEMBER_NUMBER_BITS
        self._news: asyncio.Queue[tuple[NewLink, int, int] | ProcessEnded] = asyncio.Queue()

    def add_link(self, new: NewLink, socket_fd: int, memory_fd: int) -> None:
        self._news.put_nowait((new, socket_fd, memory_fd))

    def process_ended(self, ended: ProcessEnded) -> None:
        self._news.put_nowait(ended)

    async def run(self) -> None:
        """Takes the news in order: a process's end comes before the link to its successor."""
        while True:
            news = await self._news.get()
            await (self._end(news) if isinstance(news, ProcessEnded) else self._begin(*news))

    def give_back(self) -> None:
        for link in self.by_name.values():
            link.tensors.give_back()

    def close(self) -> None:
        """For good. What is unanswered fails now, such as a shadow's copy of a request."""
        while self.by_name:
            if transport := self.by_name.popitem()[1].transport:
                transport.abort()
        for scheduler in set().union(*self.schedulers.values()):
            scheduler.give_up()
        while not self._news.empty():
            if not isinstance(news := self._news.get_nowait(), ProcessEnded):
                for fd in news[1:]:
                    os.close(fd)

    async def _begin(self, new: NewLink, socket_fd: int, memory_fd: int) -> None:
        link = ProcessLink(memory_fd, self.at_end_of_turn)
        await link.connect(socket_fd)
        self.by_name[new.process_name] = link
        self._send_waiting(new.process_name, link, _MAX_HEAD_START_PAUSES * new.follows_crash)

    def _send_waiting(self, process_name: str, link: ProcessLink, pauses_left: int) -> None:
        is_first = not link.takes_only_retries
        link.takes_only_retries = bool(pauses_left and (is_first or link.groups))
        if link.takes_only_retries:
            asyncio.get_running_loop().call_later(
                _HEAD_START_PAUSE_S, self._send_waiting, process_name, link, pauses_left - 1
            )
        for scheduler in self.schedulers.get(process_name, ()):
            scheduler.send_waiting()

    async def _end(self, ended: ProcessEnded) -> None:
        link = self.by_name[ended.process_name]
        await link.is_lost.wait()  # The answers that it had sent come first.
        del self.by_name[ended.process_name]
        for group in list(link.groups.values()):
            group.owner.recover(group, ended)


class RemoteScheduler:
    """A `Queue`."""

    after_pause = None

    def __init__(
        self,
        links: ProcessLinks,
        process_names: Sequence[str],
        serial: int,
        max_waiting: int,
    ) -> None:
        self.slot_count = 1  # Over all its processes.
        self.statistics = ModelStatistics()
        self._links = links
        self._process_names = process_names
        self.serial = serial
        self._max_waiting = max_waiting
        self._groups: dict[int, SentGroup] = {}
        self._open_count = 0
        self._is_watching = self._is_retired = False
        for name in process_names:
            links.schedulers[name].add(self)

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
        group = SentGroup(members, inputs, output_names, rows, 0, deadline, on_done)
        group.number, group.owner, group.stacks = self._links.next_number, self, stacks
        group.is_admitted, group.is_retry, group.link = is_admitted, False, None
        group.open, group.sequence_steps = set(range(group.count)), sequence_steps
        self._links.next_number += group.count
        self._groups[group.number] = group
        self._open_count += group.count
        if not self._is_watching:
            self._watch_deadlines()
        self._send(group)
        return [group]

    def leave(self, job: Job, place: int) -> None:
        assert isinstance(job, SentGroup)
        if place in job.open:
            if job.link:
                job.link.send((wire.LEAVE, job.number, place))
            self._close(job, [place])
            if not job.open:
                job.forget()

    def check_room(self, deadline: Deadline, may_be_brief: bool = False) -> None:
        beyond = self._open_count - self._max_waiting - self.slot_count
        if beyond >= 0 and (beyond >= _MAX_UNANSWERED_BEYOND_QUEUE or not self._best_link()):
            raise no_room("queue.max_requests", deadline.timeout_s)

    def depth(self) -> int:
        """Of those that wait for a process. A process counts its own queue."""
        return sum(len(group.open) for group in self._groups.values() if not group.link)

    def find_sequences(
        self, keys: Sequence[SequenceKey], on_found: Callable[[Sequence[int]], None]
    ) -> None:
        if link := self._best_link():
            link.searches.append(on_found)
            link.send((wire.FIND, self.serial, keys))
        else:  # What a process held has ended with it.
            on_found(())

    def note_start_elsewhere(self, key: SequenceKey, at_ns: int) -> None:
        if link := self._best_link():
            link.send((wire.STARTED_ELSEWHERE, self.serial, key, at_ns))

    def move_to(self, process_names: Sequence[str], serial: int) -> None:
        """A crash has moved its build. The requests that wait for a process follow it there."""
        self.close()
        self._process_names, self.serial = process_names, serial
        for name in process_names:
            self._links.schedulers[name].add(self)
        self.send_waiting()

    def retire(self) -> None:
        """Its build is no longer wanted, so no process will be started for it again."""
        self._is_retired = True
        self.send_waiting()

    def give_up(self) -> None:
        """Its processes are out of reach for good."""
        self._is_retired = True
        for group in list(self._groups.values()):
            self._fail(group, sorted(group.open), Unavailable("the engine has stopped"))

    def close(self) -> None:
        for name in self._process_names:
            self._links.schedulers[name].discard(self)
            if not self._links.schedulers[name]:
                del self._links.schedulers[name]

    def settle(
        self, group: SentGroup, outcomes: Iterable[tuple[int, int, RunResult | Exception]]
    ) -> None:
        """Each outcome comes with the place and the number of the members that it is for."""
        on_done, jobs = group.on_done, []
        assert on_done
        for start, count, outcome in outcomes:
            if not self._close(group, range(start, start + count)):
                continue
            job: Job = group
            if count < group.count:
                members = group.members[start : start + count]
                job = Job(members, {}, group.output_names, group.rows, 0, group.deadline, on_done)
            job.outcome = outcome
            jobs.append(job)
        on_done(jobs)
        if not group.open:
            group.forget()

    def send_waiting(self) -> None:
        for group in [each for each in self._groups.values() if not each.link]:
            if group.open:
                self._send(group)

    def recover(self, group: SentGroup, ended: ProcessEnded) -> None:
        """Fails the members that were running alone. The others go again, each by itself."""
        if not group.open:  # Its caller left when another group failed.
            return
        if group.sequence_steps:  # Another process has no state for them, or has a newer one.
            lost = f"the model's process ended ({ended.cause}), and the sequence was lost with it"
            group.link = None
            self._fail(group, sorted(group.open), ModelProcessEnded(lost))
            return
        failed = [
            place
            for place in group.open
            if self._may_have_ended(group.number + place, ended)
            # With no run to blame, trying again and again might end process after process.
            or (group.is_retry and not ended.running)
        ]
        group.link, group.is_retry = None, True
        self._fail(group, failed, ModelProcessEnded(f"the model's process ended ({ended.cause})"))
        if group.open:
            self._send(group)

    def _may_have_ended(self, member: int, ended: ProcessEnded) -> bool:
        return member in ended.running

    def _best_link(self) -> ProcessLink | None:
        best = None
        for name in self._process_names:
            link = self._links.by_name.get(name)
            if link and link.transport and (best is None or len(link.groups) < len(best.groups)):
                best = link
        return best

    def _send(self, group: SentGroup) -> None:
        if (link := self._best_link()) is None:
            if self._is_retired:
                gone = Unavailable("the model's process ended while it was being replaced")
                self._links.at_end_of_turn(lambda: self._fail(group, sorted(group.open), gone))
            return
        if link.takes_only_retries and not group.is_retry:
            return
        group.link, link.groups[group.number] = link, group
        stacks = group.stacks
        if stacks is None or (len(group.open) == group.count and not group.is_retry):
            self._send_part(link, group, range(group.count), stacks or group.inputs)
            return
        for place in sorted(group.open):
            inputs = {name: stack[place, ...] for name, stack in stacks.items()}
            self._send_part(link, group, range(place, place + 1), inputs)

    def _send_part(
        self, link: ProcessLink, group: SentGroup, places: range, values: Mapping[str, Value]
    ) -> None:
        try:
            packed = link.tensors.pack(values)
        except ServeError as error:
            refusal = without_frames(error)
            self._links.at_end_of_turn(lambda: self._fail(group, places, refusal))
            return
        what = (self.serial, packed, group.output_names, group.rows, *group.deadline)
        how = (group.is_admitted or group.is_retry, group.is_retry)
        steps = group.sequence_steps[places.start : places.stop]
        told = [(each.key, each.is_start, each.is_end, each.number) for each in steps]
        link.send((wire.RUN, group.number, places.start, len(places), *what, *how, told))
        for member, step in enumerate(steps, group.number + places.start):
            step.join(link.decide, member)

    def _fail(self, group: SentGroup, places: Iterable[int], error: Exception) -> None:
        if failed := [(place, 1, error) for place in places if place in group.open]:
            self.settle(group, failed)

    def _close(self, group: SentGroup, places: Iterable[int]) -> int:
        """Returns how many of them were open."""
        count_before = len(group.open)
        group.open.difference_update(places)
        closed_count = count_before - len(group.open)
        self._open_count -= closed_count
        if closed_count and not group.open:
            del self._groups[group.number]
            if group.link:
                del group.link.groups[group.number]
            group.stacks = group.link = group.on_done = None
        return closed_count

    def _watch_deadlines(self) -> None:
        self._is_watching = True
        asyncio.get_running_loop().call_later(_DEADLINE_CHECK_S, self._check_deadlines)

    def _check_deadlines(self) -> None:
        self._is_watching, now_ns = False, time.monotonic_ns()
        if self._groups:
            self._watch_deadlines()
        for group in [each for each in self._groups.values() if each.deadline.at_ns < now_ns]:
            self._fail(group, sorted(group.open), deadline_passed(group.deadline.timeout_s))
