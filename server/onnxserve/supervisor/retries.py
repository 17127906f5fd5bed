"""Tries again the loads whose failure was not the model's own."""

import asyncio
from collections.abc import Callable, Mapping

from onnxserve.config.model_config import ModelConfig
from onnxserve.supervisor import members
from onnxserve.supervisor.model_record import ModelRecord

# The delay doubles each time.
_FIRST_DELAY_S = 0.5
_MAX_DELAY_S = 60.0


class Retries:
    def __init__(
        self, records: Mapping[str, ModelRecord], converge: Callable[[ModelRecord], None]
    ) -> None:
        self._records, self._converge = records, converge
        self._planned: dict[str, tuple[asyncio.TimerHandle, float]] = {}  # With the delay.
        # By name and key, the ensembles that have failed: each one's config, and its members then.
        self._failed_ensembles: dict[tuple[str, str], tuple[ModelConfig, list[object]]] = {}

    def plan(self, record: ModelRecord) -> float | None:
        """Call it after each attempt. Gives the delay before the next, if one is due."""
        timer, delay_s = self._planned.pop(record.name, (None, 0.0))
        is_due = record.machine_faults() and not record.is_unloaded
        if timer and is_due and record.is_on_demand and not timer.cancelled():
            # Requests bring a model here without a new try, and must not put that off.
            self._planned[record.name] = (timer, delay_s)
            return delay_s
        if timer:
            timer.cancel()
        if not is_due:
            return None
        delay_s = min(max(2 * delay_s, _FIRST_DELAY_S), _MAX_DELAY_S)
        timer = asyncio.get_running_loop().call_later(delay_s, self._retry, record)
        self._planned[record.name] = (timer, delay_s)
        return delay_s

    def note_failed_ensemble(
        self, name: str, key: str, config: ModelConfig, member_serials: list[object]
    ) -> None:
        self._failed_ensembles[name, key] = config, member_serials

    def review_ensembles(self) -> None:
        """Tries those again whose members have changed since they failed."""
        for (name, key), (config, serials) in list(self._failed_ensembles.items()):
            record = self._records.get(name)
            if record is None or key not in record.failures:
                del self._failed_ensembles[name, key]
            elif members.member_serials(config, self._records) != serials:
                del self._failed_ensembles[name, key], record.failures[key]
                self._converge(record)

    def _retry(self, record: ModelRecord) -> None:
        if planned := self._planned.get(record.name):
            planned[0].cancel()  # Marks it as spent.
        record.retrying = set(record.machine_faults())
        self._converge(record)
