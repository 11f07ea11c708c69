"""The one loop that runs every job, on a thread of its own."""

import atexit
import contextlib
import logging
import math
import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError

from logitd._backends.base import Backend
from logitd._engine.answers import answer
from logitd._engine.batch import ForwardBatch
from logitd._engine.cache import Cache, plan_cache
from logitd._engine.job import Job, NextQuery, Query
from logitd._engine.job_queue import JobQueue, Ticket
from logitd._engine.scheduler import MOST_RUNNING, Scheduler
from logitd._protocol.errors import RequestError

# The jobs' own work on a batch's answers may take this long, or as long as the model took.
_ANSWER_SECONDS = 0.05

_log = logging.getLogger("logitd")


class Engine:
    """Runs jobs in batches on a backend, which it owns. Safe to call from any thread.

    Past `max_active`, jobs wait for others to end. Without it they take turns, as they do for
    the cache's room, unless the engine is not `fair`: one user's batch is quickest in order.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        cache_memory: int | None = None,
        max_context: int | None = None,
        draft: bool = True,
        max_active: int | None = None,
        fair: bool = True,
    ) -> None:
        capacity, states, self.max_context = plan_cache(backend, cache_memory, max_context)
        self.failure: str | None = None
        self._cache = Cache(backend, capacity, states)
        self._queue = JobQueue(self.max_context if fair else 0)
        self._scheduler = Scheduler(self._cache, self._queue, draft)
        self._max_active = max_active or MOST_RUNNING
        self._takes_all = fair and max_active is None
        self._jobs = 0
        self._counts = dict.fromkeys(
            ("tokens_computed", "tokens_reused", "tokens_drafted", "drafts_accepted"), 0
        )
        self._waiting: deque[Ticket] = deque()
        self._lock = threading.Lock()
        self._wakeup = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="logitd-engine", daemon=True)
        self._thread.start()
        # A thread that is inside the kernels must not be left to the interpreter's shutdown.
        atexit.register(self.close)

    def submit(self, job: Job) -> Future[None]:
        """Queues a job. The future ends with it, and cancelling the future stops the work."""
        ticket = Ticket(job, Future())
        job.wake = self._wakeup.set
        ticket.future.add_done_callback(lambda _: self._wakeup.set())
        with self._lock:
            accepted = not self._stopping
            if accepted:
                self._waiting.append(ticket)
                self._jobs += 1
        if accepted:
            self._wakeup.set()
        else:
            _finish(ticket, self._unavailable())
        return ticket.future

    @property
    def queued(self) -> int:
        """The number of jobs beyond those that run at once."""
        return max(0, self._jobs - self._max_active)

    def stats(self) -> dict[str, int]:
        tree, jobs = self._cache.tree, self._jobs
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
        self._wakeup.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _unavailable(self) -> RequestError:
        if self.failure:
            return RequestError(self.failure, code="engine_failed", status=503)
        return RequestError("The model has been closed.", code="shutting_down", status=503)

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._wakeup.clear()
                self._take_in()
                ran = bool(self._queue.tickets) and self._step()
                if not self._retire() and not ran and not self._stopping:
                    self._wakeup.wait()
        except BaseException as error:
            self.failure = f"The engine has stopped after an internal {type(error).__name__}."
            _log.exception(self.failure)
        finally:
            with self._lock:
                self._stopping = True
                abandoned = [*self._queue.tickets, *self._waiting]
                self._queue.tickets, self._waiting, self._jobs = [], deque(), 0
            for ticket in abandoned:
                _finish(ticket, self._unavailable())
            self._cache.backend.close()

    def _take_in(self) -> None:
        tickets = self._queue.tickets
        places = self._max_active
        if self._waiting and not self._takes_all:
            places += sum(ticket.job.paused for ticket in tickets)
        with self._lock:
            while self._waiting and (self._takes_all or len(tickets) < places):
                tickets.append(self._waiting.popleft())
                # Behind those who have waited, and ahead of those who were just served.
                tickets[-1].turn = self._scheduler.turn - 0.5

    def _step(self) -> bool:
        batch = ForwardBatch(self._cache)
        readings = self._scheduler.fill(batch, self._max_active)
        if readings is None:
            self._cache.tree.release()
            return False
        began = time.perf_counter()
        try:
            batch.run()
        except Exception as error:
            # The batch's nodes are in the tree with nothing behind them.
            self._cache.clear()
            for ticket in self._queue.tickets:
                if ticket.turn == self._scheduler.turn:
                    ticket.error = error
            return True
        self._cache.tree.release()
        self._counts["tokens_computed"] += batch.computed
        seconds = max(_ANSWER_SECONDS, time.perf_counter() - began)
        for ticket, reading in answer(batch, readings, seconds if self._jobs > 1 else math.inf):
            self._count(ticket, reading.query)
        return True

    def _count(self, ticket: Ticket, query: Query) -> None:
        ticket.may_be_overtaken = not ticket.job.brief
        ticket.answers += 1
        self._counts["tokens_reused"] += query.progress.reused
        if isinstance(query, NextQuery):
            self._counts["tokens_drafted"] += query.guesses
            self._counts["drafts_accepted"] += query.progress.accepted

    def _retire(self) -> bool:
        """Ends the jobs that are over, and says whether there were any."""
        queue = self._queue
        ended = [ticket for ticket in queue.tickets if _is_over(ticket)]
        with self._lock:
            ended += [ticket for ticket in self._waiting if ticket.future.cancelled()]
            if ended:
                gone = set(ended)
                queue.tickets = [ticket for ticket in queue.tickets if ticket not in gone]
                self._waiting = deque(ticket for ticket in self._waiting if ticket not in gone)
                self._jobs -= len(ended)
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
    # The error's frames hold the ticket, and such a cycle would keep the request in memory.
    ticket.queries, ticket.error = [], None
    try:
        ticket.job.close()
    except Exception as failure:
        error = error or failure
    with contextlib.suppress(InvalidStateError):  # cancelled
        if error is None:
            ticket.future.set_result(None)
        else:
            ticket.future.set_exception(error)
