"""Who may call what. Both transports ask here, before they read a request's body."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping, Sequence

from onnxserve.core.errors import Forbidden, Unauthenticated
from onnxserve.transports.endpoints import Access

_SCHEME = b"bearer"


class Gate:
    def __init__(self, api_keys: Iterable[str], admin_tokens: Iterable[str]) -> None:
        self.set_keys(api_keys, admin_tokens)

    def set_keys(self, api_keys: Iterable[str], admin_tokens: Iterable[str]) -> None:
        self._api_keys = [_digest(key.encode()) for key in api_keys]
        self._admin_tokens = [_digest(token.encode()) for token in admin_tokens]
        self.guarded = {Access.ADMIN, Access.KEY} if self._api_keys else {Access.ADMIN}

    def check(self, access: Access, authorization: bytes | None) -> None:
        """The admin token also opens whatever an API key does."""
        if access not in self.guarded:
            return
        scheme, _, secret = (authorization or b"").strip().partition(b" ")
        has_secret = scheme.lower() == _SCHEME and bool(secret)
        given = _digest(secret.strip())
        is_admin, is_caller = (
            _is_among(given, each) for each in (self._admin_tokens, self._api_keys)
        )
        if has_secret and (is_admin or (is_caller and access is Access.KEY)):
            return
        is_known = has_secret and (is_caller or not self._api_keys)
        if access is Access.ADMIN and not self._admin_tokens and (is_known or not self._api_keys):
            raise Forbidden("management is off; start the server with --admin-token")
        if is_known:
            raise Forbidden("this needs the admin token")
        problem = "the key is not valid" if has_secret else "a key is needed"
        raise Unauthenticated(f"{problem}; send it as `Authorization: Bearer KEY`")

    def owner_of(self, headers: Mapping[bytes, bytes]) -> bytes:
        """Tells callers apart, whichever other keys come and go. Without keys, all are one."""
        if not self._api_keys:
            return b""
        return _digest(headers.get(b"authorization", b"").strip().partition(b" ")[2].strip())


def _digest(secret: bytes) -> bytes:
    """Digests all have one length, so comparing them does not tell a key's."""
    return hashlib.sha256(secret).digest()


def _is_among(given: bytes, known: Sequence[bytes]) -> bool:
    return sum(hmac.compare_digest(given, each) for each in known) > 0
