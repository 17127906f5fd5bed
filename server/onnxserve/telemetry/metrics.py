"""The server's statistics in Prometheus's text format."""

import itertools
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnxserve.control.messages import State
from onnxserve.telemetry.histograms import BUCKET_BOUNDS_NS, Histogram
from onnxserve.telemetry.shadow_statistics import DIFFERENCE_BOUNDS
from onnxserve.telemetry.statistics import (
    ModelStatistics,
    ServerStatistics,
    Version,
)

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

Labels = Mapping[str, str]
Samples = Iterable[tuple[Labels, float]]

_BOUNDS_S = [f"{bound / 1e9:g}" for bound in BUCKET_BOUNDS_NS]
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


def metrics_text(statistics: ServerStatistics, with_triton_names: bool) -> bytes:
    """Every label is a name that the server has on disk, or a word of its own."""
    ready = [(each.name, each.version) for each in statistics.statuses if each.state is State.READY]
    models = dict.fromkeys(ready, ModelStatistics()) | statistics.totals.models
    depths = [(_labels(each), statistics.totals.queue_depths[each]) for each in ready]
    # Without zeros to start from, rate() misses the first requests. On demand they are too many.
    counted = statistics.totals.models if statistics.demand else models
    families = [
        *_request_families(statistics, counted),
        *_state_families(statistics, depths),
    ]
    families += _placement_families(statistics)
    families += _demand_families(statistics)
    families += _release_families(statistics)
    families += _sequence_families(statistics, models)
    if with_triton_names:
        families += _triton_families(models, depths)
    return "".join(itertools.chain.from_iterable(families)).encode(errors="backslashreplace")


def _request_families(
    statistics: ServerStatistics, models: Mapping[Version, ModelStatistics]
) -> Iterator[Iterable[str]]:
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
        name = f"onnxserve_{word}_duration_seconds"
        yield _header(name, "histogram", meaning)
        for version, each in models.items():
            times: Histogram = getattr(each, stage)
            yield _histogram(name, _labels(version), _BOUNDS_S, times.buckets, times.total_ns / 1e9)
    yield _header("onnxserve_batch_rows", "histogram", "Rows in each run, merged or not.")
    for version, each in models.items():
        buckets = [0] * (len(_ROW_BOUNDS) + 1)
        for rows, runs in each.runs_by_rows.items():
            buckets[bisect_left(_ROW_BOUNDS, rows)] += runs.count
        total = sum(runs.rows for runs in each.runs_by_rows.values())
        yield _histogram("onnxserve_batch_rows", _labels(version), _ROW_BOUNDS, buckets, total)


def _state_families(statistics: ServerStatistics, depths: Samples) -> Iterator[Iterable[str]]:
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
        (({"model": name}, 1) for name in statistics.removed_models),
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
            ({"cause": cause, "model": name}, count)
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


def _demand_families(statistics: ServerStatistics) -> Iterator[Iterable[str]]:
    if (demand := statistics.demand) is None:
        return
    totals, waits = statistics.totals, statistics.totals.load_waits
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
    name = "onnxserve_load_wait_seconds"
    yield _header(name, "histogram", "What requests waited for their model to load.")
    yield _histogram(name, {}, _BOUNDS_S, waits.buckets, waits.total_ns / 1e9)


def _placement_families(statistics: ServerStatistics) -> Iterator[Iterable[str]]:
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
            ({"cause": cause, "model": name}, count)
            for (cause, name), count in statistics.model_process_restarts.items()
        ),
    )
    meaning = "Memory in which tensors cross between workers and model processes."
    yield _gauge("onnxserve_shared_tensor_bytes", meaning, [({}, shared_bytes)])


def _sequence_families(
    statistics: ServerStatistics, models: Mapping[Version, ModelStatistics]
) -> Iterator[Iterable[str]]:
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


def _release_families(statistics: ServerStatistics) -> Iterator[Iterable[str]]:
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
    name, bounds = "onnxserve_shadow_difference", [f"{each:g}" for each in DIFFERENCE_BOUNDS]
    yield _header(name, "histogram", "The largest difference between the floats of two answers.")
    for labels, each in shadows:
        yield _histogram(name, labels, bounds, each.differences, each.difference_total)
    name = "onnxserve_shadow_run_duration_seconds"
    yield _header(name, "histogram", "What the runs of the compared requests took, on each side.")
    for labels, each in shadows:
        for side, runs in (("shadow", each.shadow_runs), ("serving", each.serving_runs)):
            sided = labels | {"side": side}
            yield _histogram(name, sided, _BOUNDS_S, runs.buckets, runs.total_ns / 1e9)


def _triton_families(
    models: Mapping[Version, ModelStatistics], depths: Samples
) -> Iterator[Iterable[str]]:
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


def _labels(version: Version) -> dict[str, str]:
    return {"model": version[0], "version": str(version[1])}


def _counter(name: str, meaning: str, samples: Samples) -> Iterable[str]:
    return [*_header(name, "counter", meaning), *(_line(name, *each) for each in samples)]


def _gauge(name: str, meaning: str, samples: Samples) -> Iterable[str]:
    return [*_header(name, "gauge", meaning), *(_line(name, *each) for each in samples)]


def _histogram(
    name: str, labels: dict[str, str], bounds: Sequence[object], buckets: list[int], total: float
) -> Iterator[str]:
    start = f"{name}_bucket{{{_pairs(labels)}{',' * bool(labels)}le="
    for bound, count in zip([*bounds, "+Inf"], itertools.accumulate(buckets), strict=True):
        yield f'{start}"{bound}"}} {count}\n'
    yield _line(f"{name}_sum", labels, total)
    yield _line(f"{name}_count", labels, sum(buckets))


def _header(name: str, kind: str, meaning: str) -> list[str]:
    return [f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"]


def _line(name: str, labels: Labels, value: float) -> str:
    return f"{name}{{{_pairs(labels)}}} {value}\n" if labels else f"{name} {value}\n"


def _pairs(labels: Labels) -> str:
    return ",".join(f'{key}="{_escaped(value)}"' for key, value in labels.items())


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
