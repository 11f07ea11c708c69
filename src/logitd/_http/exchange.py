"""One POST from its first byte to its last: read, submit, wait, send, or cancel."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from logitd._http.errors import as_request_error, encode_error, error_response
from logitd._http.metrics import Metrics
from logitd._protocol.errors import RequestError
from logitd._protocol.wire import dumps, loads
from logitd._service.base import Call, Json, Route, Service

T = TypeVar("T")

# Enough that a few slow tokenisations or grammars hold nobody else up.
_THREADS = 16
_PIECE_BYTES = 1 << 20
# A stream that was not read for this long may have much to render.
_BACKLOG_SECONDS = 0.25
# The model sweeps the processor's caches between tokens, which makes each wake-up dear. So after
# a write, tokens gather for one frame. If none follows them, they are sent a little later.
_FRAME_SECONDS = 0.04
_LINGER_SECONDS = 0.1

_JSON = [(b"content-type", b"application/json")]
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Desk:
    """What the exchanges of one server share."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.metrics = Metrics(service)
        self.waiting: set[asyncio.Event] = set()
        self.stopping = False
        self._threads = ThreadPoolExecutor(_THREADS, "logitd-http")

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    def turn_away(self) -> None:
        """Fail the requests that still wait. Call it on the event loop."""
        self.stopping = True
        for news in self.waiting:
            news.set()


class _Follower:
    """Waits for a call without holding a thread, and cancels it on the way out."""

    def __init__(self, desk: Desk, call: Call[Json], receive: Receive) -> None:
        self._desk = desk
        self._call = call
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self._told = False
        self._quiet_until = 0.0
        # The body has been read, so the next message can only be the disconnect.
        self._departure = asyncio.ensure_future(receive())

    def __enter__(self) -> "_Follower":
        self._departure.add_done_callback(lambda _: self._news.set())
        self._desk.waiting.add(self._news)
        self._call.watch(self._wake)
        return self

    def __exit__(self, *_: object) -> None:
        self._call.cancel()
        self._departure.cancel()
        self._desk.waiting.discard(self._news)

    def _wake(self) -> None:
        """Runs on the engine's thread, which should pay for one wake-up at most, and never fail."""
        if not self._told and (time.monotonic() >= self._quiet_until or self._call.finished):
            self._told = True
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._news.set)

    def check(self) -> None:
        if self._departure.done():
            raise ClientDisconnect
        if self._desk.stopping and not self._call.finished:
            raise RequestError("The server is stopping.", code="shutting_down", status=503)

    async def news(self) -> None:
        self.check()
        await self._news.wait()
        self._news.clear()
        self._told = False
        self.check()

    async def next_frame(self) -> None:
        self._quiet_until = time.monotonic() + _FRAME_SECONDS
        timer = self._loop.call_later(_LINGER_SECONDS, self._news.set)
        try:
            await self.news()
        finally:
            self._quiet_until = 0.0
            timer.cancel()


class Exchange(Response):
    """A response that reads its own request. With no route, the body's fields choose one."""

    def __init__(self, desk: Desk, route: Route | None) -> None:
        super().__init__()
        self._desk = desk
        self._route = route
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        call: Call[Json] | None = None
        try:
            call, light = await self._accept(Request(scope, receive))
            with _Follower(self._desk, call, receive) as follower:
                if call.streamed:
                    await self._send_events(call, follower, light)
                else:
                    await self._send_reply(call, follower)
        except ClientDisconnect:
            raise
        except Exception as cause:
            error = as_request_error(cause)
            if not self._started:
                await error_response(scope, error)(scope, receive, send)
            elif call is not None and call.streamed:
                await self._write(b"data: %b\n\n" % encode_error(scope, error), last=True)
            # Half a reply has no room for an error. Left unfinished, its connection is cut.
        else:
            if call.timing.first_token is not None:
                wait = call.timing.first_token - call.timing.submitted
                self._desk.metrics.first_token.observe(wait)

    async def _accept(self, request: Request) -> tuple[Call[Json], bool]:
        pieces = await _read(request, self._desk.service.options.limits.max_body_size)
        return await self._desk.in_thread(self._submit, pieces)

    def _submit(self, pieces: list[bytes]) -> tuple[Call[Json], bool]:
        body = loads(b"".join(pieces))
        pieces.clear()
        has_prompt = isinstance(body, dict) and body.get("prompt") is not None
        route = self._route or (Route.COMPLETIONS if has_prompt else Route.CHAT)
        call = self._desk.service.submit(route, body)
        return call, call.streamed and isinstance(body, dict) and _has_light_chunks(body)

    async def _send_reply(self, call: Call[Json], follower: _Follower) -> None:
        while not call.finished:
            await follower.news()
        pieces = _encode_reply(call)
        piece, last = await self._desk.in_thread(next, pieces)
        await self._start([*_JSON, (b"content-length", b"%d" % len(piece))] if last else _JSON)
        while not last:
            await self._write(piece)
            follower.check()
            piece, last = await self._desk.in_thread(next, pieces)
        await self._write(piece, last=True)

    async def _send_events(self, call: Call[Json], follower: _Follower, light: bool) -> None:
        """The headers wait for the first chunk, so that an early failure has its own status."""
        read_at = time.monotonic()
        events = b""
        while True:
            if not call.finished:
                await (follower.next_frame() if events else follower.news())
            finished = call.finished
            previous, read_at = read_at, time.monotonic()
            # Handing one token to a thread costs more than rendering it.
            if light and read_at - previous < _BACKLOG_SECONDS:
                events = _encode_chunks(call)
            else:
                events = await self._desk.in_thread(_encode_chunks, call)
            if not self._started and (events or finished):
                await self._start(_EVENTS)
            if events:
                await self._write(events)
            elif finished:
                return await self._write(b"data: [DONE]\n\n", last=True)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": list(headers)})

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})


async def _read(request: Request, limit: int) -> list[bytes]:
    def check(size: int) -> None:
        if size > limit:
            raise RequestError(
                f"The body is larger than the limit of {limit:,} bytes (--max-body-size).",
                code="body_too_large",
                status=413,
            )

    check(int(request.headers.get("content-length", 0)))
    pieces, size = [], 0
    async for piece in request.stream():
        size += len(piece)
        check(size)
        pieces.append(piece)
    return pieces


def _has_light_chunks(body: Json) -> bool:
    """Whether a step of this stream, which the service has accepted, is a handful of entries."""
    prompt = body.get("prompt")
    several = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    alternatives = body.get("top_logprobs") or body.get("logprobs") or 0
    entries = (body.get("n") or 1) * (1 + alternatives)
    return entries <= 32 and not several and not body.get("echo")


def _encode_chunks(call: Call[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % dumps(chunk) for chunk in call.chunks()])


def _encode_reply(call: Call[Json]) -> Iterator[tuple[bytes, bool]]:
    """The reply's JSON in pieces, each with whether it is the last.

    A million choices that share their parts are small as objects and huge as text. Encoding
    them at once would take that much memory, and keep the GIL from the engine meanwhile.
    """
    reply = call.result()
    choices = reply.get("choices", ())
    step = max(1, _PIECE_BYTES // len(dumps(choices[0]))) if len(choices) > 1 else 1
    if len(choices) <= step:
        yield dumps(reply), True
        return
    for start in range(0, len(choices), step):
        opening = b"," if start else b'{"choices":['
        yield opening + dumps(choices[start : start + step])[1:-1], False
    rest = {key: value for key, value in reply.items() if key != "choices"}
    yield b"]," + dumps(rest)[1:], True
