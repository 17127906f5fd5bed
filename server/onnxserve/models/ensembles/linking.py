"""Keeps each ensemble linked to the members that serve now. For the event loop only.

An ensemble's model is made anew whenever one of its members changes, in the same step. It leases
its members until its own last request has ended, so a request keeps the versions it began with.
"""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from onnxserve.analysis.batch_layout import BatchingVerdict
from onnxserve.config.pipelines import Step, step_label
from onnxserve.control import messages as control
from onnxserve.control.messages import Build, State, VersionStatus
from onnxserve.core.errors import LoadFailed
from onnxserve.core.signature import Signature
from onnxserve.models.calls import Calling
from onnxserve.models.declared import declared_model, declared_signature, warm_up_on_samples
from onnxserve.models.ensembles.plan import Plan
from onnxserve.models.ensembles.queue import EnsembleQueue
from onnxserve.models.fingerprint import folder_fingerprint, joined_fingerprint
from onnxserve.models.info import Task
from onnxserve.models.lineup import Lineup
from onnxserve.models.loader import Loader, as_load_failure
from onnxserve.models.model import Model
from onnxserve.models.public_signature import public_signature
from onnxserve.models.routing import Routing, routings_of

_BATCHING = "each step is merged with the other requests of its model"


@dataclasses.dataclass(slots=True)
class _Ensemble:
    build: Build
    declared: Signature
    task: Task
    fingerprint: str  # Without its members'.
    members: Sequence[Model | None] = ()  # Those that it was last linked to, or failed to be.
    model: Model | None = None
    problem: str = ""  # Why it has no model.
    told_problem: str | None = None
    public_example: tuple[str, str] | None = None


class Ensembles:
    def __init__(self, calling: Calling, loader: Loader, report: Callable[[object], None]) -> None:
        self.loaded: dict[int, _Ensemble] = {}
        self._calling = calling
        self._loader = loader
        self._report = report
        self._closing: set[asyncio.Task[None]] = set()

    async def load(self, build: Build) -> None:
        """What does not depend on its members. Raises LoadFailed."""
        with as_load_failure(build):
            declared = declared_signature(build.config)
            public = public_signature(declared, build.config)
            task = await asyncio.to_thread(
                self._loader.load_task, build.path, public, {}, build.config
            )
            own = await asyncio.to_thread(folder_fingerprint, build, build.path.parent)
        self.loaded[build.serial] = _Ensemble(build, declared, task, own)

    async def try_out(self, build: Build) -> Model:
        """A new one must fit the members that serve, and run its samples. Raises LoadFailed."""
        ensemble, lineup = self.loaded[build.serial], self._calling.registry.lineup
        self._link(ensemble, [lineup.get(it.model, it.version) for it in build.config.ensemble])
        if (model := ensemble.model) is None:
            raise LoadFailed(ensemble.problem)
        model.begin_lease()
        try:
            with as_load_failure(build):
                await warm_up_on_samples(model, self._loader.values)
        finally:
            model.end_lease()
        ensemble.public_example = model.info.public_example
        return model

    def follow(
        self, wanted: control.Wanted, others: Sequence[Model]
    ) -> tuple[Sequence[Model], Sequence[VersionStatus]]:
        """The ensembles that can serve beside those models, and the statuses that then hold."""
        serials = {build.serial for build in (*wanted.serving, *wanted.staged)}
        for serial in self.loaded.keys() - serials:
            self._unlink(self.loaded.pop(serial))
        serving = [self.loaded[it.serial] for it in wanted.serving if it.serial in self.loaded]
        if not serving:
            return (), wanted.statuses
        self._link_all(serving, others, routings_of(wanted.statuses))
        # A new worker may only not have come to a member yet.
        is_complete, own = len(serving) + len(others) == len(wanted.serving), {}
        for each in serving:
            build = each.build
            own[build.name, build.version] = each
            if is_complete and each.problem != each.told_problem:
                each.told_problem = each.problem
                self._report(control.Linked(build.serial, each.problem))

        def as_here(status: VersionStatus) -> VersionStatus:
            each = own.get((status.name, status.version))
            if each is None or (each.model and status.state is State.READY):
                return status
            state = State.READY if each.model else State.FAILED if is_complete else State.LOADING
            return dataclasses.replace(status, state=state, reason=each.problem)

        return [each.model for each in serving if each.model], list(map(as_here, wanted.statuses))

    def _link_all(
        self, serving: Sequence[_Ensemble], others: Sequence[Model], routings: dict[str, Routing]
    ) -> None:
        """Those that are members of others come first."""
        ready: dict[str, dict[int, Model]] = defaultdict(dict)
        for model in others:
            ready[model.info.name][model.info.version] = model
        unlinked, lineup = defaultdict(list), Lineup(ready, routings)
        for each in serving:
            unlinked[each.build.name].append(each)

        def link(name: str) -> None:
            for ensemble in unlinked.pop(name, ()):
                steps = ensemble.build.config.ensemble
                for step in steps:
                    link(step.model)
                self._link(ensemble, [lineup.get(step.model, step.version) for step in steps])
                if ensemble.model:
                    ready[name][ensemble.build.version] = ensemble.model

        for name in list(unlinked):
            link(name)

    def _link(self, ensemble: _Ensemble, members: Sequence[Model | None]) -> None:
        if members == ensemble.members:
            return
        self._unlink(ensemble)
        ensemble.members = members
        try:
            with as_load_failure(ensemble.build):
                present = _all_present(ensemble.build.config.ensemble, members)
                ensemble.model, ensemble.problem = self._model(ensemble, present), ""
        except LoadFailed as error:
            ensemble.problem = str(error)

    def _unlink(self, ensemble: _Ensemble) -> None:
        if ensemble.model:
            self._closing.add(task := asyncio.create_task(ensemble.model.close()))
            task.add_done_callback(self._closing.discard)
        ensemble.model = None

    def _model(self, ensemble: _Ensemble, members: Sequence[Model]) -> Model:
        config, infos = ensemble.build.config, [member.info for member in members]
        plan = Plan(ensemble.declared, config, members)
        if len(keepers := _state_keepers(members)) > len(set(keepers)):
            raise LoadFailed("two of its steps run the same model with state, in one sequence")

        async def release() -> None:
            for member in members:
                member.end_lease()

        model = declared_model(
            *(ensemble.build, plan.signature, ensemble.task, self._loader.values),
            fingerprint=joined_fingerprint([ensemble.fingerprint, *(i.fingerprint for i in infos)]),
            running={"steps": [{"model": info.name, "version": info.version} for info in infos]},
            batching=BatchingVerdict(config.batching.mode, reason=_BATCHING),
            queue=EnsembleQueue(plan, self._calling, config, self._loader.default_queue_bytes),
            release=release,
        )
        example = ensemble.public_example or model.public_example(None)
        model.info = dataclasses.replace(
            model.info, public_example=example, has_state=bool(plan.stateful)
        )
        model.warnings += plan.warnings()
        for member in members:
            member.begin_lease()
        return model


def _state_keepers(members: Iterable[Model]) -> list[Model]:
    keepers = []
    for member in members:
        if isinstance(member.scheduler, EnsembleQueue):
            keepers += _state_keepers(member.scheduler.plan.members.values())
        elif member.info.has_state:
            keepers.append(member)
    return keepers


def _all_present(steps: Sequence[Step], members: Sequence[Model | None]) -> list[Model]:
    for number, (step, member) in enumerate(zip(steps, members, strict=True), 1):
        if member is None:
            raise LoadFailed(f"{step_label(number, step)} is not ready")
    return list(filter(None, members))
