"""Mixtures of experts, and the ways in which checkpoints store them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from logitd import _native
from logitd._models.graph import GraphBuilder
from logitd._models.layers.base import Part, result_of
from logitd._models.weights import Linear, Weights
from logitd._native import Activation, ClampedSwiglu, View


class Expert(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear


ExpertLayout = Callable[[Weights, int, int, int], Iterator[Expert]]
"""Finds the experts, given their number, the input's width and their inner width."""


def stacked(
    gate_and_up: str = "experts.gate_up_proj", down: str = "experts.down_proj"
) -> ExpertLayout:
    """The layout in which two tensors hold all the experts."""

    def layout(weights: Weights, count: int, width: int, inner: int) -> Iterator[Expert]:
        first = weights.take(gate_and_up, count, 2 * inner, width).unstack()
        second = weights.take(down, count, width, inner).unstack()
        for both, last in zip(first, second, strict=True):
            yield Expert(Linear(both[:inner]), Linear(both[inner:]), Linear(last))

    return layout


def separate(gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> ExpertLayout:
    """The layout in which each expert has three tensors of its own."""

    def layout(weights: Weights, count: int, width: int, inner: int) -> Iterator[Expert]:
        for index in range(count):
            yield Expert(
                weights.linear(f"experts.{index}.{gate}", inner, width),
                weights.linear(f"experts.{index}.{up}", inner, width),
                weights.linear(f"experts.{index}.{down}", width, inner),
            )

    return layout


def by_tensor(name: str, present: ExpertLayout, absent: ExpertLayout) -> ExpertLayout:
    """One of two layouts, by whether the checkpoint has this tensor."""
    return lambda weights, *sizes: (present if name in weights else absent)(weights, *sizes)


_STACKED_OR_SEPARATE = by_tensor("experts.gate_up_proj", stacked(), separate())


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    per_token: int
    inner_width: int
    activation: Activation | ClampedSwiglu
    renormalise: bool = True
    """The chosen experts' weights sum to one."""
    name: str = "mlp"
    router: str = "gate"
    layout: ExpertLayout = _STACKED_OR_SEPARATE
    router_norm: Part | None = None
    expert_norm: Part | None = None
    """For a router and experts that each normalise the input in their own way."""
    scales: str | None = None
    """A tensor that multiplies each expert's weight."""

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        weights = graph.weights
        with graph.scope(self.name):
            weights.expect_layout(f"{self.router}.weight")
            routed = result_of(self.router_norm, graph, x)
            scores = graph.project(self.router, routed, graph.buffer(self.count))
            experts = list(self.layout(weights, self.count, x.width, self.inner_width))
            scales = weights.floats(self.scales, self.count).tolist() if self.scales else None
            operation = _native.Experts(
                gate_and_up=[graph.matrix(expert.gate, expert.up) for expert in experts],
                down=[graph.matrix(expert.down) for expert in experts],
                scales=scales or [1.0] * self.count,
                activation=self.activation,
                per_token=self.per_token,
                renormalise=self.renormalise,
                scores=scores,
                x=result_of(self.expert_norm, graph, x),
                out=out,
                accumulate=accumulate,
            )
            graph.add(operation)
        size = 3 * x.width * self.inner_width
        graph.active_weights += self.per_token * size
        graph.idle_weights += (self.count - self.per_token) * size


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token goes through, times the sigmoid of a score of its own."""

    mlp: Part
    gate: str

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        with graph.scope():
            score = graph.project(self.gate, x, graph.buffer(1))
            result = result_of(self.mlp, graph, x)
            graph.add(_native.Activate(Activation.SIGMOID, score, result, result))
            graph.add(_native.Scale(1, result, out, accumulate))
