"""What follows for the models when a worker or a model process ends unasked."""

from collections.abc import Collection, Iterable
from typing import Protocol

from onnxserve.control import messages as control
from onnxserve.core.errors import LoadFailed, MachineFault
from onnxserve.supervisor.blame import blame
from onnxserve.supervisor.child_process import ChildProcess
from onnxserve.telemetry.process_memory import private_memory_bytes


class Plan(Protocol):
    """What the processes are to serve."""

    def snapshot(self) -> control.Wanted: ...
    def build_failed(self, serial: int, failure: LoadFailed) -> None: ...
    def note_crash(self, suspects: Collection[str], cause: str, is_of_load: bool) -> None: ...
    def note_linked(self, linked: control.Linked) -> None: ...
    def has_lost_copy(self, serial: int) -> bool: ...
    def collect_loads(self, serials: Iterable[int]) -> None: ...
    async def restore_copies(self) -> None: ...


class Deaths:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._doubted_loads: set[int] = set()
        self.names: dict[int, str] = {}  # By serial, for the builds that a process may be running.

    def keep_names(self, wanted: control.Wanted, processes: Iterable[ChildProcess]) -> None:
        in_use = {serial for each in processes for serial in each.serials_in_use()}
        self.names = {serial: self.names[serial] for serial in in_use & self.names.keys()} | {
            build.serial: build.name for build in (*wanted.serving, *wanted.staged)
        }

    def names_of(self, serials: Iterable[int | None]) -> list[str]:
        return sorted({self.names.get(serial, "?") for serial in serials if serial})

    def note_culprit(self, process: ChildProcess, serial: int, cause: str) -> None:
        process.is_explained = True
        self._plan.note_crash(self.names_of([serial]), cause, is_of_load=False)

    def note_loaded(self, process: ChildProcess, serial: int) -> None:
        if process.loading_serial == serial:  # A model that has moved is taken over meanwhile.
            process.loading_serial = None
        process.loaded_memory_bytes = private_memory_bytes(process.pid)
        self._doubted_loads.discard(serial)

    def note_crashed_thread(self, process: ChildProcess) -> None:
        """Its connections are still open, so other workers hear before its callers come to them."""
        guilty = {run.serial for run in process.runs() if run.thread == process.crashed_thread}
        for serial in guilty - {process.loading_serial}:
            self.note_culprit(process, serial, process.fatal_signal)

    def judge(self, process: ChildProcess, cause: str, what: str) -> bool:
        """Whether it was the doing of the load that was under way, which has then failed."""
        if process.is_explained:
            return False
        runs, loading = process.runs(), process.loading_serial
        found = blame(runs, loading, cause, process.crashed_thread, process.loop_thread())
        if found.suspects:
            self._plan.note_crash(self.names_of(found.suspects), cause, found.suspects == {loading})
        if loading is None:
            return False
        if found.suspects == {loading} or found.doubted_load in self._doubted_loads:
            stage = "its warm-up" if any(run.serial == loading for run in runs) else "loading it"
            self._plan.build_failed(loading, LoadFailed(f"{stage} ended {what} ({cause})"))
            return True
        if loading in found.suspects:  # It is tried again in a process of its own.
            self._plan.build_failed(loading, MachineFault(f"{what} ended meanwhile ({cause})"))
        elif found.doubted_load:
            self._doubted_loads.add(loading)
        return False
