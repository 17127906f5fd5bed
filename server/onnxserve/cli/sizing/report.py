"""What the command prints."""

import dataclasses
import math
import string
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from onnxserve.cli.sizing.comparison import Comparison
from onnxserve.cli.sizing.measurement import REQUESTS_FOR_P99, Measurement
from onnxserve.cli.sizing.plot import Point, plot
from onnxserve.cli.sizing.requests import Workload
from onnxserve.cli.sizing.study import Study
from onnxserve.cli.sizing.wording import counted, duration_text, rate_text
from onnxserve.core.errors import printable

_WIDTH = 88
_BUSY_GENERATOR_LOAD = 0.85
_NOTABLE_GENERATOR_LOAD = 0.1


@dataclass(frozen=True, slots=True)
class Report:
    model_name: str
    bound_s: float
    workload: Workload
    comparison: Comparison
    max_connections: int
    shared_cores: int  # 0 if the server is on another machine.
    config: str = ""  # Of the chosen settings, where the command served the model.

    def text(self) -> str:
        origin = printable(f"Requests: {self.workload.origin}.")
        notes = [textwrap.fill(printable(f"Note: {each}"), _WIDTH) for each in self._notes()]
        verdict = textwrap.fill(printable(self._verdict()), _WIDTH)
        parts = [origin, self._table(), self._plot(), verdict, "\n".join(notes), self.config]
        return "\n\n".join(part.rstrip() for part in parts if part)

    def document(self) -> dict[str, Any]:
        chosen = self.comparison.chosen
        return {
            "model": self.model_name,
            "bound_s": self.bound_s,
            "requests": self.workload.origin,
            "rate": chosen.rate or None,
            "settings": chosen.candidate.title,
            "config": self.config,
            "is_generator_the_limit": bool(self._generator_limit()),
            "notes": list(self._notes()),
            "tried": [
                {
                    "settings": each.candidate.title,
                    "problem": each.problem,
                    "is_confirmed": each.is_confirmed,
                    "best": _figures(each.best),
                    "alone": _figures(each.alone),
                    "runs": list(map(_figures, each.runs)),
                }
                for each in self.comparison.studies
            ],
        }

    def _lettered(self) -> list[tuple[str, Study]]:
        return list(zip(string.ascii_uppercase, self.comparison.studies, strict=False))

    def _table(self) -> str:
        rows = [["   Settings", "Requests/s", "p50", "p99", "Sent", "One alone", ""]]
        for letter, study in self._lettered():
            figures, best = ["-"] * 4, study.best
            if best:
                latencies = map(duration_text, (best.p50_s, best.p99_s))
                figures = [rate_text(best.rate), *latencies, f"{best.requests:,}"]
            alone = duration_text(study.alone.p50_s) if study.alone else "-"
            remark = self._remark(study)
            rows.append([f"{letter}  {study.candidate.title}", *figures, alone, remark])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([title.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), remark]).rstrip()
            for title, *cells, remark in rows
        )

    def _remark(self, study: Study) -> str:
        if study.problem:
            return "failed"
        if not study.best:
            has_held = any(each.holds(self.bound_s) for each in study.runs)
            return "failed its longer runs" if has_held else ""
        return (
            "best" if study is self.comparison.chosen else "" if study.is_confirmed else "short run"
        )

    def _plot(self) -> str:
        lettered = sorted(self._lettered(), key=lambda each: each[1] is self.comparison.chosen)
        points = [Point(run.rate, run.p50_s, ".") for run in self.comparison.chosen.runs]
        points += [
            Point(run.rate, run.p99_s, letter) for letter, study in lettered for run in study.runs
        ]
        title = f"The p99 of each run, by its letter, and the p50 of {lettered[-1][0]} as dots:"
        return "\n".join([title, *plot(points, self.bound_s)]) if points else ""

    def _verdict(self) -> str:
        chosen, bound = self.comparison.chosen, duration_text(self.bound_s)
        if chosen.best:
            has_top = any(each.rate > chosen.rate for each in chosen.runs)
            hedge = "" if has_top and not self._generator_limit() else "at least "
            hedge = "about " if chosen.rate >= chosen.ceiling else hedge
            return (
                f"{self.model_name} carries {hedge}{rate_text(chosen.rate)} requests a second "
                f"with a p99 within {bound}."
            )
        lone = [each.alone for each in self.comparison.studies if each.alone]
        quickest = min(lone, key=lambda each: each.p50_s)
        if quickest.p50_s >= self.bound_s:
            text = f"No rate can keep the p99 within {bound}: a request takes "
            text += f"{duration_text(quickest.p50_s)} even when it is alone."
        elif chosen.runs:
            lowest = min(chosen.runs, key=lambda each: each.rate)
            text = f"No rate kept the p99 within {bound}. At {rate_text(lowest.rate)} a second, "
            failed = f"{lowest.failures} of {lowest.requests} requests failed or got no reply."
            text += failed if math.isinf(lowest.p99_s) else f"it was {duration_text(lowest.p99_s)}."
        else:
            text = f"A request takes {duration_text(quickest.p50_s)}, which left no time to try "
            return text + "a rate. Raise --time-limit."
        if chosen.flat_out:
            text += f" With no bound, it carried {rate_text(chosen.flat_out.rate)} a second."
        looser_s = max(5 * quickest.p50_s, 2 * self.bound_s)
        return f"{text} Try --p99 {duration_text(float(f'{looser_s:.1g}')).replace(' ', '')}."

    def _notes(self) -> Iterator[str]:
        comparison, chosen = self.comparison, self.comparison.chosen
        if limit := self._generator_limit():
            yield f"The load generator was the limit, so the server may carry more: {limit}."
        if best := chosen.best:
            if best.rate >= chosen.ceiling:
                yield (
                    "No higher rate was tried. By queueing theory it may miss the bound, "
                    "which runs of so few requests cannot show."
                )
            if best.requests < REQUESTS_FOR_P99:
                yield (
                    f"{counted(best.requests, 'request')} are too few for a p99, so that figure is "
                    "the slowest of them, and the rate is rough. Raise --time-limit."
                )
            if not chosen.is_confirmed:
                yield "This rate is from a short run. Raise --time-limit to have it confirmed."
            if best.failures:
                yield f"At this rate, {best.failures:,} of {best.requests:,} requests failed."
            if self.shared_cores:
                yield self._sharing_note(best)
        if any(each.rate > chosen.rate for each in comparison.studies):
            yield "A higher rate in the table was within the noise, or was not confirmed."
        for study in filter(lambda each: each.problem, comparison.studies):
            yield f"With {study.candidate.title}, {study.problem}."
        if comparison.untried:
            titles = "; ".join(each.title for each in comparison.untried)
            yield f"A higher --time-limit would also try {titles}."
        yield from self.workload.notes

    def _sharing_note(self, best: Measurement) -> str:
        note = f"The load generator shared this machine's {counted(self.shared_cores, 'core')} "
        note += f"with the server, and took {best.generator_load:.0%} of one."
        is_notable = best.generator_load > _NOTABLE_GENERATOR_LOAD * self.shared_cores
        return note + " Called from another machine, the server may carry more." * is_notable

    def _generator_limit(self) -> str:
        """Why the next higher rate failed, if that was not the server's doing."""
        chosen = self.comparison.chosen
        higher = [each for each in chosen.runs if each.rate > chosen.rate]
        failed = [each for each in higher if not each.holds(self.bound_s)]
        next_run = min(failed, key=lambda each: each.rate, default=chosen.best)
        if not (next_run and chosen.alone):
            return ""
        load = max(each.generator_load for each in (next_run, chosen.best) if each)
        if load > _BUSY_GENERATOR_LOAD:
            return f"it runs on one core, and took {load:.0%} of it"
        if next_run.generator_delay_s > self.bound_s / 2:
            delay = duration_text(next_run.generator_delay_s)
            return f"at {rate_text(next_run.rate)} a second, it sent requests up to {delay} late"
        if next_run.rate * chosen.alone.p50_s > self.max_connections / 2:
            return f"it had only {counted(self.max_connections, 'connection')}; raise --connections"
        return ""


def _figures(measurement: Measurement | None) -> dict[str, Any] | None:
    """JSON has no infinity, so the latency of requests that failed is null."""
    members = dataclasses.asdict(measurement) if measurement else {}
    return {name: None if math.isinf(value) else value for name, value in members.items()} or None
