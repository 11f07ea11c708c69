"""Decides whose queries go into the next batch."""

import itertools
from collections.abc import Iterator

from logitd._engine.batch import ForwardBatch, Reading, head_positions, reusable
from logitd._engine.cache import Cache
from logitd._engine.job import NextQuery, Query
from logitd._engine.job_queue import JobQueue, Ticket

MOST_RUNNING = 256
"""Jobs that a batch is filled from, unless the operator sets a number. Each costs time a step."""

# Cutting a prompt finer than this would spend more on attention than fairness is worth.
_SMALLEST_PREFILL = 32
_SMALLEST_DECODE = 8
# Whole rows of logprobs for prefill, and as many for decoding. The head takes 96 at a time.
_MOST_DENSE_BYTES = 16 << 20
_FEWEST_DENSE_ROWS = 96
# A hybrid reads this far ahead in a job's queries, to keep states where they will fork.
_FORESEEN_QUERIES = 32


class Scheduler:
    """Fills batches: cache room goes to jobs in the queue's order, and tokens to all alike."""

    def __init__(self, cache: Cache, queue: JobQueue, draft: bool) -> None:
        self._cache = cache
        self._queue = queue
        self._backend = cache.backend
        self._draft = draft
        self._room = 0
        self._dense_rows = max(
            _FEWEST_DENSE_ROWS, _MOST_DENSE_BYTES // 4 // cache.backend.vocab_size
        )
        self.turn = 0

    def fill(self, batch: ForwardBatch, most_running: int) -> list[tuple[Ticket, Reading]] | None:
        """Fills a batch. Returns what it will answer, or None if no job is ready."""
        self._room = self._cache.tree.capacity
        if self._cache.states:
            self._cache.states.begin()
        tickets = [ticket for ticket in self._queue.tickets if not ticket.future.cancelled()]
        spare_tokens = self._spare_tokens(len(tickets))
        ready: list[Ticket] = []
        left_out: list[Ticket] = []
        for ticket in tickets:
            ticket.queries, ticket.tokens, ticket.decoding = [], 0, False
            try:
                if len(ready) >= most_running or not self._admit(
                    ticket, iter(ticket.job.queries(spare_tokens))
                ):
                    left_out.append(ticket)
            except Exception as error:
                ticket.error, ticket.queries = error, []
            if ticket.queries:
                ready.append(ticket)
        if left_out:
            self._queue.let_overtake(left_out)
        if not ready:
            return None

        self.turn += 1
        tokens = self._batch_tokens(ready)
        readings: list[tuple[Ticket, Reading]] = []
        others = [ticket for ticket in ready if not ticket.decoding]
        kept_for_others = min(tokens // 4, sum(ticket.tokens for ticket in others))
        decoders = [ticket for ticket in ready if ticket.decoding]
        for_decoders = min(tokens - kept_for_others, self._dense_rows)
        taken = self._share(batch, decoders, for_decoders, _SMALLEST_DECODE, readings)
        for_others = max(tokens - taken, kept_for_others)
        taken += self._share(batch, others, for_others, _SMALLEST_PREFILL, readings)
        self._queue.earn(taken)
        return readings

    def _spare_tokens(self, jobs: int) -> int:
        if not self._backend.draft_tokens:
            return -1
        return self._backend.draft_tokens // max(jobs, 1) if self._draft else 0

    def _admit(self, ticket: Ticket, queries: Iterator[Query]) -> bool:
        """Holds the cached part of each query, and sets room aside for the rest of it.

        Returns False if not even the first fits. Nothing stays held between batches, so such a
        job's nodes may be evicted while it waits. The cache holds one context, so the first job
        in the queue always advances.
        """
        cache, states = self._cache, self._cache.states
        fits = True
        for query in queries:
            path = query.path
            size, missing = cache.tree.admit(path, self._room, query.namespace.key)
            if len(path) > cache.tree.capacity:
                raise ValueError("a job asked for a path that is longer than the cache")
            kept = reusable(query, len(path) - missing)
            if size > self._room or (states and kept < len(path) and not states.has_seat):
                if size <= self._room:
                    self._room -= size - missing  # The tree holds its cached part all the same.
                fits, queries = False, itertools.chain([query], queries)
                break
            self._room -= size
            heads, missing = head_positions(cache, query, kept), len(path) - kept
            if states and missing:
                slots, _ = cache.tree.extend(path, 0, query.namespace.key)
                missing += states.admit(query, slots[:kept])
            if ticket.overtook:
                self._queue.charge(ticket, missing)
            ticket.queries.append(query)
            ticket.tokens += max(1, missing + heads)
            ticket.decoding |= isinstance(query, NextQuery) and query.seen >= query.given
            if ticket.tokens >= self._backend.batch_tokens:
                break
        if states and ticket.queries:
            for query in itertools.islice(queries, _FORESEEN_QUERIES):
                states.foresee(query)
        return fits or bool(ticket.queries)

    def _batch_tokens(self, ready: list[Ticket]) -> int:
        """Sizes the batch, so that jobs awaiting a first answer or a next token get half."""
        urgent = min(sum(ticket.tokens for ticket in ready if ticket.decoding), self._dense_rows)
        urgent += sum(ticket.tokens for ticket in ready if not (ticket.decoding or ticket.served))
        if brief := sum(ticket.tokens for ticket in ready if ticket.job.brief):
            # For its few steps, so that a crowd of decoders cannot make each of them long.
            urgent = min(urgent, brief + self._backend.decode_tokens)
        if not urgent:
            return self._backend.batch_tokens
        return min(max(2 * urgent, self._backend.decode_tokens), self._backend.batch_tokens)

    def _share(
        self,
        batch: ForwardBatch,
        tickets: list[Ticket],
        tokens: int,
        smallest: int,
        readings: list[tuple[Ticket, Reading]],
    ) -> int:
        """Shares out up to about so many tokens, and returns how many were taken."""
        if len(tickets) * smallest <= tokens:
            # All get a turn, and what the modest leave goes to the rest.
            tickets.sort(key=lambda ticket: ticket.tokens)
        else:
            tickets.sort(key=lambda ticket: ticket.place)
        left, dense_left = tokens, self._dense_rows
        for index, ticket in enumerate(tickets):
            if left <= 0 or dense_left <= 0:
                break
            quota = min(left, max(left // (len(tickets) - index), smallest))
            ticket.turn, ticket.served = self.turn, True
            for query in ticket.queries:
                taken, reading = batch.add(query, quota)
                if reading is not None:
                    readings.append((ticket, reading))
                    dense_left -= len(reading.slots) if query.dense else 0
                quota, left = quota - taken, left - taken
                if quota <= 0 or dense_left <= 0:
                    break
        return tokens - left
