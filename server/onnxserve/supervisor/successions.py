"""Compares a version that has just loaded with the one whose requests it would get."""

import contextlib
from collections.abc import Awaitable, Callable

from onnxserve.config.model_config import ModelConfig
from onnxserve.control.interface import Interface, breaking_changes
from onnxserve.core.errors import HeldBack, LoadFailed, MachineFault
from onnxserve.supervisor.model_record import ModelRecord
from onnxserve.supervisor.release_state import described

# Loads a version without serving it. Raises LoadFailed.
LookAt = Callable[[ModelRecord, int], Awaitable[Interface]]

_WAY_OUT = "`breaking_changes: warn` in its own config lets it through"


async def check_succession(
    record: ModelRecord, version: int, config: ModelConfig, new: Interface, look_at: LookAt
) -> str:
    """A warning, or nothing. Raises HeldBack if the config says so, and it would take over."""
    state, holds = record.release, config.breaking_changes == "hold"
    takes_over = not state.target.traffic and version != state.target.shadow
    main = state.main if state.main in record.serving else None
    for number in (version, *([main] if main and main < version else [])):
        old = record.serving.get(number)
        if old and (changes := breaking_changes(old.announcement.interface, new)):
            if holds and (takes_over or number == version):
                raise _held_back(number, changes)
            return described(number, changes)
    if not (holds and takes_over) or version < (main or 0):
        return ""
    if main is None:
        if breach := await _breach_on_disk(record, version, new, look_at):
            raise _held_back(*breach)
        return ""
    with contextlib.suppress(MachineFault):  # It is not refused for the sake of a warning.
        if breach := await _breach_on_disk(record, version, new, look_at):
            return f"a restart would hold it back, as {described(*breach)}; {_WAY_OUT}"
    return ""


async def _breach_on_disk(
    record: ModelRecord, version: int, new: Interface, look_at: LookAt
) -> tuple[int, list[str]] | None:
    """The older version whose callers it would break, and how.

    At a start nothing says which one served last. So they are judged as if they had arrived one
    by one, from the last that could not be held, and every replica comes to the same end.
    """
    if (listing := record.listing) is None:
        return None
    older = []
    for number in sorted(listing.versions, reverse=True):
        is_eligible = number in listing.policy.specific or not listing.policy.specific
        if number >= version or number == record.release.target.shadow or not is_eligible:
            continue
        if interface := await _interface_of(record, number, look_at):
            older.append((number, interface))
            if listing.versions[number].config.breaking_changes != "hold":
                break
    if not older:
        return None
    last_number, last = older.pop()
    for number, interface in reversed(older):
        if not breaking_changes(last, interface):
            last_number, last = number, interface
    return (last_number, changes) if (changes := breaking_changes(last, new)) else None


async def _interface_of(record: ModelRecord, version: int, look_at: LookAt) -> Interface | None:
    """None for one that does not load. Raises MachineFault."""
    key, served = record.keys.get(version), record.serving.get(version)
    if served and served.key == key:
        interface = served.announcement.interface
    else:
        try:
            interface = record.release.interfaces.get(key or "") or await look_at(record, version)
        except MachineFault:
            raise
        except LoadFailed:
            return None
    if key:
        record.release.interfaces[key] = interface
    return interface


def _held_back(old_version: int, changes: list[str]) -> HeldBack:
    return HeldBack(f"it is held back, as {described(old_version, changes)}; {_WAY_OUT}")
