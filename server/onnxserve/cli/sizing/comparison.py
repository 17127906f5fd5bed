"""Shares out the time between settings, and decides which is best."""

import contextlib
import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from time import perf_counter as now

from onnxserve.cli.sizing.candidates import AS_CONFIGURED, Candidate, candidates
from onnxserve.cli.sizing.clock import Clock, OutOfTime
from onnxserve.cli.sizing.generator import Address, Generator
from onnxserve.cli.sizing.requests import Model
from onnxserve.cli.sizing.study import Study
from onnxserve.cli.sizing.wording import rate_text
from onnxserve.core.errors import CommandFailed
from onnxserve.supervisor.resources import cpu_budget

# Runs of the same settings differ by nearly this much.
_NOISE_SHARE = 0.1
_SEARCH_S, _SEARCH_ALONE_S = 10.0, 30.0  # For each of several settings, and for the only one.
_FIRST_CONFIRMATION_S = 25.0
_LONE_REQUESTS_IN_SEARCH = 20  # For a slow model, a search takes at least as long as they do.
_PLOTTED_SHARES = (0.7, 0.4)

# Replaces the server with one that has those settings.
Serve = Callable[[Candidate], Address]


@dataclass(slots=True)
class Comparison:
    studies: list[Study]  # The first is of the model as it is configured.
    chosen: Study
    untried: list[Candidate] = field(default_factory=list)  # For want of time.


def _wins(challenger: Study, holder: Study) -> bool:
    if not challenger.best or not holder.best:
        return challenger.best is not None
    return challenger.rate > holder.rate * (1 + _noise_share(challenger))


def _noise_share(study: Study) -> float:
    return max(_NOISE_SHARE, 2 / math.sqrt(study.best.requests)) if study.best else 0


class Bench:
    def __init__(self, clock: Clock, bound_s: float, generator: Generator) -> None:
        self._clock, self._bound_s = clock, bound_s
        self._generator, self._serving = generator, AS_CONFIGURED

    def _measure_first(self, search_s: float, confirm_s: float) -> Study:
        """The model as it is configured."""
        clock, study = self._clock, Study(AS_CONFIGURED, self._bound_s)
        study.find_rate(self._generator, clock, search_s * clock.scale, clock.ends_at)
        if not study.alone:
            raise clock.out_of_time("a single request")
        seconds = max(confirm_s * clock.scale, 2.2 * study.long_run_s(clock))
        study.confirm(self._generator, clock, min(now() + seconds, clock.ends_at))
        self._say(study)
        return study

    def without_changes(self) -> Comparison:
        study = self._measure_first(_SEARCH_ALONE_S, math.inf)
        self._fill_plot(study)
        return Comparison([study], study)

    def compare(
        self, model: Model, fixed: Container[str], serve: Serve, start_s: float
    ) -> Comparison:
        """Each call of `serve` takes about `start_s`."""
        clock = self._clock
        first = self._measure_first(_SEARCH_S, _FIRST_CONFIRMATION_S)
        assert first.alone
        rate = first.flat_out.rate if first.flat_out else first.alone.rate
        result = Comparison([first], first)
        # A winner needs a long run, and then the first settings get another chance.
        final_s = 2 * (start_s + clock.scale) + 2 * first.long_run_s(clock)
        search_s = max(_SEARCH_S * clock.scale, _LONE_REQUESTS_IN_SEARCH * first.alone.p50_s)
        for candidate in candidates(model.metadata, rate, self._bound_s, cpu_budget(), fixed):
            if clock.left_s < start_s + search_s + final_s:
                result.untried.append(candidate)
                continue
            result.studies.append(study := Study(candidate, self._bound_s))
            try:
                self._switch(candidate, serve)
                study.find_rate(self._generator, clock, search_s, clock.ends_at - final_s)
            except CommandFailed as error:
                study.problem = str(error)
            self._say(study)
        with contextlib.suppress(OutOfTime):
            self._decide(result, serve)
        if self._serving == result.chosen.candidate:
            self._fill_plot(result.chosen)
        return result

    def _decide(self, result: Comparison, serve: Serve) -> None:
        clock, first = self._clock, result.studies[0]
        challengers = [each for each in result.studies[1:] if _wins(each, first)]
        for leader in sorted(challengers, key=lambda each: each.rate, reverse=True):
            self._return_to(leader, serve)
            leader.confirm(self._generator, clock, clock.ends_at, first.rate * (1 + _NOISE_SHARE))
            if _wins(leader, first) and (leader.is_confirmed or not first.best):
                break
        else:
            return
        result.chosen = leader
        if not first.best:
            return
        # The machine may only have been busier when the first settings had their turn.
        self._return_to(first, serve)
        rate = leader.rate / (1 + _noise_share(leader))
        again = first.long_run(self._generator, clock, rate, clock.ends_at)
        if again and again.holds(self._bound_s):
            first.best, first.is_confirmed, result.chosen = again, True, first

    def _return_to(self, study: Study, serve: Serve) -> None:
        if self._serving != study.candidate:
            self._switch(study.candidate, serve)
            study.warm_up(self._generator, self._clock, self._clock.ends_at)

    def _switch(self, candidate: Candidate, serve: Serve) -> None:
        self._serving = candidate
        with self._clock.limiting(f"{candidate.title}: loading"):
            self._generator.aim_at(serve(candidate))

    def _fill_plot(self, study: Study) -> None:
        for share in _PLOTTED_SHARES if study.best else ():
            study.short_run(self._generator, self._clock, share * study.rate)

    def _say(self, study: Study) -> None:
        found = f"{rate_text(study.rate)} requests a second" if study.best else "no rate held"
        self._clock.say(f"{study.candidate.title}: {study.problem or found}")
