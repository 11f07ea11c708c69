"""Norms."""

from dataclasses import dataclass

import numpy as np

from logitd import _native
from logitd._models.graph import GraphBuilder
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

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        size = self.size or x.width
        weight = graph.weights.floats(f"{self.name}.weight", size) if self.name else np.ones(size)
        weight = weight + 1 if self.zero_centred else weight
        graph.add(_native.Normalise(weight.tolist(), [], self.epsilon, False, x, out, accumulate))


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
