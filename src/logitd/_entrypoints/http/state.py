"""What the requests of one server share."""

import asyncio
import ctypes
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from logitd._engine.budget.account import Account
from logitd._engine.scheduler import MOST_RUNNING
from logitd._entrypoints.http.metrics import Metrics
from logitd._entrypoints.http.settings import ServerSettings
from logitd._entrypoints.http.watcher import RequestWatcher
from logitd._interface.service import Json, Service
from logitd._protocol.errors import RequestError, queue_full

T = TypeVar("T")

# glibc keeps what each thread frees for that thread's later use, which no budget counts.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_TRIM_BYTES = 64 << 20


class ServerState:
    """Call its methods only on the event loop."""

    def __init__(self, service: Service, settings: ServerSettings) -> None:
        self.service = service
        self.settings = settings
        self.metrics = Metrics(service, self.stats)
        self._watchers: set[RequestWatcher] = set()
        self._preparing = 0
        self._untrimmed = 0
        # A thread is made only when none is idle. Those at long work mostly wait for their turn,
        # and a fixed number of them would leave short requests waiting too.
        self._threads = ThreadPoolExecutor(sys.maxsize, "logitd-http")

    def stats(self) -> Json:
        stats, memory = self.service.stats(), self.service.budget.memory
        return stats | {
            "active": stats["active"] + self._preparing,
            "preparing": self._preparing,
            "request_memory": memory.limit,
            "request_memory_used": memory.used,
        }

    @contextmanager
    def following(self) -> Iterator[RequestWatcher]:
        with closing(RequestWatcher(self.service.budget.open())) as watcher:
            self._watchers.add(watcher)
            try:
                yield watcher
            finally:
                self._watchers.remove(watcher)
                self._note_freed(watcher.account.size)

    def _note_freed(self, size: int) -> None:
        self._untrimmed += size
        if _trim and self._untrimmed > _TRIM_BYTES:
            self._untrimmed = 0
            # Once the engine has let go of the request too.
            asyncio.get_running_loop().call_later(0.1, self._threads.submit, _trim, 0)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        depth = self.service.options.limits.max_queue_depth
        if self._preparing >= MOST_RUNNING + depth:
            raise queue_full(depth)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    async def in_thread(self, account: Account, work: Callable[..., T], *arguments: Any) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, _working, account, work, arguments)

    def turn_away(self) -> None:
        """Fail the requests that have not finished."""
        stopping = RequestError("The server is stopping.", code="shutting_down", status=503)
        for watcher in self._watchers:
            watcher.stop(stopping)


def _working(account: Account, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    with account.working():
        try:
            return work(*arguments)
        except RequestError as error:
            refusal = error.bare()
    raise refusal
