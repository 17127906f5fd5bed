"""The one door through which every dialect reaches the models. For the event loop only.

An empty model name or version leaves the choice to the server.
"""

import asyncio
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from onnxserve.core import control
from onnxserve.core.control import VersionStatus
from onnxserve.core.errors import InvalidInput, TooLarge, quoted
from onnxserve.core.model_info import ModelInfo
from onnxserve.core.names import check_model_name, parse_version
from onnxserve.core.scratch import scratch_folder
from onnxserve.core.settings import Settings
from onnxserve.core.statistics import ModelStatistics, ServerStatistics, StatisticsByVersion
from onnxserve.core.tensors import Array, Value, size_bytes
from onnxserve.models.model import Model
from onnxserve.models.registry import Registry


class Inference:
    """One request's lease on a model. Decode, run and encode inside its `with` block."""

    __slots__ = (
        *("_began_ns", "_decoded_ns", "_max_output_bytes", "_model", "_queue_ns", "_ran_ns"),
        *("_rows", "_run_ns", "_timeout_s", "info", "output_bytes", "request_count"),
    )

    def __init__(self, model: Model, timeout_s: float, max_output_bytes: int) -> None:
        self.info = model.info
        self.output_bytes = 0
        self.request_count = 1  # How many requests the statistics are to count this for.
        self._model = model
        self._timeout_s = timeout_s
        self._max_output_bytes = max_output_bytes
        self._ran_ns = 0

    def __enter__(self) -> Self:
        self._model.begin_lease()
        self._began_ns = time.monotonic_ns()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._model.end_lease()
        if not (count := self.request_count):
            return
        statistics, now_ns = self._model.scheduler.statistics, time.monotonic_ns()
        statistics.last_request_epoch_s = time.time()
        if error_type is not None or not self._ran_ns:
            statistics.failed.add(now_ns - self._began_ns)
            return
        statistics.succeeded.add(now_ns - self._began_ns, count)
        statistics.decoding.add(self._decoded_ns - self._began_ns, count)
        statistics.queueing.add(self._queue_ns, count)
        statistics.running.add(self._run_ns, count)
        statistics.encoding.add(now_ns - self._ran_ns, count)
        statistics.row_count += self._rows * count

    async def run(
        self,
        inputs: Mapping[str, Value],
        output_names: Sequence[str],
        timeout_s: float | None = None,
    ) -> dict[str, Value]:
        """The outputs in the order asked for; all of them where `output_names` is empty."""
        form = self.info.signature.check_inputs(inputs)
        if not timeout_s or timeout_s > self._timeout_s:
            timeout_s = self._timeout_s
        self._rows, self._decoded_ns = form.rows, time.monotonic_ns()
        outputs, self._queue_ns, self._run_ns = await self._model.run(
            inputs, output_names, timeout_s, form
        )
        self._ran_ns = time.monotonic_ns()
        self._check_size(outputs)
        return outputs

    def run_alike(
        self, input_name: str, stack: Array, output_names: Sequence[str]
    ) -> list[dict[str, Value]] | None:
        """Runs each `stack[i]` as the only input of a request, at once. None unless brief."""
        form = self.info.signature.check_inputs({input_name: stack[0, ...]})
        if not self._model.runs_briefly(form, output_names):
            return None
        self._rows, self._decoded_ns = form.rows, time.monotonic_ns()
        selected = self.info.signature.select_outputs(output_names)
        outputs = self._model.scheduler.run_alike(input_name, stack, selected, form)
        self._ran_ns = time.monotonic_ns()
        self._queue_ns, self._run_ns = 0, self._ran_ns - self._decoded_ns
        self._check_size(outputs[0])
        return outputs

    def _check_size(self, outputs: Mapping[str, Value]) -> None:
        self.output_bytes = sum(map(size_bytes, outputs.values()))
        if self.output_bytes > self._max_output_bytes:
            raise TooLarge(
                f"the outputs take {self.output_bytes} bytes, over the limit of "
                f"{self._max_output_bytes} (--max-reply-bytes)"
            )


class Service:
    def __init__(
        self,
        registry: Registry,
        settings: Settings,
        ask_supervisor: Callable[[object], Awaitable[Any]],
        upload_folder: Path,
    ) -> None:
        self.max_request_values = settings.max_request_values
        self.is_ready = False
        self.is_stopping = False
        self.closing = asyncio.Event()  # Set when the listeners close: open streams should end.
        self._registry = registry
        self._settings = settings
        self._ask_supervisor = ask_supervisor
        self._upload_folder = upload_folder
        self._readiness_changed = asyncio.Event()

    def inference(self, name: str, version: str, timeout_s: float | None = None) -> Inference:
        """`timeout_s` is what the transport's own deadline leaves, if it has one."""
        settings = self._settings
        longest_s = settings.request_timeout_s
        timeout_s = longest_s if timeout_s is None else min(timeout_s, longest_s)
        return Inference(self._registry.find(name, version), timeout_s, settings.max_reply_bytes)

    def runs_briefly(
        self, name: str, version: str, inputs: Mapping[str, Value], output_names: Sequence[str]
    ) -> bool:
        """Whether `Inference.run_alike` would take requests like this one."""
        model = self._registry.find(name, version)
        return model.runs_briefly(model.info.signature.check_inputs(inputs), output_names)

    def model_info(self, name: str, version: str) -> ModelInfo:
        return self._registry.find(name, version).info

    def model_names(self) -> list[str]:
        return self._registry.ready_names()

    def model_statuses(self, name: str, version: str) -> list[VersionStatus]:
        return self._registry.statuses(name, version)

    async def server_statistics(self) -> ServerStatistics:
        statistics: ServerStatistics = await self._ask_supervisor(control.WholeStatistics())
        return statistics

    async def statistics(self, name: str, version: str) -> StatisticsByVersion:
        """Of ready versions. Here an empty name or version means all of them."""
        versions = self._registry.ready_versions()
        if name:
            info = self.model_info(name, version)
            versions = [
                each
                for each in versions
                if each[0] == info.name and (not version or each[1] == info.version)
            ]
        found = (await self.server_statistics()).models
        return {each: found.get(each) or ModelStatistics() for each in versions}

    async def repository_index(self) -> list[VersionStatus]:
        return list(await self._ask_supervisor(control.ListRepository()))

    async def load_model(self, name: str) -> None:
        await self._ask_supervisor(control.LoadModel(_checked_name(name)))

    async def unload_model(self, name: str) -> None:
        await self._ask_supervisor(control.UnloadModel(_checked_name(name)))

    async def upload_model(
        self, name: str, version: str, chunks: AsyncIterable[bytes]
    ) -> VersionStatus:
        _checked_name(name)
        if not (number := parse_version(version)):
            raise InvalidInput(f"the version {quoted(version)} is not a number of 1 or more")
        self._upload_folder.mkdir(0o700, parents=True, exist_ok=True)
        with scratch_folder(self._upload_folder) as scratch:
            with (scratch / "model.onnx").open("wb") as file:
                async for chunk in chunks:
                    await asyncio.to_thread(file.write, chunk)
            status: VersionStatus = await self._ask_supervisor(
                control.PublishUpload(name, number, Path(file.name))
            )
        return status

    def set_ready(self, is_ready: bool) -> None:
        self.is_ready = is_ready and not self.is_stopping
        self._readiness_changed.set()
        self._readiness_changed = asyncio.Event()

    def begin_stopping(self) -> None:
        self.is_stopping = True
        self.set_ready(False)

    def begin_closing(self) -> None:
        self.closing.set()
        self.set_ready(self.is_ready)

    def next_readiness_change(self) -> asyncio.Event:
        """Take the event before reading the state, so that no change is missed."""
        return self._readiness_changed


def _checked_name(name: str) -> str:
    try:
        return check_model_name(name)
    except ValueError as error:
        raise InvalidInput(str(error)) from None
