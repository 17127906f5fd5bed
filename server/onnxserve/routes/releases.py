"""A model's release: showing it, replacing it, and how its versions are doing."""

from collections.abc import Mapping
from typing import Any

import orjson

from onnxserve.codecs.error_bodies import plain_error_body
from onnxserve.codecs.json_values.parsing import expect, parse_json
from onnxserve.config.checks import ConfigError
from onnxserve.config.release import read_release
from onnxserve.control.messages import ReleaseReport, Role, State, VersionStatus
from onnxserve.control.public_text import public_reason, public_statuses
from onnxserve.core.errors import InvalidInput
from onnxserve.flow.request import Reply
from onnxserve.routes.openapi import shorthand as openapi
from onnxserve.routes.service import Service
from onnxserve.telemetry.histograms import Tally
from onnxserve.telemetry.shadow_statistics import ShadowKey, ShadowStatistics
from onnxserve.transports.endpoints import Access, HttpRequest, HttpRoute

_MAX_BODY_VALUES = 10_000
_EXAMPLE = {"version_labels": {"stable": 1}, "traffic": {"1": 90, "2": 10}, "shadow": None}
_NOT_ERRORS = ("same", "different", "dropped")


def release_routes(service: Service) -> list[HttpRoute]:
    async def show(request: HttpRequest) -> Reply:
        return _file_reply(await service.release(request.model_name))

    async def replace(request: HttpRequest) -> Reply:
        document = expect(parse_json(request.body, b"", _MAX_BODY_VALUES), dict, "the release")
        document.pop("problem", None)  # So that what GET gives can be sent back.
        try:
            release = read_release(document)
        except ConfigError as error:
            raise InvalidInput(str(error)) from None
        # A proxy that compresses replies marks their tags as weak.
        tag = request.headers.get(b"if-match", b"").removeprefix(b"W/").strip(b'"*')
        return _file_reply(
            await service.set_release(request.model_name, release, tag.decode("latin-1"))
        )

    async def status(request: HttpRequest) -> Reply:
        report, shadows = await service.release(request.model_name), {}
        if report.in_force.shadow is not None:
            shadows = (await service.server_statistics()).totals.shadows
        return Reply(orjson.dumps(_status_body(request.model_name, report, shadows)))

    schema = openapi.record(
        {},
        version_labels=openapi.by_name(openapi.INTEGER),
        traffic=openapi.by_name({"type": "number"}),
        shadow={"type": ["integer", "null"]},
        problem=openapi.STRING,
    )
    content = openapi.json_content(schema, canary=_EXAMPLE)
    about_status = openapi.json_content(openapi.OBJECT, none={"versions": [], "shadow": []})
    showing = openapi.operation("Management", "A model's release.yaml", content)
    replacing = openapi.operation(
        "Management", "Load a release's versions, and then make it the model's", content, content
    )
    watching = openapi.operation(
        "Management", "What each version gets, and how the shadow compares", about_status
    )
    path = "/v1/models/{name}/release"
    return [
        HttpRoute("GET", path, show, plain_error_body, showing),
        HttpRoute("PUT", path, replace, plain_error_body, replacing, Access.ADMIN),
        HttpRoute("GET", f"{path}/status", status, plain_error_body, watching),
    ]


def _file_reply(report: ReleaseReport) -> Reply:
    problem = {"problem": public_reason(report.problem)} if report.problem else {}
    headers = [(b"etag", b'"%b"' % report.tag.encode())]
    return Reply(orjson.dumps(report.written.as_json() | problem), headers=headers)


def _status_body(
    name: str, report: ReleaseReport, shadows: Mapping[ShadowKey, ShadowStatistics]
) -> dict[str, Any]:
    statuses = public_statuses(report.statuses)
    shares = {each.version: each.role.share for each in statuses if each.role}
    ready = [each.version for each in statuses if each.state in (State.READY, State.STANDBY)]
    shares = shares or ({max(ready): 100} if ready else {})
    total = sum(shares.values()) or 100
    return {
        "in_force": report.in_force.as_json(),
        "problem": public_reason(report.problem),
        "versions": [
            _version(each, round(shares.get(each.version, 0) * 100 / total, 9)) for each in statuses
        ],
        "shadow": [
            _comparison(key, each)
            for key, each in sorted(shadows.items())
            if key[:2] == (name, report.in_force.shadow)
        ],
    }


def _version(status: VersionStatus, share: float) -> dict[str, Any]:
    role = status.role or Role()
    return {
        "version": str(status.version),
        "state": status.state.value,
        "reason": status.reason if status.state is State.FAILED else "",
        "traffic": share,
        "labels": role.labels,
        "is_shadow": role.is_shadow,
        "warning": status.warning,
    }


def _comparison(key: ShadowKey, statistics: ShadowStatistics) -> dict[str, Any]:
    outcomes, measured_count = statistics.outcomes, sum(statistics.differences)
    return {
        "version": str(key.version),
        "serving_version": str(key.serving_version),
        **{outcome: outcomes[outcome] for outcome in _NOT_ERRORS},
        "errors": {word: count for word, count in outcomes.items() if word not in _NOT_ERRORS},
        "differing_outputs": dict(statistics.differing_outputs),
        "mean_difference": statistics.difference_total / measured_count if measured_count else None,
        "largest_difference": statistics.largest_difference if measured_count else None,
        "shadow_run_ms": _mean_ms(statistics.shadow_runs),
        "serving_run_ms": _mean_ms(statistics.serving_runs),
    }


def _mean_ms(runs: Tally) -> float | None:
    return runs.total_ns / runs.count / 1e6 if runs.count else None
