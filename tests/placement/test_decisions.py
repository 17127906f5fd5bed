"""Who is blamed, where a model goes, and whom the watchdog ends. No process is started."""

import types

import pytest

from onnxserve.config.model_config import ModelConfig
from onnxserve.control.run_board import Running
from onnxserve.supervisor.blame import MEMORY_LIMIT, STUCK_LOOP, Blame, blame
from onnxserve.supervisor.placement import Placer
from onnxserve.supervisor.watchdog import MemoryLimits, over_limits

LOOP, LANE, OTHER_LANE, LOADER = 10, 11, 12, 13
RUNS = [Running(LANE, 1, 0), Running(OTHER_LANE, 2, 0)]
AUTO = ModelConfig()


@pytest.mark.parametrize(
    ("runs", "loading", "cause", "thread", "suspects", "doubted_load"),
    [
        (RUNS, 3, "SIGFPE", LANE, {1}, None),
        (RUNS, 3, "SIGFPE", LOADER, {3}, None),
        (RUNS, None, "SIGSEGV", LOADER, set(), None),
        (RUNS, 3, "SIGSEGV", LOOP, set(), 3),
        (RUNS, 3, "SIGSEGV", None, {1, 2, 3}, None),
        (RUNS[:1], None, MEMORY_LIMIT, None, {1}, None),
        (RUNS, 3, "SIGKILL", None, set(), 3),
        (RUNS, 3, "SIGTERM", None, set(), None),
        (RUNS, None, STUCK_LOOP, None, set(), None),
        ([*RUNS, Running(LOOP, 4, 0)], 3, STUCK_LOOP, None, {4}, None),
    ],
)
def test_blame(runs, loading, cause, thread, suspects, doubted_load):
    assert blame(runs, loading, cause, thread, LOOP) == Blame(frozenset(suspects), doubted_load)


def places(placer, *names):
    return [(own.kind, own.cause) for own in (placer.place(name, AUTO, 0) for name in names)]


def test_suspects_go_back_once_the_guilty_one_is_known():
    placer = Placer(1)
    placer.note_crash(["a", "b"], MEMORY_LIMIT, is_of_load=False)
    assert places(placer, "a", "b", "c") == [*[("process", "suspected")] * 2, ("worker", "default")]
    placer.note_crash(["b"], MEMORY_LIMIT, is_of_load=False)
    assert places(placer, "a", "b") == [("worker", "default"), ("process", "crashed")]
    assert placer.place("b", ModelConfig(placement="worker"), 0).kind == "worker"


def test_an_update_that_crashes_while_loading_does_not_move_what_serves():
    placer = Placer(1)
    placer.note_crash(["a"], "SIGFPE", is_of_load=True)
    assert places(placer, "a") == [("worker", "default")]


@pytest.mark.parametrize(
    ("workers", "size_mb", "kind"), [(1, 400, "worker"), (4, 90, "worker"), (4, 400, "process")]
)
def test_large_weights_are_held_once_for_several_workers(workers, size_mb, kind):
    assert Placer(workers).place("m", AUTO, size_mb * 10**6).kind == kind


def test_over_the_total_the_process_that_has_grown_most_goes():
    class Process(types.SimpleNamespace):
        __hash__, __eq__, killed_for = object.__hash__, object.__eq__, ""

    worker, heavy, growing = (Process(loaded_memory_bytes=size) for size in (10, 50, 5))
    apart, limits = [heavy, growing], MemoryLimits(30, 90, total_bytes=90)
    assert over_limits({worker: 10, heavy: 55, growing: 20}, apart, limits) == []
    assert over_limits({worker: 10, heavy: 55, growing: 30}, apart, limits) == [growing]
    assert over_limits({worker: 31, heavy: 50, growing: 5}, apart, limits) == [worker]
