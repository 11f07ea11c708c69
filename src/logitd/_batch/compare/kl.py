"""The mean, its error and exact quantiles of any number of KL values, in constant memory."""

import math
from collections.abc import Sequence

import numpy as np

from logitd._arrays import Floats
from logitd._batch.spool import Spool
from logitd._interface.service import Json

_HALF = 16
_BUCKETS = 1 << _HALF
_PIECE = 4096
_QUANTILES = {"median": 0.5, "p99": 0.99, "max": 1.0}


class Mean:
    """Its standard error takes each run of `window` tokens of a document as one observation."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._count = self._runs = self._count_squares = 0
        self._sum = self._sum_squares = self._products = 0.0

    def add(self, document: Floats) -> None:
        for first in range(0, len(document), self._window):
            run = document[first : first + self._window].tolist()
            count, total = len(run), math.fsum(run)
            self._runs += 1
            self._count += count
            self._sum += total
            self._count_squares += count * count
            self._sum_squares += total * total
            self._products += total * count

    @property
    def value(self) -> float | None:
        return self._sum / self._count if self._count else None

    @property
    def stderr(self) -> float | None:
        """Cluster-robust. One run says nothing of how runs vary, unless every value is 0."""
        if not (mean := self.value):
            return mean
        if self._runs == 1:
            return None
        residuals = self._sum_squares + mean * (mean * self._count_squares - 2 * self._products)
        return math.sqrt(max(residuals, 0) * self._runs / (self._runs - 1)) / self._count


class Quantiles:
    """Floats that are not negative sort as their bits do, so two counts of 16 bits find a rank."""

    def __init__(self, spool: Spool[bytes]) -> None:
        self._spool = spool
        self._upper = np.zeros(_BUCKETS, np.int64)

    def add(self, values: Floats) -> None:
        for first in range(0, len(values), _PIECE):
            piece = values[first : first + _PIECE]
            self._spool.append(piece.tobytes())
            np.add.at(self._upper, piece.view(np.uint32) >> _HALF, 1)

    def at(self, shares: Sequence[float]) -> dict[float, float]:
        """Empty if there are no values."""
        ends = self._upper.cumsum()
        if not (count := int(ends[-1])):
            return {}
        places = [share * (count - 1) for share in shares]
        ranks = {rounded(place) for place in places for rounded in (math.floor, math.ceil)}
        buckets = {rank: int(ends.searchsorted(rank, "right")) for rank in ranks}
        lower = {bucket: np.zeros(_BUCKETS, np.int64) for bucket in buckets.values()}
        is_wanted = np.isin(np.arange(_BUCKETS), list(lower))
        for data in self._spool:
            bits = np.frombuffer(data, np.uint32)
            bits = bits[is_wanted[bits >> _HALF]]
            for bucket in set((bits >> _HALF).tolist()):
                np.add.at(lower[bucket], bits[bits >> _HALF == bucket] % _BUCKETS, 1)
        ranked = {}
        for rank, bucket in buckets.items():
            within = rank - (ends[bucket] - self._upper[bucket])
            rest = int(lower[bucket].cumsum().searchsorted(within, "right"))
            ranked[rank] = float(np.uint32(bucket << _HALF | rest).view(np.float32))
        return {share: _between(ranked, at) for share, at in zip(shares, places, strict=True)}


def _between(ranked: Floats | dict[int, float], place: float) -> float:
    """Linear, as `numpy.quantile` is by default."""
    below, above = float(ranked[math.floor(place)]), float(ranked[math.ceil(place)])
    return below + (above - below) * (place % 1)


def kl_figures(mean: Mean, quantiles: dict[float, float]) -> Json:
    """The fields of `Divergence`."""
    spread = {name: quantiles.get(share) for name, share in _QUANTILES.items()}
    return {"mean": mean.value, "stderr": mean.stderr, **spread}


def document_figures(values: Floats, window: int) -> Json:
    mean, ranked = Mean(window), np.sort(values)
    mean.add(values)
    shares = _QUANTILES.values() if len(values) else ()
    return kl_figures(mean, {at: _between(ranked, at * (len(values) - 1)) for at in shares})
