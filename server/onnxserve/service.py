"""The one door through which every dialect reaches the models. For the event loop only.

An empty model name or version leaves the choice to the server.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Self

from onnxserve.core.control import VersionStatus
from onnxserve.core.model_info import ModelInfo
from onnxserve.core.tensors import Value
from onnxserve.models.model import Model
from onnxserve.models.registry import Registry


class Inference:
    """One request's lease on a model. Decode, run and encode inside its `with` block."""

    __slots__ = ("_model", "_timeout_s", "info")

    def __init__(self, model: Model, timeout_s: float) -> None:
        self.info = model.info
        self._model = model
        self._timeout_s = timeout_s

    def __enter__(self) -> Self:
        self._model.begin_lease()
        return self

    def __exit__(self, *_: object) -> None:
        self._model.end_lease()

    async def run(
        self, inputs: Mapping[str, Value], output_names: Sequence[str]
    ) -> dict[str, Value]:
        """The outputs in the order asked for; all of them where `output_names` is empty."""
        signature = self.info.signature
        signature.check_inputs(inputs)
        selected = signature.select_outputs(output_names)
        return await self._model.scheduler.run(inputs, selected, self._timeout_s)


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
