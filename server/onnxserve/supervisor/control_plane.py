"""Wires the supervising parts together, for a server or an engine. It has no port and no signal."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Collection, Coroutine
from typing import Any

from onnxserve.config.settings import Settings
from onnxserve.control import messages as control
from onnxserve.core.errors import CommandFailed, StartupFailed, Unavailable, quoted
from onnxserve.repository.cache import Cache
from onnxserve.repository.catalog import Catalog
from onnxserve.repository.layout import Origin
from onnxserve.supervisor import resources, strict_readiness, watchdog
from onnxserve.supervisor.credentials import CredentialFiles
from onnxserve.supervisor.fleet import Fleet, StartWorker
from onnxserve.supervisor.ledger import Ledger
from onnxserve.supervisor.management import Management
from onnxserve.supervisor.model_record import ModelRecord
from onnxserve.supervisor.placement import Placer
from onnxserve.supervisor.remote_sources import RemoteSources
from onnxserve.supervisor.rollout import Rollout
from onnxserve.telemetry import logs

log = logging.getLogger(__name__)


class ControlPlane:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        cache: Cache,
        credentials: CredentialFiles,
        start_worker: StartWorker,
        port_fds: tuple[int, ...] = (),
    ) -> None:
        self._settings = settings
        self._credentials = credentials
        cores = resources.cpu_budget()
        self._worker_count = count = settings.workers or cores
        memory_bytes = resources.memory_budget_bytes()
        for_worker = resources.share_of(settings, cores, memory_bytes, count)
        for_models = resources.share_of(settings, cores, memory_bytes, 1)
        self._memory_limits = watchdog.MemoryLimits(
            for_worker.memory_bytes,
            for_models.memory_bytes,
            max(count * for_worker.memory_bytes, resources.usable_bytes(memory_bytes)),
        )
        start = control.Start(
            dataclasses.replace(settings, log_format=logs.chosen_format(settings.log_format)),
            credentials.current,
            port_fds,
            cache_dir=cache.folder,
            resources=for_worker,
            is_replacement=False,
        )
        self._ledger = Ledger(credentials)
        buffer_bytes = settings.buffer_bytes_within(for_worker.memory_bytes)
        start_models = control.StartModels(
            for_models,
            settings.stuck_timeout_s,
            default_queue_bytes=count * buffer_bytes // 2,
            # One request may take a worker past its budget.
            shared_tensor_bytes=buffer_bytes
            + max(settings.max_reply_bytes, 8 * settings.max_request_bytes),
        )
        self.fleet = Fleet(start, start_models, self._ledger, start_worker)
        self._rollout = Rollout(catalog, cache, self.fleet, Placer(count), self._ledger, settings)
        self._remote = RemoteSources(settings, self._rollout)
        model_memory_bytes = for_worker.model_memory_bytes and count * for_worker.model_memory_bytes
        if (for_worker.model_memory_bytes or 0) >= for_worker.memory_bytes:
            log.warning(
                "--max-model-memory is more than the workers may hold, so they would be replaced "
                "before any model is evicted; lower it, or see --max-worker-memory"
            )
        self._management = Management(self._rollout, self.fleet, self._ledger, model_memory_bytes)

    @property
    def records(self) -> Collection[ModelRecord]:
        return self._rollout.records.values()

    async def run(self, serving: Coroutine[Any, Any, None]) -> None:
        """Keeps the workers and `serving` going until `stop`. Raises StartupFailed."""
        fleet, settings = self.fleet, self._settings
        try:
            async with asyncio.TaskGroup() as tasks:
                self._serving = tasks.create_task(serving)
                watching = tasks.create_task(
                    watchdog.watch(
                        fleet, self._ledger, self._memory_limits, settings.stuck_timeout_s
                    )
                )
                following = tasks.create_task(self._credentials.follow(fleet.set_credentials))
                await fleet.run(self._worker_count, self._rollout, self._answer)
                watching.cancel()
                following.cancel()
        except ExceptionGroup as failures:  # Before Python 3.11.4, `except*` wraps what it raises.
            first: BaseException = failures.subgroup(CommandFailed) or failures
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            if isinstance(first, CommandFailed):
                raise first from None
            raise

    async def start(self) -> None:
        """Returns once the models are loaded and served. Raises StartupFailed."""
        await self._remote.open(is_patient=not self._settings.exit_on_error)
        await self._settle()
        self._require_what_must_load()
        await self.fleet.wait_until(self.fleet.is_complete)
        if self._settings.has_strict_readiness:
            self._holding_back = strict_readiness.hold_until_loaded(self._rollout, self._settings)
        await self._rollout.begin_serving()
        self._log_problems()

    async def start_for_trial(self) -> None:
        """Likewise, but a model that fails is only noted in its record."""
        await self._remote.open(is_patient=False)
        await self._settle()
        await self.fleet.wait_until(self.fleet.is_complete)
        await self._rollout.begin_serving()

    async def follow_sources(self) -> None:
        await asyncio.gather(self._follow_folders(), self._remote.follow(), self._read_the_rest())

    def stop(self) -> None:
        """`run` returns once the workers have drained."""
        self._serving.cancel()
        self.fleet.stop()

    def close_threads(self) -> None:
        """For a process that lives on, once the event loop has closed. It blocks."""
        self._remote.close()
        self._rollout.close()

    async def _answer(self, question: object) -> object:
        if not (self._remote.is_open or isinstance(question, control.WholeStatistics)):
            raise Unavailable("the server is starting, and has not read its sources yet")
        if isinstance(question, control.LoadModel):
            await self._remote.look_now(question.name)
        return await self._management.answer(question)

    async def _settle(self) -> None:
        rollout = self._rollout
        while True:
            await rollout.look(is_trusted=lambda _: True)
            if self._settings.is_explicit:
                await self._load_members()
            self.fleet.readiness_changed()  # Workers hear of the models even if there are none.
            await rollout.settled()
            if not any(record.next_step() for record in rollout.records.values()):
                return
            await asyncio.sleep(self._settings.poll_interval_s or 1)  # Files are still changing.

    async def _load_members(self) -> None:
        """Of the ensembles that are to load at start-up, as in Triton."""
        for record in list(self._rollout.records.values()):
            versions = record.listing.versions.values() if record.listing else ()
            if not record.is_unloaded and any(each.config.ensemble for each in versions):
                await self._management.load_members(record.name)

    async def _read_the_rest(self) -> None:
        """Of the models that were only listed, a few at a time, so that no load waits for long."""
        rollout, has_more = self._rollout, self._rollout.names_in_use() is not None
        while has_more:
            began = time.monotonic()
            try:
                has_more = await rollout.consult(rollout.catalog.read_on)
            except Exception:  # Polls come to the others in time.
                log.exception("looking at the sources failed")
                return
            await asyncio.sleep(time.monotonic() - began)

    async def _follow_folders(self) -> None:
        rollout = self._rollout
        while self._settings.poll_interval_s:
            await asyncio.sleep(self._settings.poll_interval_s)
            try:
                await rollout.look()
                await rollout.check_some_copies()
            except Exception:  # Nothing on disk may end the server.
                log.exception("looking at the sources failed")

    def _require_what_must_load(self) -> None:
        settings, records = self._settings, self._rollout.records.values()
        sources = self._rollout.catalog.sources
        for mirror in sources.mirrors:
            if settings.exit_on_error and mirror.problems:
                raise StartupFailed(mirror.problems[0])
        for name in set(settings.startup_models) - {"*", *self._rollout.records}:
            raise StartupFailed(f"--load-model names {quoted(name)}, and no source has that model")
        for record in records:
            assert record.listing is not None
            is_named = record.listing.place.origin is not Origin.REPOSITORY
            is_named |= record.name in settings.startup_models
            if (problems := record.problems()) and (
                settings.exit_on_error
                or (is_named and not (record.serving or record.standby_versions()))
            ):
                place = sources.shown(str(record.listing.place.path))
                raise StartupFailed(
                    f"cannot load model {quoted(record.name)} from {place}: {'; '.join(problems)}"
                )
        is_polled = settings.poll_interval_s or (sources.mirrors and settings.bucket_interval_s)
        can_change = is_polled or settings.admin_tokens
        if not records and (settings.exit_on_error or not can_change):
            raise StartupFailed(f"no model was found; {self._layout_advice()}")

    def _log_problems(self) -> None:
        settings, records = self._settings, self.records
        for record in records:
            for problem in record.problems():
                log.error("cannot load model '%s': %s", record.name, problem)
        if not records:
            log.warning("no model was found yet; %s", self._layout_advice())
        if settings.is_explicit and not settings.admin_tokens:
            log.warning("without --admin-token no caller can load or unload a model")

    def _layout_advice(self) -> str:
        sources = self._rollout.catalog.sources
        folders = sources.shown(", ".join(map(str, sources.repositories)))
        return f"put NAME.onnx, NAME/model.onnx or NAME/1/model.onnx into {folders}"
