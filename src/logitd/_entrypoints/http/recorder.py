"""The outermost layer: it counts and logs each request."""

import logging
import time
from collections.abc import Collection

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from logitd._entrypoints.http.errors import ERROR_CODE
from logitd._entrypoints.http.metrics import Metrics

logger = logging.getLogger("logitd")

CLIENT_LEFT = 499
_POLLED = frozenset({"/health", "/ready", "/metrics", "/v1/stats"})
_METHODS = frozenset({"GET", "HEAD", "POST", "OPTIONS", "PUT", "PATCH", "DELETE"})


class RequestLogger:
    """Logs and counts by fixed words alone: never a client's path, query or header."""

    def __init__(self, app: ASGIApp, routes: Collection[str], metrics: Metrics, log: bool) -> None:
        self._app = app
        self._routes = routes
        self._metrics = metrics
        self._log = log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["path"] if scope["path"] in self._routes else "other"
        status = CLIENT_LEFT

        async def send_and_note(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            await send(message)

        started = time.perf_counter()
        try:
            with self._metrics.in_flight.track_inprogress():
                await self._app(scope, receive, send_and_note)
        except ClientDisconnect:
            status = CLIENT_LEFT
        seconds = time.perf_counter() - started

        self._metrics.requests.labels(route, status).inc()
        self._metrics.duration.labels(route).observe(seconds)
        if self._log and not (route in _POLLED and status == 200):
            client = scope["client"][0] if scope.get("client") else "-"
            method = scope["method"] if scope["method"] in _METHODS else "OTHER"
            outcome = f"{status} {code}" if (code := scope.get(ERROR_CODE)) else status
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            logger.info(
                "%s %s %s %s %s %.0f ms", now, client, method, route, outcome, seconds * 1e3
            )
