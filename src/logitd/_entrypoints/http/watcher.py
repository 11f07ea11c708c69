"""Waits for a request on the event loop, holding no thread, and notices when its client leaves."""

import asyncio
import time
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from logitd._engine.budget.account import Account
from logitd._interface.service import Call, Json
from logitd._protocol.errors import RequestError

# The model sweeps the processor's caches between tokens, which makes each wake-up dear. So after
# a write, tokens gather for one frame. If none follows them, they are sent a little later.
_FRAME_SECONDS = 0.04
_LINGER_SECONDS = 0.1


class RequestWatcher:
    def __init__(self, account: Account) -> None:
        self.account = account
        self._call: Call[Json] | None = None
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self._told = False
        self._quiet_until = 0.0
        self._departure: asyncio.Future[Message] | None = None

    def close(self) -> None:
        """Cancels the call, and closes the account."""
        if self._call:
            self._call.cancel()
            self._call = None
        if self._departure:
            self._departure.cancel()
        self.account.close()

    @property
    def client_left(self) -> bool:
        departure = self._departure
        return departure is not None and departure.done() and not departure.cancelled()

    def watch_client(self, receive: Receive) -> None:
        """Stops the request on a disconnect, the only message that can follow the body."""
        self._departure = asyncio.ensure_future(receive())
        self._departure.add_done_callback(lambda _: self.stop(None))

    def follow(self, call: Call[Json]) -> None:
        self._call = call
        call.watch(self.wake)

    def stop(self, error: RequestError | None) -> None:
        """Ends the request at whatever stage it is. A finished one still goes to its client."""
        if self.client_left or not (self._call and self._call.finished):
            self.account.cancel(error)
        self._news.set()

    def wake(self) -> None:
        """Wakes the event loop from the engine's thread: once at most, and without failing."""
        call = self._call
        if not self._told and (time.monotonic() >= self._quiet_until or not call or call.finished):
            self._told = True
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._news.set)

    def check(self) -> None:
        if self.client_left:
            raise ClientDisconnect
        self.account.check()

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
