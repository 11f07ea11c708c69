"""A request that runs as a task on the remote service's event loop."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import cast

from logitd._interface.service import Call, Json, Result, Timing
from logitd._protocol.errors import cancelled
from logitd._protocol.streams import fold
from logitd._protocol.wire import dumps

Emit = Callable[[Json], Awaitable[None]]

# Past this the stream is no longer read, and TCP passes the wait on to the other server.
_MOST_UNREAD_BYTES = 256 << 10


class RemoteCall(Call[Result]):
    """Runs `work`, which for a stream returns only the fields that its chunks may lack."""

    def __init__(
        self,
        work: Callable[[Emit], Awaitable[Result]],
        loop: asyncio.AbstractEventLoop,
        streamed: bool,
    ) -> None:
        self.timing = Timing(time.perf_counter())
        self.streamed = streamed
        self._lock = threading.Lock()
        self._chunks: list[Json] = []
        self._unread_bytes = 0
        self._has_reader = False
        self._loop = loop
        self._was_read = asyncio.Event()
        self._watchers: list[Callable[[], None]] = []
        self.future = asyncio.run_coroutine_threadsafe(self._run(work), loop)
        self.future.add_done_callback(lambda _: self._wake())

    @property
    def finished(self) -> bool:
        return self.future.done()

    def watch(self, wake: Callable[[], None]) -> None:
        with self._lock:
            self._watchers.append(wake)
            news = bool(self._chunks) or self.finished
        if news:
            wake()

    def chunks(self) -> list[Json]:
        finished = self.finished
        with self._lock:
            chunks, self._chunks = self._chunks, []
            self._has_reader = True
            self._resume()
        if finished and not chunks:
            self._outcome()
        return chunks

    def result(self) -> Result:
        with self._lock:
            self._has_reader = False
            self._resume()
        outcome = self._outcome()
        return (
            cast(Result, fold([*self._chunks, cast(Json, outcome)])) if self.streamed else outcome
        )

    def cancel(self) -> None:
        self.future.cancel()

    def _outcome(self) -> Result:
        try:
            return self.future.result()
        except CancelledError:
            raise cancelled() from None

    def _resume(self) -> None:
        if self._unread_bytes > _MOST_UNREAD_BYTES:
            with suppress(RuntimeError):  # The service has been closed.
                self._loop.call_soon_threadsafe(self._was_read.set)
        self._unread_bytes = 0

    async def _run(self, work: Callable[[Emit], Awaitable[Result]]) -> Result:
        try:
            return await work(self._emit)
        finally:
            self.timing.finished = time.perf_counter()

    async def _emit(self, chunk: Json) -> None:
        self.timing.first_token = self.timing.first_token or time.perf_counter()
        with self._lock:
            self._chunks.append(chunk)
            self._unread_bytes += len(dumps(chunk)) if self._has_reader else 0
            must_wait = self._unread_bytes > _MOST_UNREAD_BYTES
        self._wake()
        if must_wait:
            await self._was_read.wait()
            self._was_read.clear()

    def _wake(self) -> None:
        with self._lock:
            watchers = list(self._watchers)
        for wake in watchers:
            wake()
