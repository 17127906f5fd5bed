"""Which workers hold each model, where models are loaded on demand.

Each worker decides by itself what it loads and evicts. A model that any of them holds is rolled
out as every model otherwise is, to its holders alone. One that none holds is only listed.
"""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from onnxserve.repository.catalog import MIN_SETTLE_S
from onnxserve.supervisor import members
from onnxserve.supervisor.fleet import Fleet
from onnxserve.supervisor.ledger import Ledger
from onnxserve.supervisor.model_record import EVERY_WORKER, ModelRecord

if TYPE_CHECKING:
    from onnxserve.supervisor.rollout import Rollout

log = logging.getLogger(__name__)


class Holds:
    """Workers go by their pids."""

    def __init__(
        self, rollout: "Rollout", fleet: Fleet, ledger: Ledger, pinned_names: Collection[str]
    ) -> None:
        """`pinned_names` are from the command line."""
        self.starting: dict[str, asyncio.Task[None]] = {}
        self._rollout, self._records = rollout, rollout.records
        self._fleet, self._ledger = fleet, ledger
        self._pinned_names = pinned_names
        self._pinned: set[str] = set()
        self._everywhere: set[str] = set()  # Those, and the members of pinned ensembles.
        self._users: dict[str, set[str]] = defaultdict(set)  # Ensembles that have run a model.
        self._managed: list[str] = []
        self._checking: set[asyncio.Task[None]] = set()

    def hold(self, name: str, pids: Iterable[int]) -> None:
        record = self._records.get(name)
        if record is None or not (new := set(pids) - record.holders):
            return
        if not record.holders:
            self.start(record)
        record.holders |= new
        self.hold_members(record)
        self._rollout.publish(name)

    def hold_everywhere(self, name: str) -> None:
        """For now: each worker may evict it again."""
        self.hold(name, (worker.pid for worker in self._fleet.workers))

    @contextlib.contextmanager
    def managing(self, name: str) -> Iterator[None]:
        """Meanwhile no worker may evict it."""
        self._managed.append(name)
        try:
            yield
        finally:
            self._managed.remove(name)

    def hold_members(self, record: ModelRecord) -> None:
        """Whoever holds an ensemble holds the models that it runs."""
        for member in set(members.members_of(record)):
            self._users[member].add(record.name)
            self.hold(member, record.holders)
            if EVERY_WORKER in record.holders:
                self._everywhere.add(member)

    def let_go(self, name: str, pid: int) -> None:
        """The worker hears of the model's entry again, whether or not it may."""
        record = self._records.get(name)
        builds = [served.build for served in record.serving.values()] if record else []
        if record and record.holders == {pid} and any(each.config.has_state for each in builds):
            self._checking.add(task := asyncio.create_task(self._let_go_of_state(record, pid)))
            task.add_done_callback(self._checking.discard)
            return
        if record and not self._is_needed(name, pid):
            self._remove(record, pid)
        self._fleet.tell_again(name, pid)

    def note_worker_ended(self, pid: int) -> None:
        for record in list(self._records.values()):
            self._remove(record, pid)

    def note_listing(self, record: ModelRecord) -> None:
        name, listing = record.name, record.listing
        if listing is None:
            record.holders.clear()
            self._rollout.note_holder_left(record)
            self._pinned.discard(name)
            return
        for user in filter(None, map(self._records.get, list(self._users.get(name, ())))):
            self.hold_members(user)
        if name in self._pinned_names or "*" in self._pinned_names or listing.is_pinned():
            self._pinned.add(name)
            self._everywhere.add(name)
            self.hold(name, [EVERY_WORKER])
        elif not (listing.problem or any(each.problem for each in listing.versions.values())):
            self._pinned.discard(name)  # A config that cannot be read may still say so.

    def review_pins(self) -> None:
        """What is no longer pinned stays in each worker, until that evicts it."""
        needed, waiting = set(), list(self._pinned)
        while waiting and len(self._everywhere) > len(self._pinned):
            if (name := waiting.pop()) not in needed and name in self._records:
                needed.add(name)
                waiting += members.members_of(self._records[name])
        for name in self._everywhere - self._pinned - needed:
            self._everywhere.remove(name)
            if record := self._records.get(name):
                record.holders.update(worker.pid for worker in self._fleet.workers)
                self._remove(record, EVERY_WORKER)

    def start(self, record: ModelRecord) -> None:
        """Its callers wait until it has loaded or failed."""
        if record.name not in self.starting:
            record.is_starting = True
            self.starting[record.name] = asyncio.create_task(self._start(record))

    async def _start(self, record: ModelRecord) -> None:
        """From its files as they are now, since polls come to a model that is not in use seldom."""
        rollout, name = self._rollout, record.name
        try:
            is_changing = await rollout.look_at(name, is_trusted=False)
            if is_changing and name not in rollout.catalog.being_written:
                await asyncio.sleep(MIN_SETTLE_S)
                await rollout.look_at(name, is_trusted=False)
            while record.holders:
                listing = record.listing
                rollout.converge(record)
                await self._fleet.wait_until(
                    lambda: not rollout.is_converging(name) or record.lacks_only_its_shadow()
                )
                if record.lacks_only_its_shadow() or (record.serving and not record.next_step()):
                    break
                if await rollout.look_at(name, is_trusted=False):
                    if record.serving:
                        break
                    await asyncio.sleep(MIN_SETTLE_S / 2)
                elif record.listing is listing:
                    break
        except Exception:  # Nothing on disk may end the server.
            log.exception("looking at model '%s' failed", name)
        finally:
            del self.starting[name]
            record.is_starting = False
            rollout.publish(name)
            if (successor := self._records.get(name, record)) is not record and successor.holders:
                self.start(successor)

    async def _let_go_of_state(self, record: ModelRecord, pid: int) -> None:
        processes = self._fleet.model_processes.processes_of(record.name)
        is_current = await self._ledger.refresh(processes)
        versions = [(record.name, version) for version in record.serving]
        # A sequence may have begun since an earlier report.
        may_have_sequences = not is_current or self._ledger.has_sequences(versions)
        if not (may_have_sequences or self._is_needed(record.name, pid)):
            self._remove(record, pid)
        self._fleet.tell_again(record.name, pid)

    def _is_needed(self, name: str, pid: int) -> bool:
        users = filter(None, map(self._records.get, self._users.get(name, ())))
        return name in self._managed or any(
            pid in each.holders and name in members.members_of(each) for each in users
        )

    def _remove(self, record: ModelRecord, pid: int) -> None:
        if pid in record.holders:
            record.holders.remove(pid)
            self._rollout.note_holder_left(record)
