"""Decides whose wants go into the next batch."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from logitd._engine.batch import Batch, Reading, head_rows
from logitd._engine.cache import Cache
from logitd._engine.job import Job, NextWant, Want

# Cutting a prompt finer than this would spend more on attention than fairness is worth.
_SMALLEST_SHARE = 32


@dataclass(eq=False, slots=True)
class Ticket:
    """A job in the engine."""

    job: Job
    future: Future[None]
    turn: float = 0
    """Jobs are served in order of this when a batch cannot hold a share for each."""
    served: bool = False
    error: BaseException | None = None

    # For the next batch only.
    wants: list[Want] = field(default_factory=list)
    rows: int = 0
    decoding: bool = False


class Scheduler:
    """Memory goes to the oldest job first, and the rows of a batch to all alike."""

    def __init__(self, cache: Cache, draft: bool) -> None:
        self._cache = cache
        self._backend = cache.backend
        self._draft = draft
        self._room = 0
        self.turn = 0

    def fill(self, batch: Batch, oldest_first: list[Ticket]) -> list[tuple[Ticket, Reading]] | None:
        """Returns what can be answered once the batch has run, or None if no job is ready."""
        self._room = self._cache.tree.capacity
        spare_rows = self._spare_rows(len(oldest_first))
        for ticket in oldest_first:
            ticket.wants, ticket.rows, ticket.decoding = [], 0, False
            try:
                self._admit(ticket, ticket.job.wants(spare_rows))
            except Exception as error:
                ticket.error, ticket.wants = error, []
        ready = [ticket for ticket in oldest_first if ticket.wants]
        if not ready:
            return None

        self.turn += 1
        rows = self._batch_rows(ready)
        readings: list[tuple[Ticket, Reading]] = []
        others = [ticket for ticket in ready if not ticket.decoding]
        kept_for_others = min(rows // 4, sum(ticket.rows for ticket in others))
        decoders = [ticket for ticket in ready if ticket.decoding]
        rows -= self._share(batch, decoders, rows - kept_for_others, readings)
        self._share(batch, others, max(rows, kept_for_others), readings)
        return readings

    def _spare_rows(self, jobs: int) -> int:
        if not self._backend.draft_rows:
            return -1
        return self._backend.draft_rows // max(jobs, 1) if self._draft else 0

    def _admit(self, ticket: Ticket, wants: Iterable[Want]) -> None:
        """Holds the cached part of each want, and sets room aside for the rest of it.

        Nothing stays held between batches. So when an older job needs more, a younger one is not
        admitted, and its nodes may be evicted while it waits. The cache holds one context, so
        the oldest job always advances.
        """
        tree = self._cache.tree
        for want in wants:
            path = want.path
            size, missing = tree.admit(path, self._room)
            if size > self._room:
                if len(path) > tree.capacity:
                    raise ValueError("a job asked for a path that is longer than the cache")
                return
            self._room -= size
            ticket.wants.append(want)
            ticket.rows += max(1, missing + head_rows(self._cache, want, len(path) - missing))
            ticket.decoding |= isinstance(want, NextWant) and want.seen >= want.given
            if ticket.rows >= self._backend.batch_rows:
                return

    def _batch_rows(self, ready: list[Ticket]) -> int:
        """Those who wait for a first answer or a next token get half of the batch."""
        urgent = sum(ticket.rows for ticket in ready if ticket.decoding or not ticket.served)
        if not urgent:
            return self._backend.batch_rows
        return min(max(2 * urgent, self._backend.decode_rows), self._backend.batch_rows)

    def _share(
        self, batch: Batch, tickets: list[Ticket], rows: int, readings: list[tuple[Ticket, Reading]]
    ) -> int:
        """Shares out up to about `rows` rows, and returns how many were taken."""
        if len(tickets) * _SMALLEST_SHARE <= rows:
            # All get a turn, and what the modest leave goes to the rest.
            tickets.sort(key=lambda ticket: ticket.rows)
        else:
            tickets.sort(key=lambda ticket: ticket.turn)
        left = rows
        for index, ticket in enumerate(tickets):
            if left <= 0:
                break
            quota = min(left, max(left // (len(tickets) - index), _SMALLEST_SHARE))
            ticket.turn, ticket.served = self.turn, True
            for want in ticket.wants:
                taken, reading = batch.add(want, quota)
                if reading is not None:
                    readings.append((ticket, reading))
                quota, left = quota - taken, left - taken
                if quota <= 0:
                    break
        return rows - left
