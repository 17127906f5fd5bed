"""What routes other than inference ask of the models and their owner. For the event loop only.

An empty model name or version leaves the choice to the server.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterable, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from onnxserve.config.release import Release
from onnxserve.config.settings import Settings
from onnxserve.control import messages as control
from onnxserve.control.messages import AVAILABLE, State, VersionStatus
from onnxserve.control.scratch import scratch_folder
from onnxserve.core.errors import (
    DiskFull,
    InvalidInput,
    ModelNotFound,
    Unavailable,
    is_disk_full,
    quoted,
)
from onnxserve.core.names import check_model_name, parse_version
from onnxserve.models.info import ModelInfo
from onnxserve.models.load_waits import NotLoadedYet
from onnxserve.models.registry import Registry
from onnxserve.scheduling.job import Deadline
from onnxserve.telemetry.statistics import ModelStatistics, ServerStatistics, StatisticsByVersion

Result = TypeVar("Result")


class Service:
    def __init__(
        self,
        registry: Registry,
        settings: Settings,
        ask_owner: Callable[[object], Awaitable[Any]],
        upload_folder: Path,
    ) -> None:
        self.max_request_values = settings.max_request_values
        self._max_upload_bytes = settings.max_upload_bytes
        self._timeout_s = settings.request_timeout_s
        self.is_ready = False
        self.is_stopping = False
        self.closing = asyncio.Event()  # Set when the listeners close: open streams should end.
        self._registry = registry
        self._ask_owner = ask_owner
        self._upload_folder = upload_folder
        self._readiness_changed = asyncio.Event()

    def model_info(self, name: str, version: str) -> ModelInfo:
        return self._registry.find(name, version).info

    async def loaded_info(self, name: str, version: str) -> ModelInfo:
        """As `model_info`, and a model on standby is loaded for it."""
        deadline = Deadline.after(time.monotonic_ns(), self._timeout_s)
        while True:
            try:
                return self.model_info(name, version)
            except NotLoadedYet as cold:
                await cold.ended(deadline)

    def require_ready(self, name: str, version: str) -> str:
        """Gives the model's name. One on standby is ready, and is not loaded for this."""
        try:
            return self.model_info(name, version).name
        except NotLoadedYet:
            statuses = self.model_statuses(name, version)
        if not any(each.state is State.STANDBY for each in statuses):
            reason = next(filter(None, (each.reason for each in statuses)), "unloaded")
            raise ModelNotFound(f"model {quoted(statuses[0].name)} is not ready: {reason}")
        return statuses[0].name

    def model_names(self) -> list[str]:
        return self._registry.ready_names()

    def model_statuses(self, name: str, version: str) -> list[VersionStatus]:
        return self._registry.statuses(name, version)

    async def server_statistics(self, also_of: str = "") -> ServerStatistics:
        statistics: ServerStatistics = await self._ask_owner(control.WholeStatistics(also_of))
        return statistics

    async def statistics(self, name: str, version: str) -> StatisticsByVersion:
        """Of loaded versions, or those of one model. An empty name or version means all."""
        if name:
            name = self.require_ready(name, version)
            statuses = self.model_statuses(name, version)
        whole = await self.server_statistics(name)
        found = whole.totals.models
        statuses = statuses if name else whole.statuses
        versions = [(each.name, each.version) for each in statuses if each.state in AVAILABLE]
        return {each: found.get(each) or ModelStatistics() for each in versions}

    async def repository_index(self) -> list[VersionStatus]:
        return list(await self._ask_owner(control.ListRepository()))

    async def load_model(self, name: str) -> None:
        await self._ask_owner(control.LoadModel(_checked_name(name)))

    async def unload_model(self, name: str) -> None:
        await self._ask_owner(control.UnloadModel(_checked_name(name)))

    async def upload_model(
        self, name: str, version: str, chunks: AsyncIterable[bytes]
    ) -> VersionStatus:
        _checked_name(name)
        number = _checked_version(version)
        folder = self._upload_folder
        with contextlib.ExitStack() as stack:
            await self._store(folder.mkdir, 0o700, True, True)
            scratch = await self._store(lambda: stack.enter_context(scratch_folder(folder)))
            path = scratch / "model.onnx"
            with await self._store(path.open, "wb", 0) as file:
                async for chunk in chunks:
                    while chunk:
                        chunk = chunk[await self._store(file.write, chunk) :]
            question = control.PublishUpload(name, number, path, self._max_upload_bytes)
            status: VersionStatus = await self._ask_owner(question)
        return status

    async def _store(self, step: Callable[..., Result], *arguments: object) -> Result:
        """Takes one step of an upload on the cache's disk, where unused copies give way to it."""
        try:
            try:
                return await asyncio.to_thread(step, *arguments)
            except OSError as error:
                if not is_disk_full(error):
                    raise
                await self._ask_owner(control.MakeRoom())
                return await asyncio.to_thread(step, *arguments)
        except OSError as error:
            if is_disk_full(error):
                raise DiskFull("the disk of the cache (--cache-dir) is full") from None
            raise Unavailable(f"the cache cannot take the upload: {error.strerror}") from None

    async def delete_version(self, name: str, version: str) -> VersionStatus:
        status: VersionStatus = await self._ask_owner(
            control.DeleteVersion(_checked_name(name), _checked_version(version))
        )
        return status

    async def release(self, name: str) -> control.ReleaseReport:
        report: control.ReleaseReport = await self._ask_owner(control.ShowRelease(name))
        return report

    async def set_release(self, name: str, release: Release, tag: str) -> control.ReleaseReport:
        report: control.ReleaseReport = await self._ask_owner(
            control.SetRelease(name, release, tag)
        )
        return report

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


def _checked_version(version: str) -> int:
    if not (number := parse_version(version)):
        raise InvalidInput(f"the version {quoted(version)} is not a number of 1 or more")
    return number


def _checked_name(name: str) -> str:
    try:
        return check_model_name(name)
    except ValueError as error:
        raise InvalidInput(str(error)) from None
