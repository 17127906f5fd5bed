"""Management over both transports: V2's repository calls, and uploading or deleting a version."""

import dataclasses
from collections.abc import Collection
from typing import Any

import orjson

from onnxserve.codecs.error_bodies import plain_error_body
from onnxserve.codecs.json_values.parsing import expect, parse_json
from onnxserve.control.messages import AVAILABLE, State, VersionStatus
from onnxserve.core.errors import InvalidInput
from onnxserve.flow.request import Reply
from onnxserve.routes.model_paths import model_of
from onnxserve.routes.openapi import shorthand as openapi
from onnxserve.routes.service import Service
from onnxserve.routes.v2_grpc import SERVICE
from onnxserve.schemas.generated import open_inference_pb2 as pb
from onnxserve.schemas.parsing import parse_message
from onnxserve.transports.endpoints import (
    Access,
    GrpcCall,
    GrpcMethod,
    HttpRequest,
    HttpRoute,
    UnaryMethod,
)

_STATE_NAMES = {State.READY: "READY", State.STANDBY: "READY", State.LOADING: "LOADING"}
_ENTRY = openapi.record(
    dict.fromkeys(("name", "version", "state"), openapi.STRING),
    reason=openapi.STRING,
    warning=openapi.STRING,
)
_READY_IRIS = {"name": "iris", "version": "1", "state": "READY"}
_MAX_BODY_VALUES = 10_000
_UPLOAD_TYPES = [f"application/{kind}" for kind in ("octet-stream", "x-tar", "gzip", "zip")]


def management_routes(service: Service) -> list[HttpRoute]:
    async def index(request: HttpRequest) -> Reply:
        return Reply(orjson.dumps(await _index(service, _document(request).get("ready") is True)))

    async def load(request: HttpRequest) -> Reply:
        _refuse_overrides(expect(_document(request).get("parameters") or {}, dict, '"parameters"'))
        await service.load_model(request.model_name)
        return Reply(b"", content_type=None)

    async def unload(request: HttpRequest) -> Reply:
        await service.unload_model(request.model_name)
        return Reply(b"", content_type=None)

    async def upload(request: HttpRequest) -> Reply:
        status = await service.upload_model(*model_of(request), request.upload())
        warning = {"warning": status.warning} if status.warning else {}
        return Reply(orjson.dumps(_entry(status) | warning))

    async def delete(request: HttpRequest) -> Reply:
        return Reply(orjson.dumps(_entry(await service.delete_version(*model_of(request)))))

    def described(
        summary: str, reply: openapi.Schema, request: openapi.Schema | None = None
    ) -> openapi.Schema:
        return openapi.operation("Management", summary, reply, request)

    listing = described(
        "Every version and its state",
        openapi.json_content(openapi.array(_ENTRY), demo=[_READY_IRIS]),
    )
    loading = described("Look at a model's files now, and serve it", {})
    unloading = described("Stop serving a model until it is loaded again", {})
    uploading = described(
        "Check a model or an archive of its files, put it into the repository and serve it",
        openapi.json_content(_ENTRY, iris=_READY_IRIS),
        dict.fromkeys(_UPLOAD_TYPES, openapi.BYTES),
    )
    deleting = described(
        "Stop serving a version, and delete its files",
        openapi.json_content(
            _ENTRY, iris=_READY_IRIS | {"state": "UNAVAILABLE", "reason": "deleted"}
        ),
    )
    model, version = "/v2/repository/models/{name}", "/v1/models/{name}/versions/{version}"
    return [
        HttpRoute("POST", "/v2/repository/index", index, plain_error_body, listing),
        HttpRoute("POST", f"{model}/load", load, plain_error_body, loading, Access.ADMIN),
        HttpRoute("POST", f"{model}/unload", unload, plain_error_body, unloading, Access.ADMIN),
        HttpRoute(
            "PUT", version, upload, plain_error_body, uploading, Access.ADMIN, is_upload=True
        ),
        HttpRoute("DELETE", version, delete, plain_error_body, deleting, Access.ADMIN),
    ]


def management_methods(service: Service) -> list[GrpcMethod]:
    async def index(_: GrpcCall, payload: bytes) -> bytes:
        request = parse_message(pb.RepositoryIndexRequest, payload)
        _refuse_repository_name(request.repository_name)
        return pb.RepositoryIndexResponse(
            models=await _index(service, request.ready)
        ).SerializeToString()

    async def load(_: GrpcCall, payload: bytes) -> bytes:
        request = parse_message(pb.RepositoryModelLoadRequest, payload)
        _refuse_repository_name(request.repository_name)
        _refuse_overrides(request.parameters)
        await service.load_model(request.model_name)
        return b""

    async def unload(_: GrpcCall, payload: bytes) -> bytes:
        request = parse_message(pb.RepositoryModelUnloadRequest, payload)
        _refuse_repository_name(request.repository_name)
        await service.unload_model(request.model_name)
        return b""

    return [
        UnaryMethod(f"{SERVICE}/RepositoryIndex", index),
        UnaryMethod(f"{SERVICE}/RepositoryModelLoad", load, Access.ADMIN),
        UnaryMethod(f"{SERVICE}/RepositoryModelUnload", unload, Access.ADMIN),
    ]


def _document(request: HttpRequest) -> dict[str, Any]:
    return expect(
        parse_json(request.body.strip() or b"{}", b"", _MAX_BODY_VALUES), dict, "the body"
    )


async def _index(service: Service, only_ready: bool) -> list[dict[str, str]]:
    statuses = await service.repository_index()
    return [_entry(each) for each in statuses if each.state in AVAILABLE or not only_ready]


def _entry(status: VersionStatus) -> dict[str, str]:
    state = _STATE_NAMES.get(status.state, "UNAVAILABLE")
    if status.state is State.STANDBY and not status.reason:
        status = dataclasses.replace(status, reason="standby")
    entry = {"name": status.name, "version": str(status.version), "state": state}
    return entry | ({"reason": status.reason} if status.reason else {})


def _refuse_overrides(parameters: Collection[str]) -> None:
    """A config can name libraries and paths, so none is taken from a request."""
    if any(key == "config" or key.startswith("file:") for key in parameters):
        raise InvalidInput(
            "a load takes no config or files; upload a model with PUT /v1/models/NAME/versions/V"
        )


def _refuse_repository_name(name: str) -> None:
    if name:
        raise InvalidInput("repository_name must be empty")
