"""The console's files, which are open to all, and what it asks that no other route tells."""

from pathlib import Path

import orjson

from onnxserve import __version__
from onnxserve.codecs.error_bodies import plain_error_body
from onnxserve.config.settings import Settings
from onnxserve.console.grpc_request import grpc_request
from onnxserve.console.made_up_request import made_up_request
from onnxserve.flow.offload import run_sized
from onnxserve.flow.request import Reply
from onnxserve.routes.model_paths import model_of, model_paths
from onnxserve.routes.openapi import shorthand as openapi
from onnxserve.routes.service import Service
from onnxserve.transports.endpoints import Access, HttpRequest, HttpRoute

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # Makes the browser refuse innerHTML and its like, whatever the page's code does.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = (
    (b"content-security-policy", "; ".join(_POLICY).encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-cache"),  # Modules of two releases must not meet.
)
# Its size is not known beforehand, so it always takes the thread for vast work.
_MADE_UP_BYTES = 8 * 2**20


def console_routes(service: Service, settings: Settings, grpc_port: int | None) -> list[HttpRoute]:
    return [
        *_file_routes(),
        _server_route(settings, grpc_port),
        *_grpc_request_routes(service),
        *_made_up_request_routes(service),
    ]


def _file_routes() -> list[HttpRoute]:
    # Read once, so that no request's text ever becomes a path.
    files = {
        path.name: (path.read_bytes(), f"{_MEDIA_TYPES[path.suffix]}; charset=utf-8".encode())
        for path in _STATIC.iterdir()
        if path.suffix in _MEDIA_TYPES
    }
    index = files.pop("index.html")

    async def page(_: HttpRequest) -> Reply:
        return Reply(*index, headers=_HEADERS)

    async def file(request: HttpRequest) -> Reply:
        if found := files.get(request.model_name):
            return Reply(*found, headers=_HEADERS)
        return Reply(plain_error_body(404, "the console has no such file"), status=404)

    async def to_page(_: HttpRequest) -> Reply:
        # Relative, as all the page's addresses are, for a proxy that adds a prefix.
        return Reply(b"", content_type=None, status=308, headers=[(b"location", b"../ui")])

    text = {"schema": openapi.STRING}
    of_page = openapi.operation("Console", "The console", {"text/html": text})
    of_file = openapi.operation(
        "Console", "One of its files", dict.fromkeys(_MEDIA_TYPES.values(), text)
    )
    of_redirect = openapi.operation("Console", "Leads to the console", {"text/html": text})
    of_redirect["responses"]["308"] = {"description": "To `/ui`"}
    return [
        HttpRoute("GET", "/ui", page, plain_error_body, of_page, Access.OPEN),
        HttpRoute("GET", "/ui/", to_page, plain_error_body, of_redirect, Access.OPEN),
        HttpRoute("GET", "/ui/{name}", file, plain_error_body, of_file, Access.OPEN),
    ]


def _server_route(settings: Settings, grpc_port: int | None) -> HttpRoute:
    facts = {
        "version": __version__,
        "grpc_port": grpc_port,
        "has_tls": settings.tls_cert is not None,
        "needs_key": bool(settings.api_keys),
        "needs_client_certificate": settings.tls_client_ca is not None,
    }

    async def server(_: HttpRequest) -> Reply:
        return Reply(orjson.dumps(facts))

    reply = openapi.json_content(openapi.OBJECT, this=facts)
    described = openapi.operation("Console", "What a call to this server needs", reply)
    return HttpRoute("GET", "/ui/api/server", server, plain_error_body, described)


def _grpc_request_routes(service: Service) -> list[HttpRoute]:
    async def convert(request: HttpRequest) -> Reply:
        name, version = model_of(request)
        arguments = (await service.loaded_info(name, version), version, service.max_request_values)
        return Reply(await run_sized(len(request.body), grpc_request, request.body, *arguments))

    row = [5.1, 3.5, 1.4, 0.2]
    tensor = {"dims": ["1", "4"], "dataType": 1, "floatData": row}
    described = openapi.operation(
        "Console",
        "The PredictRequest that means the same as a plain JSON body; nothing is run",
        openapi.json_content(
            openapi.OBJECT, iris={"modelName": "iris", "inputs": {"measurements": tensor}}
        ),
        openapi.json_content(openapi.OBJECT, rows={"instances": [row]}),
    )
    return [
        HttpRoute("POST", path, convert, plain_error_body, described)
        for path in model_paths("/ui/api", "/grpc-request")
    ]


def _made_up_request_routes(service: Service) -> list[HttpRoute]:
    async def make_up(request: HttpRequest) -> Reply:
        info = await service.loaded_info(*model_of(request))
        return Reply(await run_sized(_MADE_UP_BYTES, made_up_request, info))

    iris = {"body": '{"inputs": {"measurements": [[1,1,1,1]]}}', "unfilled": [], "works": True}
    described = openapi.operation(
        "Console",
        "A made-up plain JSON body, and whether the model was seen to run it",
        openapi.json_content(openapi.OBJECT, iris=iris),
    )
    return [
        HttpRoute("GET", path, make_up, plain_error_body, described)
        for path in model_paths("/ui/api", "/made-up-request")
    ]
