"""Reads one path's hidden states, and pools them as they come."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from logitd._arrays import Floats, Ids
from logitd._backends.base import Layers
from logitd._engine.job import Job, Query, StateQuery

Pooling = Literal["first", "last", "max", "mean", "mean_sqrt_len", "weighted_mean"]

# A batch has at most about this many positions of one job.
_BATCH_ROWS = 1024


class States(NamedTuple):
    values: Floats
    """Layers x positions x width. Each way of pooling makes one position."""

    @property
    def size(self) -> int:
        return 256 + self.values.nbytes


class Probe(NamedTuple):
    """What to read of `tokens[start:]`."""

    tokens: Ids
    layers: Sequence[int] = ()
    logits_of: Ids | None = None
    """In place of layers."""
    pools: Sequence[Pooling] = ("last",)
    """With none, every position is kept."""
    start: int = 0


class _Pooled:
    """Adds rows one by one, so that no cut between batches moves a bit."""

    def __init__(self, pools: Sequence[Pooling], start: int) -> None:
        self._pools, self._position = pools, start
        self._values: dict[Pooling, np.ndarray] = {}
        self._count = self._weights = 0

    def add(self, states: Floats) -> None:
        values = self._values
        for row in states.swapaxes(0, 1).astype(np.float64):
            self._position += 1
            self._count += 1
            self._weights += self._position
            for pool in dict.fromkeys(self._pools):
                own = row * self._position if pool == "weighted_mean" else row
                if pool == "last" or pool not in values:
                    values[pool] = own
                elif pool != "first":
                    values[pool] = (np.maximum if pool == "max" else np.add)(values[pool], own)

    def result(self) -> Floats:
        count = self._count
        divisors = {
            "mean": count,
            "mean_sqrt_len": math.sqrt(count),
            "weighted_mean": self._weights,
        }
        pooled = [self._values[pool] / divisors.get(pool, 1) for pool in self._pools]
        return np.stack(pooled, axis=1).astype(np.float32)


class StateJob(Job):
    """Calls `emit` once, with what its probe asks for."""

    size = 0

    def __init__(self, probe: Probe, model: Layers, emit: Callable[[States], None]) -> None:
        tokens, layers, logits_of, pools, start = probe
        start = len(tokens) - 1 if set(pools) == {"last"} else start
        self._pooled = _Pooled(pools, start) if pools else None
        self._parts: list[Floats] = []
        self._emit = emit
        self._query: StateQuery | None = StateQuery(
            tokens=tokens,
            start=start,
            take=self._pooled.add if self._pooled else self._parts.append,
            answer=self._finish,
            layers=layers,
            taps=[layer for layer in dict.fromkeys(layers) if layer < model.depth],
            logits_of=logits_of,
        )
        rows = min(len(tokens), _BATCH_ROWS) if pools else len(tokens)
        width = max(model.width, model.stream_width) if self._query.taps or not start else 0
        # The rows as they were tapped, and as they are joined or pooled.
        self.size = tokens.nbytes + 12 * len(layers) * (rows * width + model.width)

    @property
    def done(self) -> bool:
        return self._query is None

    def queries(self, spare_tokens: int) -> Iterable[Query]:
        return (self._query,) if self._query else ()

    def close(self) -> None:
        self._query = None

    def _finish(self) -> None:
        assert self._query
        self.reused, self._query = self._query.progress.reused, None
        pooled = self._pooled
        self._emit(States(pooled.result() if pooled else np.concatenate(self._parts, axis=1)))
