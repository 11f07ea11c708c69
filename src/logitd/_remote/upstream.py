"""HTTP to the other server: a bounded number of requests at once, retried where that can help."""

import asyncio
import itertools
import math
import os
import random
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime

import httpx

from logitd._interface.outage import OutageError
from logitd._interface.service import Json
from logitd._protocol.errors import LoadError, RequestError
from logitd._protocol.wire import dumps, loads

KEY_VARIABLE = "LOGITD_REMOTE_API_KEY"

_ATTEMPTS = 5
_SLOW_ATTEMPTS = 2
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 120
_AWAY_OR_BUSY = frozenset({408, 429, 502, 503})
_PASSING = _AWAY_OR_BUSY | {500, 504}
# These are about the request, so its sender should hear them as they are.
_REFUSALS = {400: 400, 413: 413, 422: 400, 501: 501}
_API_PATH = re.compile(r"(/v1(/chat/completions|/completions|/models)?)?/*$")


def remote_failure(reason: str) -> RequestError:
    return RequestError(f"The remote engine {reason}", code="remote_error", status=502)


def unsupported(param: str | None, message: str) -> RequestError:
    return RequestError(message, param, "unsupported", 501)


def outage(reason: str, *, certain: bool = False, retry_after: float = 0.0) -> OutageError:
    return OutageError(f"The remote engine {reason}", certain=certain, retry_after=retry_after)


def _count_from_environment(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not (text.isdecimal() and int(text) > 0):
        raise LoadError(f"{name} should be a whole number from 1, not {text!r}.")
    return int(text)


class Upstream:
    """The HTTP client. Make it on any thread, then use it on one event loop."""

    def __init__(self, url: str, concurrency: int | None) -> None:
        self.address = _root(url)
        self.concurrency = concurrency or _count_from_environment("LOGITD_REMOTE_CONCURRENCY", 16)
        self.active = 0
        self.interruptions = 0
        """Counts the failures that a restart of the server would explain."""
        self._connections = 0
        self.is_answering = True
        self._slots = asyncio.Semaphore(self.concurrency)
        # OPENAI_API_KEY is not a fallback: that would send it to whatever server is named.
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise LoadError(f"{KEY_VARIABLE} should hold only printable ASCII characters.")
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        silence = _count_from_environment("LOGITD_REMOTE_TIMEOUT", 1800)
        self._client = httpx.AsyncClient(
            base_url=self.address,
            headers=headers,
            timeout=httpx.Timeout(silence, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=self.concurrency),
        )

    @property
    def epoch(self) -> int:
        """Grows whenever another process may have begun to answer, as on a new connection."""
        return self.interruptions + self._connections

    async def models(self) -> list[Json]:
        """Lists the server's models. Some servers have no such list."""
        async with self._open("GET", "/v1/models", None, also=404) as response:
            if response.status_code == 404:
                return []
            cards = _parse(await response.aread()).get("data")
        if not isinstance(cards, list):
            return []
        return [
            card for card in cards if isinstance(card, dict) and isinstance(card.get("id"), str)
        ]

    async def post(self, path: str, body: Json) -> Json:
        async with self._slot(), self._open("POST", path, body) as response:
            return self._unless_error(_parse(await response.aread()))

    async def events(self, path: str, body: Json) -> AsyncGenerator[Json, None]:
        async with self._slot(), self._open("POST", path, body) as response:
            # Not `aiter_lines`, which also splits at U+2028 and its kin inside JSON strings.
            rest = b""
            async for piece in response.aiter_bytes():
                *lines, rest = (rest + piece).split(b"\n")
                for line in lines:
                    name, _, data = line.partition(b":")
                    if name == b"data" and data.strip() not in (b"", b"[DONE]"):
                        yield self._unless_error(_parse(data))

    async def close(self) -> None:
        await self._client.aclose()

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        # A request keeps its slot while it waits to retry, so a struggling server gets a rest.
        async with self._slots:
            self.active += 1
            try:
                yield
            finally:
                self.active -= 1

    @asynccontextmanager
    async def _open(
        self, method: str, path: str, body: Json | None, also: int | None = None
    ) -> AsyncIterator[httpx.Response]:
        try:
            async with aclosing(await self._send(method, path, body)) as response:
                self.is_answering = response.status_code not in _PASSING
                if response.status_code not in (200, also):
                    raise self._refusal(response, await response.aread())
                yield response
        except httpx.HTTPError as error:
            self.interruptions += 1
            self.is_answering = False
            raise _lost(error) from None

    async def _send(self, method: str, path: str, body: Json | None) -> httpx.Response:
        content = None if body is None else dumps(body)
        request = self._client.build_request(method, path, content=content)
        if method == "POST":
            request.extensions["trace"] = self._trace
        for attempt in itertools.count(1):
            pause = _FIRST_PAUSE * 2 ** (attempt - 1) * random.uniform(0.5, 1)
            try:
                response = await self._client.send(request, stream=True)
            except (httpx.NetworkError, httpx.ConnectTimeout, httpx.RemoteProtocolError) as error:
                self.interruptions += 1
                is_slow = isinstance(error, httpx.ConnectTimeout)
                if attempt >= (_SLOW_ATTEMPTS if is_slow else _ATTEMPTS):
                    raise
            else:
                self.interruptions += response.status_code in (404, 502, 503) and method == "POST"
                pause = max(pause, _retry_after(response))
                hopeless = attempt == _ATTEMPTS or pause > _LONGEST_PAUSE
                if response.status_code not in _PASSING or hopeless:
                    break
                await response.aclose()
            await asyncio.sleep(pause)
        return response

    async def _trace(self, event: str, _: object) -> None:
        self._connections += event == "connection.connect_tcp.complete"

    def _refusal(self, response: httpx.Response, data: bytes) -> RequestError:
        status = response.status_code
        if status in (401, 403):
            return outage(f"refused access (HTTP {status}). Check {KEY_VARIABLE}.")
        try:
            message, param, code = self._details(_parse(data))
        except RequestError:
            message, param, code = "", None, None
        if status not in _REFUSALS:
            reason = f"answered HTTP {status}. {message}".rstrip()
            wait = _retry_after(response)
            return outage(reason, certain=status in _AWAY_OR_BUSY, retry_after=wait)
        message = message or f"The remote engine refused the request (HTTP {status})."
        code = "unsupported" if status == 501 else code or "invalid_request"
        return RequestError(message, param, code, _REFUSALS[status])

    def _unless_error(self, reply: Json) -> Json:
        """Raises the error that a reply holds, since a stream fails after its 200."""
        if not (error := reply.get("error")):
            return reply
        message, param, code = self._details(reply)
        if isinstance(error, dict) and error.get("type") == "invalid_request_error":
            raise RequestError(message, param, code or "invalid_request")
        raise outage(f"failed. {message}".rstrip())

    def _details(self, reply: Json) -> tuple[str, str | None, str | None]:
        """The message, param and code, from any of the shapes that servers give errors."""
        error = reply.get("error") or reply.get("detail") or reply
        fields = error if isinstance(error, dict) else {"message": str(error)}
        message, param, code = (
            value if isinstance(value := fields.get(name), str) else None
            for name in ("message", "param", "code")
        )
        if message and self._key:
            message = message.replace(self._key, "[key]")
        return (message or "")[:2000], param, code


def _root(text: str) -> str:
    """Finds the server's root from its address, its `/v1`, or a whole route."""
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, UnicodeError):
        raise LoadError("The model's URL is not valid.") from None
    if url.userinfo or url.query:
        raise LoadError(f"The model's URL cannot hold a password or a query. Set {KEY_VARIABLE}.")
    if not url.host or (url.port or 0) > 65535:
        raise LoadError("The model's URL needs a host, and a port up to 65535.")
    return str(url.copy_with(path=_API_PATH.sub("", url.path), fragment=None))


def _lost(error: httpx.HTTPError) -> OutageError:
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return outage(f"cannot be reached: {str(error) or 'it does not answer'}.", certain=True)
    if isinstance(error, httpx.TimeoutException):
        # That wait was long enough, and another attempt would take as long.
        reason = "did not finish its reply in time (LOGITD_REMOTE_TIMEOUT)."
        return outage(reason, certain=True, retry_after=math.inf)
    return outage(f"did not finish its reply ({type(error).__name__}).")


def _retry_after(response: httpx.Response) -> float:
    retry_after = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0


def _parse(data: bytes) -> Json:
    with suppress(RequestError):
        if isinstance(value := loads(data), dict):
            return value
    raise outage("sent something other than a JSON object.")
