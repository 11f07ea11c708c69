"""Norms."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from logitd import _native
from logitd._models.graph import GraphBuilder, split_evenly
from logitd._native import View


@dataclass(frozen=True)
class RmsNorm:
    name: str | None
    """None for a norm without weights."""
    epsilon: float
    size: int | None = None
    """Normalises each head of this size on its own."""
    zero_centred: bool = False
    """The checkpoint stores the weights less one."""
    groups: int = 1
    """Normalises so many equal parts each on its own, and with weights of its own."""

    def weight(self, graph: GraphBuilder, size: int) -> NDArray[np.floating]:
        weight = graph.weights.floats(f"{self.name}.weight", size) if self.name else np.ones(size)
        return weight + 1 if self.zero_centred else weight

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        weights = np.split(self.weight(graph, self.size or x.width), self.groups)
        views = split_evenly(x, self.groups), split_evenly(out, self.groups)
        for weight, part, to in zip(weights, *views, strict=True):
            graph.add(
                _native.Normalise(weight.tolist(), [], self.epsilon, False, part, to, accumulate)
            )


@dataclass(frozen=True)
class LayerNorm:
    name: str
    epsilon: float

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        weight, bias = (
            graph.weights.floats(f"{self.name}.{kind}", x.width).tolist()
            for kind in ("weight", "bias")
        )
        graph.add(_native.Normalise(weight, bias, self.epsilon, True, x, out, accumulate))
