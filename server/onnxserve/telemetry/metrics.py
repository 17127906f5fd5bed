"""The server's statistics as Prometheus's metrics."""

import itertools
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from onnxserve.control.messages import State
from onnxserve.telemetry.histograms import BUCKET_BOUNDS_NS, Histogram
from onnxserve.telemetry.shadow_statistics import DIFFERENCE_BOUNDS
from onnxserve.telemetry.statistics import (
    ModelStatistics,
    ServerStatistics,
    Version,
)

Labels = dict[str, str]
Samples = Iterable[tuple[Labels, float]]
# Each with its count in every bucket, not cumulative, and the sum of what was counted.
Distributions = Iterable[tuple[Labels, Sequence[int], float]]

_BOUNDS_S = [bound / 1e9 for bound in BUCKET_BOUNDS_NS]
_ROW_BOUNDS = [2**power for power in range(11)]
_DURATIONS = {
    "request": ("succeeded", "From finding the model to the encoded reply, of good requests."),
    "queue": ("queueing", "What good requests waited for their run."),
    "run": ("running", "What the runs of good requests took."),
}
_TRITON_DURATIONS = {
    "request": "succeeded",
    "queue": "queueing",
    "compute_input": "decoding",
    "compute_infer": "running",
    "compute_output": "encoding",
}
# Prometheus sees no increase in a series that first appears at 1.
_USUAL_REFUSALS = ("invalid", "unauthenticated", "not_found", "too_large", "overloaded")
_SEQUENCE_ENDS = ("ended", "expired", "restarted", "lost")
_TRITON_REASONS = {"overloaded": "REJECTED", "deadline": "REJECTED", "cancelled": "CANCELED"}
# The library heads every counter with a name that ends in `_total`, which Triton's do not.
_TRITON_COUNTER_HEADING = re.compile(rb"(\n# (?:HELP|TYPE) nv_inference_\w+)_total ")


def metrics_text(statistics: ServerStatistics, with_triton_names: bool) -> bytes:
    """Every label is a name that the server has on disk, or a word of its own. Blocks."""
    registry = CollectorRegistry()
    registry.register(_StatisticsCollector(statistics, with_triton_names))
    text = generate_latest(registry)
    return _TRITON_COUNTER_HEADING.sub(rb"\1 ", text) if with_triton_names else text


@dataclass(eq=False)
class _StatisticsCollector(Collector):
    statistics: ServerStatistics
    with_triton_names: bool

    def collect(self) -> Iterator[Metric]:
        statistics, totals = self.statistics, self.statistics.totals
        ready = [
            (each.name, each.version) for each in statistics.statuses if each.state is State.READY
        ]
        models = dict.fromkeys(ready, ModelStatistics()) | totals.models
        depths = [(_labels(each), totals.queue_depths[each]) for each in ready]
        # rate() misses the first requests without zeros to start from. On demand they are too many.
        yield from _request_families(statistics, totals.models if statistics.demand else models)
        yield from _state_families(statistics, depths)
        yield from _placement_families(statistics)
        yield from _demand_families(statistics)
        yield from _release_families(statistics)
        yield from _sequence_families(statistics, models)
        if self.with_triton_names:
            yield from _triton_families(models, depths)


def _request_families(
    statistics: ServerStatistics, models: Mapping[Version, ModelStatistics]
) -> Iterator[Metric]:
    refused = dict.fromkeys(_USUAL_REFUSALS, 0) | statistics.totals.refused
    yield _counter(
        "onnxserve_requests_total",
        "Inference requests that reached a model.",
        (
            (_labels(version) | {"dialect": dialect, "outcome": outcome}, count)
            for version, each in models.items()
            for (dialect, outcome), count in each.requests.items()
        ),
    )
    yield _counter(
        "onnxserve_refused_requests_total",
        "Inference requests that reached no model.",
        (({"outcome": outcome}, count) for outcome, count in refused.items()),
    )
    for word, (stage, meaning) in _DURATIONS.items():
        times = ((_labels(version), getattr(each, stage)) for version, each in models.items())
        yield _durations(f"onnxserve_{word}_duration_seconds", meaning, times)
    yield _histogram(
        "onnxserve_batch_rows",
        "Rows in each run, merged or not.",
        _ROW_BOUNDS,
        ((_labels(version), *_batch_rows(each)) for version, each in models.items()),
    )


def _batch_rows(statistics: ModelStatistics) -> tuple[list[int], int]:
    buckets = [0] * (len(_ROW_BOUNDS) + 1)
    for rows, runs in statistics.runs_by_rows.items():
        buckets[bisect_left(_ROW_BOUNDS, rows)] += runs.count
    return buckets, sum(runs.rows for runs in statistics.runs_by_rows.values())


def _state_families(statistics: ServerStatistics, depths: Samples) -> Iterator[Metric]:
    yield _gauge("onnxserve_queue_depth", "Requests that wait for a run.", depths)
    yield _gauge(
        "onnxserve_model_state",
        "1 for the state that a version is in.",
        (
            (_labels((each.name, each.version)) | {"state": state.value}, int(each.state is state))
            for each in statistics.statuses
            for state in ([each.state] if statistics.demand else State)
            if state is not State.STANDBY
        ),
    )
    yield _gauge(
        "onnxserve_model_update",
        "1 while a ready version is older than its files, because their load failed or waits.",
        (
            (_labels(version) | {"state": update}, 1)
            for version, update in statistics.updates.items()
            if update
        ),
    )
    yield _gauge(
        "onnxserve_model_removed",
        "1 for a model that was served until its files disappeared.",
        ((_model_label(name), 1) for name in statistics.removed_models),
    )
    yield _gauge(
        "onnxserve_sources_unusable",
        "Repositories, models and --config files for which an earlier reading stands in.",
        [({}, statistics.unusable_source_count)],
    )
    yield _gauge(
        "onnxserve_model_load_seconds",
        "What loading and warming up a ready version took.",
        ((_labels(version), load_s) for version, load_s in statistics.load_times_s.items()),
    )
    yield _gauge("onnxserve_workers", "Workers that take traffic.", [({}, statistics.worker_count)])
    yield _counter(
        "onnxserve_worker_restarts_total",
        "Workers that were replaced, by signal or other cause.",
        (({"cause": cause}, count) for cause, count in statistics.restarts.items()),
    )
    yield _counter(
        "onnxserve_interrupted_models_total",
        "Models that were running when a worker was lost.",
        (
            (_model_label(name) | {"cause": cause}, count)
            for (cause, name), count in statistics.interrupted.items()
        ),
    )
    yield _gauge(
        "onnxserve_credentials_unusable",
        "1 while the files of a certificate or of keys are bad, and the last good ones serve.",
        (({"kind": kind}, int(flag)) for kind, flag in statistics.unusable_credentials.items()),
    )
    yield _counter(
        "onnxserve_dropped_log_lines_total",
        "Lines that standard output or error did not take.",
        [({}, statistics.totals.dropped_log_lines)],
    )
    yield _counter(
        "onnxserve_payload_lines_total",
        "Lines of the payload log that were written, or why they were dropped.",
        (({"outcome": word}, count) for word, count in statistics.totals.payload_lines.items()),
    )
    cpu_s, resident_bytes = statistics.totals.cpu_s, statistics.resident_bytes
    yield _counter("process_cpu_seconds_total", "Of all the server's processes.", [({}, cpu_s)])
    yield _gauge("process_resident_memory_bytes", "Of them too.", [({}, resident_bytes)])


def _demand_families(statistics: ServerStatistics) -> Iterator[Metric]:
    if (demand := statistics.demand) is None:
        return
    totals = statistics.totals
    counts = [
        ({"state": "loaded"}, demand.loaded_count),
        ({"state": "standby"}, demand.standby_count),
    ]
    yield _gauge(
        "onnxserve_models", "Models that are loaded, or load at their next request.", counts
    )
    meaning = "What loaded models are estimated to hold."
    yield _gauge("onnxserve_model_memory_bytes", meaning, [({}, totals.model_memory_bytes)])
    yield _gauge(
        "onnxserve_model_memory_limit_bytes", "--max-model-memory.", [({}, demand.limit_bytes)]
    )
    meaning = "Idle models that a worker has unloaded to make room."
    yield _counter("onnxserve_model_evictions_total", meaning, [({}, totals.eviction_count)])
    meaning = "What requests waited for their model to load."
    yield _durations("onnxserve_load_wait_seconds", meaning, [({}, totals.load_waits)])


def _placement_families(statistics: ServerStatistics) -> Iterator[Metric]:
    yield _gauge(
        "onnxserve_model_placement",
        "1 for where a ready version runs, and why.",
        (
            (_labels(version) | {"placement": placement.kind, "cause": placement.cause}, 1)
            for version, placement in statistics.placements.items()
        ),
    )
    count, shared_bytes = statistics.model_process_count, statistics.shared_tensor_bytes
    yield _gauge("onnxserve_model_processes", "Model processes that take traffic.", [({}, count)])
    yield _counter(
        "onnxserve_model_process_restarts_total",
        "Model processes that ended unasked, for each model that they held.",
        (
            (_model_label(name) | {"cause": cause}, count)
            for (cause, name), count in statistics.model_process_restarts.items()
        ),
    )
    meaning = "Memory in which tensors cross between workers and model processes."
    yield _gauge("onnxserve_shared_tensor_bytes", meaning, [({}, shared_bytes)])


def _sequence_families(
    statistics: ServerStatistics, models: Mapping[Version, ModelStatistics]
) -> Iterator[Metric]:
    """Also of versions that no longer serve, since their sequences may go on."""
    serving = {each for each, place in statistics.placements.items() if place.cause == "state"}
    own = [
        (_labels(version), each.sequences)
        for version, each in models.items()
        if each.sequences.started or version in serving
    ]
    counts = [(labels, each.open_count) for labels, each in own]
    yield _gauge("onnxserve_sequences", "Sequences that are open.", counts)
    sizes = [(labels, each.state_bytes) for labels, each in own]
    yield _gauge("onnxserve_sequence_state_bytes", "What their states take.", sizes)
    starts = [(labels, each.started) for labels, each in own]
    yield _counter("onnxserve_sequences_started_total", "Sequences that have begun.", starts)
    yield _counter(
        "onnxserve_sequences_closed_total",
        "Sequences that are over, by what closed them.",
        (
            (labels | {"cause": cause}, each.closed[cause])
            for labels, each in own
            for cause in _SEQUENCE_ENDS
        ),
    )


def _release_families(statistics: ServerStatistics) -> Iterator[Metric]:
    yield _gauge(
        "onnxserve_traffic_percent",
        "What its release gives a version of the requests that name none.",
        (
            (_labels((each.name, each.version)), each.role.share)
            for each in statistics.statuses
            if each.role and each.state is State.READY
        ),
    )
    shadows = [
        (_labels(key[:2]) | {"serving_version": str(key.serving_version)}, each)
        for key, each in statistics.totals.shadows.items()
    ]
    usual = dict.fromkeys(("same", "different", "dropped", "invalid", "error"), 0)
    yield _counter(
        "onnxserve_shadow_requests_total",
        "Answered requests that were due to a shadow, by how its answer compared.",
        (
            (labels | {"outcome": outcome}, count)
            for labels, each in shadows
            for outcome, count in (usual | each.outcomes).items()
        ),
    )
    yield _histogram(
        "onnxserve_shadow_difference",
        "The largest difference between the floats of two answers.",
        DIFFERENCE_BOUNDS,
        ((labels, each.differences, each.difference_total) for labels, each in shadows),
    )
    yield _durations(
        "onnxserve_shadow_run_duration_seconds",
        "What the runs of the compared requests took, on each side.",
        (
            (labels | {"side": side}, runs)
            for labels, each in shadows
            for side, runs in (("shadow", each.shadow_runs), ("serving", each.serving_runs))
        ),
    )


def _triton_families(
    models: Mapping[Version, ModelStatistics], depths: Samples
) -> Iterator[Metric]:
    meaning = "As in Triton."
    labelled = [(_labels(version), each) for version, each in models.items()]
    counts: dict[str, Samples] = {
        "request_success": [(own, each.succeeded.count) for own, each in labelled],
        "request_failure": [
            (own | {"reason": reason}, _triton_failures(each, reason))
            for own, each in labelled
            for reason in ("REJECTED", "CANCELED", "BACKEND", "OTHER")
        ],
        "count": [(own, each.row_count) for own, each in labelled],
        "exec_count": [
            (own, sum(runs.count for runs in each.runs_by_rows.values())) for own, each in labelled
        ],
    }
    for word, stage in _TRITON_DURATIONS.items():
        counts[f"{word}_duration_us"] = [
            (own, getattr(each, stage).total_ns // 1000) for own, each in labelled
        ]
    for word, samples in counts.items():
        yield _counter(f"nv_inference_{word}", meaning, samples)
    yield _gauge("nv_inference_pending_request_count", meaning, depths)


def _triton_failures(statistics: ModelStatistics, reason: str) -> int:
    return sum(
        count
        for (_, outcome), count in statistics.requests.items()
        if outcome != "success" and _TRITON_REASONS.get(outcome, "OTHER") == reason
    )


def _labels(version: Version) -> Labels:
    return _model_label(version[0]) | {"version": str(version[1])}


def _model_label(name: str) -> Labels:
    """A folder's name need not be UTF-8."""
    return {"model": name.encode(errors="backslashreplace").decode()}


def _counter(name: str, meaning: str, samples: Samples) -> Metric:
    return _with_samples(Metric(name.removesuffix("_total"), meaning, "counter"), name, samples)


def _gauge(name: str, meaning: str, samples: Samples) -> Metric:
    return _with_samples(Metric(name, meaning, "gauge"), name, samples)


def _with_samples(family: Metric, name: str, samples: Samples) -> Metric:
    for labels, value in samples:
        family.add_sample(name, labels, value)
    return family


def _durations(name: str, meaning: str, times: Iterable[tuple[Labels, Histogram]]) -> Metric:
    in_seconds = ((labels, each.buckets, each.total_ns / 1e9) for labels, each in times)
    return _histogram(name, meaning, _BOUNDS_S, in_seconds)


def _histogram(name: str, meaning: str, bounds: Sequence[float], series: Distributions) -> Metric:
    family = Metric(name, meaning, "histogram")
    # Queries match `le` as text, so it stays "1" where the library's own histograms write "1.0".
    bound_labels = [{"le": text} for text in (*(f"{bound:g}" for bound in bounds), "+Inf")]
    for labels, buckets, total in series:
        for bound, count in zip(bound_labels, itertools.accumulate(buckets), strict=True):
            family.add_sample(f"{name}_bucket", labels | bound, count)
        family.add_sample(f"{name}_sum", labels, total)
        family.add_sample(f"{name}_count", labels, sum(buckets))
    return family
