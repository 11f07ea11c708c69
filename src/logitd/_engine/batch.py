"""One step of the model: queries are packed in, and answers come out."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple, cast

import numpy as np

from logitd._arrays import Floats, Ids
from logitd._backends.base import Segment, Taps
from logitd._backends.readouts import (
    Divergences,
    Head,
    Measurements,
    Measures,
    Readout,
    Summary,
    WholeRows,
)
from logitd._engine.cache import Cache
from logitd._engine.job import (
    Distributions,
    DivergenceSink,
    HiddenStateSink,
    NextQuery,
    Query,
    ScoreQuery,
    Scores,
    StateQuery,
)
from logitd._engine.sampling import Shaping, shape_all
from logitd._native import Distribution
from logitd._protocol.errors import RequestError

_LONGEST_CONTINUATION = 16
_MOST_WHOLE_ROWS = 96


class Reading(NamedTuple):
    """The nodes at which a query reads a distribution in this step."""

    query: Query
    slots: Ids


class _Wanted(NamedTuple):
    """What the head is to give, beside a summary of k tokens. Like readings share readouts."""

    k: int
    whole_rows: bool = False
    measures: Measures | None = None
    reference: Head | None = None


def reusable(query: Query, cached: int) -> int:
    """Counts the cached positions that a query need not run again."""
    return min(cached, query.unread) if isinstance(query, StateQuery) and query.taps else cached


def head_positions(cache: Cache, query: Query, cached: int) -> int:
    """Counts the cached positions at which a query needs the head."""
    if isinstance(query, StateQuery):
        return 0
    if isinstance(query, NextQuery):
        return max(0, cached - len(query.tokens) + query.positions)
    first = query.start - 1 + query.progress.scored
    if first >= cached or query.k > cache.k or query.sink or query.measures:
        return max(0, cached - first)
    slots, _ = cache.tree.extend(query.path, 0, query.namespace.key)
    return cached - first - int(np.count_nonzero(cache.summarised[slots[first:]]))


class ForwardBatch:
    """Collects one step's segments and readouts, runs them, and answers the queries."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._segments: list[Segment] = []
        self._readings: defaultdict[_Wanted, list[Reading]] = defaultdict(list)
        self._rows: dict[Query, Floats] = {}
        self._measured: dict[Query, tuple[slice, Summary, Measurements]] = {}
        self._tapped: dict[Query, Floats] = {}
        self._steered: dict[Query, tuple[Floats, Shaping]] = {}
        self._shaped: dict[Query, Distribution] = {}
        self.computed = 0

    def add(self, query: Query, quota: int) -> tuple[int, Reading | None]:
        """Take the query as far as `quota` tokens go, and say how many that was."""
        cache, path = self._cache, query.path
        slots, segment = self._extend(query, quota)
        ran = 0
        if segment:
            start, end = segment.start, len(segment.slots)
            cache.summarised[slots[start + segment.repeated : end]] = False
            if isinstance(query, StateQuery) and query.taps and end > query.unread:
                shape = len(query.taps), end - start, cache.backend.layers.stream_width
                segment = segment._replace(taps=Taps(query.taps, out := np.empty(shape, "f")))
                self._tapped[query] = out[:, query.unread - start :]
            self._segments.append(segment)
            self.computed += (ran := end - start)
            query.progress.computed += max(0, min(end, query.given) - max(start, query.seen))

        if isinstance(query, StateQuery):
            slots = slots[query.unread : len(segment.slots) if segment else None][:quota]
            return max(ran, len(slots), 1), Reading(query, slots) if len(slots) else None
        if isinstance(query, ScoreQuery):
            slots = slots[query.start - 1 + query.progress.scored :]
            if query.sink or query.measures:
                heads = min(len(slots), quota, _MOST_WHOLE_ROWS if query.dense else quota)
                slots = slots[:heads]
                k = max(query.k, cache.k) if query.measures else cache.k
                reference = query.sink.reference if isinstance(query.sink, DivergenceSink) else None
                wanted = _Wanted(k, query.dense, query.measures, reference)
                self._order(Reading(query, slots), wanted)
            else:
                slots, heads = self._summarise(query, slots, quota)
            return max(ran, heads, 1), Reading(query, slots) if len(slots) else None
        if len(slots) < len(path):
            return ran, None
        reading = Reading(query, slots[-query.positions :])
        if query.dense:
            self._order(reading, _Wanted(cache.k, whole_rows=True))
        else:
            self._summarise(query, reading.slots, query.positions)
        return max(ran, query.positions), reading

    def _extend(self, query: Query, quota: int) -> tuple[Ids, Segment | None]:
        """The query's slots as far as it will be cached, and what has to run for that."""
        tree, states, path = self._cache.tree, self._cache.states, query.path
        adapter, key, lens = query.namespace
        if states is None and not isinstance(query, StateQuery):
            slots, cached = tree.extend(path, quota, key)
            if len(slots) == cached:
                return slots, None
            return slots, Segment(path[: len(slots)], slots, cached, adapter=adapter, lens=lens)
        slots, cached = tree.extend(path, 0, key)
        if (start := reusable(query, cached)) == len(path):
            return slots, None
        start = states.resume_point(slots[:start]) if states else start
        slots, _ = tree.extend(path, max(0, start + quota - cached), key)
        own = slots[: start + quota]
        state, saves = states.plan(query, own, start, cached) if states else (-1, [])
        repeated = min(cached, len(own)) - start
        return slots, Segment(path[: len(own)], own, start, repeated, state, saves, adapter, lens)

    def _summarise(self, query: Query, slots: Ids, limit: int) -> tuple[Ids, int]:
        """Orders the summaries of as many leading slots as `limit` runs of the head allow."""
        if query.k > self._cache.k:
            return slots[:limit], min(len(slots), limit)
        (lacking,) = np.nonzero(~self._cache.summarised[slots])
        if len(lacking) > limit:
            slots, lacking = slots[: lacking[limit]], lacking[:limit]
        self._order(Reading(query, slots[lacking]), _Wanted(self._cache.k))
        return slots, len(lacking)

    def _order(self, reading: Reading, wanted: _Wanted) -> None:
        """Has the head run at some slots in this step."""
        if len(reading.slots):
            self._cache.summarised[reading.slots] = True
            self._readings[wanted].append(reading)

    def run(self) -> None:
        """Runs the layers on the new tokens, and then the head wherever it was ordered."""
        cache = self._cache
        if self._segments:
            cache.backend.forward(self._segments)
        summaries: list[tuple[Ids, Summary]] = []
        readouts: list[tuple[int, Readout]] = []
        first = 0
        for wanted, readings in self._readings.items():
            slots = np.concatenate([reading.slots for reading in readings])
            summary = Summary.empty(len(slots), wanted.k)
            summaries.append((slots, summary))
            readouts += [(first, each) for each in self._readouts(wanted, readings, summary)]
            first += len(slots)
        if summaries:
            cache.backend.read(np.concatenate([slots for slots, _ in summaries]), readouts)
        for slots, summary in summaries:
            cache.store(slots, summary)

    def _readouts(
        self, wanted: _Wanted, readings: list[Reading], summary: Summary
    ) -> Iterator[Readout]:
        """Yields the readouts that some readings share, and gives each query a view of its rows."""
        count = len(summary.log_sum_exp)
        yield summary
        if wanted.whole_rows:
            rows = self._cache.backend.empty_rows(count)
            self._rows |= {query: rows[own] for query, own in _spans(readings)}
            yield WholeRows(rows)
        if wanted.reference:
            nats = np.empty(count, np.float32)
            self._rows |= {query: nats[own] for query, own in _spans(readings)}
            states = np.concatenate([_reference_states(*reading) for reading in readings])
            yield Divergences(nats, wanted.reference, states)
        if wanted.measures:
            tokens = [cast(ScoreQuery, query).upcoming(len(slots)) for query, slots in readings]
            measured = Measurements.empty(np.concatenate(tokens), wanted.measures)
            self._measured |= {query: (own, summary, measured) for query, own in _spans(readings)}
            yield measured

    def steer(self, reading: Reading) -> None:
        """Edits the query's first row, where several threads can then shape such rows."""
        query, slots = reading
        if isinstance(query, NextQuery) and query.steering and self._cache.backend.pool:
            summary, row = _finite(self._cache.summary(slots, 1)), self._rows[query][0]
            query.steering.edit(row, summary.log_sum_exp[0])
            self._steered[query] = row, query.steering.shaping

    def shape_steered(self) -> Collection[Query]:
        """Shapes the rows that were steered since the last call, and returns their queries."""
        steered, self._steered = self._steered, {}
        if steered and (pool := self._cache.backend.pool):
            self._shaped = dict(zip(steered, shape_all(steered.values(), pool), strict=True))
        return steered

    def answer(self, reading: Reading) -> bool:
        """Hands over what the step found. Returns whether that completed the query."""
        query, slots = reading
        cache = self._cache
        if isinstance(query, NextQuery):
            summary = _finite(cache.summary(slots, query.k))
            following = cache.tree.continuation(int(slots[-1]), _LONGEST_CONTINUATION)
            _count_reuse(query)
            rows, shaped = self._rows.get(query), self._shaped.pop(query, None)
            query.answer(Distributions(*summary, rows, following, shaped))
            return True
        if isinstance(query, StateQuery):
            query.take(self._states(query, slots))
            query.progress.scored += len(slots)
            if is_complete := query.unread == len(query.tokens):
                _count_reuse(query)
                query.answer()
            return is_complete

        scores = self._scores(query, slots)
        if isinstance(query.sink, HiddenStateSink):
            # Apart from the batch's read, so that a refusal fails only this job.
            self._rows[query] = cache.hidden_states(slots)
        if query.sink:
            query.sink.write(query.sink.first + query.progress.scored, self._rows.pop(query))
        query.progress.parts.append(scores)
        query.progress.scored += len(slots)
        if query.start + query.progress.scored < len(query.tokens):
            return False
        parts, query.progress.parts = query.progress.parts, []
        _count_reuse(query)
        query.answer(Scores.joined(parts))
        return True

    def _states(self, query: StateQuery, slots: Ids) -> Floats:
        cache, layers = self._cache, self._cache.backend.layers
        if (ids := query.logits_of) is not None:
            logits = cache.token_logits(slots.repeat(len(ids)), np.tile(ids, len(slots)))
            states = logits.reshape(1, len(slots), -1)
        else:
            found = dict(zip(query.taps, self._tapped.pop(query, ()), strict=True))
            if layers.depth in query.layers:
                found[layers.depth] = cache.hidden_states(slots)[:, : layers.width] * layers.factor
            states = np.stack([found[layer] for layer in query.layers])
        if not np.isfinite(states).all():
            raise _overflowed()
        return states

    def _scores(self, query: ScoreQuery, slots: Ids) -> Scores:
        cache, k = self._cache, query.k
        # Copies, as a view would keep the whole batch's arrays in memory.
        if not query.measures:
            _, ids, top = summary = _finite(cache.summary(slots, max(k, cache.k)))
            logprobs = cache.logprobs_of(slots, query.upcoming(len(slots)), summary)
            return Scores(logprobs, ids[:, :k].copy(), top[:, :k].copy())
        own, (totals, ids, top), measured = self._measured[query]
        _, ids, top = _finite(Summary(totals[own], ids[own, :k], top[own, :k]))
        first, *rest = [column[own].copy() for column in measured[2:]]
        return Scores._make([first, ids.copy(), top.copy(), *rest])


def _spans(readings: list[Reading]) -> Iterator[tuple[Query, slice]]:
    """Yields each query with its rows, among those of all the readings."""
    end = 0
    for query, slots in readings:
        yield query, slice(end, end := end + len(slots))


def _reference_states(query: Query, slots: Ids) -> Floats:
    sink = cast(DivergenceSink, cast(ScoreQuery, query).sink)
    return sink.hidden_states(sink.first + query.progress.scored, len(slots))


def _count_reuse(query: Query) -> None:
    query.progress.reused = max(0, query.given - query.seen - query.progress.computed)


def _finite(summary: Summary) -> Summary:
    if not math.isfinite(sum(summary.log_sum_exp.tolist())):
        raise _overflowed()
    return summary


def _overflowed() -> RequestError:
    return RequestError(
        "The model's logits are not finite for this input. Its weights may be damaged, or "
        "need a wider --dtype.",
        code="non_finite_logits",
    )
