"""The builds that workers are loading and warming up beside what they serve."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from onnxserve.config.model_config import ModelConfig
from onnxserve.control import messages as control
from onnxserve.core.errors import LoadFailed
from onnxserve.supervisor.fleet import Fleet
from onnxserve.supervisor.model_record import ModelRecord

# The future is settled once every worker that is to load the build has done so.
Staged = tuple[control.Build, asyncio.Future[control.Loaded]]


class Unheld(Exception):
    """The last worker that wanted a build has let go of its model, or has ended."""


class Stage:
    def __init__(
        self, records: Mapping[str, ModelRecord], fleet: Fleet, publish: Callable[[str], None]
    ) -> None:
        self.serials = itertools.count(1)
        self._records, self._fleet, self._publish = records, fleet, publish
        self._by_serial: dict[int, Staged] = {}
        self._by_name: dict[str, dict[int, control.Build]] = {}
        self._trials: set[int] = set()  # Those that every worker loads, held or not.

    @contextlib.contextmanager
    def staging(
        self,
        name: str,
        version: int,
        path: Path,
        config: ModelConfig,
        placement: control.Placement,
        size_bytes: int,
        is_trial: bool = False,
    ) -> Iterator[Staged]:
        """Raises Unheld, as its future may."""
        if not is_trial and (record := self._records.get(name)) and not record.holders:
            raise Unheld
        serial = next(self.serials)
        build = control.Build(serial, name, version, path, config, placement, size_bytes=size_bytes)
        self._trials.update([serial] * is_trial)
        self._by_serial[serial] = (build, asyncio.get_running_loop().create_future())
        self._by_name.setdefault(name, {})[serial] = build
        self._publish(name)
        try:
            yield self._by_serial[serial]
        finally:
            del self._by_serial[serial], self._by_name[name][serial]
            self._trials.discard(serial)
            if not self._by_name[name]:
                del self._by_name[name]
            self._publish(name)

    def names(self) -> Iterable[str]:
        return self._by_name.keys()

    def builds_of(self, name: str) -> tuple[control.Build, ...]:
        return tuple(self._by_name.get(name, {}).values())

    def is_for(self, build: control.Build, worker_pid: int) -> bool:
        record = self._records.get(build.name)
        return build.serial in self._trials or record is None or record.is_held_by(worker_pid)

    def collect_loads(self, serials: Iterable[int] | None = None) -> None:
        """Of those builds, or of all."""
        for serial in self._by_serial.keys() & (self._by_serial if serials is None else serials):
            build, loaded = self._by_serial[serial]
            is_wanted_by = functools.partial(self.is_for, build)
            if not loaded.done() and (
                report := self._fleet.loaded_everywhere(serial, is_wanted_by)
            ):
                loaded.set_result(report)

    def fail(self, serial: int, error: LoadFailed | Unheld) -> None:
        """Does nothing to a build that is not being waited for."""
        if serial in self._by_serial and not (loaded := self._by_serial[serial][1]).done():
            loaded.set_exception(error)

    def note_holder_left(self, record: ModelRecord) -> None:
        serials = self._by_name.get(record.name, {}).keys() - self._trials
        for serial in () if record.holders else serials:
            self.fail(serial, Unheld())
        self.collect_loads(serials)
