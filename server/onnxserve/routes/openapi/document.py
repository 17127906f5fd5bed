"""`/openapi.json`, put together from what each route says of itself."""

import re
from collections.abc import Sequence
from typing import Any

import orjson

from onnxserve import __version__
from onnxserve.codecs.error_bodies import tensorproto_error_body
from onnxserve.flow.request import Reply
from onnxserve.transports.endpoints import HttpRequest, HttpRoute
from onnxserve.transports.http.router import PATH_PARAMETERS

_EXAMPLES = {"name": "iris", "version": "1", "label": "stable"}
_OWN_OPERATION = {
    "summary": "This document",
    "responses": {
        "200": {
            "description": "Done",
            "content": {"application/json": {"example": {"openapi": "3.1.0"}}},
        },
        "default": {"description": "A refusal, as on any route"},
    },
}


def with_document(others: Sequence[HttpRoute], root_path: str) -> list[HttpRoute]:
    async def document(request: HttpRequest) -> Reply:
        # Relative, so it holds whatever scheme and name a proxy is called by.
        prefix = request.mount_path or root_path
        servers = {"servers": [{"url": prefix}]} if prefix else {}
        paths: dict[str, dict[str, Any]] = {}
        for route in routes:
            paths.setdefault(route.path, {}).setdefault(route.method.lower(), _operation(route))
        info = {"title": "onnxserve", "version": __version__}
        return Reply(orjson.dumps({"openapi": "3.1.0", "info": info, **servers, "paths": paths}))

    own = HttpRoute("GET", "/openapi.json", document, tensorproto_error_body, _OWN_OPERATION)
    routes = [*others, own]
    return routes


def _operation(route: HttpRoute) -> dict[str, Any]:
    method = route.method.lower()
    parameters = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "string", "pattern": f"^{regex}$"},
            "example": _EXAMPLES[name],
        }
        for name, regex in PATH_PARAMETERS.items()
        if f"{{{name}}}" in route.path
    ]
    headers = route.openapi.get("parameters", ())
    name = re.sub(r"\W", "_", f"{method}{route.path}_{method}")
    return {"operationId": name, **route.openapi, "parameters": [*parameters, *headers]}
