"""Learns which requests to one model run so briefly that a thread would cost more than the run.

For a model whose cost follows from its input shapes, one brief run of some shapes speaks for all
later ones. Shapes that have not been seen to be brief go to a thread, so none can stall the loop.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from onnxserve.core.signature import InputForm
from onnxserve.scheduling.job import Job

# About what handing a run to a thread, and its result back, costs.
_BRIEF_NS = 200_000
_WORTH_TIMING_NS = 5 * _BRIEF_NS
_FAR_FROM_BRIEF_NS = 25 * _BRIEF_NS
_TIMINGS_PER_FORM = 4
_MAX_REMEMBERED_FORMS = 2048


class BriefRuns:
    """For the event loop only."""

    def __init__(self, output_count: int, run_here: Callable[..., Any]) -> None:
        """`run_here` calls its first argument with the others, noting that this model runs."""
        self.run_here = run_here
        self._output_count = output_count
        self._form_serials: set[int] = set()
        self._timings: Counter[int] = Counter()
        self._least_ns = _WORTH_TIMING_NS + 1

    def covers(self, form: InputForm, output_names: Sequence[str]) -> bool:
        """Not a request for some of the outputs, which may have to open a smaller graph first."""
        return form.serial in self._form_serials and len(output_names) == self._output_count

    def wants_timing(self, form: InputForm) -> bool:
        """Whether to run it alone. Under load, merged runs might never show it to be brief."""
        if not form.serial or self._least_ns > _WORTH_TIMING_NS:
            return False
        self._timings[form.serial] += 1
        return self._timings[form.serial] <= _TIMINGS_PER_FORM

    def note_run_on_loop(self, form: InputForm, request_count: int, run_ns: int) -> None:
        """Values do matter a little: some CPUs are slow with denormal numbers."""
        if run_ns > _FAR_FROM_BRIEF_NS * request_count:
            self._form_serials.discard(form.serial)
            del self._timings[form.serial]

    def note_run(self, jobs: Iterable[Job], cpu_ns: int) -> None:
        """If they were merged, each alone takes less."""
        self._least_ns = min(self._least_ns, cpu_ns)
        if len(self._form_serials) + len(self._timings) > _MAX_REMEMBERED_FORMS:
            self._form_serials.clear()
            self._timings.clear()
        for job in jobs if cpu_ns <= _BRIEF_NS else ():
            if job.form and job.form.serial and len(job.output_names) == self._output_count:
                self._form_serials.add(job.form.serial)
