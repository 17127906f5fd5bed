"""Compares a version that has just loaded with the one whose requests it would get."""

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
    if holds and takes_over and main is None:
        await _require_a_forerunner(record, version, new, look_at)
    return ""


async def _require_a_forerunner(
    record: ModelRecord, version: int, new: Interface, look_at: LookAt
) -> None:
    """At a start nothing says which version served last, so it may take after any older one."""
    refusal = None
    for number, key in sorted(record.keys.items(), reverse=True):
        if number >= version:
            continue
        try:
            old = record.release.interfaces.get(key) or await look_at(record, number)
        except MachineFault:
            raise
        except LoadFailed:
            continue
        record.release.interfaces[key] = old
        if not (changes := breaking_changes(old, new)):
            return
        refusal = refusal or _held_back(number, changes)
    if refusal:
        raise refusal


def _held_back(old_version: int, changes: list[str]) -> HeldBack:
    return HeldBack(f"it is held back, as {described(old_version, changes)}; {_WAY_OUT}")
