"""Feed-forward networks."""

from dataclasses import dataclass

from logitd import _native
from logitd._models.graph import GraphBuilder, split
from logitd._native import Activation, View


@dataclass(frozen=True)
class Mlp:
    inner_width: int
    activation: Activation
    up: str
    down: str
    name: str = "mlp"

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        with graph.scope(self.name):
            inner = graph.project(self.up, x, graph.buffer(self.inner_width))
            graph.add(_native.Activate(self.activation, inner, None, inner))
            graph.project(self.down, inner, out, accumulate)


@dataclass(frozen=True)
class GatedMlp:
    """down(activation(gate(x)) * up(x)), as in SwiGLU."""

    inner_width: int
    activation: Activation
    name: str = "mlp"
    gate_and_up: tuple[str, ...] = ("gate_proj", "up_proj")
    """One name, where the checkpoint has them fused."""
    down: str = "down_proj"

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        weights, width = graph.weights, self.inner_width
        with graph.scope(self.name):
            if len(self.gate_and_up) == 1:
                layers = weights.runs(self.gate_and_up[0], x.width, width, width)
            else:
                layers = [weights.linear(name, width, x.width) for name in self.gate_and_up]
            gate, up = split(graph.linear(layers, x), width, width)
            inner = graph.buffer(width)
            graph.add(_native.Activate(self.activation, gate, up, inner))
            graph.project(self.down, inner, out, accumulate)
