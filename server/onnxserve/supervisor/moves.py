"""Moves a build that serves to where it now belongs, after a crash or once it has been cleared."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping

from onnxserve.control import messages as control
from onnxserve.core.errors import LoadFailed
from onnxserve.supervisor.model_record import ModelRecord, Served
from onnxserve.supervisor.placement import Placer
from onnxserve.supervisor.staging import Stage, Unheld

log = logging.getLogger(__name__)


class Moves:
    def __init__(
        self,
        records: Mapping[str, ModelRecord],
        placer: Placer,
        stage: Stage,
        publish: Callable[[str], None],
    ) -> None:
        self._records, self._placer, self._stage, self._publish = records, placer, stage, publish
        self._tasks: set[asyncio.Task[None]] = set()

    def move_if_misplaced(self, served: Served) -> None:
        build, size_bytes = served.build, sum(served.copy.sizes().values())
        placement = self._placer.place(build.name, build.config, size_bytes)
        if build.placement.cause in (placement.cause, control.SHADOW):
            return
        log.warning(
            "model '%s' moves to %s: %s",
            *(build.name, "the workers" if placement.kind == "worker" else "another process"),
            placement.reason,
        )
        if build.placement.cause in ("default", "gpu"):  # Among others, it may not run again.
            moved = dataclasses.replace(
                build,
                serial=next(self._stage.serials),
                placement=placement,
                moved_from=build.serial,
                description=served.announcement.description,
            )
            self._swap(served, moved)
        else:
            self._tasks.add(task := asyncio.create_task(self._move(served, placement)))
            task.add_done_callback(self._tasks.discard)

    async def _move(self, served: Served, placement: control.Placement) -> None:
        """It serves on from where it is, also if it cannot be loaded in the new place."""
        old = served.build
        with (
            contextlib.suppress(LoadFailed, Unheld),
            self._stage.staging(
                old.name, old.version, old.path, old.config, placement, old.size_bytes
            ) as (new, loaded),
        ):
            await loaded
            self._swap(served, dataclasses.replace(new, moved_from=old.serial))

    def _swap(self, served: Served, build: control.Build) -> None:
        record = self._records.get(build.name)
        if record and record.serving.get(build.version) is served:
            record.serving[build.version] = dataclasses.replace(served, build=build)
            self._publish(record.name)
