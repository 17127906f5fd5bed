"""The versions that served at one moment, for a request that finds its models as it goes."""

from collections.abc import Mapping

from onnxserve.models.model import Model
from onnxserve.models.routing import Routing


class Lineup:
    """No update closes one of its models while it is held. For the event loop only."""

    def __init__(
        self, ready: Mapping[str, Mapping[int, Model]], routings: Mapping[str, Routing]
    ) -> None:
        """Both are the registry's own, which change."""
        self.holder_count = 0
        self._ready, self._routings = ready, routings
        # Of the models that have changed since.
        self._kept: dict[str, tuple[Mapping[int, Model], Routing | None]] = {}

    def get(self, name: str, version: int | None) -> Model | None:
        """Without a version, the one with the most traffic; and without a release, the highest."""
        versions, routing = self._kept.get(name) or self._current(name)
        if version is None and routing:
            return versions.get(int(next(iter(routing.shares), -1)))
        return versions.get(max(versions, default=0) if version is None else version)

    def hold(self) -> None:
        """Only while it is the registry's own, or is held already."""
        self.holder_count += 1

    def release(self) -> None:
        self.holder_count -= 1
        while self._kept and not self.holder_count:
            _, (versions, _) = self._kept.popitem()
            for model in versions.values():
                model.end_lease()

    def keep(self, name: str) -> None:
        """While it is held, that model is about to change."""
        if name not in self._kept:
            self._kept[name] = self._current(name)
            for model in self._ready[name].values():
                model.begin_lease()

    def _current(self, name: str) -> tuple[Mapping[int, Model], Routing | None]:
        return self._ready.get(name, {}), self._routings.get(name)
