"""Learns which requests to one model run so briefly that a thread would cost more than the run.

For a model whose cost follows from its input shapes, one brief run of some shapes speaks for all
later ones. Shapes that have not been seen to be brief go to a thread, so none can stall the loop.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from onnxserve.scheduling.job import Job

# About what handing a run to a thread, and its result back, costs.
_BRIEF_NS = 200_000
_WORTH_TIMING_NS = 5 * _BRIEF_NS
_FAR_FROM_BRIEF_NS = 25 * _BRIEF_NS
_TIMINGS_PER_KEY = 4
TIMED_OF_A_GROUP = 6  # The first runs of a thread are slow, so one would not do.
_MAX_REMEMBERED_KEYS = 2048
# Strings of one shape count as alike while their lengths differ by less than this.
_TEXT_STEP_BYTES = 256


class BriefRuns:
    """For the event loop only."""

    def __init__(self, run_here: Callable[..., Any]) -> None:
        """`run_here` calls its first argument with the others, noting that this model runs."""
        self.run_here = run_here
        self.keys: set[Hashable] = set()  # Of the requests that are brief.
        self._timings: Counter[Hashable] = Counter()
        self._least_ns = _WORTH_TIMING_NS + 1

    @staticmethod
    def key(inputs: Mapping[str, Any], output_names: Sequence[str], size_bytes: int) -> Hashable:
        """The outputs count, since the first run for some of them opens a smaller graph."""
        shapes = [array.shape for array in inputs.values()]
        return *inputs, *shapes, size_bytes // _TEXT_STEP_BYTES, *output_names

    def wants_timing(self, key: Hashable) -> bool:
        """Whether to run it alone. Under load, merged runs might never show it to be brief."""
        if self._least_ns > _WORTH_TIMING_NS:
            return False
        self._timings[key] += 1
        return self._timings[key] <= _TIMINGS_PER_KEY

    def note_run_on_loop(self, key: Hashable, request_count: int, run_ns: int) -> None:
        """Values do matter a little: some CPUs are slow with denormal numbers."""
        if run_ns > _FAR_FROM_BRIEF_NS * request_count:
            self.keys.discard(key)
            del self._timings[key]

    def note_run(self, jobs: Iterable[Job], cpu_ns: int) -> None:
        """If they were merged, each alone takes less."""
        self._least_ns = min(self._least_ns, cpu_ns)
        if len(self.keys) + len(self._timings) > _MAX_REMEMBERED_KEYS:
            self.keys.clear()
            self._timings.clear()
        if cpu_ns <= _BRIEF_NS:
            self.keys.update(job.brief_key for job in jobs if job.brief_key)
