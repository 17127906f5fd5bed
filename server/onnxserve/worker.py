"""One complete server process, and the only place where the serving parts are wired together.

The supervisor runs it as `python -m onnxserve.worker FD`, where FD is the control channel.
"""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys

import uvloop

from onnxserve.core import control
from onnxserve.core.control import State, VersionStatus
from onnxserve.core.errors import LoadFailed, StartupFailed
from onnxserve.dialects.model_status import model_status_routes
from onnxserve.dialects.plain_json.reading import read_columns
from onnxserve.dialects.plain_json.suggestions import example_body
from onnxserve.dialects.predict import predict_routes, unknown_route_fallback
from onnxserve.dialects.probes import probe_routes
from onnxserve.dialects.tensorproto.grpc_methods import grpc_methods as tensorproto_methods
from onnxserve.dialects.v2.grpc_methods import grpc_methods as v2_methods
from onnxserve.dialects.v2.rest_routes import rest_routes, v2_fallback
from onnxserve.models.loader import Loader, SampleCodec
from onnxserve.models.model import Model
from onnxserve.models.registry import Registry
from onnxserve.runtime.options import installation_warning
from onnxserve.service import Service
from onnxserve.telemetry.logs import configure_logging
from onnxserve.transports.grpc.grpcio_engine import GrpcioServer
from onnxserve.transports.grpc.standard_services import with_standard_services
from onnxserve.transports.http.app import HttpApp
from onnxserve.transports.http.connection import ConnectionLimits
from onnxserve.transports.http.exchange import Exchange
from onnxserve.transports.http.server import HttpServer

log = logging.getLogger("onnxserve.worker")


class Worker:
    def __init__(self, channel: control.Channel, start: control.Start) -> None:
        settings = start.settings
        self._channel = channel
        self._start = start
        self._stop_asked = asyncio.Event()
        self._registry = Registry(settings.any_name_matches)
        self._loader = Loader(start.cpu_budget, SampleCodec(read_columns, example_body))
        self._service = service = Service(self._registry, settings.request_timeout_s)
        routes = [
            *rest_routes(service),
            *predict_routes(service),
            *model_status_routes(service),
            *probe_routes(service),
        ]
        exchange = Exchange(settings.max_request_bytes)
        self._http = HttpServer(
            HttpApp(routes, [v2_fallback(), unknown_route_fallback()], exchange), ConnectionLimits()
        )
        methods = with_standard_services(
            [*tensorproto_methods(service), *v2_methods(service)], service
        )
        self._grpc = GrpcioServer(methods, settings.max_request_bytes)

    async def serve(self, wanted: control.Wanted) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stop_asked.set)
        for version in wanted.versions:
            self._registry.set_status(VersionStatus(version.name, version.version, State.LOADING))
        await self._grpc.start(self._start.grpc_target)
        await self._http.start(socket.socket(fileno=self._start.http_socket_fd))
        # Imported modules never become garbage; without this, each full collection walks them.
        gc.freeze()
        async with asyncio.TaskGroup() as tasks:
            background = [tasks.create_task(self._load(wanted)), tasks.create_task(self._listen())]
            await self._stop_asked.wait()
            for task in background:
                task.cancel()
        await self._drain()

    async def _listen(self) -> None:
        """A Drain and a dead supervisor mean the same."""
        await self._channel.receive()
        self._stop_asked.set()

    async def _load(self, wanted: control.Wanted) -> None:
        for version in wanted.versions:
            try:
                model = await self._loader.load(version)
            except LoadFailed as error:
                status = VersionStatus(version.name, version.version, State.FAILED, str(error))
                self._registry.set_status(status)
            else:
                self._registry.publish(model)
                self._channel.send(_announcement(model))
        self._service.set_ready(bool(self._registry.ready_names()))
        self._channel.send(control.Settled(tuple(self._registry.all_statuses())))

    async def _drain(self) -> None:
        self._service.begin_stopping()
        timeout_s = self._start.settings.drain_timeout_s
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await asyncio.gather(self._http.drain(), self._grpc.drain(timeout_s))
                for model in self._registry.ready_models():
                    await model.close()


def _announcement(model: Model) -> control.Loaded:
    info = model.info
    return control.Loaded(
        info.name, info.version, tuple(info.signature.lines()), model.example_body
    )


async def _main(control_fd: int) -> None:
    channel = await control.Channel.open(socket.socket(fileno=control_fd))
    start, wanted = await channel.receive(), await channel.receive()
    if not (isinstance(start, control.Start) and isinstance(wanted, control.Wanted)):
        return
    configure_logging(start.settings.log_level)
    if warning := installation_warning():
        log.warning(warning)
    try:
        await Worker(channel, start).serve(wanted)
    except StartupFailed as error:
        channel.send(control.CannotStart(str(error)))
        await channel.receive()
    # A normal exit would wait for any load or run that cannot be interrupted.
    os._exit(0)


if __name__ == "__main__":
    uvloop.run(_main(int(sys.argv[1])))
