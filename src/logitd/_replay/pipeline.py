"""Runs many lines at once, out of order, and hands their results back in order."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

from logitd._protocol.errors import LoadError, RequestError
from logitd._replay.prefixes import prefix_order
from logitd._service.base import Call, Json, Service
from logitd._service.options import Options

IN_FLIGHT = 128

# These four bound the memory of a run, whatever the size of its input.
_WINDOW_LINES = 4096
_WINDOW_BYTES = 8 << 20
_RUNNING_BYTES = 256 << 10
_HELD_BYTES = 64 << 20
_FEWEST_RUNNING = 4

logger = logging.getLogger("logitd")


class Outcome(NamedTuple):
    data: bytes
    """The output line, with its newline."""
    failed: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reused_tokens: int = 0
    detail: Any = None


class Work(ABC):
    """One input line. It can be pickled, so that another process may run it."""

    prompt: bytes
    """Lines for which this starts alike are expected to share tokens."""
    size: int
    """Bytes of input."""

    @abstractmethod
    def start(self, service: Service) -> Call[Any]:
        """Submit it, or raise `RequestError`."""

    @abstractmethod
    def finish(self, service: Service, call: Call[Any]) -> Outcome:
        """Render the finished call, or raise `RequestError`."""

    @abstractmethod
    def fail(self, service: Service, error: RequestError) -> Outcome: ...

    @abstractmethod
    def is_answered_by(self, result: Json) -> bool:
        """Whether a line of an earlier run's output is this line's."""


class Runner(Protocol):
    model_name: str
    fingerprint: str
    max_context: int | None

    def run(self, works: Iterable[Work]) -> Generator[Outcome, None, None]:
        """One outcome for each work, in their order."""

    def activity(self) -> str:
        """A few words that show progress within a long line. Any thread may call it."""

    def close(self) -> None: ...


class LocalRunner:
    """Runs lines on a model in this process."""

    def __init__(self, options: Options, in_flight: int = IN_FLIGHT) -> None:
        from logitd._service.opening import open_service

        # A line waits for its turn here, so the service must never turn one away.
        self._in_flight = max(min(in_flight, options.limits.max_queue_depth), 1)
        limits = replace(options.limits, max_queue_depth=sys.maxsize)
        self.service = open_service(replace(options, limits=limits))
        self.model_name = self.service.model_name
        self.fingerprint = self.service.fingerprint
        self.max_context = self.service.max_context

    def run(self, works: Iterable[Work]) -> Generator[Outcome, None, None]:
        return run_in_order(self.service, works, self._in_flight)

    def activity(self) -> str:
        computed = self.service.stats().get("tokens_computed")
        return f"{computed:,} tokens computed" if computed else ""

    def close(self) -> None:
        self.service.close()


def windows(works: Iterable[Work]) -> Iterator[list[Work]]:
    """The stretches of the input within which shared prefixes are looked for."""
    window: list[Work] = []
    size = 0
    for work in works:
        window.append(work)
        size += work.size
        if len(window) == _WINDOW_LINES or size >= _WINDOW_BYTES:
            yield window
            window, size = [], 0
    if window:
        yield window


def run_in_order(
    service: Service, works: Iterable[Work], in_flight: int
) -> Generator[Outcome, None, None]:
    flight = _Flight(service, in_flight)
    try:
        first = 0
        for window in windows(works):
            waiting = dict(enumerate(window, first))
            for index in prefix_order([work.prompt for work in window]):
                while first + index in waiting:
                    # Once too many results wait, only the line that they wait for may start.
                    turn = flight.due if flight.held_bytes > _HELD_BYTES else first + index
                    can_start = turn in waiting and flight.has_room
                    if can_start:
                        flight.start(turn, waiting.pop(turn))
                    flight.collect(wait=not can_start)
                    yield from flight.release()
            first += len(window)
        while flight.due < first:
            flight.collect(wait=True)
            yield from flight.release()
    finally:
        flight.cancel()


class _Flight:
    """The lines that have started and are not yet handed back, by their place in the output."""

    def __init__(self, service: Service, limit: int) -> None:
        self._service = service
        self._limit = limit
        self._running: dict[int, tuple[Work, Call[Any]]] = {}
        self._running_bytes = 0
        self._woken: SimpleQueue[int] = SimpleQueue()
        self._held: dict[int, Outcome] = {}
        self.held_bytes = 0
        self.due = 0

    @property
    def has_room(self) -> bool:
        # A few long lines fill the batches. More would only delay every one of them.
        full = self._running_bytes >= _RUNNING_BYTES
        return len(self._running) < min(self._limit, _FEWEST_RUNNING if full else self._limit)

    def start(self, place: int, work: Work) -> None:
        call = self._attempt(work, partial(work.start, self._service))
        if isinstance(call, Outcome):
            self._hold(place, call)
        else:
            self._running[place] = work, call
            self._running_bytes += work.size
            call.watch(partial(self._woken.put, place))

    def collect(self, *, wait: bool) -> None:
        """Render a line that has finished, if there is one."""
        while wait or not self._woken.empty():
            place = self._woken.get()
            if place in self._running and self._running[place][1].finished:
                work, call = self._running.pop(place)
                self._running_bytes -= work.size
                self._hold(place, self._attempt(work, partial(work.finish, self._service, call)))
                return

    def release(self) -> Iterator[Outcome]:
        while self.due in self._held:
            outcome = self._held.pop(self.due)
            self.held_bytes -= len(outcome.data)
            self.due += 1
            yield outcome

    def cancel(self) -> None:
        for _, call in self._running.values():
            call.cancel()

    def _hold(self, place: int, outcome: Outcome) -> None:
        self._held[place] = outcome
        self.held_bytes += len(outcome.data)

    def _attempt(self, work: Work, step: Callable[[], Any]) -> Any:
        """The step's value, or else the outcome of a failed line."""
        try:
            return step()
        except RequestError as refusal:
            error = refusal
        except Exception as fault:
            logger.exception("A line failed through a fault in logitd.")
            error = RequestError(f"Internal error: {fault!r}", code="internal_error", status=500)
        if self._service.failure is not None:
            # Every later line would fail too, and a resumed run would keep those failures.
            raise LoadError(f"The engine stopped: {self._service.failure}")
        return work.fail(self._service, error)
