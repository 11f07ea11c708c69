"""The passages in which a candidate departs most from the reference."""

from typing import NamedTuple

from logitd._arrays import Floats, Ids
from logitd._batch.compare.works import Compared
from logitd._engine.job import Scores

_KEPT = 5
_BEFORE = 30
_AFTER = 12
_SHOWN = -1


class Departure(NamedTuple):
    """The tokens around one with a high KL. Each array has a row for each."""

    document: str
    start: int
    """The place in its document of the first."""
    peak: int
    """That token's place among these."""
    ids: Ids
    kl: Floats
    reference: Scores
    candidate: Scores


class Departures:
    def __init__(self, vocabulary: list[bytes]) -> None:
        self.greatest: list[Departure] = []
        self._vocabulary = vocabulary

    def add(self, document: Compared, name: str) -> None:
        kl = document.kl.copy()
        while kl.max(initial=0) > self._threshold:
            peak = int(kl.argmax())
            start, end = peak, peak + 1
            while start > max(peak - _BEFORE, 0) and kl[start - 1] != _SHOWN:
                start -= 1
            while end < min(peak + 1 + _AFTER, len(kl)) and kl[end] != _SHOWN:
                end += 1
            kl[start:end] = _SHOWN
            self.greatest.append(self._excerpt(document, name, start, peak, end))
            self.greatest.sort(key=lambda each: -each.kl[each.peak])
            del self.greatest[_KEPT:]

    @property
    def _threshold(self) -> float:
        return min(e.kl[e.peak] for e in self.greatest) if len(self.greatest) == _KEPT else 0

    def _excerpt(self, document: Compared, name: str, start: int, peak: int, end: int) -> Departure:
        ids = document.recorded.tokens.counted
        while start < peak and self._is_mid_character(ids[start]):
            start += 1
        while peak + 1 < end < len(ids) and self._is_mid_character(ids[end]):
            end -= 1
        # Copies, since a view would keep the whole document.
        reference, candidate = (
            Scores(*(column[start:end].copy() for column in scores))  # type: ignore[arg-type]
            for scores in (document.recorded.scores, document.scores)
        )
        ids, kl = ids[start:end].copy(), document.kl[start:end].copy()
        return Departure(name, start, peak - start, ids, kl, reference, candidate)

    def _is_mid_character(self, token: int) -> bool:
        return b"\x80" <= self._vocabulary[token] < b"\xc0"
