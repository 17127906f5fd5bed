"""Builds with state that no longer serve, kept for the sequences that began on them."""

import asyncio
from collections.abc import Callable, Iterable

from onnxserve.control import messages as control
from onnxserve.supervisor.child_process import ChildProcess
from onnxserve.supervisor.ledger import Ledger


class Draining:
    def __init__(self, ledger: Ledger, on_change: Callable[[str], None]) -> None:
        """`on_change` takes the name of a model."""
        self._ledger = ledger
        self._on_change = on_change
        self._held: dict[int, tuple[control.Build, ChildProcess]] = {}  # By serial.
        self._releasing: set[asyncio.Task[None]] = set()

    def builds(self) -> tuple[control.Build, ...]:
        return tuple(build for build, _ in self._held.values())

    def add(self, builds: Iterable[control.Build], process: ChildProcess) -> None:
        """That process has loaded them, and they have just left the plan."""
        self._held |= {each.serial: (each, process) for each in builds if each.config.has_state}

    def note_drained(self, serial: int, process: ChildProcess) -> None:
        async def release() -> None:
            await self._ledger.refresh([process])  # Or its last sequences would count as lost.
            if held := self._held.pop(serial, None):
                self._on_change(held[0].name)

        self._releasing.add(task := asyncio.create_task(release()))
        task.add_done_callback(self._releasing.discard)

    def note_end(self, process: ChildProcess) -> None:
        for serial, (build, own) in list(self._held.items()):
            if own is process:
                del self._held[serial]
                self._on_change(build.name)
