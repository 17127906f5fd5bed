"""One build's sequences: their states, their limits, and why those that are gone went.

For the event loop only.
"""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxserve.config.model_config import SequencesConfig
from onnxserve.core.errors import (
    Conflict,
    InvalidInput,
    TooLarge,
    Unavailable,
    printable,
    quoted,
)
from onnxserve.core.sequences import SequenceKey, SequenceStep
from onnxserve.core.tensors import Array
from onnxserve.scheduling.job import Job
from onnxserve.telemetry.statistics import SequenceStatistics

_SWEEP_INTERVAL_S = 1.0
_MAX_REMEMBERED_ENDS = 10_000
# Workers learn of an update one by one, and one that is late may still begin a sequence here.
_MIN_DRAIN_S = 1.5
_UNKNOWN = (
    "the server does not hold it, so it did not begin here with this key, or it has since ended, "
    "expired or been lost in a restart"
)
_ENDED = "it has ended, at step {}"
_WORKER_ENDED = "it was lost, because a worker ended just as it was answering one of its requests"


class HeldState(NamedTuple):
    arrays: Sequence[Array]  # One for each slot. Nothing writes to them.
    shapes: Sequence[tuple[int, ...]]
    size_bytes: int


_NO_STATE = HeldState((), (), 0)


class OpenSequence:
    __slots__ = (
        *("began_ns", "key", "next_state", "restarted_ns", "rows", "state"),
        *("step", "step_count", "step_rows", "used_ns", "waiting"),
    )

    def __init__(self, key: SequenceKey) -> None:
        self.key = key
        self.state: HeldState | None = None  # Until its first step has counted.
        self.rows = self.step_count = self.began_ns = self.used_ns = self.step_rows = 0
        self.restarted_ns = 0  # When its id last began a sequence on another build.
        self.step: SequenceStep | None = None  # The one that has its turn, until it is decided.
        self.next_state: HeldState | None = None  # What that has made.
        self.waiting: deque[Job] | None = None  # Steps that came through other workers meanwhile.

    @property
    def size_bytes(self) -> int:
        """What counts against the limit: of its state, or of the next if that is larger."""
        return max(each.size_bytes if each else 0 for each in (self.state, self.next_state))


class SequenceTable:
    def __init__(
        self,
        model_name: str,
        config: SequencesConfig,
        max_bytes: int,
        statistics: Callable[[], SequenceStatistics],
    ) -> None:
        self.open: OrderedDict[SequenceKey, OpenSequence] = OrderedDict()  # Longest idle first.
        self.model_name = model_name
        self._config = config
        self._idle_ns = int(config.idle_timeout_s * 1e9)
        self._max_bytes = self._free_bytes = max_bytes
        self._statistics = statistics
        self._gone: OrderedDict[SequenceKey, tuple[int, str]] = OrderedDict()  # Start, and why.
        self._sweeping: asyncio.TimerHandle | None = None
        self._crashed_at: float | None = None
        self._draining_since: float | None = None
        self._is_drained = False

    def take(self, step: SequenceStep, rows: int, now_ns: int) -> OpenSequence:
        """Gives the step its turn in a sequence in which no other has one, or raises."""
        sequence = self.open.get(step.key)
        if sequence and now_ns - sequence.used_ns > self._idle_ns:
            self._expire(sequence)
            sequence = None
        if step.is_start:
            if self._is_drained:
                raise Unavailable("the model has just been replaced; start the sequence again")
            sequence = sequence or self._new(step.key, now_ns)
        elif sequence is None:
            raise self._not_open(step)
        elif step.number and step.number != sequence.step_count + 1:
            raise self._out_of_turn(step, sequence.step_count)
        elif rows != sequence.rows:
            raise InvalidInput(
                f"the request has {rows} rows, and sequence {quoted(step.key[1])} began with "
                f"{sequence.rows}"
            )
        sequence.step, sequence.step_rows, sequence.used_ns = step, rows, now_ns
        self.open.move_to_end(step.key)
        return sequence

    def require_room(self, size_bytes: int) -> None:
        if size_bytes > self._max_bytes:
            raise TooLarge(
                f"the state would take {size_bytes} bytes, over the limit of {self._max_bytes} "
                "(sequences.max_bytes)"
            )

    def set_aside(self, sequence: OpenSequence, state: HeldState) -> None:
        """Raises if it does not fit."""
        held = sequence.state
        if sequence.step and sequence.step.is_end:  # Ending is how callers make room.
            state = _NO_STATE
        if sequence.next_state or not held or state.size_bytes > held.size_bytes:
            self.require_room(state.size_bytes)
            if state.size_bytes - sequence.size_bytes > self._free_bytes:
                raise Unavailable("the model holds too much state (sequences.max_bytes)")
            self._set_states(sequence, held, state)
        sequence.next_state = state

    def decide(self, sequence: OpenSequence, counts: bool | None) -> None:
        """Ends the turn of its step."""
        step, state, made = sequence.step, sequence.state, sequence.next_state
        assert step
        sequence.step, taken_ns, sequence.used_ns = None, sequence.used_ns, time.monotonic_ns()
        self.open.move_to_end(sequence.key)
        if made is None or counts is False:
            self._set_states(sequence, state, None)
            if state is None:
                del self.open[sequence.key]
            else:
                self._close_if_restarted(sequence)
            return
        if step.is_start:
            self._statistics().note_start(is_restart=state is not None)
            self._gone.pop(sequence.key, None)
            sequence.began_ns, sequence.rows = taken_ns, sequence.step_rows
            sequence.step_count = 0
        sequence.step_count += 1
        if state and state.size_bytes == made.size_bytes:
            sequence.state, sequence.next_state = made, None
        else:
            self._set_states(sequence, made, None)
        if counts is None:
            self._close(sequence, "lost", _WORKER_ENDED)
        elif step.is_end:
            self._close(sequence, "ended", _ENDED.format(sequence.step_count))
        else:
            self._close_if_restarted(sequence)

    def numbers_of(self, steps: Sequence[SequenceStep]) -> list[int]:
        """Of those that have their turns: what each will be in its sequence, if it counts."""
        held = self.open
        return [
            1 if it.is_start or it.key not in held else held[it.key].step_count + 1 for it in steps
        ]

    def start_times_ns(self, keys: Sequence[SequenceKey]) -> list[int]:
        """Of those that are open or remembered; 0 for the others."""
        times_ns = []
        for key in keys:
            if sequence := self.open.get(key):
                is_starting = sequence.step and sequence.step.is_start
                times_ns.append(sequence.used_ns if is_starting else sequence.began_ns)
            else:
                times_ns.append(self._gone.get(key, (0, ""))[0])
        return times_ns

    def note_start_elsewhere(self, key: SequenceKey, at_ns: int) -> None:
        """If it stayed open, its old state would be found once the other build had crashed."""
        if sequence := self.open.get(key):
            sequence.restarted_ns = max(sequence.restarted_ns, at_ns)
            if not sequence.step:
                self._close_if_restarted(sequence)

    def note_crash(self) -> None:
        """This process has taken the place of one that ended unasked."""
        self._crashed_at = time.monotonic()

    def drain(self) -> bool:
        """Call it now and then once the build no longer serves. Whether it may go."""
        now = time.monotonic()
        self._draining_since = since = self._draining_since or now
        is_overdue = now - since > self._config.drain_timeout_s
        self._is_drained |= now - since > _MIN_DRAIN_S and (is_overdue or not self.open)
        return self._is_drained

    def close(self) -> None:
        if self._sweeping:
            self._sweeping.cancel()
        for sequence in list(self.open.values()):
            if sequence.state and not sequence.step:
                self._close(sequence, "lost", _UNKNOWN)

    def _new(self, key: SequenceKey, now_ns: int) -> OpenSequence:
        if len(self.open) >= self._config.max_count:
            self._sweep_up_to(now_ns)
            if len(self.open) >= self._config.max_count:
                raise Unavailable("the model has too many sequences open (sequences.max_count)")
        self.open[key] = sequence = OpenSequence(key)
        if self._sweeping is None:
            self._sweep_later()
        return sequence

    def _set_states(
        self, sequence: OpenSequence, state: HeldState | None, next_state: HeldState | None
    ) -> None:
        before = sequence.size_bytes
        sequence.state, sequence.next_state = state, next_state
        self._free_bytes -= sequence.size_bytes - before
        self._statistics().state_bytes += sequence.size_bytes - before

    def _close(self, sequence: OpenSequence, cause: str, reason: str) -> None:
        self._set_states(sequence, None, None)
        del self.open[sequence.key]
        self._statistics().closed[cause] += 1
        self._gone[sequence.key] = (sequence.began_ns, reason)
        if len(self._gone) > _MAX_REMEMBERED_ENDS:
            self._gone.popitem(last=False)

    def _close_if_restarted(self, sequence: OpenSequence) -> None:
        if sequence.began_ns < sequence.restarted_ns:
            self._close(sequence, "restarted", "it was started again on another version")

    def _expire(self, sequence: OpenSequence) -> None:
        idle = f"{self._config.idle_timeout_s:g} seconds"
        self._close(
            sequence, "expired", f"it has expired, after more than {idle} without a request"
        )

    def _sweep_later(self) -> None:
        self._sweeping = asyncio.get_running_loop().call_later(_SWEEP_INTERVAL_S, self._sweep)

    def _sweep(self) -> None:
        self._sweeping = None
        self._sweep_up_to(time.monotonic_ns())
        if self.open:
            self._sweep_later()

    def _sweep_up_to(self, now_ns: int) -> None:
        idle = []
        for sequence in self.open.values():
            if now_ns - sequence.used_ns <= self._idle_ns:
                break
            idle += [] if sequence.step else [sequence]
        for sequence in idle:
            self._expire(sequence)

    def _not_open(self, step: SequenceStep) -> InvalidInput | Conflict:
        """In Triton's words, which clients look for, unless the last step has been sent again."""
        _, reason = self._gone.get(key := step.key, (0, _UNKNOWN))
        if step.is_end and reason == _ENDED.format(step.number):
            return Conflict(
                f"step {step.number} of sequence {quoted(key[1])} has counted already, and ended it"
            )
        if self._crashed_at is not None and key not in self._gone:
            reason = (
                f"the server does not hold it, and {time.monotonic() - self._crashed_at:.0f} "
                "seconds ago the model's process was restarted, which lost every open sequence"
            )
        return InvalidInput(
            f"inference request for sequence {printable(key[1])} to model "
            f"{quoted(self.model_name)} must specify the START flag on the first request of the "
            f"sequence: {reason}"
        )

    def _out_of_turn(self, step: SequenceStep, step_count: int) -> Conflict:
        problem = "has counted already" if step.number <= step_count else "comes too early"
        return Conflict(
            f"step {step.number} of sequence {quoted(step.key[1])} {problem}; "
            f"the next is step {step_count + 1}"
        )
