"""The next step for one model, as a pure function of what is on disk and what serves."""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass

from onnxserve.config.model_config import VersionPolicy


@dataclass(frozen=True, slots=True)
class Load:
    version: int


@dataclass(frozen=True, slots=True)
class Unload:
    version: int


def next_step(
    policy: VersionPolicy,
    present: Mapping[int, str],
    serving: Mapping[int, str],
    failed: Container[str],
    named: Sequence[int] = (),
    shadow: int | None = None,
) -> Load | Unload | None:
    """`present` and `serving` give each version's key; `failed` holds the keys that did not load.

    Loads come before unloads, and nothing is unloaded for the sake of a version that failed. The
    versions `named` by a release come first and stay, but its `shadow` is loaded last.
    """
    usable = [number for number, key in present.items() if key not in failed or number in serving]
    chosen = select(policy, [number for number in usable if number != shadow])
    wanted = sorted([*named, *chosen], key=lambda number: number == shadow)
    for number in filter(present.__contains__, wanted):
        if present[number] != serving.get(number) and present[number] not in failed:
            return Load(number)
    if present and not chosen:
        return None
    return next((Unload(number) for number in sorted(serving) if number not in wanted), None)


def select(policy: VersionPolicy, versions: Collection[int]) -> list[int]:
    """Highest first."""
    ordered = sorted(versions, reverse=True)
    if policy.specific:
        return [number for number in ordered if number in policy.specific]
    return ordered[: policy.latest]
