"""Measures one server with one choice of settings."""

import math
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter as now

from onnxserve.cli.sizing import search
from onnxserve.cli.sizing.candidates import Candidate
from onnxserve.cli.sizing.clock import Clock
from onnxserve.cli.sizing.generator import Generator
from onnxserve.cli.sizing.measurement import Measurement
from onnxserve.cli.sizing.wording import rate_text
from onnxserve.core.errors import CommandFailed

_ALONE_S, _FLAT_OUT_S = 0.4, 1.0
_MIN_CALLERS, _MAX_CALLERS = 4, 256
# A run aims for so many requests, within the least and the most seconds.
_SHORT_RUN = (300, 1.25, 3.0)
_LONG_RUN = (2000, 6.0, 10.0)
_MIN_SHORT_RUN_REQUESTS, _MIN_LONG_RUN_REQUESTS = 8, 16
# A run starts with an empty queue. With fewer requests, it ends before the queue is at its worst.
_REQUESTS_TO_SEE_OVERLOAD = 250
# At a share u of a server's capacity, the p99 of the queue is about this times u / (1 - u)
# requests, for Poisson arrivals of equal cost (M/D/1).
_P99_QUEUE_FACTOR = 3


@dataclass(slots=True)
class Study:
    candidate: Candidate
    bound_s: float
    alone: Measurement | None = None  # One request at a time.
    flat_out: Measurement | None = None  # Many callers who each wait for their reply.
    runs: list[Measurement] = field(default_factory=list)
    best: Measurement | None = None
    is_confirmed: bool = False
    ceiling: float = math.inf  # No higher rate is tried, since its run could hold only by luck.
    problem: str = ""  # Why it was not measured.

    @property
    def rate(self) -> float:
        return self.best.rate if self.best else 0.0

    @property
    def misses_alone(self) -> bool:
        return self.alone is not None and self.alone.p50_s >= self.bound_s

    def long_run_s(self, clock: Clock) -> float:
        if not self.best:
            return 0.0
        return max(_seconds(_LONG_RUN, self.rate, clock), _MIN_LONG_RUN_REQUESTS / self.rate)

    def find_rate(self, generator: Generator, clock: Clock, seconds: float, ends_at: float) -> None:
        """It takes about `seconds`, or goes on to `ends_at` for as long as no rate has held."""
        enough_at = now() + seconds
        self._get_bearings(generator, clock, ends_at)
        if not self.alone or self.misses_alone:
            return
        capacity = max(self.alone.rate, self.flat_out.rate if self.flat_out else 0)
        run_s = _seconds(_SHORT_RUN, capacity, clock)

        def measure(rate: float) -> Measurement | None:
            count = max(round(rate * run_s), _MIN_SHORT_RUN_REQUESTS)
            has_answer = any(each.holds(self.bound_s) for each in self.runs)
            if has_answer and now() + count / rate > enough_at:
                return None
            return self._run("trying", generator, clock, rate, count, ends_at)

        # The nearer that one request comes to the bound, the less of a queue there may be.
        first_rate = capacity * max(0.3, 0.95 - 2 * self.alone.p50_s / self.bound_s)
        if capacity * run_s < _REQUESTS_TO_SEE_OVERLOAD:
            longest_queue = (self.bound_s - self.alone.p50_s) * capacity
            self.ceiling = capacity * longest_queue / (longest_queue + _P99_QUEUE_FACTOR)
        self.best = search.search(measure, self.bound_s, first_rate, self.ceiling)

    def confirm(
        self, generator: Generator, clock: Clock, enough_at: float, lowest_rate: float = 0
    ) -> None:
        """Without a `lowest_rate`, it goes on past `enough_at` rather than end with no answer."""
        earlier = len(self.runs)

        def highest_unrefuted() -> Measurement | None:
            too_high = min((each.rate for each in self.runs[earlier:]), default=math.inf)
            held = (each for each in self.runs if each.holds(self.bound_s) and each.rate < too_high)
            return max(held, key=lambda each: each.rate, default=None)

        def measure(rate: float) -> Measurement | None:
            ends_at = enough_at if lowest_rate or highest_unrefuted() else clock.ends_at
            return self.long_run(generator, clock, rate, ends_at) if rate > lowest_rate else None

        if self.best:
            confirmed = search.confirm(measure, self.bound_s, self.rate)
            if confirmed and not lowest_rate:
                in_time = partial(self.long_run, generator, clock, ends_at=enough_at)
                confirmed = search.climb_back(in_time, self.bound_s, confirmed, self.rate)
            self.best, self.is_confirmed = confirmed or highest_unrefuted(), confirmed is not None

    def long_run(
        self, generator: Generator, clock: Clock, rate: float, ends_at: float
    ) -> Measurement | None:
        count = max(round(rate * _seconds(_LONG_RUN, rate, clock)), _MIN_LONG_RUN_REQUESTS)
        return self._run("confirming", generator, clock, rate, count, ends_at)

    def short_run(self, generator: Generator, clock: Clock, rate: float) -> None:
        count = max(round(rate * _seconds(_SHORT_RUN, self.rate, clock)), _MIN_SHORT_RUN_REQUESTS)
        self._run("plotting", generator, clock, rate, count, clock.ends_at)

    def warm_up(self, generator: Generator, clock: Clock, ends_at: float) -> Measurement | None:
        """The server learns under load what merging gains, and which runs are brief."""
        assert self.alone
        clock.show(f"{self.candidate.title}: warming up")
        seconds = _FLAT_OUT_S * clock.scale
        callers = round(min(max(seconds / self.alone.p50_s / 2, _MIN_CALLERS), _MAX_CALLERS))
        if 4 * callers * self.alone.p50_s > ends_at - now():
            return None
        return generator.back_to_back(callers, seconds, ends_at)

    def _get_bearings(self, generator: Generator, clock: Clock, ends_at: float) -> None:
        clock.show(f"{self.candidate.title}: one request at a time")
        self.alone = generator.back_to_back(1, _ALONE_S * clock.scale, ends_at)
        if self.alone and math.isinf(self.alone.p50_s):
            raise CommandFailed(
                f"{self.alone.failures} of {self.alone.requests} requests failed although they "
                "were sent one at a time; the server's log may say why"
            )
        if self.alone and (flat_out := self.warm_up(generator, clock, ends_at)):
            self.flat_out = flat_out
            if self.misses_alone:  # The first requests after a start can be slow.
                self.alone = (
                    generator.back_to_back(1, _ALONE_S * clock.scale, ends_at) or self.alone
                )

    def _run(
        self, verb: str, generator: Generator, clock: Clock, rate: float, count: int, ends_at: float
    ) -> Measurement | None:
        if now() + count / rate > ends_at:
            return None
        clock.show(f"{self.candidate.title}: {verb} {rate_text(rate)} a second")
        if result := generator.poisson(rate, count, self.bound_s, ends_at):
            self.runs.append(result)
        return result


def _seconds(plan: tuple[int, float, float], rate: float, clock: Clock) -> float:
    requests, least_s, most_s = plan
    return min(max(requests / rate, least_s), most_s) * clock.scale
