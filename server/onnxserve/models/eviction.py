"""Keeps the models that a worker has loaded on demand within its share of the memory for them.

For the event loop only.
"""

import asyncio
import heapq
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxserve.control import messages as control
from onnxserve.core.errors import MachineFault
from onnxserve.models.model import Model
from onnxserve.telemetry.process_memory import private_memory_bytes

# The supervisor keeps a model that has open sequences, or that an ensemble runs.
_PAUSE_AFTER_REFUSAL_S = 1.0
# While it loads, a model's weights are in memory as they were read, and as they will run.
_PEAK_TO_SIZE = 2


@dataclass(slots=True)
class _Held:
    used_at: float
    models: Sequence[Model] = ()
    is_loading: bool = True
    kept_until: float = 0.0


class Eviction:
    def __init__(
        self, limit_bytes: int, worker_limit_bytes: int, report: Callable[[object], None]
    ) -> None:
        self.total_bytes = 0
        self.evicted_count = 0
        self._limit_bytes, self._worker_limit_bytes = limit_bytes, worker_limit_bytes
        self._report = report
        self._sizes: dict[str, int] = {}
        self._held: dict[str, _Held] = {}  # Without the pinned ones.
        # Oldest first, by times that may be too early, since a request does not touch the heap.
        self._by_age: list[tuple[float, str]] = []
        self._in_heap: set[str] = set()
        self._leaving: dict[str, int] = {}  # With their sizes, until the supervisor has answered.
        self._empty: set[str] = set()  # Held, although nothing of them could be loaded.
        self._has_answers = asyncio.Event()

    def note(self, name: str, entry: control.Entry, models: Sequence[Model], is_cold: bool) -> None:
        """With all its models here, whenever they or its entry have changed."""
        size_bytes = entry.shared_bytes + sum(model.memory_bytes for model in models)
        self.total_bytes += size_bytes - self._sizes.pop(name, 0)
        if size_bytes:
            self._sizes[name] = size_bytes
        now, was_leaving = time.monotonic(), self._leaving.pop(name, None) is not None
        if was_leaving and not self._leaving:
            self._has_answers.set()
        self._empty.discard(name)
        if entry.is_pinned or not (entry.is_held and entry.statuses):
            held = self._held.pop(name, None)
            self.evicted_count += bool(was_leaving and held and held.models)
            return
        held = self._held.setdefault(name, _Held(now))
        held.used_at = now if held.is_loading else _last_use(held)
        held.models, held.is_loading = models, is_cold or bool(entry.staged)
        if was_leaving:
            held.kept_until = now + _PAUSE_AFTER_REFUSAL_S
        if not (models or held.is_loading):
            self._empty.add(name)
        if name not in self._in_heap:
            self._in_heap.add(name)
            heapq.heappush(self._by_age, (now, name))

    def each_second(self) -> None:
        """What was in use may be idle now. What has failed is looked at anew when next needed."""
        for name in self._empty.difference(self._leaving):
            self._let_go(name)
        self.evict()

    async def make_room(self, size_bytes: int) -> None:
        """For a load. Returns once what is to go has left the registry."""
        self.evict(size_bytes)
        if self._leaving:
            self._has_answers.clear()
            await self._has_answers.wait()

    def require_room(self, size_bytes: int) -> None:
        """Models in use may pass their limit, but not the worker's own. Raises MachineFault."""
        if self.total_bytes and self.total_bytes + size_bytes > self._limit_bytes:
            peak_bytes = private_memory_bytes(os.getpid()) + _PEAK_TO_SIZE * size_bytes
            if peak_bytes > self._worker_limit_bytes:
                raise MachineFault(
                    "the models that are in use or pinned leave no room for it "
                    "(--max-model-memory, --max-worker-memory)"
                )

    def evict(self, coming_bytes: int = 0) -> None:
        """The last to be used goes only for another, or one over the limit would never stay."""
        excess_bytes = self.total_bytes + coming_bytes - self._limit_bytes
        excess_bytes -= sum(self._leaving.values())
        now, passed_over = time.monotonic(), []
        while excess_bytes > 0 and len(self._by_age) > (not coming_bytes):
            at, name = heapq.heappop(self._by_age)
            if (held := self._held.get(name)) is None:
                self._in_heap.remove(name)
            elif _last_use(held) > at:
                heapq.heappush(self._by_age, (_last_use(held), name))
            else:
                passed_over.append((now, name))
                is_busy = held.is_loading or any(model.is_leased for model in held.models)
                if not (is_busy or now < held.kept_until or name in self._leaving):
                    excess_bytes -= self._let_go(name)
        for item in passed_over:
            heapq.heappush(self._by_age, item)

    def _let_go(self, name: str) -> int:
        self._report(control.LetGo(name))
        self._leaving[name] = self._sizes.get(name, 0)
        return self._leaving[name]


def _last_use(held: _Held) -> float:
    return max([held.used_at, *(model.used_at for model in held.models)])
