"""Runs many lines at once, out of order, and hands their results back in order."""

import logging
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

from logitd._batch.backlog import Backlog
from logitd._batch.prefixes import run_order
from logitd._batch.retries import RetryBudget, attempt
from logitd._batch.work import Outcome, Work
from logitd._interface.options import Options
from logitd._interface.outage import OutageError
from logitd._interface.service import Call, Result, Service
from logitd._interface.steps import Steps
from logitd._opening import open_service
from logitd._protocol.errors import LoadError, RequestError

IN_FLIGHT = 128
RUNNING_MEMORY = 128 << 20

_WINDOW_LINES = 4096
_WINDOW_BYTES = 8 << 20
# A few long lines fill the batches. More would only delay every one of them.
_RUNNING_BYTES = 256 << 10
_FEWEST_RUNNING = 4

logger = logging.getLogger("logitd")

Numbered = Iterable[tuple[int, Work]]
"""Works with their places in the output, in that order."""


class ModelInfo(NamedTuple):
    """The model, as it was when the run began."""

    name: str
    fingerprint: str
    identity: str
    max_context: int | None
    full_context: int | None
    window_start: tuple[int, ...]
    pinned_prefix: int | None


class Runner(Protocol):
    model: ModelInfo

    def run(self, works: Numbered, backlog: Backlog) -> Generator[Outcome, None, None]:
        """Add an outcome for each work to the backlog, and yield what that releases."""

    def apply(self, function: Callable[[Service], Result]) -> Result:
        """Call a function on the service, wherever that is. It and its result may be pickled."""

    def activity(self) -> str:
        """A few words that show progress within a long line. Any thread may call it."""

    def close(self) -> None: ...


def for_batches(options: Options) -> Options:
    """A line waits for its turn in the runner, so the service's queue must never turn one away."""
    return replace(options, limits=replace(options.limits, max_queue_depth=sys.maxsize), fair=False)


class LocalRunner:
    """Runs lines on a service in this process."""

    def __init__(self, service: Service, in_flight: int = IN_FLIGHT) -> None:
        self._service = service
        self._in_flight = in_flight
        self.model = ModelInfo(
            service.model_name,
            service.fingerprint,
            service.identity,
            service.max_context,
            service.full_context,
            service.window_start,
            service.options.pinned_prefix,
        )

    @classmethod
    def open(cls, options: Options, in_flight: int = IN_FLIGHT) -> "LocalRunner":
        service = open_service(for_batches(options))
        return cls(service, max(min(in_flight, options.limits.max_queue_depth), 1))

    def run(self, works: Numbered, backlog: Backlog) -> Generator[Outcome, None, None]:
        flight = _InFlight(self._service, self.model.identity, self._in_flight, backlog)
        try:
            for window in windows(works):
                yield from backlog.release()
                places = list(window)
                for index in run_order([work.prompt for work in window.values()]):
                    while places[index] in window:
                        turn = backlog.due if backlog.is_full else places[index]
                        can_start = turn in window and flight.has_room_for(window[turn])
                        if can_start:
                            flight.start(turn, window.pop(turn))
                        flight.advance(wait=not can_start)
                        yield from backlog.release()
            yield from backlog.release()
            while not flight.is_empty:
                flight.advance(wait=True)
                yield from backlog.release()
        finally:
            flight.cancel()

    def apply(self, function: Callable[[Service], Result]) -> Result:
        return function(self._service)

    def activity(self) -> str:
        computed = self._service.stats().get("tokens_computed")
        return f"{computed:,} tokens computed" if computed else ""

    def close(self) -> None:
        self._service.close()


Opener = Callable[[Options], LocalRunner]
"""Loads a model where it is to run. It can be pickled."""


def windows(works: Numbered) -> Iterator[dict[int, Work]]:
    """The stretches of the input within which shared prefixes are looked for."""
    window: dict[int, Work] = {}
    size = 0
    for place, work in works:
        window[place] = work
        size += work.size
        if len(window) == _WINDOW_LINES or size >= _WINDOW_BYTES:
            yield window
            window, size = {}, 0
    if window:
        yield window


@dataclass(slots=True)
class _Running:
    work: Work
    steps: Steps[Outcome]
    call: Call[Any] | None = None


class _InFlight:
    """The lines that have started and have no outcome yet, by their place in the output."""

    def __init__(self, service: Service, identity: str, limit: int, backlog: Backlog) -> None:
        self._service = service
        self._identity = identity
        self._backlog = backlog
        self._highest_limit = limit
        self._limit = float(limit)
        self._running: dict[int, _Running] = {}
        self._bytes = self._memory = 0
        self._again: dict[int, Work] = {}
        self._retries = RetryBudget()
        self._woken: SimpleQueue[int] = SimpleQueue()

    @property
    def is_empty(self) -> bool:
        return not (self._running or self._again)

    def has_room_for(self, work: Work) -> bool:
        return not self._again and self._fits(work)

    def start(self, place: int, work: Work) -> None:
        self._running[place] = _Running(work, attempt(work, self._service, self._retries))
        self._bytes += work.size
        self._memory += work.memory
        self._step(place)

    def advance(self, *, wait: bool) -> None:
        """Start a line again if one can be, or else let lines go on until one has ended."""
        if self._again and self._fits(self._again[first := min(self._again)]):
            self.start(first, self._again.pop(first))
            return
        with suppress(Empty):
            while wait or not self._woken.empty():
                pause = self._retries.pause
                place = self._woken.get(timeout=pause if pause or not self._running else None)
                if place in self._running and self._step(place):
                    return

    def cancel(self) -> None:
        for line in self._running.values():
            line.steps.close()

    def _fits(self, work: Work) -> bool:
        count = len(self._running)
        return not self._retries.pause and (
            count == 0
            or (
                count + 1 <= self._limit
                and self._memory + work.memory <= RUNNING_MEMORY
                and (self._bytes < _RUNNING_BYTES or count < _FEWEST_RUNNING)
            )
        )

    def _step(self, place: int) -> bool:
        """Let a line go on until it waits. Returns whether it has ended instead."""
        line = self._running[place]
        try:
            call = next(line.steps)
        except StopIteration as end:
            self._land(place)
            self._retries.reset()
            # Slowly, since each step too far costs the work of a line.
            self._limit = min(self._limit + 0.25 / self._limit, self._highest_limit)
            self._backlog.add(place, end.value)
        except RequestError as error:
            self._fail(place, error)
        except LoadError:
            raise
        except Exception as fault:
            logger.exception("A line failed through a fault in logitd.")
            message = f"Internal error: {fault!r}"
            self._fail(place, RequestError(message, code="internal_error", status=500))
        else:
            if call is not line.call:
                line.call = call
                call.watch(partial(self._woken.put, place))
            return False
        return True

    def _fail(self, place: int, error: RequestError) -> None:
        work = self._land(place)
        if self._service.failure is not None:
            # Every later line would fail too, and a resumed run would keep those failures.
            raise LoadError(f"The engine stopped: {self._service.failure}")
        if error.code == "out_of_memory":
            raise LoadError(error.message)  # It says nothing of this line.
        if isinstance(error, OutageError):
            self._again[place] = work
        elif error.status == 429:
            self._again[place] = work
            self._limit = max(min(self._limit, len(self._running) + 1) / 2, 1)
            if not self._running:
                # Another of a Ray worker's parcels can hold the memory for as long as it runs.
                if self._service.stats()["active"]:
                    self._retries.reset()
                self._retries.spend(error)
        else:
            self._backlog.add(place, work.fail(self._service, error))

    def _land(self, place: int) -> Work:
        if self._service.identity != self._identity:
            raise LoadError(
                f"The remote engine has changed its model, and now has {self._service.model_name} "
                f"({self._service.fingerprint}). Bring the first one back to resume."
            )
        work = self._running.pop(place).work
        self._bytes -= work.size
        self._memory -= work.memory
        return work
