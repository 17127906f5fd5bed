"""The ASGI application: inference routes at once, and everything else through FastAPI.

FastAPI's router and dependency machinery cost more than the rest of a small inference request.
Either way a route runs through the same `Exchange`.
"""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence

from fastapi import FastAPI, Request, Response
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from onnxserve import __version__
from onnxserve.core.endpoints import HttpFallback, HttpReply, HttpRequest, HttpRoute
from onnxserve.transports.http.exchange import Exchange


class _ModelName(StringConvertor):
    regex = "[^/:]+"


class _Digits(StringConvertor):
    regex = "[0-9]+"


register_url_convertor("model_name", _ModelName())
register_url_convertor("digits", _Digits())


class _RouteResponse(Response):
    """Hands a request that FastAPI has routed, its body still unread, to the exchange."""

    def __init__(self, exchange: Exchange, route: HttpRoute, parameters: Mapping[str, str]) -> None:
        super().__init__()
        self._exchange = exchange
        self._route = route
        self._parameters = parameters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._exchange(self._route, self._parameters, scope, receive, send)


class HttpApp:
    def __init__(
        self, routes: Sequence[HttpRoute], fallbacks: Sequence[HttpFallback], exchange: Exchange
    ) -> None:
        """The first fallback whose prefix fits a path answers for it."""
        self._exchange = exchange
        self._fallbacks = fallbacks
        self._patterns = [(_pattern(route), route) for route in routes]
        self._inference = [entry for entry in self._patterns if entry[1].is_inference]
        self._fastapi = FastAPI(
            title="onnxserve",
            version=__version__,
            # Those pages would load scripts from outside.
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            exception_handlers={404: self._refuse, 405: self._refuse},
        )
        for route in routes:
            self._fastapi.add_api_route(
                _template(route),
                self._endpoint(route),
                methods=[route.method],
                openapi_extra=dict(route.openapi),
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST" and (found := self._match_inference(scope["path"])):
            await self._exchange(*found, scope, receive, send)
        else:
            await self._fastapi(scope, receive, send)

    def _match_inference(self, path: str) -> tuple[HttpRoute, dict[str, str]] | None:
        for pattern, route in self._inference:
            if match := pattern.fullmatch(path):
                return route, match.groupdict()
        return None

    def _endpoint(self, route: HttpRoute) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            return _RouteResponse(self._exchange, route, request.path_params)

        return endpoint

    async def _refuse(self, request: Request, _: Exception) -> Response:
        path, query = request.scope["path"], request.scope["query_string"].decode("latin-1")
        # ONNX Runtime Server knew no query strings, so its model names could hold a question mark.
        if request.method == "POST" and (found := self._match_inference(f"{path}?{query}")):
            return _RouteResponse(self._exchange, *found)
        fallback = next(each for each in self._fallbacks if path.startswith(each.prefix))
        allowed = sorted({route.method for regex, route in self._patterns if regex.fullmatch(path)})

        async def refuse(request: HttpRequest) -> HttpReply:
            status, message = fallback.refusal(request, allowed)
            headers = [(b"allow", ", ".join(allowed).encode())] if status == 405 else []
            return HttpReply(fallback.error_body(status, message), status=status, headers=headers)

        route = HttpRoute(request.method, path, refuse, fallback.error_body)
        return _RouteResponse(self._exchange, route, {})


def _template(route: HttpRoute) -> str:
    return route.path.replace("{name}", "{name:model_name}").replace(
        "{version}", "{version:digits}"
    )


def _pattern(route: HttpRoute) -> re.Pattern[str]:
    return compile_path(_template(route))[0]
