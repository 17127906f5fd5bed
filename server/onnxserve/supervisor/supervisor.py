"""Keeps a worker running until a signal asks for the end."""

import asyncio
import logging
import signal
from collections.abc import Sequence

from onnxserve.core import control
from onnxserve.core.errors import StartupFailed, quoted
from onnxserve.core.settings import Settings
from onnxserve.supervisor import banner
from onnxserve.supervisor.cpu_budget import cpu_budget
from onnxserve.supervisor.ports import Ports, host_and_port
from onnxserve.supervisor.worker_process import WorkerProcess

log = logging.getLogger(__name__)

_RESTART_DELAY_S = 0.5
# A worker that is stuck cannot enforce its own limit on draining.
_KILL_MARGIN_S = 2.0


class Supervisor:
    def __init__(
        self, settings: Settings, ports: Ports, wanted: Sequence[control.WantedVersion]
    ) -> None:
        self._settings = settings
        self._ports = ports
        self._wanted = control.Wanted(tuple(wanted))
        self._worker: WorkerProcess | None = None
        self._has_served = False
        self._is_stopping = False

    async def run(self) -> None:
        """Raises StartupFailed if the first worker never gets to serve."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        start = control.Start(
            self._settings, self._ports.http.fileno(), host_and_port(self._ports.grpc), cpu_budget()
        )
        while not self._is_stopping:
            self._worker = worker = await WorkerProcess.spawn(start)
            try:
                worker.channel.send(control.Drain() if self._is_stopping else self._wanted)
                await self._follow(worker)
            except StartupFailed:
                worker.kill()
                raise
            finally:
                ending = await worker.ended()
            if not self._is_stopping:
                if not self._has_served:
                    raise StartupFailed(f"the worker {ending} before it was ready")
                log.error("the worker %s; starting another", ending)
                await asyncio.sleep(_RESTART_DELAY_S)

    async def _follow(self, worker: WorkerProcess) -> None:
        loaded = []
        while message := await worker.channel.receive():
            match message:
                case control.Loaded():
                    loaded.append(message)
                case control.CannotStart(reason):
                    raise StartupFailed(reason)
                case control.Settled(statuses) if not self._has_served:
                    self._require_all_ready(statuses)
                    self._has_served = True
                    lines = banner.model_lines(loaded) + banner.address_lines(self._ports)
                    print("\n".join(lines + banner.curl_lines(loaded, self._ports)), flush=True)

    def _require_all_ready(self, statuses: Sequence[control.VersionStatus]) -> None:
        paths = {version.name: version.path for version in self._wanted.versions}
        for status in statuses:
            if status.state is control.State.FAILED:
                raise StartupFailed(
                    f"cannot load model {quoted(status.name)} from {paths[status.name]}: "
                    f"{status.reason}"
                )

    def _stop(self) -> None:
        if worker := self._worker:
            if self._is_stopping:
                worker.kill()
            worker.channel.send(control.Drain())
            limit_s = self._settings.drain_timeout_s + _KILL_MARGIN_S
            asyncio.get_running_loop().call_later(limit_s, worker.kill)
            self._ports.close()
        self._is_stopping = True
