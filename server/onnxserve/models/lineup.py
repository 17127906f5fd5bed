"""The versions that served at one moment, for a request that finds its models as it goes."""

from collections.abc import Mapping

from onnxserve.models.model import Model
from onnxserve.models.routing import Routing


class Lineup:
    """None of its models is closed while it is held. For the event loop only."""

    def __init__(
        self, ready: Mapping[str, Mapping[int, Model]], routings: Mapping[str, Routing]
    ) -> None:
        self._ready, self._routings = ready, routings
        self._holder_count = 0
        self._leased: list[Model] = []

    def get(self, name: str, version: int | None) -> Model | None:
        """Without a version, the one with the most traffic; and without a release, the highest."""
        versions = self._ready.get(name, {})
        if version is None and (routing := self._routings.get(name)):
            return versions.get(int(next(iter(routing.shares), -1)))
        return versions.get(max(versions, default=0) if version is None else version)

    def hold(self) -> None:
        """Only while it is the registry's own, or is held already."""
        self._holder_count += 1

    def release(self) -> None:
        self._holder_count -= 1
        while self._leased and not self._holder_count:
            self._leased.pop().end_lease()

    def retire(self) -> None:
        """Another takes its place."""
        if self._holder_count:
            self._leased = [model for each in self._ready.values() for model in each.values()]
            for model in self._leased:
                model.begin_lease()
