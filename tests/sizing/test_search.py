"""The choice of rates and of settings, against servers that are only formulas."""

import math

import numpy as np
import pytest

from onnxserve.cli.sizing.candidates import AS_CONFIGURED, candidates
from onnxserve.cli.sizing.clock import Clock
from onnxserve.cli.sizing.comparison import Bench
from onnxserve.cli.sizing.measurement import Measurement, falls_behind, percentile
from onnxserve.cli.sizing.plot import Point, plot
from onnxserve.cli.sizing.report import Report
from onnxserve.cli.sizing.requests import Model, Workload
from onnxserve.cli.sizing.search import search
from onnxserve.core.errors import StartupFailed

BOUND_S = 0.05
OFF = "batching.mode: off"


def metadata(mode="auto", safe=True, provider="CPUExecutionProvider"):
    session = {"execution_providers": [provider], "intra_op_num_threads": 4, "concurrency": 4}
    return {"kind": "graph", "session": session, "batching": {"mode": mode, "safe": safe}}


class Formula:
    """Stands in for the generator. Each start takes the next of its settings' limits."""

    def __init__(self, limits, alone_s=0.001, generator_load=0.2):
        self.limits, self.alone_s, self.generator_load = limits, alone_s, generator_load
        self.aim_at(AS_CONFIGURED)

    def aim_at(self, candidate):
        limits = self.limits.get(candidate.title, [100])
        self.limit = limits.pop(0) if limits[1:] else limits[0]
        if self.limit is None:
            raise StartupFailed("it did not load")

    def back_to_back(self, callers, *_):
        rate = min(self.limit, 1 / self.alone_s) if callers == 1 else self.limit
        return Measurement(rate, 100, 0, self.alone_s, self.alone_s)

    def poisson(self, rate, count, bound_s, _):
        p99_s = bound_s * rate / self.limit
        return Measurement(rate, count, 0, p99_s / 3, p99_s, generator_load=self.generator_load)


class OneAtATime:
    """Stands in for the generator and a server with one queue, whose runs are all as long."""

    def __init__(self, run_s):
        self.run_s = run_s

    def back_to_back(self, callers, *_):
        return Measurement(1 / self.run_s, 100, 0, callers * self.run_s, callers * self.run_s)

    def poisson(self, rate, count, *_):
        due_s = np.sort(np.random.default_rng(count).uniform(0, count / rate, count))
        work_s = np.arange(count) * self.run_s
        latencies_s = np.maximum.accumulate(due_s - work_s) + work_s + self.run_s - due_s
        figures = (percentile(latencies_s, share) for share in (0.5, 0.99))
        return Measurement(rate, count, 0, *figures, falls_behind(due_s, latencies_s))


def report(formula, bound_s=BOUND_S, start_s=0):
    with Clock(120) as clock:
        model, bench = Model("m", "", metadata()), Bench(clock, bound_s, formula)
        comparison = bench.compare(model, (), lambda candidate: candidate, start_s)
    return Report("m", bound_s, Workload([], "none"), comparison, 1000, 0)


def words(shown):
    return " ".join(shown.text().split())


@pytest.mark.parametrize("limit", [100, 700, 990, 1000, 4000])
@pytest.mark.parametrize("spoilt", [None, 0, 1, 2, 3])
def test_the_search_ends_just_under_the_limit_despite_one_spoilt_run(limit, spoilt):
    rates = []

    def measure(rate):
        is_late = rate > limit or len(rates) == spoilt
        rates.append(rate)
        return Measurement(rate, 1000, 0, 0.001, 1 if is_late else 0.01)

    found = search(measure, BOUND_S, 1000)
    assert limit / 1.05 <= found.rate <= limit
    assert len(rates) < 25


def test_a_slow_spell_during_the_long_runs_does_not_lower_the_rate():
    class Spell(Formula):
        long_runs = 0

        def poisson(self, rate, count, *rest):
            self.long_runs += count / rate > 5
            self.limit = 500 if 1 <= self.long_runs <= 5 else 1000
            return super().poisson(rate, count, *rest)

    with Clock(120) as clock:
        study = Bench(clock, BOUND_S, formula := Spell({"as configured": [1000]})).without_changes()
    assert formula.long_runs > 5 and study.chosen.is_confirmed
    assert 920 < study.chosen.rate <= 1000


def test_the_search_gives_up_where_no_rate_holds():
    assert search(lambda rate: Measurement(rate, 10, 0, 1, 1), BOUND_S, 1000) is None


def test_failures_count_against_the_percentile():
    assert percentile(np.array([0.01] * 99 + [math.inf]), 0.99) == 0.01
    assert percentile(np.array([0.01] * 98 + [math.inf] * 2), 0.99) == math.inf
    assert percentile(np.array([0.01] * 49 + [0.5]), 0.99) == 0.5


@pytest.mark.parametrize(("load", "expected"), [(0.5, False), (0.9, False), (1.06, True)])
def test_a_growing_queue_is_seen_before_it_breaks_the_bound(load, expected):
    due_s = np.cumsum(np.random.default_rng(0).exponential(0.001, 5000))
    free_at_s, latencies_s = 0, []
    for each in due_s:
        free_at_s = max(free_at_s, each) + 0.001 * load
        latencies_s.append(free_at_s - each)
    assert falls_behind(due_s, np.array(latencies_s)) is expected


@pytest.mark.parametrize(
    ("own", "other", "chosen", "rate"),
    [
        ([1000], [1500], OFF, 1500),
        ([1000], [1060], "as configured", 1000),
        ([1000], [None], "as configured", 1000),
        ([1000, 1500], [1500], "as configured", 1350),  # The machine was busy at first.
        ([1000], [1500, 900], "as configured", 1000),  # The win does not repeat.
    ],
)
def test_other_settings_must_win_by_more_than_noise(own, other, chosen, rate, monkeypatch):
    monkeypatch.setattr("onnxserve.cli.sizing.comparison.cpu_budget", lambda: 4)
    shown = report(Formula({"as configured": own, OFF: list(other)}))
    assert shown.document()["settings"] == chosen
    assert shown.document()["rate"] == pytest.approx(rate, rel=0.05)
    assert shown.comparison.chosen.is_confirmed
    assert (f"With {OFF}, it did not load." in words(shown)) == (other == [None])


def test_the_runner_up_gets_its_turn_if_the_best_does_not_repeat(monkeypatch):
    monkeypatch.setattr("onnxserve.cli.sizing.comparison.cpu_budget", lambda: 4)
    shown = report(Formula({"as configured": [1000], OFF: [2000, 900], "--workers auto": [1500]}))
    assert shown.document()["settings"] == "--workers auto"
    assert shown.comparison.chosen.is_confirmed


def test_what_there_was_no_time_for_is_named():
    shown = report(Formula({"as configured": [1000], OFF: [2000]}), start_s=50)
    assert len(shown.comparison.studies) == 1
    assert OFF in words(shown).partition("A higher --time-limit would also try")[2]


def test_a_slow_model_has_too_few_requests_for_a_p99():
    shown = report(Formula({"as configured": [2]}, alone_s=0.8), bound_s=10, start_s=50)
    assert 1.5 < shown.document()["rate"] < 2
    assert "No higher rate was tried" in words(shown)
    assert "too few for a p99" in words(shown)


@pytest.mark.parametrize(
    ("run_s", "bound_s"), [(0.001, 0.05), (0.01, 0.05), (0.05, 1), (0.2, 1), (0.5, 2), (0.5, 10)]
)
def test_the_rate_is_the_highest_that_would_hold_for_hours(run_s, bound_s):
    server = OneAtATime(run_s)
    shown = report(server, bound_s, start_s=50)
    rate = shown.document()["rate"]
    assert server.poisson(0.85 * rate, 200_000).p99_s < bound_s
    assert server.poisson(1.15 * rate, 200_000).p99_s > bound_s
    assert "at least" not in words(shown)


def test_a_bound_that_one_request_misses():
    shown = report(Formula({"as configured": [20]}, alone_s=0.08))
    assert shown.document()["rate"] is None
    expected = "takes 80 ms even when it is alone. With no bound, it carried 20 a second."
    assert f"{expected} Try --p99 400ms." in words(shown)


@pytest.mark.parametrize(("load", "is_limit"), [(0.4, False), (0.97, True)])
def test_a_busy_generator_is_named_as_the_limit(load, is_limit):
    text = words(report(Formula({"as configured": [50_000]}, generator_load=load)))
    assert ("carries at least" in text) is ("The load generator was the limit" in text) is is_limit


def test_no_candidate_changes_answers_or_a_setting_that_a_flag_gave():
    def titles(described, fixed=()):
        return " ".join(each.title for each in candidates(described, 100, BOUND_S, 4, fixed))

    assert all(each in titles(metadata()) for each in (OFF, "--workers", "threads: 1"))
    assert "batching" not in titles(metadata(mode="off")) + titles(metadata(safe=False))
    assert "--workers" not in titles(metadata(), {"workers"})
    assert OFF not in titles(metadata(), {"batching.mode"})
    assert "max_delay_ms" in titles(metadata(provider="CUDAExecutionProvider"))


def test_the_plot_has_each_point_on_its_side_of_the_bound():
    points = [Point(10, 1e-4, "A"), Point(50, 0.051, "B"), Point(100, math.inf, "C")]
    lines = plot(points, BOUND_S)
    a, b, c, bound = (
        next(at for at, line in enumerate(lines) if mark in line) for mark in (*"ABC", "50 ms |--")
    )
    assert c <= b < bound < a
    assert lines[a].index("A") < lines[b].index("B") < lines[c].index("C")
