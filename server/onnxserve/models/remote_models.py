"""A worker's stand-ins for the models that model processes have loaded. For the event loop only."""

import asyncio
import dataclasses
import pickle
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from onnxserve.config.pipelines import PYTHON
from onnxserve.control import messages as control
from onnxserve.models.adapter import Adapter
from onnxserve.models.calls import Calling
from onnxserve.models.info import ModelInfo, Task
from onnxserve.models.loader import LoadTask, as_load_failure
from onnxserve.models.memory_estimate import task_bytes
from onnxserve.models.model import Model
from onnxserve.models.python.stand_in import PythonStandIn
from onnxserve.scheduling.remote import ProcessLinks, RemoteScheduler


class _Description(NamedTuple):
    info: ModelInfo  # Where it takes text, without that: each worker loads a tokenizer.
    adapter: Adapter
    slot_count: int
    example_body: str | None
    warm_up_doubt: str
    warnings: list[str]


def description_of(model: Model) -> bytes:
    """All that a worker needs of it. The supervisor passes it on unread."""
    info = model.info
    if info.task.name and info.task.takes == "text":
        info = dataclasses.replace(info, task=cast(Task, None))
    notes = (model.example_body, model.warm_up_doubt, model.warnings)
    return pickle.dumps(_Description(info, model.adapter, model.scheduler.slot_count, *notes))


class RemoteModels:
    """A stand-in needs no living process, so a worker can start while one is down."""

    def __init__(
        self,
        links: ProcessLinks,
        load_task: LoadTask,
        report: Callable[[object], None],
        calling: Calling,
    ) -> None:
        self._calling = calling
        self._links = links
        self._load_task = load_task
        self._report = report
        self._wanted: Container[int] = ()
        self._descriptions: dict[int, Sequence[bytes]] = {}  # One from each of a build's processes.
        # With the serial that each began with. One may still be closing when its build comes back.
        self._open: dict[RemoteScheduler, tuple[int, ModelInfo]] = {}

    def follow(
        self,
        wanted_serials: Container[int],
        newly_serving: Iterable[control.Build],
        descriptions: Mapping[int, Sequence[bytes]],
    ) -> None:
        self._wanted = wanted_serials
        self._descriptions |= descriptions
        moved = {build.moved_from: build for build in newly_serving if build.placement.processes}
        for scheduler, (serial, info) in self._open.items():
            if serial in descriptions:
                _update(info, scheduler, list(map(pickle.loads, descriptions[serial])))
            if build := moved.get(scheduler.serial):
                scheduler.move_to(list(build.placement.processes), build.serial)
            if scheduler.serial not in self._wanted:
                scheduler.retire()
        self._release_unused()

    def can_load(self, build: control.Build) -> bool:
        return build.serial in self._descriptions

    async def load(self, build: control.Build) -> Model:
        """Raises LoadFailed."""
        model = self.stand_in(build, None)
        if not (info := model.info).task:
            try:
                with as_load_failure(build):
                    task = await asyncio.to_thread(
                        self._load_task, build.path, info.signature, info.properties, info.config
                    )
            except Exception:
                await model.close()
                raise
            model.info = dataclasses.replace(info, task=task)
            model.memory_bytes += task_bytes(build)
        return model

    def stand_in(self, build: control.Build, task: Task | None) -> Model:
        """At once. Without `task`, a model that takes text still lacks its tokenizer."""
        parts: list[_Description] = list(map(pickle.loads, self._descriptions[build.serial]))
        info, names = parts[0].info, list(build.placement.processes)
        info = dataclasses.replace(info, placement=build.placement, session={})
        where = (self._links, names, build.serial)
        if info.config.kind == PYTHON:
            scheduler: RemoteScheduler = PythonStandIn(*where, parts[0].info, self._calling)
        else:
            scheduler = RemoteScheduler(*where, info.config.queue.max_requests)
        _update(info, scheduler, parts)
        self._open[scheduler] = (build.serial, info)

        async def close() -> None:
            scheduler.close()
            del self._open[scheduler]
            self._release_unused()

        info = dataclasses.replace(info, task=task or info.task)
        model = Model(info, parts[0].adapter, scheduler, close)
        model.example_body, model.warm_up_doubt = parts[0].example_body, parts[0].warm_up_doubt
        model.warnings = parts[0].warnings
        return model

    def _release_unused(self) -> None:
        for serial in self._descriptions.keys() - (serial for serial, _ in self._open.values()):
            if serial not in self._wanted:
                del self._descriptions[serial]
                self._report(control.Released(serial))


def _update(info: ModelInfo, scheduler: RemoteScheduler, parts: Sequence[_Description]) -> None:
    """With what may change while it serves."""
    for name, value in dataclasses.asdict(parts[0].info.batching).items():
        setattr(info.batching, name, value)
    scheduler.slot_count = sum(part.slot_count for part in parts)
    info.session.update(
        parts[0].info.session,
        sessions=sum(part.info.session["sessions"] for part in parts),
        concurrency=scheduler.slot_count,
    )
    if "gpus" in info.session:
        info.session["gpus"] = [gpu for part in parts for gpu in part.info.session["gpus"]]
