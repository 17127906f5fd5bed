"""Finds which of a model's builds holds a sequence, while there is more than one that might.

A sequence may go on through any worker, so a worker cannot know. It asks each time, and remembers
nothing that could go stale. For the event loop only.
"""

import functools
from collections.abc import Callable, Sequence
from typing import cast

from onnxserve.core.sequences import SequenceKey
from onnxserve.models.model import Model
from onnxserve.scheduling.job import SequenceQueue


def find_holders(
    builds: Sequence[Model],
    keys: Sequence[SequenceKey],
    on_found: Callable[[Sequence[Model | None]], None],
) -> None:
    """For each key, the build on which it began last, whether or not it is still open there."""
    holders: list[Model | None] = [None] * len(keys)
    latest_ns, unanswered = [0] * len(keys), set(builds)

    def hear(build: Model, start_times_ns: Sequence[int]) -> None:
        for place, start_ns in enumerate(start_times_ns):
            if start_ns > latest_ns[place]:
                holders[place], latest_ns[place] = build, start_ns
        unanswered.remove(build)
        if not unanswered:
            on_found(holders)

    for build in builds:
        cast(SequenceQueue, build.scheduler).find_sequences(keys, functools.partial(hear, build))
