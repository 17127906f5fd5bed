"""The dates in the payload log and in traces."""

import itertools
from types import SimpleNamespace

import pytest

from onnxserve.telemetry import clock

SECOND_NS = 10**9


@pytest.fixture
def machine(monkeypatch):
    """Its thread is held up for another while before each reading."""
    machine = SimpleNamespace(now_ns=0, offset_ns=1000 * SECOND_NS)
    delays_ns = itertools.cycle([50, 80 * 10**6, 70, 3000, SECOND_NS])

    def monotonic_ns():
        machine.now_ns += next(delays_ns)
        return machine.now_ns

    machine.monotonic_ns, machine.time_ns = monotonic_ns, lambda: monotonic_ns() + machine.offset_ns
    monkeypatch.setattr(clock, "time", machine)
    monkeypatch.setattr(clock, "_offset_ns", machine.offset_ns)
    return machine


def test_a_thread_that_is_held_up_moves_no_date(machine):
    assert {clock.epoch_offset_ns() for _ in range(20)} == {machine.offset_ns}


@pytest.mark.parametrize("step_s", [-60, 60])
def test_dates_follow_when_the_machines_is_set(machine, step_s):
    machine.offset_ns += step_s * SECOND_NS
    offsets_ns = [clock.epoch_offset_ns() for _ in range(20)]
    assert offsets_ns[-1] == pytest.approx(machine.offset_ns, abs=10**6)
