"""Carries one task's results from the engine's thread to the thread that reads them."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from logitd._engine.job import Scores
from logitd._engine.loop import Engine
from logitd._jobs.generation import Output
from logitd._jobs.group import Group
from logitd._protocol.errors import RequestError
from logitd._protocol.wire import without_collecting
from logitd._service.base import Call, Json, Result, Timing
from logitd._service.task import Event, Task

_log = logging.getLogger("logitd")


def request_error(error: BaseException) -> RequestError:
    """A fault of ours fails the request that met it, and the log keeps the traceback."""
    if isinstance(error, RequestError):
        return error
    _log.error("A request failed unexpectedly.", exc_info=error)
    return RequestError(
        f"logitd failed on this request ({type(error).__name__}). Its log has the details.",
        code="internal_error",
        status=500,
    )


class EngineCall(Call[Result]):
    def __init__(self, task: Task[Result], engine: Engine, timing: Timing) -> None:
        self.timing = timing
        self.streamed = task.streamed
        self._task = task
        self._events: deque[Event] = deque()
        self._watchers: list[Callable[[], None]] = []
        self._ended = threading.Event()
        self._reading = threading.Lock()
        self._error: RequestError | None = None
        self._stream_is_open = task.streamed
        self._reply: Result | None = None
        self._reused = 0
        self._group: Group | None = Group(task.jobs(self._emit))
        self._future = engine.submit(self._group)
        self._future.add_done_callback(self._end)

    @property
    def finished(self) -> bool:
        return self._ended.is_set()

    def watch(self, wake: Callable[[], None]) -> None:
        self._watchers.append(wake)
        if self.finished or (self.streamed and self._events):
            wake()

    def chunks(self) -> list[Json]:
        with self._reading:
            finished = self.finished
            chunks: list[Json] = []
            if self._stream_is_open:
                try:
                    chunks += self._task.chunks(self._take_events())
                    if finished and self._error is None:
                        chunks += self._task.last_chunks(self._reused)
                    self._stream_is_open = not finished
                except Exception as error:
                    self._abandon(error)
            if not chunks and finished and self._error is not None:
                raise self._error
            return chunks

    def result(self) -> Result:
        self._ended.wait()
        with self._reading:
            if self._reply is None and self._error is None:
                self._stream_is_open = False
                try:
                    events = self._take_events()
                    self._reply = without_collecting(self._task.reply, events, self._reused)
                except Exception as error:
                    self._abandon(error)
            if self._error is not None:
                raise self._error
            assert self._reply is not None
            return self._reply

    def cancel(self) -> None:
        self._future.cancel()

    def _emit(self, prompt: int, value: Output | Scores) -> None:
        self._events.append((prompt, value))
        if self.timing.first_token is None:
            self.timing.first_token = self._task.first_token or time.perf_counter()
        if self.streamed:
            self._wake()

    def _end(self, future: Future[None]) -> None:
        self.timing.finished = time.perf_counter()
        if future.cancelled():
            cancelled = RequestError("The request was cancelled.", code="cancelled", status=499)
            self._error = self._error or cancelled
        elif (error := future.exception()) is not None:
            self._error = request_error(error)
        if self._group is not None:
            # The group refers back to this call, so letting go of it frees both promptly.
            self._reused, self._group = self._group.reused, None
        self._ended.set()
        self._wake()
        self._watchers = []

    def _wake(self) -> None:
        for wake in self._watchers:
            wake()

    def _take_events(self) -> list[Event]:
        return [self._events.popleft() for _ in range(len(self._events))]

    def _abandon(self, error: Exception) -> None:
        self._error = request_error(error)
        self._stream_is_open = False
        self.cancel()


class ReadyCall(Call[Json]):
    """A reply that needed no engine."""

    def __init__(self, reply: Json, timing: Timing) -> None:
        self._reply = reply
        self.timing = timing
        timing.finished = time.perf_counter()

    @property
    def finished(self) -> bool:
        return True

    def watch(self, wake: Callable[[], None]) -> None:
        wake()

    def chunks(self) -> list[Json]:
        return []

    def result(self) -> Json:
        return self._reply

    def cancel(self) -> None:
        pass
