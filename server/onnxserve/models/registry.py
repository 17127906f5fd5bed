"""The versions that this worker serves, and which one a request means."""

from onnxserve.core.control import State, VersionStatus
from onnxserve.core.errors import ModelNotFound, Unavailable, quoted, quoted_list
from onnxserve.core.names import DEFAULT_MODEL, parse_version
from onnxserve.models.model import Model


class Registry:
    """For the event loop only."""

    def __init__(self, any_name_matches: bool) -> None:
        self._any_name_matches = any_name_matches
        self._ready: dict[str, dict[int, Model]] = {}
        self._statuses: dict[str, dict[int, VersionStatus]] = {}

    def set_status(self, status: VersionStatus) -> None:
        self._statuses.setdefault(status.name, {})[status.version] = status

    def publish(self, model: Model) -> None:
        info = model.info
        self._ready.setdefault(info.name, {})[info.version] = model
        self.set_status(VersionStatus(info.name, info.version, State.READY))

    def ready_models(self) -> list[Model]:
        return [model for versions in self._ready.values() for model in versions.values()]

    def ready_names(self) -> list[str]:
        return sorted(self._ready)

    def all_statuses(self) -> list[VersionStatus]:
        return [status for versions in self._statuses.values() for status in versions.values()]

    def find(self, name: str, version: str) -> Model:
        """Empty text leaves the choice to the server. Raises ModelNotFound or Unavailable."""
        if not version and (ready := self._ready.get(name)):
            return ready[max(ready)]
        statuses = self.statuses(name, version)
        for status in statuses:
            if status.state is State.READY:
                return self._ready[status.name][status.version]
        newest = statuses[0]
        if any(status.state is State.LOADING for status in statuses):
            raise Unavailable(f"model {quoted(newest.name)} is still loading")
        raise ModelNotFound(f"model {quoted(newest.name)} failed to load: {newest.reason}")

    def statuses(self, name: str, version: str) -> list[VersionStatus]:
        """Of the one version or of all, highest first. Raises ModelNotFound."""
        if self._any_name_matches:
            name, version = DEFAULT_MODEL, ""
        name = name or self._unnamed_model()
        versions = self._statuses.get(name)
        if not versions:
            choices = quoted_list(self.ready_names())
            raise ModelNotFound(f"unknown model {quoted(name)}; the models are {choices}")
        if not version:
            return [versions[number] for number in sorted(versions, reverse=True)]
        number = parse_version(version)
        if number is None or number not in versions:
            raise ModelNotFound(
                f"model {quoted(name)} has no version {quoted(version)}; "
                f"its versions are {quoted_list([str(each) for each in sorted(versions)])}"
            )
        return [versions[number]]

    def _unnamed_model(self) -> str:
        if DEFAULT_MODEL in self._statuses:
            return DEFAULT_MODEL
        if len(self._statuses) == 1:
            return next(iter(self._statuses))
        raise ModelNotFound(
            f"the request names no model, and none is called '{DEFAULT_MODEL}'; "
            f"name one of {quoted_list(sorted(self._statuses))}"
        )
