"""The payload log: which requests it takes, what it keeps of each, and the thread that writes.

It only looks on. The event loop keeps references and copies small tensors, and never waits.
"""

import copy
import hashlib
import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxserve.core.errors import ServeError, outcome_of
from onnxserve.core.tensors import Stack, Value, first_of, total_bytes
from onnxserve.flow.request import Origin, Reply, Request
from onnxserve.models.info import ModelInfo
from onnxserve.telemetry.payload_files import PayloadFiles
from onnxserve.telemetry.statistics import PAYLOAD_OUTCOMES

log = logging.getLogger(__name__)

# DuckDB takes no longer line unless it is told to.
_MAX_LINE_BYTES = 16 * 2**20
_MAX_BODIES_BYTES = 8 * 2**20
# Larger tensors are in the bodies alone. As text they take three times the room.
_MAX_TENSOR_BYTES = 64 * 1024
# Of all payloads that wait for their reply or for the disk.
_MAX_HELD_BYTES = 64 * 2**20
_OVERHEAD_BYTES = 2048
_WRITE_BYTES = 2**20
_GATHER_S = 0.1
_FLUSH_LIMIT_S = 2.0
_WARNING_INTERVAL_S = 60.0


@dataclass(slots=True)
class Payload:
    origin: Origin
    model: str
    version: int
    dialect: str
    sequence_id: str
    received_ns: int
    headers: Mapping[bytes, bytes]  # All of them, the key too.
    body: bytes
    inputs: Mapping[str, Value] | None = None
    outputs: Mapping[str, Value] | None = None
    reply: Reply | None = None
    outcome: str = "success"
    error: str = ""
    ended_ns: int = 0
    held_bytes: int = 0
    dropped_for: str = ""


class PayloadLog:
    """For the event loop only."""

    def __init__(
        self, files: PayloadFiles, rate: float, write_line: Callable[[Payload], bytes]
    ) -> None:
        self._files, self._rate, self._write_line = files, rate, write_line
        self._lock = threading.Lock()  # For the next three.
        self._counts = Counter(dict.fromkeys(PAYLOAD_OUTCOMES, 0))
        self._held_bytes = 0
        self._waiting: list[Payload] = []
        self._has_work, self._is_closing = threading.Event(), threading.Event()
        self._warned_at = -_WARNING_INTERVAL_S
        self._thread = threading.Thread(target=self._run, name="payloads", daemon=True)
        self._thread.start()

    def sample(self, requests: Sequence[Request], info: ModelInfo) -> "Samples | None":
        """Before their bodies are decoded."""
        payloads = {}
        for request in requests:
            sequence_id = request.sequence_step.key[1] if request.sequence_step else ""
            draw = _draw_for(sequence_id) if sequence_id else random.random()
            if draw < self._rate and (origin := request.origin()):
                payloads[request] = payload = Payload(
                    *(origin, info.name, info.version, request.codec.dialect, sequence_id),
                    *(request.received_ns, request.headers, request.body),
                )
                self.hold(payload)
        return Samples(self, payloads) if payloads else None

    def hold(self, payload: Payload) -> None:
        """Makes room for what it has by now, or else lets go of that."""
        size_bytes = len(payload.body) + (len(payload.reply.body) if payload.reply else 0)
        if size_bytes > _MAX_BODIES_BYTES:
            payload.dropped_for = "too_large"
        size_bytes += _OVERHEAD_BYTES + sum(map(len, payload.headers.values()))
        size_bytes += total_bytes(payload.inputs or {}) + total_bytes(payload.outputs or {})
        with self._lock:
            self._held_bytes -= payload.held_bytes
            if not payload.dropped_for and self._held_bytes + size_bytes > _MAX_HELD_BYTES:
                payload.dropped_for = "backlog"
            payload.held_bytes = 0 if payload.dropped_for else size_bytes
            self._held_bytes += payload.held_bytes
        if payload.dropped_for:
            payload.body = b""

    def add(self, payload: Payload) -> None:
        payload.ended_ns = time.monotonic_ns()
        self.hold(payload)
        if payload.dropped_for:
            self.let_go([payload], payload.dropped_for)
            return
        with self._lock:
            self._waiting.append(payload)
            is_first = len(self._waiting) == 1
        if is_first:
            self._has_work.set()

    def let_go(self, payloads: Sequence[Payload], outcome: str = "") -> None:
        """For any thread."""
        size_bytes = sum([each.held_bytes for each in payloads])
        with self._lock:
            self._held_bytes -= size_bytes
            if outcome:
                self._counts[outcome] += len(payloads)

    def counts(self) -> Counter[str]:
        """Of lines, by what became of them."""
        with self._lock:
            return self._counts.copy()

    def close(self) -> None:
        """Blocks briefly, to write the last lines."""
        self._is_closing.set()
        self._has_work.set()
        self._thread.join(_FLUSH_LIMIT_S)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._has_work.wait()
            self._has_work.clear()
            is_last = self._is_closing.wait(_GATHER_S)
            with self._lock:
                waiting, self._waiting = self._waiting[::-1], []
            while waiting:
                self._write_some(waiting)

    def _write_some(self, waiting: list[Payload]) -> None:
        """Takes them from its end."""
        payloads, lines, size_bytes = [], [], 0
        while waiting and size_bytes < _WRITE_BYTES:
            payload = waiting.pop()
            try:
                line = self._write_line(payload)
            except Exception as error:
                self._warn("a line could not be made", error)
                self.let_go([payload], "error")
                continue
            if len(line) > min(self._files.file_bytes, _MAX_LINE_BYTES):
                self.let_go([payload], "too_large")
            else:
                payloads.append(payload)
                lines.append(line)
                size_bytes += len(line)
        try:
            for count in self._files.append(lines) if lines else ():
                self.let_go(payloads[:count], "written")
                del payloads[:count]
        except OSError as error:
            self._warn(f"its folder cannot be written: {error.strerror}")
            self.let_go(payloads, "error")

    def _warn(self, cause: str, error: Exception | None = None) -> None:
        if (now := time.monotonic()) - self._warned_at >= _WARNING_INTERVAL_S:
            self._warned_at = now
            log.warning("the payload log is dropping lines, as %s", cause, exc_info=error)


class Samples:
    """The members of one group that were chosen. Any other request is passed over."""

    __slots__ = ("_log", "_payloads")

    def __init__(self, payload_log: PayloadLog, payloads: dict[Request, Payload]) -> None:
        self._log, self._payloads = payload_log, payloads

    def note_inputs(
        self,
        requests: Sequence[Request],
        inputs: Mapping[str, Value],
        stacks: Mapping[str, Stack] | None,
    ) -> None:
        """`inputs` are the first one's. With several requests, `stacks` has those of them all."""
        if total_bytes(inputs) <= _MAX_TENSOR_BYTES:
            for index, request in enumerate(requests):
                if payload := self._payloads.get(request):
                    payload.inputs = _copies({**inputs, **_member(stacks or {}, index)})

    def note_outputs(
        self, requests: Sequence[Request], stacks: Mapping[str, Stack], size_bytes: int
    ) -> None:
        if size_bytes <= _MAX_TENSOR_BYTES * len(requests):
            for index, request in enumerate(requests):
                if payload := self._payloads.get(request):
                    payload.outputs = _copies(_member(stacks, index))

    def note_replies(self, answered: Sequence[tuple[Request, Reply]]) -> None:
        for request, reply in answered:
            if payload := self._payloads.pop(request, None):
                # A copy, since its transport may yet compress it.
                payload.reply = Reply(reply.body, reply.content_type, reply.status, reply.headers)
                self._log.add(payload)

    def note_failure(self, request: Request, error: BaseException) -> None:
        if payload := self._payloads.pop(request, None):
            payload.outcome, payload.outputs = outcome_of(error), None
            payload.error = str(error) if isinstance(error, ServeError) else ""
            self._log.add(payload)

    def close(self) -> None:
        """Those that are left have started again, and are drawn anew in their next group."""
        if self._payloads:
            self._log.let_go(list(self._payloads.values()))
            self._payloads.clear()


def _draw_for(sequence_id: str) -> float:
    """The same in every worker, so that a sequence is logged whole or not at all."""
    digest = hashlib.blake2b(sequence_id.encode(errors="replace"), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def _member(stacks: Mapping[str, Stack], index: int) -> dict[str, Value]:
    return {name: first_of(stack[index : index + 1]) for name, stack in stacks.items()}


def _copies(values: Mapping[str, Value]) -> dict[str, Value]:
    """An array may be a view of a whole batch, or of memory that is used again."""
    return {name: copy.copy(value) for name, value in values.items()}
