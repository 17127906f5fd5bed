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
from onnxserve.models.loader import Loader, as_load_failure
from onnxserve.models.model import Model
from onnxserve.models.public_signature import public_signature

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
        self._users: dict[str, dict[int, str]] = defaultdict(dict)  # By member, then by serial.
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
        for step in build.config.ensemble:
            self._users[step.model][build.serial] = build.name

    def drop(self, serial: int) -> None:
        if ensemble := self.loaded.pop(serial, None):
            self._unlink(ensemble)
            for member in {step.model for step in ensemble.build.config.ensemble}:
                del self._users[member][serial]
                if not self._users[member]:
                    del self._users[member]

    def with_users(self, names: Iterable[str]) -> Iterable[str]:
        """Those models and the ensembles that run them, each after its own members."""
        seen, users_first = set(), []

        def visit(name: str) -> None:
            if name not in seen:
                seen.add(name)
                for user in self._users.get(name, {}).values():
                    visit(user)
                users_first.append(name)

        for name in names:
            visit(name)
        return reversed(users_first)

    async def try_out(self, build: Build) -> Model:
        """A new one must fit the members that serve, and run its samples. Raises LoadFailed."""
        self._link(ensemble := self.loaded[build.serial])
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
        self, entry: control.Entry, is_complete: bool
    ) -> tuple[Sequence[Model], Sequence[VersionStatus]]:
        """Its ensembles that fit the registry's models, and the statuses that then hold.

        Unless it `is_complete`, this worker may only not have come to a member yet.
        """
        serving = [self.loaded[it.serial] for it in entry.serving if it.serial in self.loaded]
        own = {each.build.version: each for each in serving}
        for each in serving:
            self._link(each)
            if is_complete and each.problem != each.told_problem:
                each.told_problem = each.problem
                self._report(control.Linked(each.build.serial, each.problem))

        def as_here(status: VersionStatus) -> VersionStatus:
            each = own.get(status.version)
            if each is None or (each.model and status.state is State.READY):
                return status
            state = State.READY if each.model else State.FAILED if is_complete else State.LOADING
            return dataclasses.replace(status, state=state, reason=each.problem)

        return [each.model for each in serving if each.model], list(map(as_here, entry.statuses))

    def _link(self, ensemble: _Ensemble) -> None:
        lineup = self._calling.registry.lineup
        members = [lineup.get(step.model, step.version) for step in ensemble.build.config.ensemble]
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
