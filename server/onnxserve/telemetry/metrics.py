"""The server's statistics in Prometheus's text format."""

from collections.abc import Iterable, Iterator

from onnxserve.core.statistics import ServerStatistics

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"


def metrics_text(statistics: ServerStatistics) -> bytes:
    requests = (
        ({"model": name, "version": str(version), "outcome": outcome}, tally.count)
        for (name, version), each in sorted(statistics.models.items())
        for outcome, tally in (("success", each.succeeded), ("failure", each.failed))
    )
    restarts = (({"cause": cause}, count) for cause, count in statistics.restarts.items())
    interrupted = (
        ({"cause": cause, "model": name}, count)
        for (cause, name), count in statistics.interrupted.items()
    )
    lines = [
        *_counter("requests", "Inference requests that reached a model.", requests),
        *_counter(
            "worker_restarts", "Workers that were replaced, by signal or other cause.", restarts
        ),
        *_counter(
            "interrupted_models", "Models that were running when a worker was lost.", interrupted
        ),
    ]
    return "".join(f"{line}\n" for line in lines).encode()


def _counter(
    name: str, meaning: str, samples: Iterable[tuple[dict[str, str], int]]
) -> Iterator[str]:
    name = f"onnxserve_{name}_total"
    yield from (f"# HELP {name} {meaning}", f"# TYPE {name} counter")
    for labels, count in samples:
        pairs = ",".join(f'{key}="{_escaped(value)}"' for key, value in labels.items())
        yield f"{name}{{{pairs}}} {count}"


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
