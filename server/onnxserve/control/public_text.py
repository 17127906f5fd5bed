"""What callers see of text that was written for the operator, who gets all of it in the log."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from onnxserve.control.messages import VersionStatus

_WITHHELD = (
    # Why a sample fails may quote any of its values.
    (r"(sample \d+ failed(?:: node '[^']*' \(\w+\) rejected the request)?):.*", r"\1"),
    # So may a config's error, where samples are not valid YAML or stand under the wrong key.
    (r"( is) \[.*(; expected )", r"\1 a list\2"),
    (r"( is) \{.*(; expected )", r"\1 a mapping\2"),
    (r"(\bthe file is) .*(; expected )", r"\1 something else\2"),
    (r"(found duplicate key \".*?\") with value .*", r"\1"),
    (r"(found undefined alias|found undefined tag handle|a constructor for the tag) .*", r"\1"),
    (r"(\bdefaults: [^;]*? is) .*", r"\1 not a value that it takes"),
    # What Python code raises may hold anything that the code has read.
    (r"(its code raised \w+).*", r"\1"),
    # A probe for batching runs other callers' requests.
    (r"(a merged run failed):.*", r"\1"),
)
# A folder's name may hold spaces, but a slash after a space or `=` begins another path.
_FOLDERS = re.compile(r"(?<![^\s\"'(=])/(?:[^/\"':;]+(?<![ =])/)+")


def public_reason(reason: str) -> str:
    """Without values that may be real data, and with only the last part of each path."""
    for pattern, replacement in _WITHHELD:
        reason = re.sub(pattern, replacement, reason, flags=re.S)
    return _FOLDERS.sub("", reason)


def public_statuses(statuses: Iterable[VersionStatus]) -> tuple[VersionStatus, ...]:
    return tuple(map(_public_status, statuses))


def without_paths(options: Any) -> Any:
    """Of nested mappings, in which any text with a slash is taken for a path."""
    if isinstance(options, dict):
        return {key: without_paths(value) for key, value in options.items()}
    return "(a path)" if isinstance(options, str) and "/" in options else options


def _public_status(status: VersionStatus) -> VersionStatus:
    if not status.reason or (shown := public_reason(status.reason)) == status.reason:
        return status
    return dataclasses.replace(status, reason=f"{shown} (the server's log has more)")
