"""A request that runs as a task on the remote service's event loop."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError

from logitd._protocol.errors import RequestError
from logitd._service.base import Call, Json, Result, Timing

Emit = Callable[[Json], None]


class RemoteCall(Call[Result]):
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
        if finished and not chunks:
            self.result()
        return chunks

    def result(self) -> Result:
        try:
            return self.future.result()
        except CancelledError:
            raise RequestError("The request was cancelled.", code="cancelled", status=499) from None

    def cancel(self) -> None:
        self.future.cancel()

    async def _run(self, work: Callable[[Emit], Awaitable[Result]]) -> Result:
        try:
            return await work(self._emit)
        finally:
            self.timing.finished = time.perf_counter()

    def _emit(self, chunk: Json) -> None:
        self.timing.first_token = self.timing.first_token or time.perf_counter()
        with self._lock:
            self._chunks.append(chunk)
        self._wake()

    def _wake(self) -> None:
        with self._lock:
            watchers = list(self._watchers)
        for wake in watchers:
            wake()
