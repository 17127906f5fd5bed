"""The one door through which every dialect reaches the models. For the event loop only.

An empty model name or version leaves the choice to the server.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Self

from onnxserve.core.control import VersionStatus
from onnxserve.core.model_info import ModelInfo
from onnxserve.core.statistics import ModelStatistics
from onnxserve.core.tensors import Value
from onnxserve.models.model import Model
from onnxserve.models.registry import Registry
from onnxserve.scheduling.scheduler import RunResult


class Inference:
    """One request's lease on a model. Decode, run and encode inside its `with` block."""

    __slots__ = (
        "_began_ns",
        "_checked",
        "_decoded_ns",
        "_model",
        "_ran_ns",
        "_result",
        "_rows",
        "_timeout_s",
        "info",
    )

    def __init__(self, model: Model, timeout_s: float) -> None:
        self.info = model.info
        self._model = model
        self._timeout_s = timeout_s
        self._checked: Mapping[str, Value] | None = None
        self._result: RunResult | None = None

    def __enter__(self) -> Self:
        self._model.begin_lease()
        self._began_ns = time.monotonic_ns()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._model.end_lease()
        statistics, result, now_ns = self._model.statistics, self._result, time.monotonic_ns()
        statistics.last_request_epoch_s = time.time()
        if error_type is not None or result is None:
            statistics.failed.add(now_ns - self._began_ns)
            return
        statistics.succeeded.add(now_ns - self._began_ns)
        statistics.decoding.add(self._decoded_ns - self._began_ns)
        statistics.queueing.add(result.queue_ns)
        statistics.running.add(result.run_ns)
        statistics.encoding.add(now_ns - self._ran_ns)
        statistics.row_count += self._rows

    def check(self, inputs: Mapping[str, Value]) -> None:
        """`run` does this too. A dialect calls it first to add its own advice to the error."""
        self.info.signature.check_inputs(inputs)
        self._checked = inputs

    async def run(
        self,
        inputs: Mapping[str, Value],
        output_names: Sequence[str],
        timeout_s: float | None = None,
    ) -> dict[str, Value]:
        """The outputs in the order asked for; all of them where `output_names` is empty."""
        if inputs is not self._checked:
            self.check(inputs)
        signature = self.info.signature
        selected = signature.select_outputs(output_names)
        timeout_s = min(timeout_s or self._timeout_s, self._timeout_s)
        self._rows = signature.row_count(inputs)
        self._decoded_ns = time.monotonic_ns()
        self._result = await self._model.scheduler.run(inputs, selected, timeout_s)
        self._ran_ns = time.monotonic_ns()
        self._model.statistics.add_run(self._rows, self._result.run_ns)
        return self._result.outputs


class Service:
    def __init__(self, registry: Registry, request_timeout_s: float) -> None:
        self._registry = registry
        self._request_timeout_s = request_timeout_s
        self._readiness_changed = asyncio.Event()
        self.is_ready = False
        self.is_stopping = False

    def inference(self, name: str, version: str) -> Inference:
        return Inference(self._registry.find(name, version), self._request_timeout_s)

    def model_info(self, name: str, version: str) -> ModelInfo:
        return self._registry.find(name, version).info

    def model_names(self) -> list[str]:
        return self._registry.ready_names()

    def model_statuses(self, name: str, version: str) -> list[VersionStatus]:
        return self._registry.statuses(name, version)

    async def statistics(self, name: str, version: str) -> dict[tuple[str, int], ModelStatistics]:
        """Here an empty name means every model, and an empty version every version."""
        models = self._registry.ready_models()
        if name:
            chosen = self._registry.find(name, version)
            models = (
                [chosen]
                if version
                else [each for each in models if each.info.name == chosen.info.name]
            )
        return {(model.info.name, model.info.version): model.statistics for model in models}

    def set_ready(self, is_ready: bool) -> None:
        self.is_ready = is_ready and not self.is_stopping
        self._readiness_changed.set()
        self._readiness_changed = asyncio.Event()

    def begin_stopping(self) -> None:
        self.is_stopping = True
        self.set_ready(False)

    def next_readiness_change(self) -> asyncio.Event:
        """Take the event before reading the state, so that no change is missed."""
        return self._readiness_changed
