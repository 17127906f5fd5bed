"""What a model's release says about the version that a request gets. Pure."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterable
from hashlib import blake2b

from onnxserve.control.messages import Role, VersionStatus

_random = random.Random()  # The program around an engine may have seeded the shared one.


class Routing:
    """Versions are text here, as they are in requests."""

    def __init__(self, name: str, roles: dict[int, Role]) -> None:
        self.name = name
        self.labels = {label: str(at) for at, role in roles.items() for label in role.labels}
        self.shadow = next((at for at, role in roles.items() if role.is_shadow), None)
        ranked = sorted(((role.share, at) for at, role in roles.items()), reverse=True)
        self.shares = {str(at): share for share, at in ranked if share}  # Largest first.
        self.is_split = len(self.shares) > 1
        self.named = {*self.labels, *(str(at) for at, role in roles.items() if role != Role())}
        self._versions = list(self.shares)
        self._bounds = list(itertools.accumulate(self.shares.values()))
        self._seeded = [
            (version, share, blake2b(f"{name}/{version}/".encode(), digest_size=8))
            for version, share in self.shares.items()
        ]

    def draw(self, count: int) -> list[str]:
        return _random.choices(self._versions, cum_weights=self._bounds, k=count)

    def version_of_key(self, key: bytes) -> str:
        """By weighted rendezvous hashing, which needs no memory of earlier shares.

        Each version has a waiting time for the key, which its share shortens, and the first wins.
        Replicas of different releases of this server must agree, so this may never change.
        """
        first, least = "", math.inf
        for version, share, seeded in self._seeded:
            hasher = seeded.copy()
            hasher.update(key)
            wait = -math.log((int.from_bytes(hasher.digest(), "big") + 1) / 2**64) / share
            if wait < least:
                first, least = version, wait
        return first


def routings_of(statuses: Iterable[VersionStatus]) -> dict[str, Routing]:
    """By name, for the models that have a release."""
    roles: dict[str, dict[int, Role]] = defaultdict(dict)
    for status in statuses:
        if status.role:
            roles[status.name][status.version] = status.role
    return {name: Routing(name, own) for name, own in roles.items()}
