"""The versions that served at one moment, for a request that finds its models as it goes."""

from collections.abc import Mapping

from onnxserve.models.model import Model


class Lineup:
    """None of its models is closed while it is held. For the event loop only."""

    def __init__(self, ready: Mapping[str, Mapping[int, Model]]) -> None:
        self._ready = ready
        self._holder_count = 0
        self._leased: list[Model] = []

    def get(self, name: str, version: int | None) -> Model | None:
        """Without a version, the highest."""
        versions = self._ready.get(name, {})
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
