"""Handles one POST: reads it, submits it, and sends its reply or cancels it."""

import asyncio
import time

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from logitd._engine.budget.account import Account
from logitd._entrypoints.http.errors import ERROR_CODE, as_request_error, error_response
from logitd._entrypoints.http.events import EventEncoder
from logitd._entrypoints.http.state import ServerState
from logitd._entrypoints.http.upload import parse_body, receive_body
from logitd._entrypoints.http.watcher import RequestWatcher
from logitd._interface.service import Call, Json, Route

# A stream that was not read for this long may have much to render.
_BACKLOG_SECONDS = 0.25
# A write of this size is worth its wake-up, so the next need not wait for a frame.
_FULL_FRAME_BYTES = 32 << 10

_JSON = [(b"content-type", b"application/json")]
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Response):
    """A response that reads its own request. With no route, the body's fields choose one."""

    def __init__(self, state: ServerState, route: Route | None) -> None:
        super().__init__()
        self._state = state
        self._route = route
        self._started = False
        self._events: EventEncoder | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        with self._state.following() as watcher:
            try:
                return await self._answer(Request(scope, receive), watcher)
            except ClientDisconnect:
                raise
            except Exception as cause:
                error = as_request_error(cause)
            if watcher.client_left:
                raise ClientDisconnect
        if not self._started:
            await error_response(scope, error)(scope, receive, send)
        elif self._events:
            scope[ERROR_CODE] = error.code
            await self._write(self._events.failure(error), last=True)
        # Half a reply has no room for an error. Left unfinished, its connection is cut.

    async def _answer(self, request: Request, watcher: RequestWatcher) -> None:
        state, account = self._state, watcher.account
        limit = state.service.options.limits.max_body_size
        body = await receive_body(request, watcher, limit, state.settings.client_timeout)
        watcher.watch_client(request.receive)
        try:
            with state.preparing():
                call, self._events = await state.in_thread(account, self._submit, body, account)
        finally:
            body.clear()
        watcher.follow(call)
        if self._events:
            await self._send_events(call, watcher, self._events)
        else:
            await self._send_reply(call, watcher)
        if call.timing.first_token is not None:
            state.metrics.first_token.observe(call.timing.first_token - call.timing.submitted)

    def _submit(self, data: bytearray, account: Account) -> tuple[Call[Json], EventEncoder | None]:
        body = parse_body(data, account)
        call = self._state.service.submit(self._route or Route.for_body(body), body, account)
        return call, EventEncoder(call, body) if call.streamed and isinstance(body, dict) else None

    async def _send_reply(self, call: Call[Json], watcher: RequestWatcher) -> None:
        while not call.finished:
            await watcher.news()
        pieces, in_thread, account = call.encoded(), self._state.in_thread, watcher.account
        piece, last = await in_thread(account, next, pieces)
        await self._start([*_JSON, (b"content-length", b"%d" % len(piece))] if last else _JSON)
        while not last:
            await self._write(piece)
            watcher.check()
            piece, last = await in_thread(account, next, pieces)
        await self._write(piece, last=True)

    async def _send_events(
        self, call: Call[Json], watcher: RequestWatcher, source: EventEncoder
    ) -> None:
        """Streams the reply. Headers wait for a chunk, so an early failure has its own status."""
        read_at = time.monotonic()
        events = b""
        while True:
            if call.finished or len(events) >= _FULL_FRAME_BYTES:
                watcher.check()
            else:
                await (watcher.next_frame() if events else watcher.news())
            finished = call.finished
            previous, read_at = read_at, time.monotonic()
            # Handing one token to a thread costs more than rendering it.
            is_little = read_at - previous < _BACKLOG_SECONDS and len(events) < _FULL_FRAME_BYTES
            if source.light and is_little:
                events = source.read()
            else:
                events = await self._state.in_thread(watcher.account, source.read)
            if not self._started and (events or finished):
                await self._start(_EVENTS)
            if events:
                await self._write(events)
            elif finished:
                return await self._write(source.end, last=True)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": list(headers)})

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        """Sends data. A slow reader is dropped only if others wait for the memory it holds."""
        message = {"type": "http.response.body", "body": data, "more_body": not last}
        while True:
            try:
                # A write waits before it takes any of the data, so it can be tried again.
                async with asyncio.timeout(self._state.settings.client_timeout):
                    return await self._send(message)
            except TimeoutError:
                if self._state.service.budget.memory.contended:
                    raise ClientDisconnect from None
