"""What an ensemble's load needs of the other models. Pure."""

from collections.abc import Iterator, Mapping

from onnxserve.config.model_config import ModelConfig
from onnxserve.config.pipelines import step_label
from onnxserve.core.errors import LoadFailed, quoted
from onnxserve.supervisor.model_record import ModelRecord

Records = Mapping[str, ModelRecord]


def member_serials(config: ModelConfig, records: Records) -> list[object]:
    """It changes whenever an ensemble that failed is worth another try."""
    members = list(filter(None, (records.get(step.model) for step in config.ensemble)))
    if any(each.is_on_demand for each in members):  # Their builds come and go with no change.
        return [(each.listing, each.is_unloaded, set(each.failures)) for each in members]
    return [
        (served.build.serial, record.link_problems.get(served.build.serial, ""))
        for record in members
        for served in record.serving.values()
    ]


def refuse_cycle(name: str, config: ModelConfig, records: Records) -> None:
    """Through the ensembles that serve, and those that are loading. Raises LoadFailed."""
    paths, seen = [[name, step.model] for step in config.ensemble], set()
    while paths:
        path = paths.pop()
        if path[-1] == name:
            raise LoadFailed(f"ensembles form a cycle: {' runs '.join(map(quoted, path))}")
        if path[-1] not in seen and (record := records.get(path[-1])):
            seen.add(path[-1])
            paths += [[*path, member] for member in members_of(record)]


def require_members(config: ModelConfig, records: Records) -> None:
    """Raises LoadFailed."""
    for number, step in enumerate(config.ensemble, 1):
        label, record = step_label(number, step), records.get(step.model)
        if record is None or not (record.listing or record.serving):
            advice = "; name the folder that holds it and its members" if len(records) < 2 else ""
            raise LoadFailed(f"{label} does not exist{advice}")
        ready = record.ready_versions()
        if not ready or step.version not in (None, *ready):
            serving = f"the versions that serve are {sorted(ready)}" if ready else "it is unloaded"
            raise LoadFailed(f"{label} is not ready: {'; '.join(record.problems()) or serving}")


def members_of(record: ModelRecord) -> Iterator[str]:
    configs = [served.build.config for served in record.serving.values()]
    if record.listing and record.loading_version in record.listing.versions:
        configs.append(record.listing.versions[record.loading_version or 0].config)
    return (step.model for config in configs for step in config.ensemble)
