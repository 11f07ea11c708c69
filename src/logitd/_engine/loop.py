"""The one loop that runs every job, on a thread of its own."""

import atexit
import contextlib
import logging
import threading
from collections import deque
from concurrent.futures import Future, InvalidStateError

from logitd._backends.base import Backend
from logitd._engine.batch import Batch
from logitd._engine.cache import Cache, plan_cache
from logitd._engine.job import Job, NextWant
from logitd._engine.scheduler import Scheduler, Ticket
from logitd._protocol.errors import RequestError

_DEFAULT_MAX_ACTIVE = 256

_log = logging.getLogger("logitd")


class Engine:
    """Owns the backend from here on. Its methods are safe to call from any thread."""

    def __init__(
        self,
        backend: Backend,
        *,
        cache_memory: int | None = None,
        max_context: int | None = None,
        draft: bool = True,
        max_active: int | None = None,
    ) -> None:
        capacity, self.max_context = plan_cache(backend, cache_memory, max_context)
        self.failure: str | None = None
        self._cache = Cache(backend, capacity)
        self._scheduler = Scheduler(self._cache, draft)
        self._max_active = max_active or _DEFAULT_MAX_ACTIVE
        self._counts = dict.fromkeys(
            ("tokens_computed", "tokens_reused", "tokens_drafted", "drafts_accepted"), 0
        )
        self._active: list[Ticket] = []
        self._waiting: deque[Ticket] = deque()
        self._lock = threading.Lock()
        self._stirred = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="logitd-engine", daemon=True)
        self._thread.start()
        # A thread that is inside the kernels must not be left to the interpreter's shutdown.
        atexit.register(self.close)

    def submit(self, job: Job) -> Future[None]:
        """The future ends with the job. Cancelling it works at any time, and stops the work."""
        ticket = Ticket(job, Future())
        job.wake = self._stirred.set
        ticket.future.add_done_callback(lambda _: self._stirred.set())
        with self._lock:
            accepted = not self._stopping
            if accepted:
                self._waiting.append(ticket)
        if accepted:
            self._stirred.set()
        else:
            _finish(ticket, self._unavailable())
        return ticket.future

    @property
    def queued(self) -> int:
        """Jobs that must wait for others to end."""
        return max(0, len(self._waiting) + len(self._active) - self._max_active)

    def stats(self) -> dict[str, int]:
        tree = self._cache.tree
        with self._lock:
            jobs = len(self._waiting) + len(self._active)
        return self._counts | {
            "active": min(jobs, self._max_active),
            "queued": max(0, jobs - self._max_active),
            "cache_capacity": tree.capacity,
            "cache_used": tree.size,
            "cache_pinned": tree.held,
        }

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            self._stopping = True
        self._stirred.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _unavailable(self) -> RequestError:
        if self.failure:
            return RequestError(self.failure, code="engine_failed", status=503)
        return RequestError("The model has been closed.", code="shutting_down", status=503)

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._stirred.clear()
                self._take_in()
                ran = self._step()
                if not self._retire() and not ran and not self._stopping:
                    self._stirred.wait()
        except BaseException as error:
            self.failure = f"The engine has stopped after an internal {type(error).__name__}."
            _log.exception(self.failure)
        finally:
            with self._lock:
                self._stopping = True
                abandoned = [*self._active, *self._waiting]
                self._active, self._waiting = [], deque()
            for ticket in abandoned:
                _finish(ticket, self._unavailable())
            self._cache.backend.close()

    def _take_in(self) -> None:
        with self._lock:
            while self._waiting and len(self._active) < self._max_active:
                self._active.append(self._waiting.popleft())
                # Behind those who have waited, and ahead of those who were just served.
                self._active[-1].turn = self._scheduler.turn - 0.5

    def _step(self) -> bool:
        batch = Batch(self._cache)
        running = [ticket for ticket in self._active if not ticket.future.cancelled()]
        readings = self._scheduler.fill(batch, running)
        if readings is None:
            self._cache.tree.release()
            return False
        try:
            batch.run()
        except Exception as error:
            # The batch's nodes are in the tree with nothing behind them.
            self._cache.clear()
            for ticket in running:
                if ticket.turn == self._scheduler.turn:
                    ticket.error = error
            return True
        self._cache.tree.release()
        self._counts["tokens_computed"] += batch.new_tokens
        for ticket, reading in readings:
            want = reading.want
            try:
                if ticket.error is None and batch.answer(reading):
                    self._counts["tokens_reused"] += want.reused
                    if isinstance(want, NextWant):
                        self._counts["tokens_drafted"] += want.guesses
                        self._counts["drafts_accepted"] += want.accepted
            except Exception as error:
                ticket.error = error
        return True

    def _retire(self) -> bool:
        """Ends the jobs that are over, and says whether there were any."""
        ended = [ticket for ticket in self._active if _is_over(ticket)]
        with self._lock:
            ended += [ticket for ticket in self._waiting if ticket.future.cancelled()]
            if ended:
                gone = set(ended)
                self._active = [ticket for ticket in self._active if ticket not in gone]
                self._waiting = deque(ticket for ticket in self._waiting if ticket not in gone)
        for ticket in ended:
            _finish(ticket, ticket.error)
        return bool(ended)


def _is_over(ticket: Ticket) -> bool:
    try:
        return ticket.error is not None or ticket.future.cancelled() or ticket.job.done
    except Exception as error:
        ticket.error = error
        return True


def _finish(ticket: Ticket, error: BaseException | None) -> None:
    ticket.wants = []
    try:
        ticket.job.close()
    except Exception as failure:
        error = error or failure
    with contextlib.suppress(InvalidStateError):  # cancelled
        if error is None:
            ticket.future.set_result(None)
        else:
            ticket.future.set_exception(error)
