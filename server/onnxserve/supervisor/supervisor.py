"""The server's first process: its ports, signals and banner, around a control plane."""

import asyncio
import contextlib
import ipaddress
import logging
import signal
from collections.abc import Callable

from onnxserve.config.settings import Settings
from onnxserve.control import messages as control
from onnxserve.repository.cache import Cache
from onnxserve.repository.catalog import Catalog
from onnxserve.supervisor import banner
from onnxserve.supervisor.child_process import ChildProcess
from onnxserve.supervisor.control_plane import ControlPlane
from onnxserve.supervisor.credentials import CredentialFiles
from onnxserve.supervisor.fleet import KILL_MARGIN_S
from onnxserve.supervisor.model_record import ModelRecord
from onnxserve.supervisor.ports import Ports
from onnxserve.supervisor.terminal import Terminal
from onnxserve.telemetry import logs

log = logging.getLogger(__name__)

Visit = Callable[[list[ModelRecord]], None]

# The addresses come with the banner, unless loading takes longer than this.
_QUIET_START_S = 2.0
# A shell sends SIGHUP a moment before it gives up its terminal.
_HANG_UP_S = 1.0


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        ports: Ports,
        catalog: Catalog,
        cache: Cache,
        credentials: CredentialFiles,
        on_ready: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_ready = on_ready
        self._credentials = credentials
        self._terminal = Terminal()
        self._settings = settings
        self._ports = ports
        port_fds = ports.http.fileno(), ports.grpc.fileno()
        self._plane = ControlPlane(settings, catalog, cache, credentials, _spawn_worker, port_fds)
        self._fleet = self._plane.fleet
        self._has_printed_addresses = False
        self._signals: list[int] = []

    async def run(self, visit: Visit | None = None) -> int:
        """Returns the exit status. Raises StartupFailed.

        With `visit`, it serves only while that runs, in a thread, once all has loaded or failed.
        """
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._on_sighup)
        try:
            await self._plane.run(self._visit(visit) if visit else self._serve())
        finally:
            logs.finish_relays()
            logs.flush_logs()
        return 128 + self._signals[-1] if len(self._signals) > 1 else 0

    async def _visit(self, visit: Visit) -> None:
        await self._plane.start_for_trial()
        with contextlib.suppress(BrokenPipeError):  # As under `| head`.
            await asyncio.to_thread(visit, list(self._plane.records))
        self._fleet.stop()
        self._fleet.kill_all()  # Nobody else has been served.

    async def _serve(self) -> None:
        slow_start = asyncio.create_task(self._announce_slow_start())
        await self._plane.start()
        slow_start.cancel()
        await self._report_start()
        self._on_ready()
        await self._plane.follow_sources()

    async def _announce_slow_start(self) -> None:
        await self._fleet.wait_until(self._fleet.is_complete)
        await asyncio.sleep(_QUIET_START_S)
        self._print_addresses()

    async def _report_start(self) -> None:
        settings, records = self._settings, self._plane.records
        host = self._ports.http.getsockname()[0]
        if not (
            ipaddress.ip_address(host).is_loopback or settings.api_keys or settings.tls_client_ca
        ):
            log.warning(
                "listening on %s without --api-key: anyone who can reach it can use it", host
            )
        served = [each for record in records for each in record.serving.values()]
        mains = [it.serving[at] for it in records if (at := it.release.main or 0) in it.serving]
        standby_count = sum(not each.serving and bool(each.standby_versions()) for each in records)
        await asyncio.to_thread(logs.flush_logs)  # On a terminal, the banner comes last.
        logs.print_lines(banner.model_lines(served, standby_count))
        self._print_addresses()
        logs.print_lines(banner.curl_lines(mains, self._ports, settings))

    def _print_addresses(self) -> None:
        if not (self._has_printed_addresses or self._signals):
            self._has_printed_addresses = True
            logs.print_lines(banner.address_lines(self._ports, self._settings))

    def _on_sighup(self) -> None:
        self._credentials.look_now()
        self._stop_if_hung_up()
        asyncio.get_running_loop().call_later(_HANG_UP_S, self._stop_if_hung_up)

    def _stop_if_hung_up(self) -> None:
        if self._terminal.has_closed() and not self._signals:
            self._on_signal(signal.SIGHUP)

    def _on_signal(self, number: int) -> None:
        self._signals.append(number)
        if len(self._signals) > 1:
            self._fleet.kill_all()
            return
        self._plane.stop()
        # Workers have their own copies. Left open here, it would take connections for nobody.
        self._ports.close()
        limit_s = self._settings.drain_delay_s + self._settings.drain_timeout_s + KILL_MARGIN_S
        asyncio.get_running_loop().call_later(limit_s, self._fleet.kill_all)


async def _spawn_worker(start: control.Start) -> ChildProcess:
    return await ChildProcess.spawn("onnxserve.worker", start.settings, start, start.port_fds)
