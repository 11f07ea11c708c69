"""Carries one task's results from the engine's thread to the thread that reads them."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import cast

from logitd._engine.budget.account import Account
from logitd._engine.jobs.group import Group
from logitd._engine.loop import Engine
from logitd._engine.namespace import Namespace
from logitd._interface.service import Call, Json, Result, Timing
from logitd._protocol import wire
from logitd._protocol.errors import RequestError, SamplerRaised, cancelled
from logitd._serving.task import CHOICE_ENTRIES, Emitted, Event, Task

# A stream's job pauses while this many bytes of its outputs are unread.
_MOST_UNREAD = 512 << 10
_ENTRIES_A_READ = 8192

_log = logging.getLogger("logitd")


def request_error(error: BaseException) -> RequestError:
    """Turns any exception into a request's error, and logs the traceback of a bug."""
    if isinstance(error, RequestError):
        return error.bare()
    _log.error("A request failed unexpectedly.", exc_info=error)
    return RequestError(
        f"logitd failed on this request ({type(error).__name__}). Its log has the details.",
        code="internal_error",
        status=500,
    )


def _for_caller(error: RequestError) -> BaseException:
    return error.raised if isinstance(error, SamplerRaised) else error.bare()


class EngineCall(Call[Result]):
    """A task on the engine. It runs only while its account covers its jobs and unread output."""

    def __init__(
        self,
        task: Task[Result],
        engine: Engine,
        timing: Timing,
        account: Account,
        salt: str | None = None,
    ) -> None:
        self.timing = timing
        self.streamed = task.streamed
        self._task = task
        self._account = account
        self._events: deque[Event] = deque()
        # Bytes of events. One thread writes each.
        self._emitted = self._read = 0
        self._chunks: Iterator[tuple[Json, int]] | None = None
        self._resume: Callable[[], None] | None = None
        self._watchers: list[Callable[[], None]] = []
        self._ended = threading.Event()
        self._reading = threading.Lock()
        self._error: RequestError | None = None
        self._stream_is_open = task.streamed
        self._has_reader = False
        self._reply: Result | None = None
        self._reused = 0
        jobs = task.jobs(self._emit)
        self._group: Group | None = Group(
            jobs, self._may_run, Namespace.of(task.model.adapter, salt, task.lens)
        )
        self._group.brief = task.brief
        future = engine.submit(self._group)
        self._future: Future[None] | None = future
        future.add_done_callback(self._end)

    @property
    def finished(self) -> bool:
        return self._ended.is_set()

    def watch(self, wake: Callable[[], None]) -> None:
        self._watchers.append(wake)
        if self.finished or (self.streamed and self._events):
            wake()

    def chunks(self) -> list[Json]:
        with self._reading:
            finished, self._has_reader = self.finished, True
            chunks: list[Json] = []
            if self._stream_is_open:
                try:
                    if not self._read_chunks(chunks):
                        self._wake()
                    elif finished:
                        self._stream_is_open = False
                        chunks += [] if self._error else self._task.last_chunks(self._reused)
                except Exception as error:
                    self._abandon(error)
            self._go_on()
            if not chunks and finished and self._error is not None:
                raise _for_caller(self._error)
            return chunks

    def result(self) -> Result:
        self._has_reader = False
        self._go_on()
        self._ended.wait()
        with self._reading:
            if self._reply is None and self._error is None:
                self._stream_is_open = False
                try:
                    events = self._take_events()
                    self._reply = wire.without_collecting(self._task.reply, events, self._reused)
                except Exception as error:
                    self._abandon(error)
            if self._error is not None:
                raise _for_caller(self._error)
            assert self._reply is not None
            return self._reply

    def encoded(self) -> Iterator[tuple[bytes, bool]]:
        self._ended.wait()
        if self._error is not None:
            raise _for_caller(self._error)
        events = self._take_events()
        self._account.take(self._emitted + self._task.rendering_size(events))
        reply = wire.without_collecting(self._task.sliced_reply, events, self._reused)
        yield from wire.in_pieces(cast(Json, reply))

    def cancel(self) -> None:
        if future := self._future:
            future.cancel()

    def _may_run(self, size: int, wake: Callable[[], None]) -> bool:
        # Set first, so that a read which comes just after the look below still wakes the engine.
        self._resume = wake
        unread = self._emitted - self._read
        if not self._account.cover(size + unread, wake):
            return False
        if self._has_reader and unread > _MOST_UNREAD:
            return False
        self._resume = None
        return True

    def _go_on(self) -> None:
        if resume := self._resume:
            resume()

    def _emit(self, prompt: int, value: Emitted) -> None:
        self._emitted += value.size
        self._events.append((prompt, value))
        if self.timing.first_token is None:
            self.timing.first_token = self._task.first_token or time.perf_counter()
        if self.streamed:
            self._wake()

    def _end(self, future: Future[None]) -> None:
        self.timing.finished = time.perf_counter()
        if future.cancelled():
            self._error = self._error or cancelled()
        elif (error := future.exception()) is not None:
            self._error = request_error(error)
            # Its frames refer to the jobs, and so back to this call and all that it holds.
            error.__traceback__ = None
        if self._group is not None:
            self._reused = self._group.reused
        # Both refer back to this call, which would then last until the garbage collector came.
        self._group = self._future = None
        self._account.end_jobs()
        self._ended.set()
        self._wake()
        self._watchers = []

    def _wake(self) -> None:
        for wake in self._watchers:
            wake()

    def _read_chunks(self, chunks: list[Json]) -> bool:
        """Appends a bounded number of chunks, and says whether those were all that there are."""
        room = _ENTRIES_A_READ
        while self._events:
            self._chunks = self._chunks or self._task.chunks(self._events[0])
            for chunk, entries in self._chunks:
                chunks.append(chunk)
                room -= CHOICE_ENTRIES + entries
                if room <= 0:
                    return False
            self._chunks = None
            self._read += self._events.popleft()[1].size
        return True

    def _take_events(self) -> list[Event]:
        events = list(self._events)
        self._events.clear()
        return events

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
