"""`onnxserve release`."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnxserve.cli.flags import add_flags
from onnxserve.cli.remote import JSON, Refused, Remote, model_path
from onnxserve.config.flags import flag_group, read_flags
from onnxserve.config.settings import File, Secret, Timeout
from onnxserve.core.errors import CommandFailed, printable, quoted

USAGE = "URL MODEL [--traffic SHARES] [--label LABEL=VERSION] [--shadow VERSION] [--rollback]"
EPILOG = """\
Without a change, it shows the release. A change needs the admin token, and returns once it holds.

examples:
  onnxserve release localhost:8001 spam
  onnxserve release localhost:8001 spam --traffic 1 --label stable=1 --shadow 2
  onnxserve release localhost:8001 spam --traffic 1=90,2=10 --shadow none
  onnxserve release localhost:8001 spam --rollback
"""

_NONE, _PREVIOUS = "none", "previous"
_OUTDATED = 412
_TRIES = 3
_server = flag_group("the server")


@dataclass(frozen=True, slots=True)
class ReleaseOptions:
    admin_token: Secret | None = _server(None, "the server's admin token", is_secret=True)
    api_key: Secret | None = _server(None, "enough for showing a release", is_secret=True)
    tls_ca: File | None = _server(None, "a CA certificate to trust for https://")
    timeout_s: Timeout = _server(600.0, "for a change, with the loads that it needs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the server's REST address")
    parser.add_argument("model", metavar="MODEL", help="the model's name")
    parser.add_argument("--json", action="store_true", help="print the status as JSON")
    changes = parser.add_argument_group("changes")
    changes.add_argument(
        "--traffic",
        metavar="SHARES",
        action="append",
        help="percentages such as 1=90,2=10; one version for all; or none, for the newest",
    )
    changes.add_argument(
        "--label",
        metavar="LABEL=VERSION",
        action="append",
        help="LABEL=none removes it; may be repeated",
    )
    changes.add_argument("--shadow", metavar="VERSION", help="or none")
    changes.add_argument(
        "--rollback",
        metavar="VERSION",
        nargs="?",
        const=_PREVIOUS,
        help="give the newest version's traffic and labels to the one before it, or to VERSION",
    )
    add_flags(parser, ReleaseOptions)


def run(arguments: argparse.Namespace) -> None:
    options = ReleaseOptions(**read_flags(ReleaseOptions, vars(arguments)))
    key = options.admin_token or options.api_key
    remote = Remote(arguments.url, key, options.timeout_s, options.tls_ca)
    path = model_path("/v1", arguments.model) + "/release"
    edits = (arguments.traffic, arguments.label, arguments.shadow)
    is_edit = any(each is not None for each in edits)
    if is_edit and arguments.rollback is not None:
        raise CommandFailed("--rollback cannot be combined with other changes")
    if is_edit or arguments.rollback is not None:
        if not key:
            raise CommandFailed("a change needs --admin-token, or ONNXSERVE_ADMIN_TOKEN")
        _change(remote, path, arguments)
    status = remote.get_json(f"{path}/status")
    lines = [json.dumps(status)] if arguments.json else map(printable, _status_lines(status))
    print("\n".join(lines))


def _change(remote: Remote, path: str, arguments: argparse.Namespace) -> None:
    """What someone else changes meanwhile is kept."""
    for tries_left in reversed(range(_TRIES)):
        tag = remote.get(path).headers.get("etag", "")
        if arguments.rollback is None:
            release = _edited(remote.get_json(path), arguments)
        else:
            release = _rolled_back(remote.get_json(f"{path}/status"), arguments.rollback)
        try:
            remote.put(path, json.dumps(release).encode(), JSON | {"if-match": tag})
            return
        except Refused as refusal:
            # Two people who roll back at once do not mean to go back by two versions.
            if refusal.status != _OUTDATED or not tries_left or arguments.rollback == _PREVIOUS:
                raise


def _edited(release: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Any]:
    """The server checks the values, in the same words as for the file."""
    if arguments.traffic is not None:
        text = ",".join(arguments.traffic)
        shares = _pairs(text if "=" in text else f"{text}=100", "--traffic", "1=90,2=10")
        release["traffic"] = {} if text == _NONE else shares
        if arguments.shadow is None and str(release["shadow"]) in release["traffic"]:
            release["shadow"] = None  # It has been promoted.
    labels = _pairs(",".join(arguments.label), "--label", "stable=1") if arguments.label else {}
    for label, version in labels.items():
        if version != _NONE:
            release["version_labels"][label] = version
        elif release["version_labels"].pop(label, None) is None:
            raise CommandFailed(f"the release has no label {quoted(label)}")
    if arguments.shadow is not None:
        release["shadow"] = None if arguments.shadow == _NONE else arguments.shadow
    return release


def _pairs(text: str, flag: str, example: str) -> dict[str, str]:
    pairs = [[part.strip() for part in each.split("=")] for each in text.split(",")]
    if any(len(each) != 2 or not all(each) for each in pairs):
        raise CommandFailed(f"{flag} has {quoted(text)}; expected the form {example}")
    if len(found := dict(pairs)) < len(pairs):
        raise CommandFailed(f"{flag} has {quoted(text)}, which names something twice")
    return found


def _rolled_back(status: dict[str, Any], wanted: str) -> dict[str, Any]:
    """It needs no history, and so means the same on every replica."""
    release = status["in_force"]
    shares = {
        int(each["version"]): each["traffic"] for each in status["versions"] if each["traffic"]
    }
    if not shares:
        raise CommandFailed("no version takes traffic; give one some with --traffic VERSION")
    newest = max(shares)
    rest = {version: share for version, share in shares.items() if version != newest}
    older = [
        int(each["version"])
        for each in status["versions"]
        if int(each["version"]) < newest and each["state"] != "failed" and not each["is_shadow"]
    ]
    if wanted != _PREVIOUS:
        if not (wanted.isascii() and wanted.isdigit()):
            raise CommandFailed(f"--rollback has {quoted(wanted)}; expected a version")
        heir, rest = int(wanted), {}
    elif rest or older:
        heir = max(rest, key=rest.__getitem__) if rest else max(older)
    else:
        raise CommandFailed(f"version {newest} is the oldest that can serve")
    traffic = rest | {heir: round(100 - sum(rest.values()) + rest.get(heir, 0), 9)}
    withdrawn = {version for version in shares if version > heir and version not in traffic}
    labels = release["version_labels"].items()
    return {
        "version_labels": {label: heir if at in withdrawn else at for label, at in labels},
        "traffic": traffic,
        "shadow": None if release["shadow"] == heir else release["shadow"],
    }


def _status_lines(status: dict[str, Any]) -> Iterator[str]:
    versions = status["versions"][::-1]
    rows = [
        (
            each["version"],
            each["state"],
            "shadow" if each["is_shadow"] else f"{each['traffic']:g}%" if each["traffic"] else "-",
            ", ".join(each["labels"]),
        )
        for each in versions
    ]
    yield from _table([("version", "state", "traffic", "labels"), *rows])
    for each in versions:
        if note := each["reason"] or each["warning"]:
            yield from ("", f"version {each['version']}: {note}")
    for each in status["shadow"]:
        yield from ("", f"shadow {each['version']} against version {each['serving_version']}")
        yield from (f"  {line}" for line in _table(list(_comparison_rows(each))))
    if status["problem"]:
        yield from ("", f"problem: {status['problem']}")


def _comparison_rows(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    compared = found["same"] + found["different"]
    yield "compared", f"{compared}, and {found['dropped']} dropped"
    if compared:
        outputs = ", ".join(found["differing_outputs"])
        yield "different", f"{found['different'] / compared:.1%}{outputs and ', in '}{outputs}"
        yield (
            "mean run",
            f"{found['shadow_run_ms']:.3g} ms against {found['serving_run_ms']:.3g} ms",
        )
    if (largest := found["largest_difference"]) is not None:
        yield "by how much", f"{found['mean_difference']:.3g} on average, {largest:.3g} at most"
    yield "errors", ", ".join(f"{n} {word}" for word, n in found["errors"].items()) or "none"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
