"""What `release.yaml` says: a model's labels, the shares of its traffic, and its shadow."""

import difflib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxserve.config.checks import ConfigError, Refusal, known_keys, wrong
from onnxserve.core.errors import quoted
from onnxserve.core.names import LABEL_PATTERN, parse_version

_KEYS = ("version_labels", "traffic", "shadow")
_MAX_ENTRIES = 100
_PERCENTAGE = re.compile(r"\s*([0-9]{1,3}(?:\.[0-9]{1,9})?)\s*%?\s*")
_TOP_KEY = re.compile(r"""^(?:- )?["']?([\w-]+)["']?:""", re.M)
# One of its keys at any depth, or a version with a share.
_SURE_SIGN = re.compile(
    r"""\b(traffic|shadow|version.?labels)["']?:|(^|[\s{,])["']?[0-9]{1,9}["']?: {1,9}[0-9]""", re.I
)
_LIKELY_KEYS = (*_KEYS, "labels", "stable", "canary", "split")


@dataclass(frozen=True, slots=True)
class Release:
    version_labels: Mapping[str, int] = field(default_factory=dict)
    traffic: Mapping[int, float] = field(default_factory=dict)  # In percent.
    shadow: int | None = None

    def answering_versions(self) -> list[int]:
        """Those whose answers callers get, with the largest share first."""
        by_share = sorted(self.traffic, key=lambda each: (self.traffic[each], each), reverse=True)
        return list(dict.fromkeys([*by_share, *self.version_labels.values()]))

    def versions(self) -> list[int]:
        shadows = [] if self.shadow is None else [self.shadow]
        return list(dict.fromkeys([*self.answering_versions(), *shadows]))

    def as_json(self) -> dict[str, Any]:
        return {
            "version_labels": dict(self.version_labels),
            "traffic": {str(version): share for version, share in self.traffic.items()},
            "shadow": self.shadow,
        }


NO_RELEASE = Release()


def is_foreign(text: str) -> bool:
    """Whether it is clearly another program's file, and no release with a mistake in it.

    The text is not parsed, since a template or several documents would not parse.
    """
    keys = {key.lower() for key in _TOP_KEY.findall(text)}
    likely = [key for key in keys if difflib.get_close_matches(key, _LIKELY_KEYS, cutoff=0.7)]
    return 2 * len(likely) < len(keys) and not _SURE_SIGN.search(text)


def read_release(document: Any) -> Release:
    """From YAML or JSON. Raises ConfigError."""
    try:
        given = known_keys(_KEYS, {} if document is None else document)
    except Refusal as refusal:
        if refusal.key is None:
            raise wrong("the release", document, refusal.text) from None
        raise ConfigError(refusal.text.format(quoted(refusal.key))) from None
    release = Release(
        _labels(given.get("version_labels", {})),
        _traffic(given.get("traffic", {})),
        _version("shadow", given["shadow"]) if "shadow" in given else None,
    )
    if release.shadow is not None and release.traffic.get(release.shadow):
        raise ConfigError(f"version {release.shadow} cannot both be the shadow and have traffic")
    return release


def _labels(given: Any) -> dict[str, int]:
    labels = {}
    for label, version in _mapping("version_labels", given, "{stable: 1, canary: 2}").items():
        if not (isinstance(label, str) and re.fullmatch(LABEL_PATTERN, label)):
            expected = "a letter, and then up to 62 letters, digits, dots, dashes or underscores"
            raise wrong("a label", label, expected)
        labels[label] = _version(f"version_labels.{label}", version)
    return dict(sorted(labels.items()))


def _traffic(given: Any) -> dict[int, float]:
    """The total is checked, so that `{2: 10}` cannot give a canary everything."""
    traffic: dict[int, float] = {}
    for written, share in _mapping("traffic", given, "{1: 90, 2: 10}").items():
        if (version := _version("a key of traffic", written)) in traffic:
            raise ConfigError(f"traffic has version {version} twice")
        if isinstance(share, str) and (match := _PERCENTAGE.fullmatch(share)):
            share = float(match[1])
        if type(share) not in (int, float) or not 0 <= share <= 100:
            raise wrong(f"traffic.{version}", share, "a percentage from 0 to 100")
        traffic[version] = int(share) if share == int(share) else share
    if traffic and not math.isclose(total := sum(traffic.values()), 100):
        raise ConfigError(f"the shares of traffic add up to {total:.10g}; expected 100")
    return dict(sorted(traffic.items()))


def _mapping(key: str, given: Any, example: str) -> dict[Any, Any]:
    if not isinstance(given, dict):
        raise wrong(key, given, f"a mapping such as {example}")
    if len(given) > _MAX_ENTRIES:
        raise ConfigError(f"{key} has {len(given)} entries; the limit is {_MAX_ENTRIES}")
    return given


def _version(key: str, given: Any) -> int:
    if type(given) not in (int, str) or not (version := parse_version(str(given))):
        raise wrong(key, given, "a version, which is a whole number of 1 or more")
    return version
