"""The only place where the serving parts are wired. It needs no supervisor and no socket."""

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxserve.codecs.payload_lines import payload_line
from onnxserve.codecs.plain_json.config_values import CONFIG_VALUES
from onnxserve.codecs.v2.grpc_format import GrpcCodec
from onnxserve.config.settings import Settings
from onnxserve.console.routes import console_routes
from onnxserve.control import messages as control
from onnxserve.control.public_text import public_reason, public_statuses
from onnxserve.flow import offload
from onnxserve.flow.decoders import Decoders
from onnxserve.flow.flow import Flow
from onnxserve.flow.payloads import PayloadLog
from onnxserve.flow.permit import Budget
from onnxserve.flow.shadows import Shadows
from onnxserve.flow.turns import Turns
from onnxserve.models.calls import Calling
from onnxserve.models.ensembles.linking import Ensembles
from onnxserve.models.eviction import Eviction
from onnxserve.models.load_waits import LoadWaits
from onnxserve.models.loader import Loader
from onnxserve.models.reconciler import Demand, Reconciler
from onnxserve.models.registry import Registry
from onnxserve.models.remote_models import RemoteModels
from onnxserve.routes import tensorproto_grpc, v2_grpc
from onnxserve.routes.grpc_health import HEALTH_SERVICE, health_methods
from onnxserve.routes.grpc_reflection import REFLECTION_SERVICES, reflection_methods
from onnxserve.routes.hosting import hosting_routes
from onnxserve.routes.management import management_methods, management_routes
from onnxserve.routes.model_status import model_status_routes
from onnxserve.routes.openapi.document import with_document
from onnxserve.routes.predict import PredictCodec, predict_routes, unknown_route_fallback
from onnxserve.routes.probes import probe_routes
from onnxserve.routes.releases import release_routes
from onnxserve.routes.service import Service
from onnxserve.routes.tasks import task_routes
from onnxserve.routes.v2_rest import rest_routes, v2_fallback
from onnxserve.routes.v2_stream import InferStreams
from onnxserve.runtime.memory import RunMemory
from onnxserve.runtime.pool import PoolOpener
from onnxserve.scheduling.remote import ProcessLinks
from onnxserve.scheduling.run_threads import RunThreads
from onnxserve.tasks.image.handed_on import decode_pictures
from onnxserve.tasks.loading import load_task
from onnxserve.telemetry.observer import Observer
from onnxserve.telemetry.payload_files import PayloadFiles
from onnxserve.telemetry.statistics import WorkerStatistics
from onnxserve.transports.access import Gate
from onnxserve.transports.endpoints import GrpcMethod
from onnxserve.transports.grpc.calls import Calls
from onnxserve.transports.http.exchange import HttpApp
from onnxserve.transports.http.root_path import RootedRouter
from onnxserve.transports.sites import SiteCheck

if TYPE_CHECKING:
    from onnxserve.telemetry.traces import Tracer


@dataclass(frozen=True, slots=True)
class Owner:
    """Whoever decides which models are served."""

    report: Callable[[object], None]  # Hears of loads, and of runs that are stuck.
    ask: Callable[[object], Awaitable[Any]]  # Answers for management, and for whole statistics.
    run_board: memoryview
    upload_folder: Path


class Wiring:
    """Make it on the event loop that will run it, and keep `reconciler.run()` going there.

    With model processes, `links.run()` must go on too.
    """

    def __init__(self, settings: Settings, resources: control.Resources, owner: Owner) -> None:
        self._settings = settings
        self._owner = owner
        self._loop = asyncio.get_running_loop()
        self.gate = Gate(settings.api_keys, settings.admin_tokens)
        self._demand = demand = _demand(resources, owner)
        waits = demand.waits if demand else None
        self._registry = Registry(settings.any_name_matches, settings.default_model, waits)
        self.memory = RunMemory(resources.run_memory_bytes, resources.is_guest)
        self.observer = _observer(settings)
        self.service = Service(self._registry, settings, self._ask, owner.upload_folder)
        budget_bytes = settings.buffer_bytes_within(resources.memory_bytes)
        self.budget = Budget(budget_bytes)
        self.turns = turns = Turns()
        decoders, shadows_decoders = Decoders(resources.cpu_budget), Decoders(1)
        run_threads = RunThreads(owner.run_board)
        self._thread_owners = (run_threads, decoders, shadows_decoders)
        self._shadows = shadows = Shadows(self._registry)
        self.flow = Flow(
            *(self._registry, turns, self.observer, settings),
            decoders,
            self.gate.owner_of,
            shadows.tap_for,
        )
        shadows.submit = Flow(
            *(self._registry, turns, Observer(False, None), settings),
            shadows_decoders,
            self.gate.owner_of,
            shadows.tap_for_copies,
        ).submit
        loader = Loader(
            PoolOpener(
                resources.cpu_budget,
                resources.shares_weights,
                bool(demand),
                self.memory.open_session,
            ),
            run_threads,
            self.memory,
            turns.at_end,
            CONFIG_VALUES,
            load_task,
            default_queue_bytes=budget_bytes // 2,
            on_gpu_lost=self._on_gpu_lost,
        )
        self.links = ProcessLinks(turns.at_end)
        calling = Calling(self._registry, functools.partial(decode_pictures, decoders, self.budget))
        remote = RemoteModels(self.links, load_task, owner.report, calling)
        ensembles = Ensembles(calling, loader, owner.report)
        self.reconciler = Reconciler(
            self._registry,
            loader,
            owner.report,
            settings.stuck_timeout_s,
            remote,
            ensembles,
            demand=demand,
        )

    def _on_gpu_lost(self, serial: int) -> None:
        lost = control.MustRestart(serial, control.GPU_LOST)
        self._loop.call_soon_threadsafe(self._owner.report, lost)

    def want(self, changes: control.Changes) -> None:
        entries = {
            name: entry._replace(
                statuses=public_statuses(entry.statuses),
                fault=entry.fault and public_reason(entry.fault),
            )
            for name, entry in changes.entries.items()
        }
        self.reconciler.want(replace(changes, entries=entries))
        self.service.set_ready(changes.is_ready)

    async def unload(self) -> None:
        """For a process that lives on. Comes once the requests and `reconciler.run()` are over."""
        self.links.close()
        await self.reconciler.close()

    def close_threads(self) -> None:
        """Likewise, once the event loop has closed. Blocks until their work has ended."""
        for each in self._thread_owners:
            each.close()
        offload.close_threads(self._loop)

    def each_second(self) -> None:
        self.links.give_back()
        if self._demand:
            self._demand.eviction.each_second()

    def changed_statistics(self) -> WorkerStatistics:
        """Without the models that have not changed since the last call."""
        statistics = WorkerStatistics(
            self._registry.take_changed_statistics(),
            self.observer.refused,
            self._registry.queue_depths(),
            time.process_time(),
            shadows=dict(self._shadows.statistics),
            payload_lines=self.observer.payloads.counts() if self.observer.payloads else Counter(),
        )
        if demand := self._demand:
            closing = self.reconciler.closing_names()
            statistics.evicted = self._registry.take_statistics_of_evicted(closing)
            statistics.load_waits = demand.waits.times
            statistics.eviction_count = demand.eviction.evicted_count
            statistics.model_memory_bytes = demand.eviction.total_bytes
        return statistics

    def http_app(self, address: str, grpc_port: int | None) -> HttpApp:
        """`address` is the one that is listened on. The console tells its users of `grpc_port`."""
        service, settings = self.service, self._settings
        predicting = PredictCodec(service)
        routes = [
            # First, since a service's own path may look like one that names a model.
            *hosting_routes(service, settings, predicting),
            *rest_routes(service),
            *predict_routes(predicting),
            *task_routes(service),
            *model_status_routes(service),
            *management_routes(service),
            *release_routes(service),
            *probe_routes(service, settings.has_triton_metrics),
            *console_routes(service, settings, grpc_port),
        ]
        root, fallbacks = settings.root_path, [v2_fallback(), unknown_route_fallback()]
        router = RootedRouter(with_document(routes, root), fallbacks, root)
        sites = SiteCheck(settings, address)
        return HttpApp(router, self.flow, settings, self.budget, self.gate, sites, self.observer)

    def grpc_methods(self) -> list[GrpcMethod]:
        service, codec = self.service, GrpcCodec(self.service.max_request_values)
        streams = InferStreams(codec, self.flow, self.budget, self.observer, service.closing)
        methods = [
            *tensorproto_grpc.grpc_methods(service),
            *v2_grpc.grpc_methods(service, streams),
            *management_methods(service),
        ]
        names = {HEALTH_SERVICE, *REFLECTION_SERVICES, *(m.path.split("/")[1] for m in methods)}
        return [*methods, *health_methods(service, names), *reflection_methods(names)]

    def grpc_calls(self, address: str) -> Calls:
        sites = SiteCheck(self._settings, address)
        return Calls(self.flow, self._settings, self.budget, self.gate, sites, self.observer)

    async def _ask(self, question: object) -> object:
        """Any caller may list the repository. Whoever loads or uploads is told the whole reason."""
        answer = await self._owner.ask(question)
        return public_statuses(answer) if isinstance(question, control.ListRepository) else answer


def _observer(settings: Settings) -> Observer:
    tracer, payloads = _tracer(settings), None
    if settings.payload_log:
        files = PayloadFiles(settings.payload_log, settings.max_payload_log_bytes)
        payloads = PayloadLog(files, settings.payload_log_rate, payload_line)
    proxies = [network for listed in settings.trusted_proxies for network in listed]
    return Observer(settings.has_access_log, tracer, payloads, proxies)


def _tracer(settings: Settings) -> "Tracer | None":
    if not settings.has_tracing:
        return None
    from onnxserve.telemetry.traces import Tracer

    return Tracer()


def _demand(resources: control.Resources, owner: Owner) -> Demand | None:
    if (limit_bytes := resources.model_memory_bytes) is None:
        return None
    eviction = Eviction(limit_bytes, resources.memory_bytes, owner.report)
    return Demand(LoadWaits(owner.report), eviction)
