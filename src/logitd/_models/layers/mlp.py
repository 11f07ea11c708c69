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

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        with graph.scope("mlp"):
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
        with graph.scope(self.name):
            outputs = 2 * self.inner_width // len(self.gate_and_up)
            layers = [graph.weights.linear(name, outputs, x.width) for name in self.gate_and_up]
            gate, up = split(graph.linear(layers, x), self.inner_width, self.inner_width)
            inner = graph.buffer(self.inner_width)
            graph.add(_native.Activate(self.activation, gate, up, inner))
            graph.project(self.down, inner, out, accumulate)
