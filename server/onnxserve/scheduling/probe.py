"""Runs distinct rows alone and merged: to see that the answers agree, and what merging saves."""

import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from onnxserve.analysis.batch_layout import Padding
from onnxserve.analysis.made_up_inputs import Shapes, distinct_requests
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array, Value
from onnxserve.scheduling.grouping import Cost
from onnxserve.scheduling.job import RunResult
from onnxserve.scheduling.merging import Merger, RowCountMismatch

Request = Mapping[str, Value]
Runner = Callable[[Request], Awaitable[RunResult]]

_REQUESTS = 8
# Odd, even, and far apart, so that a short request is mostly padding.
_PADDED_LENGTHS = ((1, 2, 5), (7, 12, 13), (3, 38, 67))
# Of each value, and a tenth of that of the output's largest; by the width of the float in bytes.
_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-9}
# Coarse rounding may decide a near tie the other way, and so change a label.
_MAX_SHARE_OF_NEAR_TIES = 1 / 8
# A model that is this slow gains little, so it is probed with two requests.
_SLOW_RUN_NS = 50_000_000
_TIMING_BUDGET_NS = 350_000_000
_MAX_TIMINGS = 5


class Finding(NamedTuple):
    difference: str  # Empty if the answers agreed.
    cost: Cost = Cost(0, 0)


def synthetic_requests(signature: Signature, merger: Merger, shapes: Shapes) -> Sequence[Request]:
    return distinct_requests(signature, merger.layout.row_inputs, _REQUESTS, shapes)


async def probe(run: Runner, merger: Merger, distinct: Sequence[Request]) -> Finding:
    """Takes two or more requests that can merge. Raises what the model does for one alone."""
    is_slow = (await run(distinct[0])).run_ns > _SLOW_RUN_NS
    requests = list(itertools.islice(itertools.cycle(distinct), 2 if is_slow else _REQUESTS))
    if difference := await compare(run, merger, requests):
        return Finding(difference)
    extents = [extent for request in requests if (extent := merger.extent(request, ()))]
    # A shared machine's speed swings by half within seconds, so only neighbours are compared.
    timings: list[tuple[int, int]] = []
    while len(timings) < _MAX_TIMINGS and sum(map(sum, timings)) < _TIMING_BUDGET_NS:
        alone_ns = (await run(requests[len(timings) % len(requests)])).run_ns
        started_ns, merged = time.thread_time_ns(), merger.merge(requests, extents)
        # For a light model with large inputs, the copy outweighs the gain.
        copying_ns = time.thread_time_ns() - started_ns
        timings.append((alone_ns, copying_ns + (await run(merged)).run_ns))
    alone_ns, merged_ns = sorted(timings, key=lambda pair: pair[0] / pair[1])[len(timings) // 2]
    count, elements = len(requests), sum(extent.elements for extent in extents)
    fixed_ns = min(alone_ns, (count * alone_ns - merged_ns) / (count - 1))
    return Finding("", Cost(fixed_ns, max(0, merged_ns - fixed_ns) / elements))


async def compare(run: Runner, merger: Merger, requests: Sequence[Request]) -> str:
    """How the answers differ when the requests are merged, if they do."""
    alone = [await run(request) for request in requests]
    extents = [merger.extent(request, ()) for request in requests]
    valid = [extent for extent in extents if extent is not None]
    if len(valid) < len(extents) or len({extent.key for extent in valid}) > 1:
        return "the probe's requests cannot be merged"
    try:
        shares = merger.split((await run(merger.merge(requests, valid))).outputs, valid)
    except (RowCountMismatch, InvalidInput) as error:
        return f"a merged run failed: {error}"
    rounding = merger.layout.rounding
    for name in alone[0].outputs:
        pairs = [(share[name], own.outputs[name]) for own, share in zip(alone, shares, strict=True)]
        if not _all_agree(cast(list[tuple[Array, Value]], pairs), rounding):
            return f"output {quoted(name)} changes when rows are merged"
    return ""


async def compare_padded(run: Runner, merger: Merger, distinct: Sequence[Request]) -> str:
    """As `compare`, with the requests cut or repeated to several lengths."""
    assert merger.padding
    padding, has_compared = merger.padding, False
    for lengths in _PADDED_LENGTHS:
        requests = [
            _of_length(request, padding, min(length, padding.max_length or length))
            for request, length in zip(itertools.cycle(distinct), lengths)
        ]
        with contextlib.suppress(InvalidInput):  # The model takes no request of such a length.
            if difference := await compare(run, merger, requests):
                return difference
            has_compared = True
    return "" if has_compared else "the model rejects the probe's lengths"


def _of_length(request: Request, padding: Padding, length: int) -> Request:
    resized = dict(request)
    for name in padding.fills:
        array = cast(Array, request[name]).take(range(length), axis=1, mode="wrap")
        resized[name] = np.ones_like(array) if name == padding.mask else array
    return resized


def _all_agree(pairs: Sequence[tuple[Array, Value]], rounding: float) -> bool:
    """Each pair is one request's merged answer and its own. `rounding` is the layout's."""
    changed_count = count = 0
    for actual, expected in pairs:
        if not isinstance(expected, np.ndarray) or actual.shape != expected.shape:
            return False
        if expected.dtype.names == ("bfloat16",):
            actual, expected = _from_bfloat16(actual), _from_bfloat16(expected)
        if expected.dtype.kind != "f":
            changed_count += int(np.count_nonzero(actual != expected))
            count += expected.size
            continue
        own = _TOLERANCES[expected.itemsize]
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        relative, absolute = max(own, rounding), max(own / 10, rounding) * largest
        if not np.allclose(actual, expected, relative, absolute, equal_nan=True):
            return False
    return changed_count <= (count * _MAX_SHARE_OF_NEAR_TIES if rounding else 0)


def _from_bfloat16(array: Array) -> Array:
    return (array["bfloat16"].astype(np.uint32) << 16).view(np.float32)
