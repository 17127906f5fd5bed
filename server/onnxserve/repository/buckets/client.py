"""Lists and downloads. It is the only importer of obstore, and never writes to a bucket. Blocks."""

import contextlib
import hashlib
import http.client
import os
import re
import ssl
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from onnxserve.core.errors import quoted
from onnxserve.repository.buckets.access import Access, NoAccess, is_on, read_access
from onnxserve.repository.buckets.address import Address, Object, Objects, inside, is_path
from onnxserve.repository.buckets.failures import BucketFailed, ObjectChanged, failure_of

# Each is a file in the mirror, and is listed at every poll.
_MAX_OBJECTS = 200_000
_PAGE_OBJECTS = 1000
_CHUNK_BYTES = 2**20
_SILENCE_S = 30
# A download may take any time while bytes keep coming. One that is cut goes on where it was.
_TIMEOUTS = {"timeout": timedelta(days=1), "read_timeout": timedelta(seconds=_SILENCE_S)}
_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(minutes=4)}
_MD5 = re.compile("[0-9a-f]{32}")
# obstore escapes other characters in the key that a listing starts after.
_PLAIN_FOLDER = re.compile(r"[\w./=-]*", re.ASCII)


class _BadKey(BucketFailed):
    """obstore gives up a whole listing at a key that is no path."""

    key = ""


@dataclass(slots=True)
class Contents:
    objects: Objects = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)  # Of a listing of one level.
    bad_keys: set[str] = field(default_factory=set)
    # Nothing is known of the keys from the first of such a pair up to the second.
    gaps: list[tuple[str, str]] = field(default_factory=list)

    def may_lack(self, key: str) -> bool:
        return any(start <= key < end for start, end in self.gaps)


class Client:
    """Its methods raise BucketFailed."""

    def __init__(self, address: Address, checks_digests: bool) -> None:
        self._address = address
        self._checks_digests = checks_digests
        self._access: Access | None = None
        self._store: Any = None

    def connect(self) -> None:
        """Before each look, so that renewed credentials are taken up."""
        from obstore.store import AzureStore, GCSStore, S3Store

        scheme, action = self._address.scheme, f"cannot list {self._address}"
        try:
            access = read_access(scheme)
        except NoAccess as error:
            raise BucketFailed(f"{action}: {error}") from None
        if access != self._access:
            kind: Any = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}[scheme]
            with self._asking(action):
                self._store = kind(
                    self._address.bucket,
                    config=access.config,
                    client_options=access.client_options | _TIMEOUTS,
                    retry_config=_RETRIES,
                )
            self._access = access

    def list_all(self, folder: str) -> Contents:
        contents = Contents()
        self._add_all(contents, folder)
        return contents

    def list_level(self, folder: str) -> Contents:
        with self._asking(f"cannot list {self._address.of(folder)}"):
            level = self._store.list_with_delimiter(folder or None)
        contents = Contents(folders=set(level["common_prefixes"]))
        self._add(contents, folder, level["objects"])
        return contents

    def may_have(self, key: str) -> bool:
        """Unless the server says that there is no such object."""
        from obstore.exceptions import PermissionDeniedError

        with contextlib.suppress(BucketFailed), self._asking("cannot look"):
            try:
                self._store.head(key)
            except (FileNotFoundError, PermissionDeniedError):
                return False  # S3 answers 403 to whoever may list only a part of the bucket.
        return True

    def download(self, key: str, listed: Object, write: Callable[[bytes], object]) -> None:
        """What was written counts only if this returns."""
        action = f"cannot download {self._address.of(key)}"
        digest, size_bytes = hashlib.md5(usedforsecurity=False), 0
        for chunk in self._chunks(action, key, listed):
            if (size_bytes := size_bytes + len(chunk)) > listed.size_bytes:
                break
            digest.update(chunk)
            write(chunk)
        if size_bytes != listed.size_bytes:
            raise ObjectChanged(f"{action}: it is not the {listed.size_bytes} bytes listed", True)
        if digest.hexdigest() != listed.etag.lower() and self._has_md5(key, listed):
            raise BucketFailed(
                f"{action}: what came does not have the MD5 sum of its ETag; if this server's "
                "ETags are something else, set --bucket-checksums off",
                may_pass=True,
            )

    def _chunks(self, action: str, key: str, listed: Object) -> Iterator[bytes]:
        options = {"if_match": f'"{listed.etag}"'} if listed.etag else {}
        with self._asking(action, is_download=True):
            reply = self._store.get(key, options=options)
            if (reply.meta["e_tag"] or listed.etag).strip('"') != listed.etag and listed.etag:
                raise FileNotFoundError  # Some servers take no notice of the condition.
            yield from reply.stream(_CHUNK_BYTES)

    def _has_md5(self, key: str, listed: Object) -> bool:
        """S3 gives such an ETag, of no meaning, to what it encrypts with KMS or the owner's key."""
        import obstore

        scheme, bucket, _ = self._address
        if scheme == "az" or not (self._checks_digests and _MD5.fullmatch(listed.etag.lower())):
            return False
        if scheme == "gs":
            return True
        if bucket.endswith("--x-s3") or "AWS_SSE_CUSTOMER_KEY_BASE64" in os.environ:
            return False
        # Nobody reads under KMS without keys, and signing would ask the metadata service for some.
        if is_on("AWS_SKIP_SIGNATURE"):
            return True
        # obstore does not show the header that says so.
        with contextlib.suppress(BucketFailed, OSError, http.client.HTTPException):
            with self._asking("cannot sign"):
                url = obstore.sign(self._store, "HEAD", key, timedelta(minutes=5))
            tls = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE"))
            request = urllib.request.Request(url, method="HEAD")
            with urllib.request.urlopen(request, timeout=_SILENCE_S, context=tls) as reply:
                return "kms" not in reply.headers.get("x-amz-server-side-encryption", "")
        return True

    def _add_all(self, contents: Contents, folder: str) -> None:
        """Where a key is no path, it lists around it, so that one model does not stop all."""
        try:
            return self._add_pages(contents, folder)
        except _BadKey as error:
            contents.bad_keys.add(error.key)
            failure = error
        start = inside(folder)
        with contextlib.suppress(_BadKey):
            level = self.list_level(folder)
            contents.objects |= level.objects
            for each in sorted(level.folders):
                self._add_all(contents, each)
            return None
        with contextlib.suppress(_BadKey):
            if _PLAIN_FOLDER.fullmatch(folder):  # `.`, `..` and `/` sort before any digit.
                self._add_pages(contents, folder, after=f"{start}0")
                return contents.gaps.append((start, f"{start}0"))
        if folder == self._address.key:
            raise failure
        return contents.gaps.append((start, f"{folder}0"))

    def _add_pages(self, contents: Contents, folder: str, after: str | None = None) -> None:
        with self._asking(f"cannot list {self._address.of(folder)}"):
            for page in self._store.list(folder or None, offset=after, chunk_size=_PAGE_OBJECTS):
                self._add(contents, folder, page)

    def _add(self, contents: Contents, folder: str, entries: Iterable[Any]) -> None:
        start = inside(folder)
        for entry in entries:
            if (key := entry["path"]) == folder:  # A console's marker for the folder itself.
                continue
            if key.startswith(start) and is_path(key):
                modified_ns = round(entry["last_modified"].timestamp() * 1000) * 10**6
                etag = (entry["e_tag"] or "").strip('"')
                contents.objects[key] = Object(entry["size"], etag, modified_ns)
            else:
                contents.bad_keys.add(key)
        if len(contents.objects) + len(contents.bad_keys) > _MAX_OBJECTS:
            raise BucketFailed(
                f"{self._address} holds over {_MAX_OBJECTS} objects; give the models a folder of "
                "their own"
            )

    @contextlib.contextmanager
    def _asking(self, action: str, is_download: bool = False) -> Iterator[None]:
        from obstore.exceptions import InvalidPathError, PreconditionError

        try:
            yield
        except (BucketFailed, GeneratorExit):
            raise
        except InvalidPathError as error:
            key = found[1] if (found := re.search(r'Path "(.*?)"[: ]', str(error), re.S)) else ""
            bad = _BadKey(f"{action}: the key {quoted(key)} is no path; delete that object")
            bad.key = key
            raise bad from None
        except BaseException as error:  # A panic of the library is no Exception.
            if is_download and isinstance(error, PreconditionError | FileNotFoundError):
                raise ObjectChanged(f"{action}: it has changed since it was listed", True) from None
            self._access = None  # The library reads its own files of credentials only once.
            raise failure_of(action, error) from None
