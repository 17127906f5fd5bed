"""The few settings that are worth a try, for a model of this kind on this machine."""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from onnxserve.config.model_config import GPU_PROVIDERS
from onnxserve.config.pipelines import GRAPH, PYTHON

# Above this, the time goes to the server's own work on each request rather than to the model.
_LIGHT_MODEL_RATE = 3000
_GPU_DELAY_MS = 2


class Candidate(NamedTuple):
    """One change to the model's own config, or to the number of workers."""

    key: str = ""  # As `section.key`.
    value: str | int = ""
    workers: str = ""

    @property
    def title(self) -> str:
        if self.workers:
            return f"--workers {self.workers}"
        return f"{self.key}: {self.value}" if self.key else "as configured"


AS_CONFIGURED = Candidate()


def candidates(
    metadata: dict[str, Any], rate: float, bound_s: float, cores: int, fixed: Container[str]
) -> list[Candidate]:
    """The most promising come first. `fixed` has the keys that flags set, and perhaps `workers`.

    None turns merging on where it is off, or where it is not proved safe: that changes answers.
    """
    found = _for_model(metadata, rate > _LIGHT_MODEL_RATE, bound_s, cores)
    return [each for each in found if (each.key or "workers") not in fixed]


def _for_model(
    metadata: dict[str, Any], is_light: bool, bound_s: float, cores: int
) -> Iterator[Candidate]:
    session, batching = metadata["session"], metadata["batching"]
    more_workers = [Candidate(workers="auto")] if cores > 1 else []
    if metadata["kind"] != GRAPH:
        if metadata["kind"] == PYTHON and session.get("concurrency") != cores:
            yield Candidate("pool.concurrency", cores)
        yield from more_workers
        return
    merges = batching["safe"] and batching["mode"] != "off"
    if any(name in str(session["execution_providers"]) for name in GPU_PROVIDERS):
        if merges and bound_s * 1000 > 4 * _GPU_DELAY_MS:
            yield Candidate("batching.max_delay_ms", _GPU_DELAY_MS)
        yield from [Candidate("batching.max_bytes", "64MiB")] if merges else []
        yield from more_workers
        return
    yield from more_workers if is_light else []
    if cores > 1 and not is_light:
        threads = 1 if session["intra_op_num_threads"] != 1 else cores
        yield Candidate("session.intra_op_num_threads", threads)
    if merges:
        yield Candidate("batching.mode", "off")
    if not is_light:
        yield from more_workers
        yield from [Candidate("batching.max_rows", 8)] if merges else []
        yield from [Candidate("pool.concurrency", 1)] if session["concurrency"] > 1 else []
