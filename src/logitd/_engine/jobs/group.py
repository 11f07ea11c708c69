"""Many jobs as one, so that a request gets one share of the engine however large it is."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from logitd._arrays import Ids
from logitd._engine.job import Job, Query
from logitd._engine.namespace import BASE, Namespace

# A job that waits for a program may hold a thread and a sandbox.
_MOST_RUNNING = 128
_MOST_WAITING = 4
# Jobs that hold this much fill a batch by themselves.
_MOST_BYTES = 32 << 20

Gate = Callable[[int, Callable[[], None]], bool]
"""Whether jobs that hold so many bytes may go on. If not, it calls the function once they may."""


def _always_open(size: int, wake: Callable[[], None]) -> bool:
    return True


def prefix_order(paths: Sequence[Ids]) -> list[int]:
    """The order of a depth-first walk, in which even a small cache computes each prefix once."""
    return sorted(range(len(paths)), key=lambda index: paths[index].tobytes())


class Group(Job):
    """Starts each job only when the engine has room for more queries, and the gate agrees.

    All of them run in the one namespace.
    """

    def __init__(
        self, jobs: Iterable[Job], gate: Gate = _always_open, namespace: Namespace = BASE
    ) -> None:
        self._namespace = namespace
        self._gate = gate
        self._size = 0
        self._unstarted: Iterator[Job] | None = iter(jobs)
        self._running: list[Job] = []
        self._waiting: set[Job] = set()

    @property
    def done(self) -> bool:
        running = []
        for job in self._running:
            if job.done:
                self.reused += job.reused
                self._waiting.discard(job)
                job.close()
                # Its place may be all that the next job was waiting for.
                self.wake()
            else:
                running.append(job)
        self._running = running
        return not running and self._unstarted is None

    def queries(self, spare_tokens: int) -> Iterator[Query]:
        self._size = sum([job.size for job in self._running])
        if self._running and not self._may_run():
            return
        if spare_tokens > 0:
            spare_tokens //= max(1, len(self._running))
        index = 0
        while index < len(self._running) or self._start_next():
            job = self._running[index]
            index += 1
            ready = False
            for query in job.queries(spare_tokens):
                ready = True
                self._waiting.discard(job)
                query.namespace = self._namespace
                yield query
            if not ready:
                self._waiting.add(job)

    def _start_next(self) -> bool:
        if len(self._running) >= _MOST_RUNNING or len(self._waiting) >= _MOST_WAITING:
            return False
        if self._size > _MOST_BYTES:
            return False
        job = next(self._unstarted, None) if self._unstarted else None
        if job is None:
            self._unstarted = None
            return False
        job.wake = self.wake
        self._running.append(job)
        self._size += job.size
        return self._may_run()

    def _may_run(self) -> bool:
        was_paused, self.paused = self.paused, not self._gate(self._size, self.wake)
        if self.paused and not was_paused:
            self.wake()  # Another job may now have its place.
        return not self.paused

    def close(self) -> None:
        running, self._running, self._unstarted = self._running, [], None
        for job in running:
            job.close()
