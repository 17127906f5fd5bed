"""What follows for the models when a worker or a model process ends unasked."""

from collections.abc import Collection, Iterable
from typing import Protocol

from onnxserve.control import messages as control
from onnxserve.core.errors import LoadFailed, MachineFault
from onnxserve.supervisor.blame import blame
from onnxserve.supervisor.child_process import ChildProcess
from onnxserve.telemetry.process_memory import private_memory_bytes

_MIN_NAMES_TO_TIDY = 1024


class Plan(Protocol):
    """What the processes are to serve."""

    def names(self) -> Iterable[str]: ...
    def builds_of(self, name: str) -> tuple[control.Build, ...]: ...
    def entry(self, name: str, worker_pid: int) -> control.Entry: ...
    def is_ready(self) -> bool: ...
    def hold(self, name: str, worker_pid: int) -> None: ...
    def let_go(self, name: str, worker_pid: int) -> None: ...
    def note_worker_ended(self, worker_pid: int) -> None: ...
    def build_failed(self, serial: int, failure: LoadFailed) -> None: ...
    def note_crash(self, suspects: Collection[str], cause: str, is_of_load: bool) -> None: ...
    def note_linked(self, linked: control.Linked) -> None: ...
    def has_lost_copy(self, serial: int) -> bool: ...
    def collect_loads(self, serials: Iterable[int] | None = None) -> None: ...
    async def restore_copies(self) -> None: ...


class Deaths:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._doubted_loads: set[str] = set()  # By name, since each try on demand is a new build.
        self.names: dict[int, str] = {}  # By serial, for the builds that a process may be running.
        self._tidy_from = _MIN_NAMES_TO_TIDY

    def keep_names(
        self, builds: Iterable[control.Build], processes: Iterable[ChildProcess]
    ) -> None:
        """Of these too. Those of builds that have gone are dropped now and then."""
        self.names |= {build.serial: build.name for build in builds}
        if len(self.names) >= self._tidy_from:
            planned = (build for name in self._plan.names() for build in self._plan.builds_of(name))
            in_use = {build.serial for build in planned}
            in_use.update(*(each.serials_in_use() for each in processes))
            self.names = {serial: self.names[serial] for serial in in_use & self.names.keys()}
            self._tidy_from = 2 * len(self.names) + _MIN_NAMES_TO_TIDY

    def names_of(self, serials: Iterable[int | None]) -> list[str]:
        return sorted({self.names.get(serial, "?") for serial in serials if serial})

    def note_culprit(self, process: ChildProcess, serial: int, cause: str) -> None:
        process.is_explained = True
        if not process.is_shadow:
            self._plan.note_crash(self.names_of([serial]), cause, is_of_load=False)

    def note_loaded(self, process: ChildProcess, serial: int) -> None:
        if process.loading_serial == serial:  # A model that has moved is taken over meanwhile.
            process.loading_serial = None
        process.loaded_memory_bytes = private_memory_bytes(process.pid)
        self._doubted_loads.difference_update(self.names_of([serial]))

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
        if found.suspects and not process.is_shadow:  # The other versions stay where they are.
            self._plan.note_crash(self.names_of(found.suspects), cause, found.suspects == {loading})
        if loading is None:
            return False
        doubted = self.names_of([found.doubted_load])
        if found.suspects == {loading} or self._doubted_loads.intersection(doubted):
            self._doubted_loads.difference_update(doubted)
            stage = "its warm-up" if any(run.serial == loading for run in runs) else "loading it"
            self._plan.build_failed(loading, LoadFailed(f"{stage} ended {what} ({cause})"))
            return True
        if loading in found.suspects:  # It is tried again in a process of its own.
            self._plan.build_failed(loading, MachineFault(f"{what} ended meanwhile ({cause})"))
        else:
            self._doubted_loads.update(doubted)
        return False
