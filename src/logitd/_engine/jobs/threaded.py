"""A job whose own code runs on a separate thread, so that it may be slow."""

import contextlib
import functools
import os
import sys
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from queue import SimpleQueue
from typing import NamedTuple, TypeVar, TypeVarTuple

import numpy as np

from logitd._arrays import Ids
from logitd._engine.job import Distributions, Job, NextQuery, Query

SLOW_CALL = 0.010
"""Seconds of CPU in one call of a request's own code, past which its thread gives way."""

# Our own part of a walk holds the GIL, so running many at once gains nothing, and makes the engine
# and the server wait behind each of them. The timeout is for a walk that a grammar holds up.
_one_at_a_time = threading.Lock()
_LOCK_TIMEOUT = 1.0

Argument = TypeVar("Argument")
Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class ModelQuestion(NamedTuple):
    """Asks for the whole distribution after each of a path's last `positions` tokens."""

    tokens: Ids
    positions: int
    seen: int


Asking = Generator[Sequence[ModelQuestion], Sequence[Distributions], Result]
Walk = Asking[None]


class ThreadedJob(Job):
    """Runs `walk`, which yields questions and is sent their answers.

    The walk runs on the engine's thread up to its first questions, so a job that is still waiting
    for its prompt costs no thread. With a pool, slow jobs could take every worker.
    """

    done = False

    def __init__(self) -> None:
        self._walk: Walk | None = None
        self._thread: threading.Thread | None = None
        self._turns: SimpleQueue[list[Distributions] | None] = SimpleQueue()
        self._call_started: float | None = None
        self._deferred: deque[Callable[[], None]] = deque()
        self._open: dict[int, NextQuery] = {}
        self._answers: dict[int, Distributions] = {}
        self._has_lock = False

    @abstractmethod
    def walk(self) -> Walk: ...

    def defer(self, action: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """Have the engine's thread run `action`, before anything that the walk asks next."""
        self._deferred.append(functools.partial(action, *arguments))

    def call_untrusted(
        self, function: Callable[[Argument], Result], argument: Argument, *, holds_gil: bool = False
    ) -> Result:
        """Call a request's own code. No other job waits for it, however long it takes.

        A slow call costs the thread its priority, unless it `holds_gil`, as our own code does: the
        engine would then have to wait with it.
        """
        self._unlock()
        self._call_started = None if holds_gil else time.thread_time()
        try:
            return function(argument)
        finally:
            self._call_started = None
            self._lock()

    def _lock(self) -> None:
        self._has_lock = _one_at_a_time.acquire(timeout=_LOCK_TIMEOUT)

    def _unlock(self) -> None:
        if self._has_lock:
            self._has_lock = False
            _one_at_a_time.release()

    def queries(self, spare_tokens: int) -> Iterable[Query]:
        if self._walk is None:
            self._walk = self.walk()
            self._ask(next(self._walk))
        while self._deferred:
            self._deferred.popleft()()
        # The engine asks again only if it has other work, which is when a slow thread matters.
        self._demote(after=SLOW_CALL)
        return list(self._open.values())

    def close(self) -> None:
        self._demote(after=0)
        self._turns.put(None)
        if self._thread is None:
            self._forget()

    def _forget(self) -> None:
        """Drops what refers back to the job, and would keep its request in memory."""
        self._walk, self._open = None, {}
        self._deferred.clear()

    def _ask(self, questions: Sequence[ModelQuestion]) -> None:
        self._open = {
            index: NextQuery(
                tokens=tokens,
                positions=positions,
                k=1,
                seen=seen,
                dense=True,
                answer=functools.partial(self._answer, index),
            )
            for index, (tokens, positions, seen) in enumerate(questions)
        }
        if not questions:
            self._turns.put([])

    def _answer(self, index: int, answer: Distributions) -> None:
        self.reused += self._open.pop(index).progress.reused
        rows = answer.logprobs
        assert rows is not None
        # The rows are kept for a whole step, and as a view they would keep the batch's others.
        if isinstance(rows.base, np.ndarray) and rows.base.size > rows.size:
            answer = answer._replace(logprobs=rows.copy())
        self._answers[index] = answer
        if self._open:
            return
        self._turns.put([self._answers.pop(i) for i in range(len(self._answers))])
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._run_walk, name="logitd-program", daemon=True
            )
            self._thread.start()

    def _run_walk(self) -> None:
        assert self._walk is not None
        with contextlib.closing(self._walk) as walk:
            while (answers := self._turns.get()) is not None:
                self._lock()
                try:
                    self.defer(self._ask, walk.send(answers))
                except StopIteration:
                    self.defer(self._finish)
                except BaseException as error:  # Rust panics are not an Exception.
                    self.defer(_fail, error)
                self._unlock()
                self.wake()
        self._forget()

    def _finish(self) -> None:
        self.done = True

    def _demote(self, after: float) -> None:
        """Lower the thread's priority if its present call has taken `after` seconds of CPU."""
        thread, started = self._thread, self._call_started
        # Elsewhere a priority belongs to the whole process.
        if sys.platform != "linux" or started is None:
            return
        # The thread lives until `close` dismisses it, so these ids are still its own.
        if thread and thread.ident and thread.native_id:
            with contextlib.suppress(OSError):
                clock = time.pthread_getcpuclockid(thread.ident)
                if time.clock_gettime(clock) - started >= after:
                    os.setpriority(os.PRIO_PROCESS, thread.native_id, 19)


def _fail(error: BaseException) -> None:
    raise error if isinstance(error, Exception) else RuntimeError(repr(error))
