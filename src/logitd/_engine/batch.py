"""One step of the model: queries are packed in, and answers come out."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from logitd._arrays import Floats, Ids
from logitd._backends.base import Head, Measured, Measures, Segment, Summary
from logitd._engine.cache import Cache
from logitd._engine.job import (
    Distributions,
    Divergences,
    HiddenStates,
    NextQuery,
    Query,
    ScoreQuery,
    Scores,
)
from logitd._engine.sampling.pipeline import shape_all
from logitd._engine.sampling.settings import Shaping
from logitd._native import Distribution
from logitd._protocol.errors import RequestError

_LONGEST_CONTINUATION = 16
_MOST_WHOLE_ROWS = 96


class Reading(NamedTuple):
    """The nodes at which a query reads a distribution in this step."""

    query: Query
    slots: Ids


def head_positions(cache: Cache, query: Query, cached: int) -> int:
    """Cached positions at which a query needs the head."""
    if isinstance(query, NextQuery):
        return max(0, cached - len(query.tokens) + query.positions)
    first = query.start - 1 + query.progress.scored
    if first >= cached or query.k > cache.k or query.readout or query.measures:
        return max(0, cached - first)
    slots, _ = cache.tree.extend(query.path, 0, query.namespace)
    return cached - first - int(np.count_nonzero(cache.summarised[slots[first:]]))


class Batch:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._segments: list[Segment] = []
        self._unsummarised: list[Ids] = []
        self._dense: list[Reading] = []
        self._compared: dict[Head, list[tuple[Reading, Divergences]]] = {}
        self._measuring: dict[int, dict[Measures, list[tuple[ScoreQuery, Ids]]]] = {}
        """By k, as a pass of the head has only one."""
        self._rows: dict[Query, Floats] = {}
        self._measured: dict[Query, tuple[Measured, Summary]] = {}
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
            self._segments.append(segment)
            self.computed += (ran := end - start)
            query.progress.computed += max(0, min(end, query.given) - max(start, query.seen))

        if isinstance(query, ScoreQuery):
            slots = slots[query.start - 1 + query.progress.scored :]
            if query.readout or query.measures:
                heads = min(len(slots), quota, _MOST_WHOLE_ROWS if query.dense else quota)
                if len(slots := slots[:heads]):
                    self._read_out(query, slots)
            else:
                slots, heads = self._summarise(slots, query.k, quota)
            return max(ran, heads, 1), Reading(query, slots) if len(slots) else None
        if len(slots) < len(path):
            return ran, None
        reading = Reading(query, slots[-query.positions :])
        if query.dense:
            self._dense.append(reading)
            cache.summarised[reading.slots] = True
        else:
            self._summarise(reading.slots, query.k, query.positions)
        return max(ran, query.positions), reading

    def _extend(self, query: Query, quota: int) -> tuple[Ids, Segment | None]:
        """The query's slots as far as it will be cached, and what has to run for that."""
        tree, states, path = self._cache.tree, self._cache.states, query.path
        if states is None:
            slots, cached = tree.extend(path, quota, query.namespace)
            if len(slots) == cached:
                return slots, None
            return slots, Segment(path[: len(slots)], slots, cached, adapter=query.adapter)
        slots, cached = tree.extend(path, 0, query.namespace)
        if cached == len(path):
            return slots, None
        start = states.resume_point(slots)
        slots, _ = tree.extend(path, max(0, start + quota - cached), query.namespace)
        return slots, states.segment(query, slots[: start + quota], start, cached)

    def _summarise(self, slots: Ids, k: int, limit: int) -> tuple[Ids, int]:
        """Orders the summaries of as many leading slots as `limit` runs of the head allow."""
        if k > self._cache.k:
            return slots[:limit], min(len(slots), limit)
        (lacking,) = np.nonzero(~self._cache.summarised[slots])
        if len(lacking) > limit:
            slots, lacking = slots[: lacking[limit]], lacking[:limit]
        if len(lacking):
            self._unsummarised.append(slots[lacking])
            self._cache.summarised[slots] = True
        return slots, len(lacking)

    def _read_out(self, query: ScoreQuery, slots: Ids) -> None:
        """Orders the head at every slot, as no readout or measure is cached."""
        self._cache.summarised[slots] = True
        if query.measures:
            by_measures = self._measuring.setdefault(max(query.k, self._cache.k), {})
            by_measures.setdefault(query.measures, []).append((query, slots))
        if isinstance(query.readout, Divergences):
            readout = query.readout.after(query.progress.scored)
            alike = self._compared.setdefault(readout.reference, [])
            alike.append((Reading(query, slots), readout))
        elif query.dense:
            self._dense.append(Reading(query, slots))
        elif not query.measures:
            self._unsummarised.append(slots)

    def run(self) -> None:
        cache, backend = self._cache, self._cache.backend
        if self._segments:
            backend.forward(self._segments)
        if self._unsummarised:
            slots = np.concatenate(self._unsummarised)
            cache.store(slots, backend.summarise(slots, cache.k))
        if self._dense:
            slots = np.concatenate([reading.slots for reading in self._dense])
            rows, summary = backend.logprobs(slots, cache.k)
            cache.store(slots, summary)
            self._deal(rows, self._dense)
        for reference, compared in self._compared.items():
            slots = np.concatenate([reading.slots for reading, _ in compared])
            states = [out.hidden_states(out.first, len(read)) for (_, read), out in compared]
            rows, summary = backend.divergences(slots, cache.k, reference, np.concatenate(states))
            cache.store(slots, summary)
            self._deal(rows, [reading for reading, _ in compared])
        for k, by_measures in self._measuring.items():
            self._measure(k, by_measures)

    def _measure(self, k: int, by_measures: dict[Measures, list[tuple[ScoreQuery, Ids]]]) -> None:
        cache, groups = self._cache, by_measures.values()
        slots = np.concatenate([read for group in groups for _, read in group])
        requests = [
            (np.concatenate([query.upcoming(len(read)) for query, read in group]), measures)
            for measures, group in by_measures.items()
        ]
        found, summary = cache.backend.measure(slots, k, requests)
        cache.store(slots, summary)
        for group, measured in zip(groups, found, strict=True):
            for query, read in group:
                count = len(read)
                # Copies, as a view would keep the whole batch's arrays in memory.
                own = Measured._make([column[:count].copy() for column in measured])
                self._measured[query] = own, Summary._make([column[:count] for column in summary])
                measured = Measured._make([column[count:] for column in measured])
                summary = Summary._make([column[count:] for column in summary])

    def _deal(self, rows: Floats, readings: list[Reading]) -> None:
        for query, read in readings:
            self._rows[query], rows = rows[: len(read)], rows[len(read) :]

    def steer(self, reading: Reading) -> None:
        """Edits the query's first row, where several threads can then shape such rows."""
        query, slots = reading
        if isinstance(query, NextQuery) and query.steering and self._cache.backend.pool:
            summary, row = _finite(self._cache.summary(slots, 1)), self._rows[query][0]
            query.steering.edit(row, summary.log_sum_exp[0])
            self._steered[query] = row, query.steering.shaping

    def shape_steered(self) -> Collection[Query]:
        """Returns the queries that were steered since the last call."""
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

        scores = self._scores(query, slots)
        if readout := query.readout:
            is_hidden = isinstance(readout, HiddenStates)
            rows = cache.backend.hidden_states(slots) if is_hidden else self._rows[query]
            readout.write(readout.first + query.progress.scored, rows)
        query.progress.parts.append(scores)
        query.progress.scored += len(slots)
        if query.start + query.progress.scored < len(query.tokens):
            return False
        parts, query.progress.parts = query.progress.parts, []
        _count_reuse(query)
        query.answer(Scores.joined(parts))
        return True

    def _scores(self, query: ScoreQuery, slots: Ids) -> Scores:
        cache, k = self._cache, query.k
        if query.measures:
            measured, summary = self._measured[query]
        else:
            measured, summary = None, cache.summary(slots, max(k, cache.k))
        _, top_ids, top_logprobs = _finite(summary)
        top_ids, top_logprobs = top_ids[:, :k].copy(), top_logprobs[:, :k].copy()
        if measured:
            return Scores(measured.logprobs, top_ids, top_logprobs, *measured[1:])
        logprobs = cache.logprobs_of(slots, query.upcoming(len(slots)), summary)
        return Scores(logprobs, top_ids, top_logprobs)


def _count_reuse(query: Query) -> None:
    query.progress.reused = max(0, query.given - query.seen - query.progress.computed)


def _finite(summary: Summary) -> Summary:
    if not math.isfinite(sum(summary.log_sum_exp.tolist())):
        raise RequestError(
            "The model's logits are not finite for this input. Its weights may be damaged, or "
            "need a wider --dtype.",
            code="non_finite_logits",
        )
    return summary
