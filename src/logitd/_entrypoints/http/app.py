"""The routes, and the layers around them."""

import asyncio
import functools
import time

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from logitd._entrypoints.http.errors import error_response, routing_error
from logitd._entrypoints.http.exchange import Exchange
from logitd._entrypoints.http.guard import KeyGuard, OriginGuard
from logitd._entrypoints.http.openapi import describe
from logitd._entrypoints.http.pages import PlaygroundFiles
from logitd._entrypoints.http.recorder import RequestLogger
from logitd._entrypoints.http.state import ServerState
from logitd._interface.service import Json, Route, route_name
from logitd._protocol.errors import RequestError
from logitd._protocol.requests import unknown_model
from logitd._protocol.wire import dumps


def create_app(state: ServerState, loopback: bool) -> ASGIApp:
    settings = state.settings
    routes = _routes(state, keyed=settings.api_key is not None)
    core = Starlette(routes=routes, exception_handlers={HTTPException: routing_error})
    core.router.redirect_slashes = False

    # From the inside out. A preflight carries no key, so CORS answers it before the key is asked.
    app: ASGIApp = core
    if settings.api_key is not None:
        app = KeyGuard(app, settings.api_key)
    if settings.allow_origin:
        app = CORSMiddleware(
            app,
            allow_origins=settings.allow_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
    app = OriginGuard(app, settings, loopback)
    paths = {route.path for route in routes}
    return _respelling(RequestLogger(app, paths, state.metrics, settings.access_log), paths)


def _respelling(app: ASGIApp, paths: set[str]) -> ASGIApp:
    """Serves a route under its other usual spellings, such as `/chat/completions`."""

    async def respelled(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/v1/":
            scope["path"] = "/v1"
        elif scope["path"] not in paths and (name := route_name(scope["path"])):
            scope["path"] = next(
                (p for p in (f"/v1/{name}", f"/{name}") if p in paths), scope["path"]
            )
        await app(scope, receive, send)

    return respelled


def _routes(state: ServerState, keyed: bool) -> list[routing.Route | routing.Mount]:
    service, pages, started = state.service, PlaygroundFiles(), int(time.time())
    description = functools.cache(functools.partial(describe, keyed))

    def post(path: str, route: Route | None) -> routing.Route:
        async def endpoint(request: Request) -> Response:
            return Exchange(state, route)

        return routing.Route(path, endpoint, methods=["POST"])

    def cards() -> list[Json]:
        base = {
            "id": service.model_name,
            "object": "model",
            "created": started,
            "owned_by": "logitd",
            "max_model_len": service.max_context,
            "full_context": service.full_context,
            "window_start": service.window_start,
            "system_fingerprint": service.fingerprint,
            "identity": service.identity,
        }
        adapters = [
            {"id": name, "system_fingerprint": fingerprint, "identity": identity}
            for name, fingerprint, identity in service.adapters
        ]
        return [base, *(base | own | {"parent": service.model_name} for own in adapters)]

    async def models(request: Request) -> Response:
        return _json({"object": "list", "data": cards()})

    async def model(request: Request) -> Response:
        listed, name = cards(), request.path_params["model"]
        names = [card["id"] for card in listed]
        if name not in names and service.adapters:
            return error_response(request.scope, unknown_model(name, names))
        return _json(next((card for card in listed if card["id"] == name), listed[0]))

    async def stats(request: Request) -> Response:
        return _json(state.stats())

    async def health(request: Request) -> Response:
        return _engine_failed(request) if service.failure else _json({"status": "ok"})

    async def ready(request: Request) -> Response:
        if service.failure:
            return _engine_failed(request)
        load = state.stats()
        return _json({"status": "ready", "active": load["active"], "queued": load["queued"]})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def openapi(request: Request) -> Response:
        return _json(await asyncio.to_thread(description))

    async def playground(request: Request) -> Response:
        return await pages.get_response("index.html", request.scope)

    return [
        *(post(route.value, route) for route in Route),
        post("/v1", None),
        routing.Route("/v1/models", models),
        routing.Route("/v1/models/{model:path}", model),
        routing.Route("/v1/stats", stats),
        routing.Route("/health", health),
        routing.Route("/ready", ready),
        routing.Route("/metrics", metrics),
        routing.Route("/openapi.json", openapi),
        routing.Route("/", playground),
        routing.Mount("/static", pages),
    ]


def _json(body: Json) -> Response:
    return Response(dumps(body), media_type="application/json")


def _engine_failed(request: Request) -> Response:
    # These routes need no key, so the details stay in the log.
    message = "The engine has died, and the server needs a restart. Its log says more."
    return error_response(request.scope, RequestError(message, code="engine_failed", status=503))
