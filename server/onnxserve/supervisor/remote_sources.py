"""Opens the sources that are on the hub or in buckets, and follows those in buckets.

Whatever waits for the network does so in threads of its own, so that neither the catalog's thread
nor the event loop ever does.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from onnxserve.config.settings import Settings
from onnxserve.core.errors import CacheFull, MachineFault, StartupFailed, Unavailable, is_disk_full
from onnxserve.repository import hub, sources
from onnxserve.repository.buckets.address import Objects, parse_address
from onnxserve.repository.buckets.bucket import Bucket
from onnxserve.repository.buckets.downloads import Downloads
from onnxserve.repository.buckets.failures import BucketFailed, ObjectChanged
from onnxserve.repository.listing import Version
from onnxserve.repository.sources import RemoteSource
from onnxserve.supervisor.model_record import ModelRecord
from onnxserve.supervisor.rollout import Rollout

log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_DOWNLOADS_AT_ONCE = 8
_FIRST_RETRY_S, _MAX_RETRY_S = 0.5, 15.0
_TIDY_PAUSE_S = 2.0


class _Followed:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self.lock = asyncio.Lock()  # One look at a time.
        self.must_look = asyncio.Event()
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="bucket")
        self.said: set[str] = set()

    async def run(self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self.thread, work, *arguments)


class RemoteSources:
    def __init__(self, settings: Settings, rollout: Rollout) -> None:
        self.is_open = not rollout.catalog.sources.remote
        self._settings = settings
        self._is_polled = settings.bucket_interval_s > 0
        self._rollout = rollout
        self._catalog = rollout.catalog
        self._followed: list[_Followed] = []
        self._threads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, thread_name_prefix="download")
        self._executors = [self._threads]
        self._may_be_crowded = asyncio.Event()
        rollout.download = self.download

    @functools.cached_property
    def _downloads(self) -> Downloads:
        return Downloads(self._rollout.cache.folder, self._settings.max_cache_bytes)

    async def open(self, is_patient: bool) -> None:
        """Adds them to the catalog's sources. Raises StartupFailed.

        If it `is_patient`, it waits out a bucket's outage.
        """
        for source in self._catalog.sources.remote:
            if source.location.startswith(hub.SCHEME):
                found = await self._run(sources.with_hub_model, self._catalog.sources, source)
                self._catalog.sources = found
                continue
            try:
                await self._open_bucket(source, is_patient)
            except OSError as error:
                raise StartupFailed(_cannot_keep(source.location, error)) from None
        self.is_open = True

    def close(self) -> None:
        """Blocks until the listings and downloads that are under way have ended."""
        for each in self._executors:
            each.shutdown(cancel_futures=True)

    async def follow(self) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for each in self._followed if self._is_polled else ():
                tasks.create_task(self._follow(each))
            if self._followed:
                tasks.create_task(self._keep_tidy())

    async def look_now(self, name: str) -> None:
        """Takes that model as it stands, and the members that it lacks if it is an ensemble.

        Raises Unavailable if its bucket cannot be listed.
        """
        records, names = self._rollout.records, [name]
        for each in names if self._followed else ():
            await self._look_for(each)
            listing = records[each].listing if each in records else None
            versions = listing.versions.values() if listing else ()
            members = {step.model for own in versions for step in own.config.ensemble} - set(names)
            names += [own for own in members if not (own in records and records[own].serving)]

    async def _look_for(self, name: str) -> None:
        record = self._rollout.records.get(name)
        path = record.listing.place.path if record and record.listing else None
        for each in self._followed:
            mirror = each.bucket.mirror
            if mirror.key_of(path) is not None if path else not mirror.is_one_model:
                problem = await self._look(each, name)
                if each.bucket.settling.wait_s() is not None:
                    each.must_look.set()
                if problem and path:
                    raise Unavailable(problem)

    async def download(self, record: ModelRecord, version: int) -> None:
        """Gets what the mirror lacks of that version, and lists it again. Raises MachineFault."""
        key = None
        # The graph says which other files it needs, so a new listing may lack more.
        while record.listing and record.keys.get(version) not in (None, key):
            key, listed = record.keys[version], record.listing.versions[version]
            if followed := self._holder_of(listed.files.path):
                await self._download(followed, record, listed)

    async def _download(self, followed: _Followed, record: ModelRecord, listed: Version) -> None:
        bucket, mirror = followed.bucket, followed.bucket.mirror
        keys = list(filter(None, map(mirror.key_of, listed.paths())))
        if bucket.seek(keys) and (problem := await self._look(followed, record.name)):
            raise MachineFault(problem)
        objects = mirror.objects
        absent = {k: objects[k] for k in keys if k in objects and not mirror.is_downloaded(k)}
        try:
            await self._fetch(bucket, absent)
            is_whole = await self._rollout.on_disk(self._link, bucket, absent, record.name)
            if absent or not await self._rollout.on_disk(listed.files.is_current):
                await self._rollout.look_at(record.name)
        except BucketFailed as failure:
            if isinstance(failure, ObjectChanged):
                await self._catch_up(followed, record.name)
            raise MachineFault(str(failure)) from None
        except OSError as error:
            kind = CacheFull if is_disk_full(error) else MachineFault
            raise kind(_cannot_keep(str(bucket.address), error)) from None
        if not is_whole:
            await self._catch_up(followed, record.name)
            raise MachineFault("its downloads were deleted from the cache")

    async def _catch_up(self, followed: _Followed, name: str) -> None:
        """Trying again is of no use until the mirror is as the bucket is."""
        if self._is_polled:
            followed.must_look.set()
        else:
            await self._look(followed, name)

    async def _open_bucket(self, source: RemoteSource, is_patient: bool) -> None:
        settings, delay_s = self._settings, _FIRST_RETRY_S
        address = parse_address(source.location)
        checks_digests = settings.bucket_checksums == "on"
        followed = _Followed(
            Bucket(address, self._downloads, settings.bucket_quiet_time_s, checks_digests)
        )
        self._executors.append(followed.thread)
        bucket = followed.bucket
        while True:
            try:
                if opened := await self._first_look(followed, source):
                    break
                if not is_patient and bucket.settling.waits:
                    raise StartupFailed(bucket.settling.waits[0])
                self._report(followed)
            except BucketFailed as failure:
                if not (is_patient and failure.may_pass):
                    raise StartupFailed(str(failure)) from None
                log.warning("%s; trying again in %g s", failure, delay_s)
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, _MAX_RETRY_S)
        bucket.settling.is_starting = False
        self._catalog.sources = opened
        self._followed.append(followed)
        self._report(followed)

    async def _first_look(
        self, followed: _Followed, source: RemoteSource
    ) -> sources.Sources | None:
        """None if it is one model, and that is still arriving."""
        bucket, mirror, settling = followed.bucket, followed.bucket.mirror, followed.bucket.settling
        found = await followed.run(bucket.find, not source.is_repository)
        if not (found or source.is_repository):
            raise StartupFailed(
                f"there is nothing at {bucket.address}; check the address, or give it as "
                "--model-repository to wait for models there"
            )
        await followed.run(settling.choose, {}, found)
        if (wait_s := settling.wait_s()) is not None:
            log.info("%s was written to just now; waiting %.1f s for more", bucket.address, wait_s)
            await asyncio.sleep(wait_s)
            found = await followed.run(bucket.list_objects)
        whole = await followed.run(bucket.with_settings, {}, found)
        if bucket.seeks_more:
            return await self._first_look(followed, source)
        if failure := next((each for each in bucket.failures if each.may_pass), None):
            raise failure
        # The catalog does not read it yet. Only all of it tells a model from a repository.
        await followed.run(mirror.write, whole)
        if bucket.failures and not source.is_repository:
            raise bucket.failures[0]
        opened = await followed.run(sources.with_mirror, self._catalog.sources, source, mirror)
        chosen = await followed.run(settling.choose, {}, whole)
        await followed.run(mirror.write, chosen)
        has_model = any(key.endswith((".onnx", ".py")) for key in chosen)
        return None if mirror.is_one_model and chosen != whole and not has_model else opened

    async def _follow(self, followed: _Followed) -> None:
        interval_s, failed = self._settings.bucket_interval_s, False
        while True:
            wait_s = None if failed else followed.bucket.settling.wait_s()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(
                    interval_s if wait_s is None else min(wait_s, interval_s)
                ):
                    await followed.must_look.wait()
            followed.must_look.clear()
            try:
                failed = bool(await self._look(followed))
            except Exception:  # Nothing in a bucket may end the server.
                failed = True
                log.exception("looking at %s failed", followed.bucket.address)

    async def _look(self, followed: _Followed, trusted_name: str | None = None) -> str:
        """Takes in a bucket's changes, or says why it cannot. Then all stays as it was."""
        bucket, mirror, problem = followed.bucket, followed.bucket.mirror, ""
        async with followed.lock:
            try:
                objects = await followed.run(bucket.look, trusted_name, not self._is_polled)
                changed = await self._rollout.on_disk(mirror.write, objects, bucket.settings_keys)
            except BucketFailed as failure:
                problem = str(failure)
            except OSError as error:
                problem = _cannot_keep(str(bucket.address), error)
            self._report(followed, problem)
        if not problem and trusted_name:
            await self._rollout.look_at(trusted_name)
        if not problem and changed and self._is_polled:
            await self._rollout.look(is_trusted=lambda name: self._is_among(bucket, name, changed))
        self._may_be_crowded.set()
        return problem

    def _is_among(self, bucket: Bucket, name: str, models: set[str]) -> bool:
        mirror = bucket.mirror
        if not mirror.is_one_model:
            return mirror.model_named(name) in models
        named = self._catalog.sources.models
        return any(each.name == name and mirror.key_of(each.path) is not None for each in named)

    def _report(self, followed: _Followed, problem: str = "") -> None:
        """Each thing once, for as long as it stays so."""
        bucket, mirror = followed.bucket, followed.bucket.mirror
        problems = [problem] if problem else list(map(str, bucket.failures))
        if mirror.problems and not problems:
            log.info("%s can be read again", bucket.address)
        mirror.problems, mirror.warnings = problems, [*bucket.remarks, *bucket.settling.waits]
        messages = [f"{each}; what was serving serves on" for each in problems] + mirror.warnings
        for message in messages:
            if message not in followed.said:
                log.warning("%s", message)
        followed.said = set(messages)

    async def _fetch(self, bucket: Bucket, objects: Objects) -> None:
        if not objects:
            return
        self._may_be_crowded.set()
        # With room for the private copy too.
        needed_bytes = 2 * sum(each.size_bytes for each in objects.values())
        await self._run(self._downloads.claim)
        if await self._run(self._downloads.free_bytes) < needed_bytes:
            await self._rollout.on_disk(self._rollout.cache.make_room, needed_bytes)
            await self._tidy(needed_bytes)
        fetches = [self._run(bucket.fetch, key, each) for key, each in objects.items()]
        # All of them, so that a retry does not begin again what is still coming.
        for outcome in await asyncio.gather(*fetches, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    @staticmethod
    def _link(bucket: Bucket, objects: Objects, name: str) -> bool:
        """Whether all is as it should be."""
        mirror = bucket.mirror
        mirror.link(objects)
        current = (key for key, listed in objects.items() if mirror.objects.get(key) == listed)
        return all(map(mirror.is_downloaded, current)) and mirror.is_whole(name)

    async def _keep_tidy(self) -> None:
        while True:
            if self._downloads.is_crowded():
                with contextlib.suppress(OSError):  # Somebody else is deleting too.
                    await self._tidy()
            await self._may_be_crowded.wait()
            await asyncio.sleep(_TIDY_PAUSE_S)
            self._may_be_crowded.clear()

    async def _tidy(self, needed_bytes: int = 0) -> None:
        versions = list(self._versions_in_use())

        def tidy() -> None:
            in_use: set[Path] = set()
            paths = [path for each in versions for path in each.paths()]
            for bucket in (each.bucket for each in self._followed):
                keys = filter(None, map(bucket.mirror.key_of, paths))
                in_use.update(bucket.mirror.downloads_of((*keys, *bucket.settings_keys)))
            if self._downloads.tidy(in_use, needed_bytes):
                for each in self._followed:  # Placeholders take the place of what has gone.
                    each.bucket.mirror.write(each.bucket.mirror.objects)

        await self._rollout.on_disk(tidy)

    def _versions_in_use(self) -> Iterator[Version]:
        """One that has failed counts, or it would be downloaded and tried again and again."""
        for record in self._rollout.records.values():
            versions: Iterable[tuple[int, Version]] = (
                record.listing.versions.items() if record.listing else ()
            )
            for number, version in versions:
                is_held = number in record.serving or number == record.loading_version
                if is_held or record.keys[number] in record.failures:
                    yield version

    def _holder_of(self, path: Path) -> _Followed | None:
        return next((e for e in self._followed if e.bucket.mirror.key_of(path) is not None), None)

    async def _run(self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


def _cannot_keep(address: str, error: OSError) -> str:
    if is_disk_full(error):
        return f"the disk of the cache (--cache-dir) has no room for the files of {address}"
    return f"the files of {address} cannot be kept in the cache: {error.strerror}"
