"""The worker's cap on the memory of runs, and giving that memory back."""

import contextlib
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar, TypeVarTuple

import numpy as np
import onnxruntime

from onnxserve.core.element_types import FLOAT32
from onnxserve.core.errors import OutOfRunMemory, Unavailable
from onnxserve.core.value_types import TensorType
from onnxserve.runtime.small_graphs import small_session
from onnxserve.schemas.onnx_messages import onnx_pb
from onnxserve.telemetry.process_memory import private_memory_bytes

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

# Doubling each new region would use up the cap with memory that no run needs.
_EXTEND_AS_REQUESTED = 1
_NO_LIMIT = 0
_READ_ONLY_KIND = 2  # The C API's OrtReadOnlyAllocator, for which the binding has no name.
# How long a run waits to be alone, and how long it may hold up each run that comes meanwhile.
_MAX_EXCLUSION_S = 2.0
_MAX_HOLD_UP_S = 0.25
# After waiting in vain, retries are refused for this long, so that a trickle cannot stall others.
_COOLDOWN_S = 10.0
# Replies that are being written still hold their outputs, which lie in the arena.
_REPLY_PAUSE_S = 0.2
_IDLE_SLACK_BYTES = 16 * 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_REUSED_BLOCK_BYTES = 16 * 2**20
_SMALL_BLOCK_BYTES = 128 * 1024

_libc = ctypes.CDLL(None)
_registering = threading.Lock()


class RunMemory:
    """One arena for all of the worker's sessions. Make it once, before any session.

    A session takes whichever arena was registered last in its process, and none can be registered
    twice. So a guest in another program's process gives each session its own, with the whole cap.
    """

    def __init__(self, limit_bytes: int, is_guest: bool = False) -> None:
        self.limit_bytes = limit_bytes
        self._is_guest = is_guest
        # For each arena, by the session or the worker that it lasts as long as.
        self._shrinkers = weakref.WeakKeyDictionary[object, onnxruntime.InferenceSession]()
        if not is_guest:
            _register_allocators(limit_bytes)
            self._shrinkers[self] = _shrinker()
        self._shrinking = onnxruntime.RunOptions()
        self._shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._active_runs = 0
        self._started_runs = 0
        self._is_reserved = False
        self._no_waiting_until = 0.0
        self._runs_at_last_look = 0
        self._idle_level_bytes = self._busy_level_bytes = _private_bytes()

    def open_session(
        self, create: Callable[[], onnxruntime.InferenceSession]
    ) -> onnxruntime.InferenceSession:
        """Blocks. `create` makes a session that uses the registered arena."""
        if not self._is_guest:
            return create()
        with _registering:
            _register_allocators(self.limit_bytes)
            try:
                session, shrinker = create(), _shrinker()
            finally:
                _register_allocators(_NO_LIMIT)  # For the program's own sessions.
        with self._lock:
            self._shrinkers[session] = shrinker
        return session

    @contextlib.contextmanager
    def blocks_apart(self) -> Iterator[None]:
        """For a load. Its passing copies of the weights would leave holes as large as they are."""
        if set_option := not self._is_guest and getattr(_libc, "mallopt", None):
            set_option(_M_MMAP_THRESHOLD, _SMALL_BLOCK_BYTES)
        try:
            yield
        finally:
            if set_option:
                set_option(_M_MMAP_THRESHOLD, _REUSED_BLOCK_BYTES)

    def run(self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Tries a run again, alone, if it hit the cap: the others may have been the cause."""
        with self._lock:
            if self._is_reserved:
                self._changed.wait_for(lambda: not self._is_reserved, _MAX_HOLD_UP_S)
            self._active_runs += 1
            self._started_runs += 1
        try:
            return work(*arguments)
        except OutOfRunMemory as error:
            if error.needed_bytes > self.limit_bytes:
                raise
        finally:
            with self._lock:
                self._active_runs -= 1
                if self._is_reserved:
                    self._changed.notify_all()
        with self._alone():
            with contextlib.suppress(OutOfRunMemory):
                self.give_back()
                return work(*arguments)
            time.sleep(_REPLY_PAUSE_S)
            self.give_back()
            return work(*arguments)

    def run_at_once(self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """For a brief run on the event loop, which may wait for nothing."""
        self._started_runs += 1
        return work(*arguments)

    def has_much_to_give_back(self) -> bool:
        """For one caller, about once a second. A busy worker keeps what it keeps reusing."""
        is_idle = not self._active_runs and self._started_runs == self._runs_at_last_look
        self._runs_at_last_look = self._started_runs
        used_bytes = _private_bytes()
        if is_idle:
            self._idle_level_bytes = min(self._idle_level_bytes, used_bytes)
            return used_bytes > self._idle_level_bytes + _IDLE_SLACK_BYTES
        return used_bytes > self._busy_level_bytes + self.limit_bytes // 4

    def give_back(self) -> None:
        """Blocks. Frees the arena's unused regions, and has glibc return what is free."""
        with self._lock:
            shrinkers = list(self._shrinkers.values())
        for shrinker in shrinkers:
            with contextlib.suppress(Exception):  # Even this can fail while the arena is full.
                shrinker.run(None, {"x": np.zeros(0, np.float32)}, self._shrinking)
        with contextlib.suppress(AttributeError):
            _libc.malloc_trim(0)
        self._busy_level_bytes = _private_bytes()
        if not self._active_runs and self._started_runs == self._runs_at_last_look:
            self._idle_level_bytes = self._busy_level_bytes

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        overloaded = Unavailable("other runs are using the memory that this one needs")
        with self._lock:
            if not self._changed.wait_for(lambda: not self._is_reserved, 5 * _MAX_EXCLUSION_S):
                raise overloaded
            if self._active_runs and time.monotonic() < self._no_waiting_until:
                raise overloaded
            self._is_reserved = True
            is_alone = self._changed.wait_for(lambda: not self._active_runs, _MAX_EXCLUSION_S)
        try:
            if not is_alone:
                self._no_waiting_until = time.monotonic() + _COOLDOWN_S
                raise overloaded
            yield
        finally:
            with self._lock:
                self._is_reserved = False
                self._changed.notify_all()


def _shrinker() -> onnxruntime.InferenceSession:
    """An arena shrinks only at the end of a run, so here is a run that needs no memory."""
    node = onnx_pb.NodeProto(op_type="Neg", input=["x"], output=["y"])
    return small_session([node], {"x": TensorType(FLOAT32, None)}, "y", shares_arena=True)


def _register_allocators(limit_bytes: int) -> None:
    """Weights get an allocator of their own. In the arena they would use up its cap, and once
    they had passed it, its arithmetic would wrap and refuse nothing.
    """
    kinds, memories = onnxruntime.OrtAllocatorType, onnxruntime.OrtMemType
    for_runs = onnxruntime.OrtMemoryInfo("Cpu", kinds.ORT_ARENA_ALLOCATOR, 0, memories.DEFAULT)
    arena = {"max_mem": limit_bytes, "arena_extend_strategy": _EXTEND_AS_REQUESTED}
    onnxruntime.create_and_register_allocator(for_runs, onnxruntime.OrtArenaCfg(arena))
    # Sessions find it by its kind. With the arena's memory type, it would replace the arena.
    for_weights = onnxruntime.OrtMemoryInfo("Cpu", kinds(_READ_ONLY_KIND), 0, memories.CPU_INPUT)
    onnxruntime.create_and_register_allocator(for_weights, None)


def keep_freed_memory() -> None:
    """Has glibc reuse the memory of large bodies. Fresh pages cost more than copying into them."""
    with contextlib.suppress(AttributeError):
        _libc.mallopt(_M_MMAP_THRESHOLD, _REUSED_BLOCK_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, 4 * _REUSED_BLOCK_BYTES)


def _private_bytes() -> int:
    return private_memory_bytes(os.getpid())
