"""One step of the model: wants are packed in, and answers come out."""

from typing import NamedTuple

import numpy as np

from logitd._arrays import Floats, Ids
from logitd._backends.base import Segment, Summary
from logitd._engine.cache import Cache
from logitd._engine.job import Distributions, NextWant, Scores, ScoreWant, Want
from logitd._protocol.errors import RequestError

_LONGEST_CONTINUATION = 16


class Reading(NamedTuple):
    """The nodes at which a want reads a distribution in this step."""

    want: Want
    slots: Ids


def head_rows(cache: Cache, want: Want, cached: int) -> int:
    """Rows of the head that a want needs at the nodes that it has already."""
    if isinstance(want, NextWant):
        return max(0, cached - len(want.tokens) + want.rows)
    first = want.start - 1 + want.scored
    if first >= cached or want.k > cache.k:
        return max(0, cached - first)
    slots, _ = cache.tree.extend(want.path, 0)
    return cached - first - int(np.count_nonzero(cache.summarised[slots[first:]]))


class Batch:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._segments: list[Segment] = []
        self._unsummarised: list[Ids] = []
        self._dense: list[Reading] = []
        self._rows: dict[Want, Floats] = {}
        self.new_tokens = 0

    def add(self, want: Want, quota: int) -> tuple[int, Reading | None]:
        """Take the want as far as `quota` rows go, and say how many that was."""
        cache, path = self._cache, want.path
        slots, cached = cache.tree.extend(path, quota)
        reached = len(slots)
        new = reached - cached
        if new:
            cache.summarised[slots[cached:]] = False
            self._segments.append(Segment(path[:reached], slots, cached))
            self.new_tokens += new
            want.computed += max(0, min(reached, want.given) - max(cached, want.seen))

        if isinstance(want, ScoreWant):
            slots = slots[want.start - 1 + want.scored :]
            slots, rows = self._summarise(slots, want.k, quota)
            return max(new, rows, 1), Reading(want, slots) if len(slots) else None
        if reached < len(path):
            return new, None
        reading = Reading(want, slots[-want.rows :])
        if want.dense:
            self._dense.append(reading)
            cache.summarised[reading.slots] = True
        else:
            self._summarise(reading.slots, want.k, want.rows)
        return max(new, want.rows), reading

    def _summarise(self, slots: Ids, k: int, limit: int) -> tuple[Ids, int]:
        """Orders the summaries of as many leading slots as `limit` rows of the head allow."""
        if k > self._cache.k:
            return slots[:limit], min(len(slots), limit)
        (lacking,) = np.nonzero(~self._cache.summarised[slots])
        if len(lacking) > limit:
            slots, lacking = slots[: lacking[limit]], lacking[:limit]
        if len(lacking):
            self._unsummarised.append(slots[lacking])
            self._cache.summarised[slots] = True
        return slots, len(lacking)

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
            for want, read in self._dense:
                self._rows[want], rows = rows[: len(read)], rows[len(read) :]

    def answer(self, reading: Reading) -> bool:
        """Hands over what the step found. Returns whether that completed the want."""
        want, slots = reading
        cache = self._cache
        if isinstance(want, NextWant):
            summary = _finite(cache.summary(slots, want.k))
            following = cache.tree.continuation(int(slots[-1]), _LONGEST_CONTINUATION)
            _count_reuse(want)
            want.answer(Distributions(*summary, self._rows.get(want), following))
            return True

        summary = _finite(cache.summary(slots, max(want.k, cache.k)))
        first = want.start + want.scored
        logprobs = cache.logprobs_of(slots, want.tokens[first : first + len(slots)], summary)
        top_ids, top_logprobs = summary.top_ids[:, : want.k], summary.top_logprobs[:, : want.k]
        want.parts.append(Scores(logprobs, top_ids.copy(), top_logprobs.copy()))
        want.scored += len(slots)
        if want.start + want.scored < len(want.tokens):
            return False
        parts, want.parts = want.parts, []
        _count_reuse(want)
        whole = (np.concatenate(column) for column in zip(*parts, strict=True))
        want.answer(parts[0] if len(parts) == 1 else Scores(*whole))
        return True


def _count_reuse(want: Want) -> None:
    want.reused = max(0, want.given - want.seen - want.computed)


def _finite(summary: Summary) -> Summary:
    if not np.isfinite(summary.log_sum_exp).all():
        raise RequestError(
            "The model's logits are not finite for this input. Its weights may be damaged, or "
            "need a wider --dtype.",
            code="non_finite_logits",
        )
    return summary
